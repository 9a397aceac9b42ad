"""Paged attention, by ggml's flash attention over lists of cells.

Each single token, and each chunk of a request's tokens, has a list of that request's own cells. So pages may lie
anywhere and never move. Lists are as long as the longest; the kernels stop where the mask hides the rest of one.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwright.model.blueprint import Attention
from shardwright.model.room import whole_spans
from shardwright.model.storage import F16, I32, I64
from shardwright_worker.attention_backends.base import HIDDEN, SEEN, AttentionBackend, Cells, Window, write_cells
from shardwright_worker.cache import Seat
from shardwright_worker.ggml import Graph, InputArrays, InputShapes, InputTensors, Tensor
from shardwright_worker.layers.attention import CacheAccess
from shardwright_worker.padding import CHUNK_TOKENS, Batch, Layout, in_chunks, round_up

_SINGLES, _CHUNKS = "singles", "chunks"


class CellLists(AttentionBackend):
    def __init__(self, cells: Cells, exact: bool) -> None:
        self._cells, self._exact, self.pads = cells, exact, not exact

    @property
    def input_bytes(self) -> int:
        rows, total = self._cells.room.step_tokens, 0
        for window in self._cells.windows:
            longest = max(self._cells.room.max_seq_len, rows)
            length = whole_spans(min(window + rows, longest) + CHUNK_TOKENS if window else longest + CHUNK_TOKENS)
            total += I64.size(rows) + F16.size(rows * length) + I32.size(-(-rows // CHUNK_TOKENS) * length)
        return total

    def arrange(self, seats: list[Seat]) -> Batch:
        return in_chunks(seats, self._cells.room.step_tokens, self._exact)

    def input_shapes(self, batch: Batch) -> InputShapes:
        layout, shapes = batch.layout, InputShapes()
        for window in self._cells.windows:
            shapes["written", window] = I64, (layout.rows,)
            for group, count, width in _groups(layout):
                seats = (seat for seat, start in batch.placed() if (start < layout.singles) == (group == _SINGLES))
                length = whole_spans(max(_listed(seat, width, window) for seat in seats))
                shapes[group, "cells", window] = I32, (length, count)
                shapes[group, "mask", window] = F16, (length, width, 1, count)
        return shapes

    def bind(self, g: Graph, layout: Layout, inputs: InputTensors) -> CacheAccess:
        return _Access(g, self._cells, layout, inputs)

    def fill(self, batch: Batch, inputs: InputArrays) -> None:
        layout = batch.layout
        for window in self._cells.windows:
            written, spare = inputs["written", window], self._cells.spare(window)
            written[:] = spare
            used = {_SINGLES: 0, _CHUNKS: 0}
            for seat, start in batch.placed():
                cells = self._cells.of(seat, window)
                written[start : start + seat.tokens] = cells[-seat.tokens :]
                group, width = (_SINGLES, 1) if start < layout.singles else (_CHUNKS, layout.width)
                lists, masks = inputs[group, "cells", window], inputs[group, "mask", window]
                before = len(cells) - seat.tokens
                for at in range(before, len(cells), width):
                    first = max(at + 1 - window, 0) if window else 0
                    _fill_one(lists[used[group]], masks[used[group], 0], cells[first : at + width], at - first, window)
                    used[group] += 1
            for group, count, _ in _groups(layout):
                if used[group] < count:  # padding attends to the spare cell alone
                    inputs[group, "cells", window][used[group] :] = spare
                    masks = inputs[group, "mask", window][used[group] :]
                    masks[...], masks[..., 0] = HIDDEN, SEEN


def _groups(layout: Layout) -> list[tuple[str, int, int]]:
    """Each with how many lists it has, and how many rows share one."""
    both = (_SINGLES, layout.singles, 1), (_CHUNKS, layout.chunks, layout.width)
    return [group for group in both if group[1]]


def _listed(seat: Seat, width: int, window: Window) -> int:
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
    layout: Layout
    inputs: InputTensors

    def remember(self, a: Attention, cache: list[Tensor], keys: Tensor, values: Tensor) -> None:
        write_cells(self.g, cache, keys, values, self.inputs["written", a.window])

    def attend(self, a: Attention, cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor:
        g, shape = self.g, (a.head_dim, self.cells.spare(a.window) + 1, a.key_heads)
        keys, values = (g.view(cached, shape, (a.key_width, a.head_dim), kind=F16) for cached in cache)
        results, row = [], 0
        for group, count, width in _groups(self.layout):
            steps = a.query_width, a.head_dim, a.query_width * width
            own = g.view(queries, (a.head_dim, width, a.heads, count), steps, row * a.query_width)
            mask, cells = (self.inputs[group, name, a.window] for name in ("mask", "cells"))
            attended = g.attention(own, keys, values, mask, a.scale, sinks, cells)
            results.append(g.reshape(attended, a.head_dim, a.heads, count * width))
            row += count * width
        return results[0] if len(results) == 1 else g.join(results[0], results[1], axis=2)
