"""The Int8 KV cache against the Full one: memory, KL divergence and speed. Arguments: SmolLM2's sizes, as in 135M."""

import sys
import time
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

import numpy as np
import pytest

from benchmarks.common import finish, report
from shardwright.api.capacity import ShardCapacity
from shardwright.api.spec import Precision
from shardwright_worker.kv_cache.allocator import BlockTable
from shardwright_worker.runner.model_runner import ModelRunner
from tests.support import engine, models

TOKENS, DECODED = 4000, 32
FULL = ShardCapacity(cache_tokens=4096, max_seq_len=4096)
INT8 = replace(FULL, cache_precision=Precision.INT8)
MAX_MEMORY, MAX_DIVERGENCE = 0.55, 0.005
MAX_SLOWDOWN = 1.2  # with our kernels


def timed_step(runner, table, ids):
    """Return the logits of a request's next tokens, and the seconds that the layers took."""
    entry = runner.allocate(table, table.length, len(ids))
    began = time.perf_counter()
    hidden = runner.forward([entry], np.array(ids, np.int32)[:, None])
    seconds = time.perf_counter() - began
    return engine.head(runner, hidden), seconds


def compare(name, full, int8, ids):
    """Give each step to one runner and then to the other, so that both meet the same noise."""
    tables = BlockTable(), BlockTable()
    prompt = len(ids) - DECODED
    starts = [*range(0, prompt, FULL.step_tokens), *range(prompt, len(ids))]
    divergences, prefills, decodes = [], [], []
    for start, end in zip(starts, [*starts[1:], len(ids)], strict=True):
        expected, full_seconds = timed_step(full, tables[0], ids[start:end])
        found, int8_seconds = timed_step(int8, tables[1], ids[start:end])
        divergences += [engine.kl_divergence(expected, found)] * (end - start)
        (prefills if start < prompt else decodes).append((full_seconds, int8_seconds))

    full_bytes, int8_bytes = (runner.forward_pass.kv_storage.storage.size for runner in (full, int8))
    figure = f"{int8_bytes / 2**20:.1f} of {full_bytes / 2**20:.1f} MiB: {int8_bytes / full_bytes:.3f}"
    report(f"{name}: memory", figure, int8_bytes <= MAX_MEMORY * full_bytes)
    whole, late = np.mean(divergences), np.mean(divergences[-500:])
    report(f"{name}: KL, all and last 500 tokens", f"{whole:.2g}, {late:.2g}", max(whole, late) < MAX_DIVERGENCE)
    full_total, int8_total = np.sum(prefills, axis=0)
    slowdowns = {"prefill": int8_total / full_total, "decode": median(after / before for before, after in decodes)}
    for phase, slowdown in slowdowns.items():
        holds = slowdown <= MAX_SLOWDOWN or not engine.device().kernels
        report(f"{name}: time of {phase}, Int8 over Full", f"{slowdown:.2f}", holds)


def measure(size, backend):
    folder = models.download(f"HuggingFaceTB/SmolLM2-{size}-Instruct")
    with ExitStack() as stack:
        engine.use_backend(stack.enter_context(pytest.MonkeyPatch.context()), backend)
        (full,), (weights,) = stack.enter_context(engine.pipeline(folder, capacity=FULL))
        int8 = ModelRunner(weights, range(len(full.model.layers)), Precision.FULL, INT8)
        stack.callback(int8.free)
        compare(f"SmolLM2-{size}, {backend}", full, int8, engine.manual_ids(folder, TOKENS))


def main(*sizes):
    if engine.ON_GPU:
        backends = ["SparseSpans" if engine.device().has_sparse_attention else "GatheredSpans"]
    else:
        backends = ["PageTables", "CellLists"] if engine.device().kernels else ["CellLists"]
    for size in sizes or ["135M"]:
        for backend in backends:
            measure(size, backend)
    finish()


if __name__ == "__main__":
    main(*sys.argv[1:])
