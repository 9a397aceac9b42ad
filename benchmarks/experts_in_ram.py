"""What experts in host RAM cost, on four layers of Qwen3-30B-A3B's shape at Q4_K_M, with random weights.

Without a GPU a second CPU device stands in for one. The times then show the CPU's share and the cost of the pauses,
and nothing of a GPU or of PCIe. SHARDWRIGHT_TEST_DEVICE=gpu takes a real one.
"""

import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.common import finish, report
from benchmarks.gpu_check.models import write_model
from benchmarks.gpu_check.shapes import SHAPES
from shardwright.api.capacity import ShardCapacity
from shardwright.api.spec import Precision
from shardwright.quantity import format_bytes
from shardwright_operator.planner.cost.memory import footprint
from shardwright_worker.kv_cache.allocator import BlockTable
from tests.support import engine
from tests.support.experts import runner_of, shard, weights_on

SHAPE = replace(SHAPES["qwen3-30b-a3b"], layers=4, vocabulary=8192)
LAYERS = range(SHAPE.layers)
RANDOM = np.random.default_rng(0)


def step_seconds(runner, tokens):
    table, ids = BlockTable(), RANDOM.integers(SHAPE.vocabulary, size=(tokens, 1), dtype=np.int32)
    began = time.monotonic()
    runner.forward([runner.allocate(table, 0, tokens)], ids)
    seconds = time.monotonic() - began
    runner.pages.release(table)
    return seconds


def measure_speed(file):
    capacity, layer = ShardCapacity(1024, 1024, step_tokens=512), engine.describe(file).layers[0]
    with ExitStack() as stack:
        runners = {
            "all on the device": stack.enter_context(shard(file, range(0), capacity)),
            "experts in RAM": stack.enter_context(shard(file, LAYERS, capacity)),
            "a CPU shard, with repacked experts": stack.enter_context(shard(file, range(0), on=engine.device())),
        }
        for tokens, repeats in ((1, 300), (8, 40), (64, 8)):
            times = [[step_seconds(runner, tokens) for runner in runners.values()] for _ in range(repeats)]
            for name, seconds in zip(runners, np.median(times, axis=0), strict=True):
                report(f"a step of {tokens}, {name}", f"{1e3 * seconds / SHAPE.layers:.2f} ms a layer")
        runner = runners["experts in RAM"]
        experts, on_cpu = runner.forward_pass.experts_in_ram, []
        for _ in range(200):
            before = experts.cpu_seconds
            step_seconds(runner, 1)
            on_cpu.append((experts.cpu_seconds - before) / SHAPE.layers)
        read = layer.experts["Full"] - layer.idle["Full"]
        report("experts in RAM in decode, with the copies", f"{read / median(on_cpu) / 1e9:.1f} GB/s")
        report("tokens from which a step stages experts", experts.staged_from)


def measure_memory(file):
    profile = engine.describe(file)
    capacity = ShardCapacity(102_400, 102_400, step_tokens=1024, cache_precision=Precision.INT8)
    sizes = footprint(profile, capacity, gpu=True)
    on_device, on_host = sizes.with_experts_in_ram(Precision.FULL, 0, SHAPE.layers, 3)
    with weights_on(file) as weights, runner_of(weights, range(3), capacity) as runner:
        experts = runner.forward_pass.experts_in_ram
        for name, used, counted in (
            ("the device, without its runtime", weights.size + runner.size, on_device - sizes.runtime),
            ("of that, staging", experts.size, sizes.expert_staging[Precision.FULL]),
            ("the experts' RAM", weights.host_size - profile.embedding["Full"] + experts.host_size, on_host),
        ):
            report(f"at 102,400 tokens, {name}", f"{format_bytes(used)} of {format_bytes(counted)}", used <= counted)


def main():
    with tempfile.TemporaryDirectory() as folder:
        write_model(file := Path(folder) / "model.gguf", SHAPE)
        measure_memory(file)
        measure_speed(file)
    finish()


if __name__ == "__main__":
    main()
