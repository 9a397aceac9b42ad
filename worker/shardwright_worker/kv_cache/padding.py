"""Laying a step's tokens out as the rows of a graph, padded so that a few shapes serve all steps.

Building a graph takes longer than a GPU takes to decode a token, and CUDA replays only a graph that it has run before.
"""

from dataclasses import dataclass
from typing import NamedTuple

from shardwright_worker.kv_cache.allocator import PagedEntry

CHUNK_TOKENS = 64  # flash attention works on tiles of at most this many queries
_EXACT_UP_TO = 8  # for so few rows, each one more slows a GPU's products down
_BESIDE_CHUNKS = 16
_LONG_FROM = 8192  # tokens of context; below this, more layouts would cost more than they save


class RowLayout(NamedTuple):
    """A graph's rows: some that stand alone, and then chunks of equal width, each of one request's tokens."""

    singles: int
    chunks: int = 0
    width: int = 0
    long: int = 0  # how many of the singles, which come first, have far longer contexts than the rest

    @property
    def rows(self) -> int:
        return self.singles + self.chunks * self.width


@dataclass(frozen=True)
class PaddedBatch:
    """Seats, with the row at which each begins. The rows between them are padding."""

    seats: list[PagedEntry]
    layout: RowLayout
    starts: list[int]

    def rows_of_tokens(self) -> list[int]:
        return [row for seat, start in self.placed() for row in range(start, start + seat.tokens)]

    def placed(self) -> "zip[tuple[PagedEntry, int]]":
        return zip(self.seats, self.starts, strict=True)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def bucket(count: int) -> int:
    """Itself if it is small, and otherwise the next of 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384..."""
    if count <= _EXACT_UP_TO:
        return count
    return round_up(count, min(1 << (count - 1).bit_length() - 2, CHUNK_TOKENS))


def in_order(seats: list[PagedEntry], rows: int | None = None) -> PaddedBatch:
    """One after another, with any padding at the end."""
    starts, end = [], 0
    for seat in seats:
        starts.append(end)
        end += seat.tokens
    return PaddedBatch(seats, RowLayout(rows or end), starts)


def in_chunks(seats: list[PagedEntry], most_rows: int, exact: bool) -> PaddedBatch:
    """Seats of one token first. It may have more than `most_rows`, unless there is only one seat.

    `exact` is for one seat, or for seats of one token each, and leaves out all padding.
    """
    single_seats, longest = [seat for seat in seats if seat.tokens == 1], max(seat.tokens for seat in seats)
    singles = len(single_seats)
    if exact and longest > 1:
        return PaddedBatch(seats, RowLayout(0, 1, longest), [0])
    if longest == 1:
        singles, width = singles if exact else max(min(bucket(singles), most_rows), singles), 0
    elif singles:  # what comes together here varies the most, so its shapes are the coarsest
        singles, width = round_up(singles, _BESIDE_CHUNKS), _EXACT_UP_TO if longest <= _EXACT_UP_TO else CHUNK_TOKENS
    else:
        width = min(bucket(longest), CHUNK_TOKENS, most_rows)
    if long := _count_long(single_seats, singles):
        single_seats.sort(key=lambda seat: -seat.position)
    starts, chunks = {seat.lease: row for row, seat in enumerate(single_seats)}, 0
    for seat in seats:
        if seat.tokens > 1:
            starts[seat.lease] = singles + chunks * width
            chunks += -(-seat.tokens // width)
    layout = RowLayout(singles, chunks if chunks <= 2 else round_up(chunks, 2), width, long)
    if layout.rows > most_rows:
        layout = layout._replace(chunks=chunks)
    return PaddedBatch(seats, layout, [starts[seat.lease] for seat in seats])


def _count_long(seats: list[PagedEntry], rows: int) -> int:
    """How many single rows are best attended apart, if any.

    CUDA shares out its processors by the padded length of the lists, and only then skips the padding. So one long
    context among fifteen short ones would get a sixteenth of the card.
    """
    if rows == 1 or not seats or max(seat.position for seat in seats) < _LONG_FROM:
        return 0
    lengths = [*sorted((seat.position for seat in seats), reverse=True), 0]
    counts = [count for count in range(1, min(len(seats), rows - 1) + 1) if count == bucket(count)]
    saved, count = max(((rows - count) * (lengths[0] - lengths[count]), count) for count in counts)
    return count if saved > rows * lengths[0] // 3 else 0
