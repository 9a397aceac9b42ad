"""Shardwright against llama.cpp, side by side.

Arguments: the folder of a Release build of llama.cpp with RPC, and then any of the parts and models (135M, 360M).
"""

import json
import os
import sys
import time
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from statistics import median

import psutil

from benchmarks import network
from benchmarks.common import finish, read_speed, report
from benchmarks.plot import draw
from benchmarks.rivals import Build, ours
from shardwright_cli.commands.bench import summarize
from tests.support import models
from tests.support.clients import eventually

MODELS = {"135M": models.SMOLLM, "360M": models.SMOLLM_360}
PAIRS, TRIALS = 5, 2
CORES = psutil.cpu_count()
TEXT = (
    "The harbour town wakes before dawn. Fishing boats leave the quay one after another, and their lamps swing over "
    "the dark water. By seven the baker has sold her first loaves, and the school bus climbs the hill road. In winter "
    "the ferry runs only twice a day, so the shops order their goods early. Visitors come for the old lighthouse, "
    "which was built of granite from a quarry on the island. Its keeper still writes the weather into a book each "
    "evening, although a machine has sent the same figures to the mainland for twenty years."
)
bars = {}


def one_request(server, tokens=96, **load):
    return server.bench(prompt_tokens=16, max_tokens=tokens, **load)["streamTokensPerSecond"]


def eight_requests(server):
    return server.bench(concurrency=8, requests=8, prompt_tokens=16, max_tokens=64)["tokensPerSecond"]


def long_prompt(server):
    return 512_000 / server.bench(prompt_tokens=512, max_tokens=2)["firstTokenMs"]["median"]


WORKS = {"one request": one_request, "eight requests": eight_requests, "a 512-token prompt": long_prompt}


def paired(first, second, pairs=PAIRS):
    """The median ratio, and the median of each."""
    found = [(first(), second()) for _ in range(pairs)]
    return median(a / b for a, b in found), *map(median, zip(*found, strict=True))


