"""For our CPU kernels: one table lists each request's pages, and no row is padding."""

from dataclasses import dataclass

from shardwright.api.capacity import ShardCapacity
from shardwright.model.blueprint import Attention
from shardwright.model.storage import I32
from shardwright.protocol.frames import pages_for
from shardwright_worker.ggml import Graph, InputArrays, InputShapes, InputTensors, Kernels, Tensor
from shardwright_worker.kv_cache.allocator import PagedEntry
from shardwright_worker.kv_cache.backends.base import AttentionBackend
from shardwright_worker.kv_cache.padding import PaddedBatch, RowLayout, in_order, round_up
from shardwright_worker.layers.attention import CacheAccess

_SEAT_NUMBERS = 5
_TABLE_UNIT = 1024


class PageTables(AttentionBackend):
    pads = False

    def __init__(self, kernels: Kernels, capacity: ShardCapacity) -> None:
        self._kernels, self._capacity = kernels, capacity

    @property
    def input_bytes(self) -> int:
        numbers = self._capacity.head_rows * (_SEAT_NUMBERS + pages_for(self._capacity.max_seq_len))
        return I32.size(round_up(1 + numbers, _TABLE_UNIT))

    def arrange(self, seats: list[PagedEntry]) -> PaddedBatch:
        return in_order(seats)

    def input_shapes(self, batch: PaddedBatch) -> InputShapes:
        numbers = sum(_SEAT_NUMBERS + len(seat.lease.pages) for seat in batch.seats)
        return {"table": (I32, (round_up(1 + numbers, _TABLE_UNIT),))}

    def bind(self, g: Graph, layout: RowLayout, inputs: InputTensors) -> CacheAccess:
        return _Access(g, self._kernels, self._capacity, layout.rows, inputs["table"])

    def fill(self, batch: PaddedBatch, inputs: InputArrays) -> None:
        numbers, pages = [len(batch.seats)], list[int]()
        for seat, row in batch.placed():
            pages_at = 1 + _SEAT_NUMBERS * len(batch.seats) + len(pages)
            numbers += row, seat.tokens, seat.position, seat.lease.slot, pages_at
            pages += seat.lease.indices()
        inputs["table"][: len(numbers) + len(pages)] = numbers + pages


@dataclass(frozen=True)
class _Access:
    g: Graph
    kernels: Kernels
    capacity: ShardCapacity
    tokens: int
    table: Tensor

    def remember(self, a: Attention, cache: list[Tensor], keys: Tensor, values: Tensor) -> None:
        self.kernels.remember(self.g, a, self.capacity.sliding_window_cells(a.window), self.table, keys, values, *cache)

    def attend(self, a: Attention, cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor:
        inputs = [queries, *cache, *filter(None, [sinks])]
        return self.kernels.attend(
            self.g, a, self.capacity.sliding_window_cells(a.window), self.tokens, self.table, *inputs
        )
