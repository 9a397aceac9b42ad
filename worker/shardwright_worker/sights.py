"""The two ways for a step's tokens to find their own keys and values in the cache."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.model.blueprint import Attention
from shardwright.model.room import Room, whole_spans
from shardwright.model.storage import F16, I32, I64
from shardwright.wire import PAGE_TOKENS
from shardwright_worker.cache import Pages, Seat
from shardwright_worker.ggml import Graph, Kernels, Tensor
from shardwright_worker.layers.attention import Sight

Window = int | None
Values = list[NDArray[Any]]
_SEAT_NUMBERS = 5
_SMALLEST_TABLE = 1024


class Tables:
    """For our CPU kernels: one table lists each request's pages."""

    widest: tuple[int, ...] = (_SMALLEST_TABLE,)

    def __init__(self, kernels: Kernels, room: Room) -> None:
        self._kernels, self._room = kernels, room

    def build(self, g: Graph, tokens: int, spans: tuple[int, ...]) -> tuple[list[Tensor], Sight]:
        table = g.input(I32, spans[0])
        return [table], _Tabled(g, self._kernels, self._room, tokens, table)

    def fill(self, seats: list[Seat]) -> tuple[tuple[int, ...], Values]:
        numbers, pages, row = [len(seats)], list[int](), 0
        for seat in seats:
            numbers += row, seat.tokens, seat.position, seat.lease.slot, 1 + _SEAT_NUMBERS * len(seats) + len(pages)
            pages += seat.lease.indices()
            row += seat.tokens
        table = np.array(numbers + pages, np.int32)
        return (max(1 << len(table).bit_length(), _SMALLEST_TABLE),), [table]


@dataclass(frozen=True)
class _Tabled:
    g: Graph
    kernels: Kernels
    room: Room
    tokens: int
    table: Tensor

    def remember(self, a: Attention, cache: list[Tensor], keys: Tensor, values: Tensor) -> None:
        self.kernels.remember(self.g, a, self.room.ring(a.window), self.table, keys, values, *cache)

    def attend(self, a: Attention, cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor:
        inputs = [queries, *cache, *filter(None, [sinks])]
        return self.kernels.attend(self.g, a, self.room.ring(a.window), self.tokens, self.table, *inputs)


class Masks:
    """For ggml's flash attention: all tokens look at one span of the cache, each through its row of a mask."""

    def __init__(self, pages: Pages, room: Room, windows: list[Window]) -> None:
        self._pages, self._room, self._windows = pages, room, windows
        self.widest = tuple(map(room.cells, windows))

    def build(self, g: Graph, tokens: int, spans: tuple[int, ...]) -> tuple[list[Tensor], Sight]:
        views = {
            window: (span, g.input(I64, tokens), g.input(F16, span, tokens))
            for window, span in zip(self._windows, spans, strict=True)
        }
        return [tensor for _, *tensors in views.values() for tensor in tensors], _Masked(g, views)

    def fill(self, seats: list[Seat]) -> tuple[tuple[int, ...], Values]:
        spans, values = [], Values()
        for window in self._windows:
            if ring := self._room.ring(window):
                span = whole_spans(max(self._pages.slots_reach, *(seat.lease.slot + 1 for seat in seats)) * ring)
            else:
                span = whole_spans((max(max(seat.lease.indices()) for seat in seats) + 1) * PAGE_TOKENS)
            mask, written = np.full((sum(seat.tokens for seat in seats), span), -np.inf, np.float16), list[int]()
            for seat in seats:
                cells = self.cells(seat, window)
                _unmask(mask[len(written) : len(written) + seat.tokens], cells, window or len(cells))
                written += cells[-seat.tokens :].tolist()
            spans.append(span)
            values += [np.array(written, np.int64), mask]
        return tuple(spans), values

    def cells(self, seat: Seat, window: Window) -> NDArray[np.int64]:
        """Those of its latest positions in order, which end with the step's own."""
        lease, ring = seat.lease, self._room.ring(window)
        return (
            lease.slot * ring + np.arange(max(lease.length - ring, 0), lease.length) % ring if ring else lease.cells()
        )


@dataclass(frozen=True)
class _Masked:
    g: Graph
    views: dict[Window, tuple[int, Tensor, Tensor]]  # the span, the cells that the step writes, and the mask

    def remember(self, a: Attention, cache: list[Tensor], keys: Tensor, values: Tensor) -> None:
        for cached, new in zip(cache, (keys, values), strict=True):
            self.g.set_rows(cached, new, self.views[a.window][1])

    def attend(self, a: Attention, cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor:
        g, (span, _, mask) = self.g, self.views[a.window]
        shape, steps = (a.head_dim, span, a.key_heads), (a.key_width, a.head_dim)
        keys, values = (g.view(cached, shape, steps, kind=F16) for cached in cache)
        return g.attention(g.permute(queries, 0, 2, 1), keys, values, mask, a.scale, sinks)


def _unmask(mask: NDArray[np.float16], cells: NDArray[np.int64], window: int) -> None:
    first = len(cells) - len(mask)
    mask[0, cells[max(first + 1 - window, 0) : first + 1]] = 0
    for row in range(1, len(mask)):
        mask[row] = mask[row - 1]
        mask[row, cells[first + row]] = 0
        if first + row >= window:
            mask[row, cells[first + row - window]] = -np.inf
