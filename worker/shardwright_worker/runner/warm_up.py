"""Running a new stage before it is said to be ready.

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
_SAMPLING = SamplingParams(temperature=1, top_k=2)


def warm_up(stage: ModelRunner) -> None:
    capacity = stage.capacity
    most_seats = min(stage.pages.slots or capacity.head_rows, capacity.cache_tokens // PAGE_TOKENS)
    longest = min(capacity.step_tokens, capacity.max_seq_len, capacity.cache_tokens)
    decodes = [[1] * streams for streams in (1, 1, 2, 4, 8, 16) if streams <= most_seats]
    prefills = [[tokens] for tokens in sorted({min(tokens, longest) for tokens in (16, 32, 64, 256, 512, longest)})]
    _run(stage, decodes + prefills)
    if stage.runner.state.backend.pads:  # then a few graphs serve nearly all steps
        chunks = [CHUNK_TOKENS, *range(2 * CHUNK_TOKENS, longest + 1, 2 * CHUNK_TOKENS)]
        beside_streams = [[1, tokens] for tokens in chunks if tokens <= capacity.step_tokens // 2 + 2 * CHUNK_TOKENS]
        streams = [[1] * count for count in sorted(set(map(bucket, range(1, 17))))]
        for sizes in [*([tokens] for tokens in chunks), *beside_streams, *streams]:
            stage.build_ahead(sizes)


def _run(stage: ModelRunner, steps: list[list[int]]) -> None:
    """Steps of growing size, for each takes other kernels. A slice runs its own part, with nothing added up."""
    requests, random, wanted = BatchRunner(stage), np.random.default_rng(0), 0 if stage.slice else 1
    for number, sizes in enumerate(steps):
        parts = tuple(BatchEntry(request, 0, tokens, wanted, _SAMPLING) for request, tokens in enumerate(sizes))
        data: NDArray[Any]
        if stage.is_first:
            data = random.integers(stage.model.vocab_size, size=(sum(sizes), 1), dtype=np.int32)
        else:
            data = random.standard_normal((sum(sizes), stage.input_width), np.float32)
        began = time.monotonic()
        requests.run(Step(parts, data, alone=False))
        requests.release_all()
        if number and time.monotonic() - began > _SLOW_SECONDS:  # the first is slow on any GPU
            break
