"""A benchmark of how the planner scales, and of what planning a 70B checkpoint takes."""

import os
import random
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

from benchmarks.common import finish, report
from shardwright.errors import NoFitError
from shardwright.quantity import MIB
from shardwright_operator.planner.planner import make_plan
from tests.support import models, tiny
from tests.support.large_models import BF16, Q8_0, shaped
from tests.support.local import COMMAND
from tests.support.manifests import ROOT, gpu_node, manifest, save
from tests.support.planning import make_spec, request

MODEL = shaped(BF16, 126, 16384, 128, 8, 53248, 128_256, 131_072)  # a 405B Llama
EXPERTS = shaped(Q8_0, 61, 7168, 64, 8, 2048, 160_000, 262_144, experts=(384, 8))  # a trillion weights


def seconds(count, cards, model=MODEL, **spec):
    """Returns the median time from Node objects to a plan, or to the reason that there is none."""
    rng = random.Random(0)
    times = []
    zone = "topology.kubernetes.io/zone"
    nodes = [gpu_node(f"n{i}", rng.choice(cards) * 1024, labels={zone: rng.choice("abc")}) for i in range(count)]
    for _ in range(5):
        began = time.perf_counter()
        with suppress(NoFitError):
            make_plan(request(model, nodes, make_spec(minimum="Int4", headroomPercent=10, **spec), None))
        times.append(time.perf_counter() - began)
    return median(times)


def main():
    mixed = [8, 12, 16, 24, 48, 80]
    cases = {f"{name}, cards of 8 to 80 GiB": (mixed, {"strategy": name}) for name in ("Fastest", "Pack", "Even")}
    cases["Fastest, 16 shards"] = (mixed, {"shardCount": 16})
    for name in ("Fastest", "Pack", "Even", "Proportional"):
        cases[f"{name}, cards of 8 and 12 GiB, requantized"] = ([8, 12], {"strategy": name})
    cases["Fastest, cards of 24 GiB, with experts in RAM"] = ([24], {"model": EXPERTS})
    cases["Fastest, cards of 2 GiB, refused"] = ([2], {})
    for name, (cards, spec) in cases.items():
        few, many = seconds(100, cards, **spec), seconds(1000, cards, **spec)
        figure = f"{many:.2f} s, {many / few:.1f} times that of 100 nodes"
        report(f"1,000 nodes: {name}", figure, many < 1 and many <= 15 * few)
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = models.write_checkpoint(Path(folder, "70b"), models.LLAMA_70B, files=30, sparse=True)
        tiny.write_tokenizer(checkpoint)
        path = save(Path(folder, "70b.yaml"), manifest(checkpoint, model={"maxSeqLen": 8192}))
        began = time.perf_counter()
        command = [COMMAND, "plan", path, "--nodes", ROOT / "examples/nodes/four-gpus.yaml"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        took = time.perf_counter() - began
        memory = usage.ru_maxrss * 1024
    holds = status == 0 and took < 5 and memory < 300e6
    report("shardwright plan, a 70B Llama in 30 files", f"{took:.2f} s, at most {memory / MIB:.0f} MiB", holds)
    finish()


if __name__ == "__main__":
    main()