def compare(build, file, name, shards, least):
    halves = max(CORES // 2, 1)
    settings = [(halves, 1), (CORES, 1), (CORES, CORES)] if shards > 1 else [(0, halves), (0, CORES)]
    with ExitStack() as stack:
        us = stack.enter_context(ours(file, shards))
        peers = {threads: stack.enter_context(build.serve(file, shards, threads)) for threads in settings}
        for (work, measure), needed in zip(WORKS.items(), least, strict=False):
            measure(us)
            best = max(peers, key=lambda threads, m=measure: max(m(peers[threads]) for _ in range(TRIALS)))
            ratio, *speeds = paired(lambda m=measure: m(us), lambda m=measure, b=best: m(peers[b]))
            figure = f"{ratio:.2f} ({speeds[0]:.0f} and {speeds[1]:.0f} tokens/s; its threads: {best})"
            report(f"{name}, {work}", figure, ratio >= needed)
            if shards > 1:
                bars.setdefault(work, {})[name.rpartition(",")[0]] = speeds


def split(build, model, gguf):
    for kind, least in (("Q4_0", (1.3, 1.7, 1.2)), ("Q8_0", (1.1, 1.2, 1.0))):
        compare(build, gguf(kind), f"{model} {kind}, 2 shards", 2, least)


def whole(build, model, gguf):
    for kind in ("Q4_0", "Q8_0"):
        compare(build, gguf(kind), f"{model} {kind}, 1 shard", 1, (0.9, 0.9))


def loss(build, model, gguf):
    file = gguf("Q4_0")

    def lossy(server, tokens):
        with network.losing(network.ports_of(server.pids[1]), 10):
            return one_request(server, tokens)

    with network.ethernet(), ours(file, 2) as us, build.serve(file, 2, (CORES, 1)) as peer:
        clean, speeds = median(one_request(us) for _ in range(PAIRS)), []
        with network.losing(network.ports_of(us.pids[1]), 10):  # as on a link that has been bad for a while
            eventually(lambda: us.served.shards()[0]["link"] != "Full", 90)
        one_request(peer)
        ratio, *speeds = paired(lambda: lossy(us, 256), lambda: lossy(peer, 16))
    report(f"{model}, 10% loss", f"{ratio:.1f} ({speeds[0]:.0f} and {speeds[1]:.1f} tokens/s)", ratio >= 10)
    report(f"{model}, 10% loss, over our {clean:.0f} tokens/s", f"{speeds[0] / clean:.2f}", speeds[0] >= clean / 4)


def speculation(build, model, gguf):
    file, texts = gguf("Q8_0"), set()

    def copy(server):
        asked = {"prompt": f"Copy this text exactly:\n\n{TEXT}", "chat": True, "max_tokens": 100}
        exchanges = server.exchanges(**asked, extra={"ignore_eos": False})
        texts.add(exchanges[0].text)
        return summarize(exchanges)["streamTokensPerSecond"]

    with ours(file, 2, speculation=True) as drafting, ours(file, 2) as plain:
        ratio, *_ = paired(lambda: one_request(drafting, temperature=1), lambda: one_request(plain, temperature=1))
        report(f"{model}, speculation with nothing to copy", f"{ratio:.2f}")
        with network.delaying([port for pid in drafting.pids + plain.pids for port in network.ports_of(pid)], 0.01):
            ratio, *speeds = paired(lambda: copy(drafting), lambda: copy(plain))
    figure = (
        f"{ratio:.2f} ({speeds[0]:.0f} and {speeds[1]:.0f} tokens/s), {'same' if len(texts) == 1 else 'other'} text"
    )
    report(f"{model}, speculation with 10 ms on each link", figure, ratio >= 1.5 and len(texts) == 1)


def reuse(build, model, gguf):
    def second_turn(server):
        messages = [{"role": "user", "content": f"{time.time()} {TEXT * 13} What is this about?"}]
        (first,) = server.exchanges(chat=True, max_tokens=32, extra={"messages": messages})
        messages += [{"role": "assistant", "content": first.text}, {"role": "user", "content": "Who keeps the book?"}]
        found = server.bench(chat=True, max_tokens=2, extra={"messages": messages})
        assert 1450 < found["promptTokens"] < 1650, found
        return found["firstTokenMs"]["median"]

    with ours(gguf("Q4_0"), 2, prefixReuse=True) as reusing, ours(gguf("Q4_0"), 2) as plain:
        ratio, *waits = paired(lambda: second_turn(plain), lambda: second_turn(reusing), 3)
    report(f"{model}, a second turn starts sooner", f"{ratio:.1f} ({waits[0]:.0f} and {waits[1]:.0f} ms)", ratio >= 5)


def gaps(build, model, gguf):
    with ours(gguf("Q4_0"), 2) as us:
        shares = []
        for _ in range(3):
            alone = us.bench(prompt_tokens=2000, max_tokens=2)["firstTokenMs"]["median"] / 1000
            streams = us.served.start_counting(streams=3)
            (long,) = us.exchanges(prompt_tokens=2000, max_tokens=2)
            assert all(stream.is_alive() for stream in streams)
            for stream in streams:
                stream.goes_on()
            shares.append(max(b - a for s in streams for a, b in pairwise(s.times) if b > long.began) / alone)
    figure = f"{median(shares):.3f} of {alone:.1f} s"
    report(f"{model}, the longest gap beside a 2,000-token prompt", figure, median(shares) < 0.2)


def crowd(build, model, gguf):
    with ours(gguf("Q4_0"), 2) as us:
        sizes = []

        def speed(clients):
            found = us.bench(concurrency=clients, requests=80, prompt_tokens=16, max_tokens=32)["tokensPerSecond"]
            sizes.append(sum(child.memory_info().rss for child in us.served.children()))
            return found

        ratio, *speeds = paired(lambda: speed(80), lambda: speed(8), 3)
        figure = f"{ratio:.2f} ({speeds[0]:.0f} and {speeds[1]:.0f} tokens/s), no errors"
        report(f"{model}, 80 clients over 8", figure, abs(ratio - 1) <= 0.15)
        growth = max(sizes) / sizes[0] - 1
        report(f"{model}, memory after 480 requests over that after 80", f"{growth:+.1%}", growth < 0.02)
        processes = [psutil.Process(us.served.process.pid), *us.served.children()]
        time.sleep(1)
        for process in processes:
            process.cpu_percent()
        time.sleep(20)
        busiest = max(process.cpu_percent() for process in processes)
        report(f"{model}, the busiest process when idle", f"{busiest:.1f}% of a core", busiest < 2)


def limits(build, model, gguf):
    for kind in ("Q4_0", "Q8_0"):
        size = gguf(kind).stat().st_size
        with ours(gguf(kind), 2, prefixReuse=True) as us:
            speed, limit = median(one_request(us) for _ in range(PAIRS)), read_speed(size, CORES)
            far = median(us.bench(prompt_tokens=4000, seed=0, max_tokens=64)["streamTokensPerSecond"] for _ in range(3))
        report(f"{model} {kind}, share of {limit / 1e9:.0f} GB/s", f"{speed * size / limit:.2f} ({speed:.0f} tokens/s)")
        report(f"{model} {kind}, at 4,000 tokens of context", f"{far:.0f} tokens/s")


PARTS = split, whole, loss, speculation, reuse, gaps, crowd, limits


def main(folder, *chosen):
    if unknown := set(chosen) - {*MODELS, *(part.__name__ for part in PARTS)}:
        sys.exit(f"unknown: {', '.join(unknown)}. The parts are {', '.join(part.__name__ for part in PARTS)}")
    build, names = Build(folder), [name for name in MODELS if name in chosen] or list(MODELS)
    if not network.is_inside():
        os.environ["CHECKPOINTS"] = json.dumps({name: str(models.download(MODELS[name])) for name in names})
    network.enter()
    for part in [part for part in PARTS if part.__name__ in chosen] or PARTS:
        for name, checkpoint in json.loads(os.environ["CHECKPOINTS"]).items():
            part(build, name, lambda kind, name=name, checkpoint=checkpoint: build.gguf(checkpoint, name, kind))
    if bars:
        Path(folder, "speed.svg").write_text(draw(bars))
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
