"""20,000 requests, a tenth abandoned midway. Memory, open files and cache must end as they were after warming up."""

import asyncio
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import aiohttp
import psutil

from benchmarks.common import finish, report
from shardwright.protocol.frames import PAGE_TOKENS
from shardwright.quantity import MIB
from shardwright_gateway.chat.sandbox import SPARE_SECONDS
from tests.support import tiny
from tests.support.clients import eventually
from tests.support.local import serve
from tests.support.manifests import manifest

WARM_UP, REQUESTS, ROUNDS, CLIENTS = 4000, 20_000, 4, 16
CONTEXT, SLOTS, KEY = 512, 8, "benchmark"
SLACK_BYTES = 2 * MIB  # 100 bytes a request


def ordinary(rng):
    """Prompts differ, and half begin alike, so that pages are kept, shared and evicted."""
    text = rng.choice(["", "Once upon a time " * 5]) + rng.randbytes(rng.randint(2, 30)).hex()
    schema = {"type": "object", "properties": {f"key{rng.randrange(10**6)}": {"type": "integer"}}}
    body = {"max_tokens": rng.randint(1, 6), "stream": rng.random() < 0.5}
    body |= rng.choice(
        [
            *[{}] * 5,
            {"n": 2},
            {"stop": ["a", "b"], "frequency_penalty": 1},
            {"logprobs": True},
            {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}},
            {"user": "a" * 100_000},
        ]
    )
    if rng.random() < 0.5:
        return "/v1/completions", body | {"prompt": text}
    return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}


async def abandon(http, rng):
    """While the answer streams, while a whole one is awaited, or while the request is still being sent."""

    async def half():
        yield b'{"prompt": "' + b"a" * 100_000
        await asyncio.sleep(60)

    way = rng.choice(["streaming", "streaming", "waiting", "sending"])
    body = {"prompt": rng.randbytes(20).hex(), "max_tokens": CONTEXT, "ignore_eos": True, "stream": way == "streaming"}
    if way == "streaming":
        async with http.post("/v1/completions", json=body, raise_for_status=True) as response:
            for _ in range(rng.randint(1, 6)):
                await response.content.readline()
            response.close()
        return f"abandoned while {way}"
    try:
        async with asyncio.timeout(rng.uniform(0.005, 0.05)):
            await http.post("/v1/completions", **({"json": body} if way == "waiting" else {"data": half()}))
    except TimeoutError:
        return f"abandoned while {way}"
    return "answered before it could be abandoned"


async def load(url, count, rng):
    outcomes, numbers = Counter(), iter(range(count))

    async def client():
        for number in numbers:
            if number % 10 == 0:
                outcomes[await abandon(http, rng)] += 1
                continue
            path, body = ordinary(rng)
            async with http.post(path, json=body) as response:
                text = await response.text()
            outcomes["whole" if response.status == 200 and '"error":' not in text else text] += 1

    async with aiohttp.ClientSession(url, headers={"Api-Key": KEY}) as http:
        await asyncio.gather(*(client() for _ in range(CLIENTS)))
    return outcomes


def own_bytes(process):
    """Without the pages of libraries, which the kernel takes back when it likes: that could hide a leak."""
    memory = process.memory_info()
    return memory.rss - memory.shared


def measure(served):
    """For each member, with its own children: resident bytes, open files and threads."""
    eventually(lambda: served.status()["requests"] == {"running": 0, "waiting": 0})
    time.sleep(SPARE_SECONDS + 1)  # after which the gateway ends the child processes that only a burst needed
    members = {"gateway": served.running("gateway")[0].pid}
    members |= {f"worker {number}": shard["pid"] for number, shard in enumerate(served.shards(), 1)}
    found = {}
    for name, pid in members.items():
        family = [process := psutil.Process(pid), *process.children()]
        figures = [(own_bytes(each), each.num_fds(), each.num_threads()) for each in family]
        found[name] = pid, *map(sum, zip(*figures, strict=True))
    return found


def stray_pages(served):
    """What running requests hold, and what a worker has allocated beyond the prefix cache."""
    cache = served.status()["cacheTokens"]
    kept = cache["kept"] // PAGE_TOKENS
    return cache["running"] // PAGE_TOKENS, *(each["cachePages"] - kept for each in served.worker_reports())


def runs_at_once(served):
    """With more choices than slots, all of them long."""
    body = {"prompt": "a", "n": 4 * SLOTS, "max_tokens": CONTEXT - 1, "ignore_eos": True, "stream": True}
    with served.http.stream("POST", "/v1/completions", json=body):
        return max(served.status()["requests"]["running"] for _ in range(20))


def main():
    rng = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        (keys := Path(folder, "keys")).write_text(KEY)
        spec = {"placement": {"shardCount": 2}, "maxConcurrency": SLOTS, "cacheTokens": SLOTS * CONTEXT}
        spec = manifest(tiny.write(Path(folder)), model={"maxSeqLen": CONTEXT}, **spec)
        with serve(spec, env={"SHARDWRIGHT_API_KEYS": str(keys), "SHARDWRIGHT_THREADS": "1"}, key=KEY) as served:
            asyncio.run(load(served.url, WARM_UP, rng))
            slots, rounds, outcomes = runs_at_once(served), [measure(served)], Counter()
            for _ in range(ROUNDS):
                outcomes += asyncio.run(load(served.url, REQUESTS // ROUNDS, rng))
                rounds.append(measure(served))
            is_sound = outcomes["whole"] == REQUESTS * 0.9 and served.resumed() == 0
            report("requests", dict(outcomes), is_sound)
            for name in rounds[0]:
                pids, memory, files, threads = zip(*(each[name] for each in rounds), strict=True)
                holds = memory[-1] <= memory[0] + SLACK_BYTES and len(set(pids)) == 1
                report(f"{name}: MiB, warm and after each round", [round(size / MIB, 1) for size in memory], holds)
                report(f"{name}: open files", files, files[-1] <= files[0])
                report(f"{name}: threads", threads)
            report("KV cache pages in use: gateway, and each worker", pages := stray_pages(served), not any(pages))
            after = runs_at_once(served)
            report("requests that can run at once, warm and at the end", (slots, after), slots == after == SLOTS)
    finish()


if __name__ == "__main__":
    main()
