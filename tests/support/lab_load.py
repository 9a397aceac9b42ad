"""For a kubelab: ADDRESS CLIENTS PROMPT TOKENS. It asks until its input closes, and prints a JSON line for each answer.

Each request has a connection of its own, so that the Service chooses a gateway anew, and none is tried again.
"""

import json
import sys
import threading
import time
from contextlib import closing
from http.client import HTTPConnection
from itertools import count

LONGEST_SECONDS = 900


def ask(address, body):
    """Yields the answer's text as it comes."""
    with closing(HTTPConnection(address, timeout=120)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        assert response.status == 200, f"{response.status} {response.read().decode()}"
        events = (line[5:] for line in response if line.startswith(b"data: {")) if body["stream"] else [response.read()]
        finish = None
        for event in map(json.loads, events):
            assert "error" not in event, event
            finish = event["choices"][0]["finish_reason"]
            yield event["choices"][0]["text"]
        assert finish == "length", f"the answer ended with {finish}"


def client(number, address, body, stop, printing):
    deadline = time.monotonic() + LONGEST_SECONDS
    for turn in count(number):
        outcome, last = {"text": "", "pause": 0, "began": time.time()}, time.monotonic()
        try:
            for piece in ask(address, body | {"stream": turn % 2 == 0}):
                outcome["text"] += piece
                outcome["pause"], last = max(outcome["pause"], time.monotonic() - last), time.monotonic()
        except Exception as error:
            outcome |= {"error": repr(error), "pause": max(outcome["pause"], time.monotonic() - last)}
        with printing:
            print(json.dumps(outcome), flush=True)
        # The rest leaves the lab some processor, and keeps a refusal from becoming a flood.
        if stop.wait(0.2) or time.monotonic() > deadline:
            return


if __name__ == "__main__":
    address, clients, prompt, tokens = sys.argv[1:]
    body = {"prompt": prompt, "max_tokens": int(tokens), "temperature": 0}
    stop, printing = threading.Event(), threading.Lock()
    for number in range(int(clients)):
        threading.Thread(target=client, args=(number, address, body, stop, printing)).start()
    sys.stdin.read()
    stop.set()
