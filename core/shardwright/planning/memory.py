"""How much memory each possible shard of a model takes. docs/planning.md gives the terms."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardwright.model.profile import ModelProfile
from shardwright.model.room import Room
from shardwright.quantity import MIB
from shardwright.spec import Precision

# Python, ggml, cached graphs and download buffers. benchmarks/memory.py checks it.
RUNTIME_BYTES = 92 * MIB
_SAMPLING_BYTES_PER_ID = 32  # beside the logits

Table = NDArray[np.int64]  # indexed by [layer_start, layer_end]


@dataclass(frozen=True)
class Footprint:
    layer_count: int
    cuts: list[int]  # where a shard may start or end
    memory: dict[Precision, Table]
    weights: dict[Precision, Table]
    work: dict[Precision, Table]  # the bytes that are read for one token
    cache_bytes: int
    overhead: int  # what any shard takes with no layers
    sums: Table  # how often the shards of a tensor-parallel group wait for each other in one token

    @cached_property
    def allowed(self) -> NDArray[np.bool_]:
        """The ranges that a shard may have."""
        is_cut = np.isin(np.arange(self.layer_count + 1), self.cuts)
        return np.triu(is_cut[:, None] & is_cut[None, :], 1)

    def whole(self, precision: Precision, shards: int) -> int:
        """The least that the model takes on this many shards."""
        return int(self.memory[precision][0, -1]) + (shards - 1) * self.overhead


def _over_ranges(per_layer: list[int]) -> Table:
    sums = np.cumsum([0, *per_layer], dtype=np.int64)
    table: Table = sums[None, :] - sums[:, None]
    return table


def footprint(profile: ModelProfile, room: Room, overhead: int | None = None) -> Footprint:
    layers = profile.layers
    cache = _over_ranges(
        [it.cache_bytes_per_token * room.cells(it.window) + it.state_bytes * room.slots for it in layers]
    )
    if overhead is None:
        mask = (
            2 * 2 * sum(map(room.cells, {layer.window for layer in layers}))
        )  # float16, once in numpy and once in ggml
        overhead = RUNTIME_BYTES + room.step_tokens * (profile.working_bytes_per_token + mask)
    memory, weights, work = {}, {}, {}
    for precision in Precision:
        work[precision] = _over_ranges([layer.work(precision) for layer in layers])
        work[precision][:, -1] += profile.head[precision]
        weights[precision] = _over_ranges([layer.weights[precision] for layer in layers])
        weights[precision][:, -1] += profile.head[precision]
        weights[precision][0, :] += profile.embedding[precision]
        weights[precision][0, -1] -= profile.tied[precision]
        # The cache is made after the weights are in, so it takes the room that loading needed.
        memory[precision] = weights[precision] + np.maximum(cache, profile.staging[precision]) + overhead
        memory[precision][:, -1] += (_SAMPLING_BYTES_PER_ID + 4 * room.head_rows) * profile.vocab_size
    sums = 1 + _over_ranges([layer.sums for layer in layers])  # one more for handing the step round
    sums[0, :] += 1
    sums[:, -1] += 2
    return Footprint(len(layers), profile.cuts, memory, weights, work, int(cache[0, -1]), overhead, sums)
