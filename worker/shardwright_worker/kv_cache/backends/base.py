"""What every attention back end offers, and what the two that use ggml's flash attention share."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity
from shardwright_worker.ggml import Graph, InputArrays, InputShapes, InputTensors, Tensor
from shardwright_worker.kv_cache.allocator import PageAllocator, PagedEntry
from shardwright_worker.kv_cache.padding import PaddedBatch, RowLayout
from shardwright_worker.layers.attention import CacheAccess

Window = int | None
# A mask is filled as integers, which numpy does many times faster than float16.
SEEN, HIDDEN = np.array([0, -np.inf], np.float16).view(np.uint16)


class AttentionBackend(ABC):
    pads = True  # whether its graphs have rows that are no token
    reads_others_cells = False  # through a mask: pages must then lie together, and NaN can spread

    @property
    @abstractmethod
    def input_bytes(self) -> int:
        """Enough for the inputs of any one seat."""

    @abstractmethod
    def arrange(self, seats: list[PagedEntry]) -> PaddedBatch: ...

    @abstractmethod
    def input_shapes(self, batch: PaddedBatch) -> InputShapes:
        """For one layout they differ only in length, so that a graph outlives the growth of its requests."""

    @abstractmethod
    def bind(self, g: Graph, layout: RowLayout, inputs: InputTensors) -> CacheAccess: ...

    @abstractmethod
    def fill(self, batch: PaddedBatch, inputs: InputArrays) -> None: ...


@dataclass(frozen=True)
class Cells:
    """Where tokens are in the KV caches of the layers with each window."""

    pages: PageAllocator
    capacity: ShardCapacity
    windows: list[Window]

    def of(self, seat: PagedEntry, window: Window) -> NDArray[np.int32]:
        """Those that any of the seat's tokens attends to, in order. They end with the seat's own."""
        end = seat.position + seat.tokens
        first = max(seat.position + 1 - window, 0) if window else 0
        if ring := self.capacity.sliding_window_cells(window):
            return seat.lease.slot * ring + np.arange(first, end, dtype=np.int32) % ring
        return self.pages.cells(seat.lease)[first:end]

    def spare(self, window: Window) -> int:
        """One more than is ever lent, which padding writes to."""
        return self.capacity.cells(window)


def write_cells(g: Graph, cache: list[Tensor], keys: Tensor, values: Tensor, cells: Tensor) -> None:
    """Keys go first: directly after RoPE, GPUs fuse the two."""
    for cached, new in zip(cache, (keys, values), strict=True):
        g.set_rows(cached, new, cells)
