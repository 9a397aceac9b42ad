"""Talking to a served model as a user would."""

import re
import threading
import time
from itertools import pairwise

import httpx2
import openai

# Every next token is clear by a wide margin, so no rounding can change the text.
COUNTING = "Counting: " + ", ".join(map(str, range(1, 13))) + ","
ENDLESS = 1900  # tokens: longer than a test waits


def eventually(check, seconds=60, every=0.1):
    """What `check` returns, once that is true."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(every)
    return result


class Client:
    def __init__(self, url):
        self.url = url
        self.http = httpx2.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=200)

    def close(self):
        self.http.close()
        self.openai.close()

    def status(self):
        return self.http.get("/status").json()

    def shards(self):
        pipelines = (self.status()["plan"] or {}).get("pipelines", [])
        return [shard for pipeline in pipelines for shard in pipeline["shards"]]

    def epoch(self):
        return self.status()["plan"]["epoch"]

    def resumed(self):
        """How many requests have been replayed."""
        return self.metric("requests_resumed_total")

    def metric(self, name):
        return float(re.search(rf"^shardwright_{name} (.+)", self.http.get("/metrics").text, re.M)[1])

    def chat(self, text, **options):
        messages = [{"role": "user", "content": text}]
        return self.openai.chat.completions.create(model="any", messages=messages, **{"temperature": 0, **options})

    def complete(self, prompt, **options):
        return self.openai.completions.create(model="any", prompt=prompt, **{"temperature": 0, **options})

    def count(self, tokens):
        return self.complete(COUNTING, max_tokens=tokens).choices[0].text

    def start_counting(self, tokens=ENDLESS, streams=1):
        """Returns once every stream is under way."""
        started = [Stream(self, tokens) for _ in range(streams)]
        eventually(lambda: all(len(stream.deltas) >= 3 or stream.error for stream in started), every=0.01)
        return started


class Stream(threading.Thread):
    def __init__(self, client, tokens):
        super().__init__(daemon=True)
        self.client, self.tokens = client, tokens
        self.deltas, self.times, self.error, self.finish_reason = [], [], None, None
        self.start()

    def run(self):
        try:
            with self.client.complete(COUNTING, max_tokens=self.tokens, stream=True) as chunks:
                for chunk in chunks:
                    self.deltas.append(chunk.choices[0].text)
                    self.times.append(time.monotonic())
                    self.finish_reason = chunk.choices[0].finish_reason
                    if len(self.deltas) > self.tokens:
                        break
        except Exception as error:
            self.error = error

    def text(self):
        self.join()
        if self.error:
            raise self.error
        assert self.finish_reason == "length"
        return "".join(self.deltas)

    def goes_on(self):
        """Whether it gives 20 more tokens, with none lost or repeated so far. Then it hangs up."""
        self.tokens = len(self.deltas) + 20
        self.join()
        if self.error:
            raise self.error
        return "".join(self.deltas) == counted_text(self.tokens + 1)

    def longest_pause(self):
        self.text()
        return max(later - earlier for earlier, later in pairwise(self.times))


def counted_text(tokens):
    """What COUNTING must go on with: this tokenizer has one token for each digit, comma and space."""
    return "".join(f" {number}," for number in range(13, 13 + tokens))[:tokens]
