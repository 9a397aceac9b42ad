"""How much memory each possible shard of a model takes. docs/planning.md gives the terms."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwright.model.profile import ModelProfile
from shardwright.quantity import MIB
from shardwright.spec import Precision
from shardwright.wire import PAGE_TOKENS, STEP_TOKENS, pages_for

# Python, ggml, cached graphs and download buffers. benchmarks/memory.py checks it.
RUNTIME_BYTES = 92 * MIB
_SAMPLING_BYTES_PER_ID = 48

Table = NDArray[np.int64]  # indexed by [layer_start, layer_end]


@dataclass(frozen=True)
class Footprint:
    layer_count: int
    memory: dict[Precision, Table]
    weights: dict[Precision, Table]
    work: dict[Precision, Table]  # the bytes that are read for one token
    cache_bytes: int
    overhead: int  # what any shard takes with no layers

    def whole(self, precision: Precision, shards: int) -> int:
        """The least that the model takes on this many shards."""
        return int(self.memory[precision][0, -1]) + (shards - 1) * self.overhead


def _over_ranges(per_layer: list[int]) -> Table:
    sums = np.cumsum([0, *per_layer], dtype=np.int64)
    table: Table = sums[None, :] - sums[:, None]
    return table


def footprint(profile: ModelProfile, cache_tokens: int, overhead: int | None = None) -> Footprint:
    cells = pages_for(cache_tokens) * PAGE_TOKENS
    cache = _over_ranges([layer.cache_bytes_per_token * cells for layer in profile.layers])
    if overhead is None:
        mask = 2 * 2 * cells  # float16, once in numpy and once in ggml
        overhead = RUNTIME_BYTES + STEP_TOKENS * (profile.working_bytes_per_token + mask)
    memory, weights, work = {}, {}, {}
    for precision in Precision:
        work[precision] = _over_ranges([layer.weights[precision] for layer in profile.layers])
        work[precision][:, -1] += profile.head[precision]
        weights[precision] = work[precision].copy()
        weights[precision][0, :] += profile.embedding[precision]
        weights[precision][0, -1] -= profile.tied[precision]
        # The cache is made after the weights are in, so it takes the room that loading needed.
        memory[precision] = weights[precision] + np.maximum(cache, profile.staging[precision]) + overhead
        memory[precision][:, -1] += _SAMPLING_BYTES_PER_ID * profile.vocab_size
    return Footprint(len(profile.layers), memory, weights, work, int(cache[0, -1]), overhead)
