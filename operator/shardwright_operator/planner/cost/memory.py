"""The memory model: how much each possible shard of a model takes. docs/planning.md gives the terms."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity, sparse_graph_bytes
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision
from shardwright.model.profile import ModelProfile
from shardwright.model.storage import F16
from shardwright.protocol.frames import pages_for
from shardwright.quantity import MIB
from shardwright_operator.planner.inventory.claims import GPU_WORKER_HOST_BYTES

# Python, ggml, download buffers and, without sparse attention, cached graphs. benchmarks/memory.py checks it.
RUNTIME_BYTES = 92 * MIB
# On a GPU: the driver's context, the kernels, cuBLAS's workspace and ggml's pool.
GPU_RUNTIME_BYTES = 900 * MIB
_SAMPLING_BYTES_PER_ID = 32  # beside the logits

RangeTable = NDArray[np.int64]  # indexed by [layer_start, layer_end]


@dataclass(frozen=True)
class Footprint:
    """What every range of a model's layers takes on one kind of device."""

    layer_count: int
    boundaries: list[int]  # the layers at which a shard may start or end
    memory: dict[Precision, RangeTable]  # all that a shard takes
    weights: dict[Precision, RangeTable]
    bytes_read: dict[Precision, RangeTable]  # to decode one token
    cache_bytes: int  # the whole model's KV cache and recurrent state
    overhead: int  # what any shard takes with no layers
    runtime: int  # the part of that which a worker takes once, however many plans it holds
    all_reduces: RangeTable  # how often the ranks of a tensor-parallel group wait for each other in one token
    experts: dict[Precision, RangeTable]  # the part of the weights that a GPU's worker may keep in host RAM
    experts_read: dict[Precision, RangeTable]  # the part of bytes_read that they are
    expert_staging: dict[Precision, int]  # with any in host RAM, long prompts bring one layer's to the GPU at a time
    working: int  # a step's intermediate results
    checkpoint: RangeTable  # what one checkpoint takes of host RAM, which on a CPU is part of `memory`
    tables_in_ram: dict[Precision, RangeTable]  # the layers' lookup tables beside a GPU; on a CPU they are `weights`

    def with_experts_in_ram(self, precision: Precision, start: int, end: int, layers: int) -> tuple[int, int]:
        """Returns what a shard takes of its GPU, and of host RAM for its tables and its first `layers`' experts."""
        whole = int(self.memory[precision][start, end])
        tables = int(self.tables_in_ram[precision][start, end])
        if not layers:
            return whole, tables
        experts = int(self.experts[precision][start, start + layers])
        return whole - experts + self.expert_staging[precision], tables + experts + self.working

    @cached_property
    def allowed(self) -> NDArray[np.bool_]:
        """The ranges that a shard may have."""
        is_boundary = np.zeros(self.layer_count + 1, dtype=np.bool_)
        is_boundary[self.boundaries] = True
        return np.triu(is_boundary[:, None] & is_boundary[None, :], 1)


def footprint(
    profile: ModelProfile, capacity: ShardCapacity, overhead: int | None = None, gpu: bool = False
) -> Footprint:
    """Counts the memory of the device that computes. `gpu_host_bytes` has what a GPU's worker takes beside that.

    In each table, row 0 is the first shard, which has the embedding, and column -1 is the last, which has the LM head.
    """
    return _with_capacity(_of_weights(profile, gpu), profile, capacity, overhead, gpu)


class Footprints:
    """The footprints of one model, each worked out once. The planner tries dozens of capacities for one plan."""

    def __init__(self, profile: ModelProfile, overhead: int | None) -> None:
        self._profile = profile
        self._overhead = overhead
        self._of_weights: dict[tuple[Slice | None, bool], tuple[ModelProfile, Footprint]] = {}
        self._whole: dict[tuple[Slice | None, bool, ShardCapacity, int], Footprint] = {}

    def is_for(self, profile: ModelProfile, overhead: int | None) -> bool:
        return profile is self._profile and overhead == self._overhead

    def get(self, rank_slice: Slice | None, gpu: bool, capacity: ShardCapacity, draft_bytes: int = 0) -> Footprint:
        """`draft_bytes` are a draft model's, which the last shard holds or, in a group, its first rank."""
        key = rank_slice, gpu, capacity, 0 if rank_slice and rank_slice.heads.start else draft_bytes
        if found := self._whole.get(key):
            return found
        if (rank_slice, gpu) not in self._of_weights:
            part = self._profile.sliced(rank_slice) if rank_slice else self._profile
            self._of_weights[rank_slice, gpu] = part, _of_weights(part, gpu)
        part, of_weights = self._of_weights[rank_slice, gpu]
        found = self._whole[key] = _with_capacity(of_weights, part, capacity, self._overhead, gpu)
        for table in found.memory.values():
            table[:, -1] += key[-1]
        return found


