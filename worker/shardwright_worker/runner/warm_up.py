"""Running a new model runner before it is said to be ready.

A GPU loads each kernel, and takes memory for cuBLAS and for its pool, when it first needs them. That must not happen
under a request's watchdog, or after the free memory has been measured.
"""

import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.frames import PAGE_TOKENS, BatchEntry, Step
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_worker.kv_cache.padding import CHUNK_TOKENS, bucket
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.runner.model_runner import ModelRunner

_SLOW_SECONDS = 2  # after a step as long as this, larger ones would hold up the start for more than they gain
_USUAL_STREAMS = 16
_SAMPLING = SamplingParams(temperature=1, top_k=2)


def warm_up(runner: ModelRunner) -> None:
    """Run decode and prefill steps of the usual sizes, and build the graphs that most later steps will use."""
    capacity = runner.capacity
    max_entries = min(runner.pages.slots or capacity.head_rows, capacity.cache_tokens // PAGE_TOKENS)
    longest = min(capacity.step_tokens, capacity.max_seq_len, capacity.cache_tokens)
    decodes = [[1] * requests for requests in (1, 1, 2, 4, 8, 16) if requests <= max_entries]
    prefills = [[tokens] for tokens in sorted({min(tokens, longest) for tokens in (16, 32, 64, 256, 512, longest)})]
    _run(runner, decodes + prefills)
    kv_storage = runner.forward_pass.kv_storage
    if kv_storage.backend.pads:  # then a few graphs serve nearly all steps
        chunks = [CHUNK_TOKENS, *range(2 * CHUNK_TOKENS, longest + 1, 2 * CHUNK_TOKENS)]
        steps = [[tokens] for tokens in chunks]
        if kv_storage.is_recurrent:  # each prefill runs alone, however short, and decodes are not padded
            steps += [[tokens] for tokens in sorted(set(map(bucket, range(2, CHUNK_TOKENS))))]
            steps += [[1] * count for count in range(1, min(_USUAL_STREAMS, max_entries) + 1)]
        else:
            steps += [[1, tokens] for tokens in chunks if tokens <= capacity.step_tokens // 2 + 2 * CHUNK_TOKENS]
            steps += [[1] * count for count in sorted(set(map(bucket, range(1, _USUAL_STREAMS + 1))))]
        for sizes in steps:
            runner.build_ahead(sizes)


def _run(runner: ModelRunner, steps: list[list[int]]) -> None:
    """Run steps of growing size, since each takes other kernels. A rank runs its own part, with no all-reduce."""
    for number, sizes in enumerate(steps):
        began = time.monotonic()
        _run_step(runner, sizes)
        if number and time.monotonic() - began > _SLOW_SECONDS:  # the first is slow on any GPU
            # With experts in RAM the CPU may be what was slow, and only large steps run the device's kernels for them.
            if runner.forward_pass.experts_in_ram and sizes != steps[-1]:
                _run_step(runner, steps[-1])
            break


def _run_step(runner: ModelRunner, sizes: list[int]) -> None:
    requests = BatchRunner(runner, timed=False)
    random = np.random.default_rng(0)
    wanted = 0 if runner.slice else 1
    entries = tuple(BatchEntry(request, 0, tokens, wanted, _SAMPLING) for request, tokens in enumerate(sizes))
    data: NDArray[Any]
    if runner.is_first:
        data = random.integers(runner.model.vocab_size, size=(sum(sizes), 1), dtype=np.int32)
    else:
        data = random.standard_normal((sum(sizes), runner.input_width), np.float32)
    requests.run(Step(entries, data, alone=False))
    requests.release_all()
