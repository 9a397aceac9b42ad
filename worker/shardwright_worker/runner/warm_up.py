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
    # With experts in RAM, small steps may be slow because of the CPU, and only large ones use the device's kernels.
    experts = runner.forward_pass.experts_in_ram
    staged = [sizes for sizes in prefills if experts and sum(sizes) >= experts.staged_from]
    _run(runner, [sizes for sizes in decodes + prefills if sizes not in staged], slow_at_first=True)
    _run(runner, staged, slow_at_first=False)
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


def _run(runner: ModelRunner, steps: list[list[int]], slow_at_first: bool) -> None:
    """Run steps of growing size, since each takes other kernels. A rank runs its own part, with no all-reduce."""
    requests = BatchRunner(runner, timed=False)
    wanted = 0 if runner.slice else 1
    for number, sizes in enumerate(steps):
        entries = tuple(BatchEntry(request, 0, tokens, wanted, _SAMPLING) for request, tokens in enumerate(sizes))
        began = time.monotonic()
        requests.run(Step(entries, _inputs(runner, sum(sizes)), alone=False))
        requests.release_all()
        if time.monotonic() - began > _SLOW_SECONDS and (number or not slow_at_first):  # as any GPU is
            break


def _inputs(runner: ModelRunner, tokens: int) -> NDArray[Any]:
    random = np.random.default_rng(0)
    # Equal tokens choose the same few experts. Random ones would have each step read or copy all that are in RAM.
    unlike = 1 if runner.forward_pass.experts_in_ram else tokens
    data: NDArray[Any]
    if runner.is_first:
        data = random.integers(runner.model.vocab_size, size=(unlike, 1), dtype=np.int32)
    else:
        data = random.standard_normal((unlike, runner.input_width), np.float32)
    return data.repeat(tokens // unlike, axis=0)