def _of_weights(profile: ModelProfile, gpu: bool) -> Footprint:
    """Returns the footprint of the weights alone, with no KV cache and no overhead."""
    layers = profile.layers
    weights, bytes_read, experts, experts_read, expert_staging = {}, {}, {}, {}, {}
    tables_in_ram = {}
    for precision in Precision:
        experts_by_layer = [layer.experts[precision] if layer.experts else 0 for layer in layers]
        experts[precision] = _sum_over_ranges(experts_by_layer)
        experts_read[precision] = _sum_over_ranges([layer.expert_work(precision) for layer in layers])
        expert_staging[precision] = max(experts_by_layer)
        bytes_read[precision] = _sum_over_ranges([layer.work(precision) for layer in layers])
        bytes_read[precision][:, -1] += profile.head[precision]
        weights[precision] = _sum_over_ranges([layer.weights[precision] for layer in layers])
        tables_in_ram[precision] = _sum_over_ranges([layer.table_bytes(precision) if gpu else 0 for layer in layers])
        weights[precision] -= tables_in_ram[precision]
        weights[precision][:, -1] += profile.head[precision]
        if gpu:  # the embedding tables stay in host RAM, so a tied LM head is a copy of its own
            weights[precision][0, :] += profile.beside_embedding
        else:
            weights[precision][0, :] += profile.embedding[precision]
            weights[precision][0, -1] -= profile.tied[precision]
    all_reduces = 1 + _sum_over_ranges([layer.sums for layer in layers])  # one more for broadcasting the step
    all_reduces[0, :] += 1
    all_reduces[:, -1] += 2
    return Footprint(
        layer_count=len(layers),
        boundaries=profile.cuts,
        memory=weights,
        weights=weights,
        bytes_read=bytes_read,
        cache_bytes=0,
        overhead=0,
        runtime=0,
        all_reduces=all_reduces,
        experts=experts,
        experts_read=experts_read,
        expert_staging=expert_staging,
        working=0,
        checkpoint=_sum_over_ranges([0] * len(layers)),
        tables_in_ram=tables_in_ram,
    )


def _with_capacity(
    of_weights: Footprint, profile: ModelProfile, capacity: ShardCapacity, overhead: int | None, gpu: bool
) -> Footprint:
    cells = {window: capacity.cells(window) for window in {layer.window for layer in profile.layers}}
    draft_rows = capacity.slots * capacity.draft_tokens + 1 if capacity.draft_tokens else 0
    cache = _sum_over_ranges(
        [
            layer.cache_bytes(capacity.cache_precision) * cells[layer.window]
            + layer.state_bytes * capacity.slots
            + layer.draft_bytes_per_token * draft_rows
            for layer in profile.layers
        ]
    )
    checkpoint = _sum_over_ranges(_checkpoint_bytes(profile, capacity))
    held = cache if gpu else cache + capacity.checkpoints * checkpoint
    runtime = graph_bytes = 0
    working = capacity.step_tokens * profile.working_bytes_per_token
    if overhead is None:
        runtime = GPU_RUNTIME_BYTES if gpu else RUNTIME_BYTES
        mask_copies = 1 if gpu else 2  # a CPU has numpy's copy too
        overhead = runtime + working + mask_copies * _mask_bytes(profile, capacity, gpu)
        if gpu:
            overhead += _widened_cache_bytes(profile, capacity)
        else:
            graph_bytes = _graph_bytes_per_layer(profile, gpu)
    graphs = _sum_over_ranges([graph_bytes] * len(profile.layers))
    output_bytes = _logits_bytes(profile, capacity)
    if not gpu:
        output_bytes += _sampling_bytes(profile, capacity)
    memory = {}
    for precision, weights in of_weights.weights.items():
        # The KV cache is made after the weights are in, so it takes the memory that loading needed.
        memory[precision] = weights + np.maximum(held, profile.staging[precision]) + overhead + graphs
        memory[precision][:, -1] += output_bytes
        if capacity.mtp:
            _add_mtp(memory[precision], profile, capacity, precision, gpu)
    return replace(
        of_weights,
        memory=memory,
        cache_bytes=int(cache[0, -1]),
        overhead=overhead,
        runtime=runtime,
        working=working,
        checkpoint=checkpoint,
    )


