"""This checkout against another, side by side, which tells a change in the code from a change in the machine.

Arguments: the folder of a checkout in which `make install` has run, and then any of the parts. It needs unshare, ip
and nft. Both sides run with this checkout's Python packages, and the same clients drive them.
"""

import json
import os
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks import network
from benchmarks.common import finish, pin_workers, report
from benchmarks.rivals import CONTEXT, Server
from benchmarks.speed import MODELS, WORKS, one_request
from tests.support import models, tiny
from tests.support.clients import eventually
from tests.support.local import serve, shardwright
from tests.support.manifests import ROOT, manifest, save

PAIRS = 10
LEAST_RATIO = 0.9
PACKAGES = "cli", "core", "gateway", "operator", "worker"
_CHECKPOINTS = "SHARDWRIGHT_BENCHMARK_MODELS"


def running_from(checkout):
    return {"PYTHONPATH": os.pathsep.join(str(checkout / name) for name in PACKAGES)}


@contextmanager
def both(other, model, precision, a_core_each=False, **spec):
    """Yields this checkout's server and the other's."""
    spec |= {"prefixReuse": False, "speculation": False, "maxConcurrency": 16}
    spec["quantization"] = {"preferred": precision, "minimum": precision}
    wanted = manifest(json.loads(os.environ[_CHECKPOINTS])[model], model={"maxSeqLen": CONTEXT // 4}, **spec)
    threads = {"SHARDWRIGHT_THREADS": "1"} if a_core_each else {}
    with ExitStack() as stack:
        servers = []
        for checkout in (ROOT, other):
            served = stack.enter_context(serve(wanted, env=running_from(checkout) | threads))
            if a_core_each:
                pin_workers(served, spec.get("replicas", 1))
            servers.append(server := Server(served.url, [shard["pid"] for shard in served.shards()]))
            server.served = served
        yield servers


def on_nodes(count):
    return {"shards": [{"node": f"node-{number}"} for number in range(count)]}


def compare(name, sides, speed):
    """Each side goes first in every other pair, after one pair that warms both up."""
    pairs = []
    for turn in range(PAIRS + 1):
        order = 1 if turn % 2 else -1
        pairs.append([speed(side) for side in sides[::order]][::order])
    ratios = [here / there for here, there in pairs[1:]]
    here, there = map(median, zip(*pairs[1:], strict=True))
    figure = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}; {here:.3g} and {there:.3g} a second)"
    report(name, figure, median(ratios) >= LEAST_RATIO)


def shards(other):
    for model in MODELS:
        for precision in ("Int4", "Int8"):
            with both(other, model, precision, **on_nodes(2)) as sides:
                for work, speed in WORKS.items():
                    compare(f"{model} {precision}, 2 shards, {work}", sides, speed)


def splitting(other):
    for precision in ("Full", "Int4"):
        for count in (1, 3):
            with both(other, "135M", precision, **on_nodes(count)) as sides:
                compare(f"135M {precision}, one request, shards: {count}", sides, one_request)


def loss(other):
    for model in MODELS:
        with (
            network.ethernet(),
            both(other, model, "Int4", **on_nodes(2)) as sides,
            network.losing([port for side in sides for port in network.ports_of(side.pids[1])], 10),
        ):
            eventually(lambda: all(side.served.shards()[0]["link"] != "Full" for side in sides), 90)
            compare(f"{model} Int4, one request with 10% loss", sides, one_request)


def tensor(other):
    for mode in ("Tensor", "Pipeline"):
        spec = {"parallelism": {"mode": mode}, "placement": {"shardCount": 2, "strategy": "Fastest"}}
        with both(other, "360M", "Int8", a_core_each=True, **spec) as sides:
            compare(f"360M Int8, {mode}, a core each", sides, one_request)


def replicas(other):
    def sixteen_requests(server):
        return server.bench(concurrency=16, requests=16, prompt_tokens=16, max_tokens=48)["tokensPerSecond"]

    for count in (1, 2):
        with both(other, "360M", "Int8", a_core_each=True, replicas=count) as sides:
            compare(f"360M Int8, 16 requests, replicas of one core: {count}", sides, sixteen_requests)


def planning(other):
    def plans_per_second(command, checkout):
        began = time.perf_counter()
        shardwright(*command, env=running_from(checkout), check=True)
        return 1 / (time.perf_counter() - began)

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = models.write_checkpoint(Path(folder, "70b"), models.LLAMA_70B, files=30, sparse=True)
        tiny.write_tokenizer(checkpoint)
        path = save(Path(folder, "70b.yaml"), manifest(checkpoint, model={"maxSeqLen": CONTEXT}))
        command = ["plan", path, "--nodes", ROOT / "examples/nodes/four-gpus.yaml"]
        compare("shardwright plan, a 70B Llama", (ROOT, other), partial(plans_per_second, command))


PARTS = shards, splitting, loss, tensor, replicas, planning


def main(folder, *chosen):
    other, names = Path(folder).resolve(), [part.__name__ for part in PARTS]
    if unknown := set(chosen) - set(names):
        sys.exit(f"unknown: {', '.join(unknown)}. The parts are {', '.join(names)}")
    if not (other / "worker/shardwright_worker/ggml/lib").is_dir():
        sys.exit(f"{other} has no compiled worker; run `make install` there")
    if not network.is_inside():
        os.environ[_CHECKPOINTS] = json.dumps(
            {name: f"file://{models.download(each)}" for name, each in MODELS.items()}
        )
    network.enter()
    for part in [part for part in PARTS if part.__name__ in chosen] or PARTS:
        part(other)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:]) if sys.argv[1:] else sys.exit(__doc__)
