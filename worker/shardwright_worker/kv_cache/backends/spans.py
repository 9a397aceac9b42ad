"""For GPUs on which ggml has no paged attention: all tokens look at one span of the cache, each through its mask."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import SPAN_CELLS, whole_spans
from shardwright.model.blueprint import Attention
from shardwright.model.storage import F16, I64
from shardwright_worker.ggml import Graph, InputArrays, InputShapes, InputTensors, Tensor
from shardwright_worker.kv_cache.allocator import PagedEntry
from shardwright_worker.kv_cache.backends.base import HIDDEN, SEEN, AttentionBackend, Cells, write_cells
from shardwright_worker.kv_cache.padding import PaddedBatch, RowLayout, bucket, in_order
from shardwright_worker.layers.attention import CacheAccess


class Spans(AttentionBackend):
    reads_others_cells = True

    def __init__(self, cells: Cells, exact: bool) -> None:
        self._cells, self.pads = cells, not exact

    @property
    def input_bytes(self) -> int:
        capacity = self._cells.capacity
        return capacity.step_tokens * sum(
            I64.size(1) + F16.size(capacity.cells(window)) for window in self._cells.windows
        )

    def arrange(self, seats: list[PagedEntry]) -> PaddedBatch:
        tokens = sum(seat.tokens for seat in seats)
        return in_order(seats, min(bucket(tokens), self._cells.capacity.step_tokens) if self.pads else tokens)

    def input_shapes(self, batch: PaddedBatch) -> InputShapes:
        rows, shapes = batch.layout.rows, InputShapes()
        for window in self._cells.windows:
            span = whole_spans(1 + max(int(self._cells.of(seat, window).max()) for seat in batch.seats))
            shapes["written", window], shapes["mask", window] = (I64, (rows,)), (F16, (span, rows))
        return shapes

    def bind(self, g: Graph, layout: RowLayout, inputs: InputTensors) -> CacheAccess:
        return _Access(g, inputs)

    def fill(self, batch: PaddedBatch, inputs: InputArrays) -> None:
        for window in self._cells.windows:
            written, mask, end = inputs["written", window], inputs["mask", window], 0
            for seat, start in batch.placed():
                cells, end = self._cells.of(seat, window), start + seat.tokens
                written[start:end] = cells[-seat.tokens :]
                _fill_mask(mask[start:end], cells, window or len(cells))
            written[end:], mask[end:], mask[end:, 0] = self._cells.spare(window), HIDDEN, SEEN


def _fill_mask(mask: NDArray[np.uint16], cells: NDArray[np.int32], window: int) -> None:
    first = len(cells) - len(mask)
    mask[0] = HIDDEN
    mask[0, cells[: first + 1]] = SEEN
    for row in range(1, len(mask)):
        mask[row] = mask[row - 1]
        mask[row, cells[first + row]] = SEEN
        if first + row >= window:
            mask[row, cells[first + row - window]] = HIDDEN


@dataclass(frozen=True)
class _Access:
    g: Graph
    inputs: InputTensors

    def remember(self, a: Attention, cache: list[Tensor], keys: Tensor, values: Tensor) -> None:
        write_cells(self.g, cache, keys, values, self.inputs["written", a.window])

    def attend(self, a: Attention, cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor:
        g, mask = self.g, self.inputs["mask", a.window]
        shape, steps = (a.head_dim, SPAN_CELLS, a.key_heads), (a.key_width, a.head_dim)
        keys, values = (g.as_long_as(mask, g.view(cached, shape, steps, kind=F16)) for cached in cache)
        return g.attention(g.permute(queries, 0, 2, 1), keys, values, mask, a.scale, sinks)
