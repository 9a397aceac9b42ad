"""Paged attention, by ggml's flash attention over lists of cells.

Each single token, and each chunk of a request's tokens, has a list of that request's own cells. So pages may lie
anywhere and never move. A group's lists are as long as its longest, and kernels stop where a mask hides the rest.
"""

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import whole_spans
from shardwright.model.blueprint import Attention
from shardwright.model.storage import F16, I32, I64
from shardwright_worker.ggml import Graph, InputArrays, InputShapes, InputTensors, Tensor
from shardwright_worker.kv_cache.allocator import PagedEntry
from shardwright_worker.kv_cache.backends.base import HIDDEN, SEEN, AttentionBackend, Cells, Window, write_cells
from shardwright_worker.kv_cache.padding import CHUNK_TOKENS, PaddedBatch, RowLayout, in_chunks, round_up
from shardwright_worker.layers.attention import CacheAccess


class _Group(NamedTuple):
    """Rows that are attended by one node."""

    start: int
    lists: int
    width: int  # the rows that share a list

    def placed(self, batch: PaddedBatch) -> list[tuple[PagedEntry, int]]:
        """Its seats, each with its first list."""
        rows = range(self.start, self.start + self.lists * self.width)
        return [(seat, (row - self.start) // self.width) for seat, row in batch.placed() if row in rows]


class CellLists(AttentionBackend):
    def __init__(self, cells: Cells, exact: bool) -> None:
        self._cells, self._exact, self.pads = cells, exact, not exact

    @property
    def input_bytes(self) -> int:
        rows, total = self._cells.capacity.step_tokens, 0
        for window in self._cells.windows:
            longest = max(self._cells.capacity.max_seq_len, rows)
            length = whole_spans(min(window + rows, longest) + CHUNK_TOKENS if window else longest + CHUNK_TOKENS)
            total += I64.size(rows) + F16.size(rows * length) + I32.size(-(-rows // CHUNK_TOKENS) * length)
        return total

    def arrange(self, seats: list[PagedEntry]) -> PaddedBatch:
        return in_chunks(seats, self._cells.capacity.step_tokens, self._exact)

    def input_shapes(self, batch: PaddedBatch) -> InputShapes:
        layout, shapes = batch.layout, InputShapes()
        for window in self._cells.windows:
            shapes["written", window] = I64, (layout.rows,)
            for group in _groups(layout):
                length = whole_spans(
                    max((_listed(seat, group.width, window) for seat, _ in group.placed(batch)), default=1)
                )
                shapes["cells", group.start, window] = I32, (length, group.lists)
                shapes["mask", group.start, window] = F16, (length, group.width, 1, group.lists)
        return shapes

    def bind(self, g: Graph, layout: RowLayout, inputs: InputTensors) -> CacheAccess:
        return _Access(g, self._cells, layout, inputs)

    def fill(self, batch: PaddedBatch, inputs: InputArrays) -> None:
        for window in self._cells.windows:
            written, spare = inputs["written", window], self._cells.spare(window)
            written[:] = spare
            for group in _groups(batch.layout):
                lists, masks, used = inputs["cells", group.start, window], inputs["mask", group.start, window], 0
                for seat, first_list in group.placed(batch):
                    cells, row = self._cells.of(seat, window), group.start + first_list * group.width
                    written[row : row + seat.tokens] = cells[-seat.tokens :]
                    for number, at in enumerate(range(len(cells) - seat.tokens, len(cells), group.width), first_list):
                        first = max(at + 1 - window, 0) if window else 0
                        _fill_one(lists[number], masks[number, 0], cells[first : at + group.width], at - first, window)
                        used += 1
                if used < group.lists:  # padding attends to the spare cell alone
                    lists[used:], masks[used:], masks[used:, ..., 0] = spare, HIDDEN, SEEN


def _groups(layout: RowLayout) -> list[_Group]:
    singles, chunks, width, long = layout
    groups = _Group(0, long, 1), _Group(long, singles - long, 1), _Group(singles, chunks, width)
    return [group for group in groups if group.lists]


def _listed(seat: PagedEntry, width: int, window: Window) -> int:
    """The length of its last list, which is its longest."""
    end = seat.position + round_up(seat.tokens, width)
    return min(end, window + width - 1) if window else end


def _fill_one(
    listed: NDArray[np.int32], mask: NDArray[np.uint16], cells: NDArray[np.int32], before: int, window: Window
) -> None:
    """`before` of the cells precede the first row's own."""
    listed[: len(cells)] = cells
    listed[len(cells) :] = cells[0]  # kernels read some hidden cells, and another request's might hold NaN
    mask[:, : before + 1] = SEEN
    mask[:, before + 1 :] = HIDDEN
    if (width := len(mask)) > 1:
        mask[:, before : before + width][np.tri(width, dtype=bool)] = SEEN
        if window and before + width > window:
            mask[:, :width][np.tri(width, k=before - window, dtype=bool)] = HIDDEN


@dataclass(frozen=True)
class _Access:
    g: Graph
    cells: Cells
    layout: RowLayout
    inputs: InputTensors

    def remember(self, a: Attention, cache: list[Tensor], keys: Tensor, values: Tensor) -> None:
        write_cells(self.g, cache, keys, values, self.inputs["written", a.window])

    def attend(self, a: Attention, cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor:
        g, shape = self.g, (a.head_dim, self.cells.spare(a.window) + 1, a.key_heads)
        keys, values = (g.view(cached, shape, (a.key_width, a.head_dim), kind=F16) for cached in cache)
        results = []
        for start, lists, width in _groups(self.layout):
            steps = a.query_width, a.head_dim, a.query_width * width
            own = g.view(queries, (a.head_dim, width, a.heads, lists), steps, start * a.query_width)
            mask, cells = (self.inputs[name, start, a.window] for name in ("mask", "cells"))
            attended = g.attention(own, keys, values, mask, a.scale, sinks, cells)
            results.append(g.reshape(attended, a.head_dim, a.heads, lists * width))
        return reduce(partial(g.join, axis=2), results)