def _add_mtp(
    memory: RangeTable, profile: ModelProfile, capacity: ShardCapacity, precision: Precision, gpu: bool
) -> None:
    """The MTP layer follows the last layer, and embeds tokens as the first shard does."""
    if mtp := profile.mtp:
        memory[:, -1] += mtp.weights[precision] + mtp.cache_bytes(capacity.cache_precision) * capacity.cells()
        memory[:, -1] += capacity.step_tokens * profile.link_bytes_per_token  # the hidden states that it starts from
        if not gpu:
            memory[1:, -1] += profile.embedding[precision] - profile.tied[precision]
            memory[:, -1] += mtp_host_bytes(profile, capacity)


def mtp_host_bytes(profile: ModelProfile, capacity: ShardCapacity) -> int:
    """Returns the size of the hidden states and embeddings of a step, as they wait for the MTP layer."""
    return 3 * capacity.step_tokens * profile.link_bytes_per_token


def gpu_host_bytes(profile: ModelProfile, capacity: ShardCapacity, precision: Precision, group_size: int) -> int:
    """Returns the most host RAM that a GPU's worker takes, whichever layers it is given.

    A pod's request cannot grow without a restart, and after a loss any worker may become the first or the last.
    """
    # A step's activations arrive, are decoded, are staged, are read from the device and are encoded, while the next
    # step arrives and the last one leaves.
    copies = 8
    if group_size > 1:  # a group adds partial sums
        copies += 2 + group_size
    step = copies * capacity.step_tokens * profile.link_bytes_per_token + _mask_bytes(profile, capacity, gpu=True)
    if capacity.mtp:
        step += mtp_host_bytes(profile, capacity)
    graphs = len(profile.layers) * _graph_bytes_per_layer(profile, gpu=True)
    return GPU_WORKER_HOST_BYTES + profile.embedding[precision] + step + graphs + _sampling_bytes(profile, capacity)


def _graph_bytes_per_layer(profile: ModelProfile, gpu: bool) -> int:
    return sparse_graph_bytes(1, gpu) if profile.sparse_bytes_per_page else 0


def _checkpoint_bytes(profile: ModelProfile, capacity: ShardCapacity) -> list[int]:
    """Returns each layer's part of a checkpoint: its recurrent state, or its window."""
    cells = {window: capacity.checkpoint_cells(window) for window in {layer.window for layer in profile.layers}}
    return [
        layer.cache_bytes(capacity.cache_precision) * cells[layer.window] + layer.state_bytes
        for layer in profile.layers
    ]


def _sum_over_ranges(per_layer: list[int]) -> RangeTable:
    cumulative = np.array([0, *accumulate(per_layer)], dtype=np.int64)
    table: RangeTable = cumulative - cumulative[:, None]
    return table


def _mask_bytes(profile: ModelProfile, capacity: ShardCapacity, gpu: bool) -> int:
    """Returns the size of one step's attention masks, in float16. There is one for each size of sliding window."""
    if profile.sparse_bytes_per_page:  # with the scores, and the entries that are gathered for them
        return capacity.step_tokens * pages_for(capacity.max_seq_len) * profile.sparse_bytes_per_page
    cells = {window: capacity.cells(window) for window in {layer.window for layer in profile.layers}}
    if gpu and None in cells:
        # Paged attention covers one request, padded to a bucket. Vulkan and older cards cover the whole KV cache, and
        # labels do not always tell which kind a card is.
        cells[None] = max(cells[None], capacity.max_seq_len * 5 // 4)
    return F16.size(capacity.step_tokens * sum(cells.values()))


def _widened_cache_bytes(profile: ModelProfile, capacity: ShardCapacity) -> int:
    """For a prefill, a GPU copies one layer's quantized keys and values to float16."""
    if profile.sparse_bytes_per_page:  # it gathers only what it picks
        return 0
    sizes = (
        layer.cache_bytes_per_token * capacity.cells(layer.window)
        for layer in profile.layers
        if layer.cache_bytes(capacity.cache_precision) < layer.cache_bytes_per_token
    )
    return max(sizes, default=0)


def _logits_bytes(profile: ModelProfile, capacity: ShardCapacity) -> int:
    return 4 * capacity.head_rows * profile.vocab_size


def _sampling_bytes(profile: ModelProfile, capacity: ShardCapacity) -> int:
    """The sampler works on a copy of the logits, so that the device is free meanwhile."""
    return _logits_bytes(profile, capacity) + _SAMPLING_BYTES_PER_ID * profile.vocab_size
