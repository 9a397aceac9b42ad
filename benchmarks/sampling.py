"""The host's time to sample one row, at the largest vocabulary in use."""

import time
from statistics import median

import numpy as np

from benchmarks.common import finish, report
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_worker.runner.lm_head import TOP_K
from shardwright_worker.sampling.sampler import Logits, sample

VOCABULARY = 262_144
ROWS = 64  # 64 MiB, so that no row is found in the processor's cache


def milliseconds(rows, sampling):
    times = []
    for position, row in enumerate(rows * 5):
        began = time.perf_counter()
        sample(row, sampling, position)
        times.append(time.perf_counter() - began)
    return 1000 * median(times)


def main():
    logits = np.random.default_rng(0).normal(0, 3, (ROWS, VOCABULARY)).astype(np.float32)
    whole, tops = list(map(Logits, logits)), np.argpartition(logits, -TOP_K)[:, -TOP_K:].astype(np.int32)
    taken = [Logits(row[ids], ids) for row, ids in zip(logits, tops, strict=True)]
    for top_k in (20, 64):
        for name, rows in (("all logits", whole), ("the top k that a GPU took", taken)):
            spent = milliseconds(rows, SamplingParams(0.7, 0.95, 1, top_k))
            report(f"top_k {top_k} and top_p, from {name}", f"{spent:.3f} ms", spent <= 0.5)
    report("top_p alone", f"{milliseconds(whole, SamplingParams(0.7, 0.95, 1)):.3f} ms")
    report("temperature alone", f"{milliseconds(whole, SamplingParams(0.7, 1, 1)):.3f} ms")
    finish()


if __name__ == "__main__":
    main()
