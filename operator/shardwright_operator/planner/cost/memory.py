"""How much memory each possible shard of a model takes. docs/planning.md gives the terms."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity
from shardwright.api.spec import Precision
from shardwright.model.profile import ModelProfile
from shardwright.model.storage import F16
from shardwright.quantity import MIB
from shardwright_operator.planner.inventory.claims import GPU_WORKER_HOST_BYTES

# Python, ggml, cached graphs and download buffers. benchmarks/memory.py checks it.
RUNTIME_BYTES = 92 * MIB
# On a GPU: the driver's context, the kernels, cuBLAS's workspace and ggml's pool.
GPU_RUNTIME_BYTES = 900 * MIB
_SAMPLING_BYTES_PER_ID = 32  # beside the logits

RangeTable = NDArray[np.int64]  # indexed by [layer_start, layer_end]


@dataclass(frozen=True)
class Footprint:
    layer_count: int
    cuts: list[int]  # where a shard may start or end
    memory: dict[Precision, RangeTable]
    weights: dict[Precision, RangeTable]
    work: dict[Precision, RangeTable]  # the bytes that are read for one token
    cache_bytes: int
    overhead: int  # what any shard takes with no layers
    runtime: int  # the part of that which a worker takes once, however many plans it holds
    sums: RangeTable  # how often the shards of a tensor-parallel group wait for each other in one token

    @cached_property
    def allowed(self) -> NDArray[np.bool_]:
        """The ranges that a shard may have."""
        is_cut = np.isin(np.arange(self.layer_count + 1), self.cuts)
        return np.triu(is_cut[:, None] & is_cut[None, :], 1)


def _over_ranges(per_layer: list[int]) -> RangeTable:
    sums = np.cumsum([0, *per_layer], dtype=np.int64)
    table: RangeTable = sums[None, :] - sums[:, None]
    return table


def footprint(profile: ModelProfile, room: ShardCapacity, overhead: int | None = None, gpu: bool = False) -> Footprint:
    """In the memory of the device that computes. `gpu_host_bytes` has what a GPU's worker takes beside that."""
    layers = profile.layers
    cache = _over_ranges(
        [it.cache_bytes_per_token * room.cells(it.window) + it.state_bytes * room.slots for it in layers]
    )
    runtime = 0
    if overhead is None:
        runtime = GPU_RUNTIME_BYTES if gpu else RUNTIME_BYTES
        masks = _mask_bytes(profile, room, gpu) * (1 if gpu else 2)  # a CPU has numpy's copy too
        overhead = runtime + room.step_tokens * profile.working_bytes_per_token + masks
    memory, weights, work = {}, {}, {}
    for precision in Precision:
        work[precision] = _over_ranges([layer.work(precision) for layer in layers])
        work[precision][:, -1] += profile.head[precision]
        weights[precision] = _over_ranges([layer.weights[precision] for layer in layers])
        weights[precision][:, -1] += profile.head[precision]
        if gpu:  # the embedding tables stay in host RAM, so a tied head is a copy of its own
            weights[precision][0, :] += profile.beside_embedding
        else:
            weights[precision][0, :] += profile.embedding[precision]
            weights[precision][0, -1] -= profile.tied[precision]
        # The cache is made after the weights are in, so it takes the room that loading needed.
        memory[precision] = weights[precision] + np.maximum(cache, profile.staging[precision]) + overhead
        memory[precision][:, -1] += _logits_bytes(profile, room) + (0 if gpu else _sampling_bytes(profile, room))
    sums = 1 + _over_ranges([layer.sums for layer in layers])  # one more for handing the step round
    sums[0, :] += 1
    sums[:, -1] += 2
    return Footprint(len(layers), profile.cuts, memory, weights, work, int(cache[0, -1]), overhead, runtime, sums)


def gpu_host_bytes(profile: ModelProfile, room: ShardCapacity, precision: Precision, group_size: int) -> int:
    """The most host RAM that a GPU's worker takes, whichever layers it is given.

    A pod's request cannot grow without a restart, and after a loss any worker may become the first or the last.
    """
    # A step's activations arrive, are decoded, are staged, are read from the device and are encoded, while the next
    # step arrives and the last one leaves. A group adds partial sums.
    copies = 8 + (2 + group_size if group_size > 1 else 0)
    step = copies * room.step_tokens * profile.link_bytes_per_token + _mask_bytes(profile, room, gpu=True)
    head = _sampling_bytes(profile, room)
    return GPU_WORKER_HOST_BYTES + profile.embedding[precision] + step + head


def _mask_bytes(profile: ModelProfile, room: ShardCapacity, gpu: bool) -> int:
    """Of one step's attention masks, in float16: one for each size of window."""
    cells: dict[int | None, int] = {layer.window: room.cells(layer.window) for layer in profile.layers}
    if gpu and None in cells:
        # Paged attention covers one request, padded to a bucket. Vulkan and older cards cover the whole KV cache, and
        # labels do not always tell which kind a card is.
        cells[None] = max(cells[None], room.max_seq_len * 5 // 4)
    return F16.size(room.step_tokens * sum(cells.values()))


def _logits_bytes(profile: ModelProfile, room: ShardCapacity) -> int:
    return 4 * room.head_rows * profile.vocab_size


def _sampling_bytes(profile: ModelProfile, room: ShardCapacity) -> int:
    """It works on a copy of the logits, so that the device is free meanwhile."""
    return _logits_bytes(profile, room) + _SAMPLING_BYTES_PER_ID * profile.vocab_size
