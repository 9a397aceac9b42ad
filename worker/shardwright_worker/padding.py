"""Laying a step's tokens out as the rows of a graph, padded so that a few shapes serve all steps.

Building a graph takes longer than a GPU takes to decode a token, and CUDA replays only a graph that it has run before.
"""

from dataclasses import dataclass
from typing import NamedTuple

from shardwright_worker.cache import Seat

CHUNK_TOKENS = 64  # flash attention works on tiles of at most this many queries
_EXACT_UP_TO = 8  # for so few rows, each one more slows a GPU's products down
_BESIDE_CHUNKS = 16


class Layout(NamedTuple):
    """A graph's rows: some that stand alone, and then chunks of equal width, each of one request's tokens."""

    singles: int
    chunks: int = 0
    width: int = 0

    @property
    def rows(self) -> int:
        return self.singles + self.chunks * self.width


@dataclass(frozen=True)
class Batch:
    """Seats, with the row at which each begins. The rows between them are padding."""

    seats: list[Seat]
    layout: Layout
    starts: list[int]

    def rows_of_tokens(self) -> list[int]:
        return [row for seat, start in self.placed() for row in range(start, start + seat.tokens)]

    def placed(self) -> "zip[tuple[Seat, int]]":
        return zip(self.seats, self.starts, strict=True)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def bucket(count: int) -> int:
    """Itself if it is small, and otherwise the next of 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384..."""
    if count <= _EXACT_UP_TO:
        return count
    return round_up(count, min(1 << (count - 1).bit_length() - 2, CHUNK_TOKENS))


def in_order(seats: list[Seat], rows: int | None = None) -> Batch:
    """One after another, with any padding at the end."""
    starts, end = [], 0
    for seat in seats:
        starts.append(end)
        end += seat.tokens
    return Batch(seats, Layout(rows or end), starts)


def in_chunks(seats: list[Seat], most_rows: int, exact: bool) -> Batch:
    """Seats of one token first. It may have more than `most_rows`, unless there is only one seat.

    `exact` is for one seat, or for seats of one token each, and leaves out all padding.
    """
    singles, longest = sum(seat.tokens == 1 for seat in seats), max(seat.tokens for seat in seats)
    if longest == 1:
        return in_order(seats, singles if exact else max(min(bucket(singles), most_rows), singles))
    if exact:
        return Batch(seats, Layout(0, 1, longest), [0])
    if singles:  # what comes together here varies the most, so its shapes are the coarsest
        singles, width = round_up(singles, _BESIDE_CHUNKS), _EXACT_UP_TO if longest <= _EXACT_UP_TO else CHUNK_TOKENS
    else:
        width = min(bucket(longest), CHUNK_TOKENS, most_rows)
    starts, next_single, chunks = [], 0, 0
    for seat in seats:
        if seat.tokens == 1:
            starts.append(next_single)
            next_single += 1
        else:
            starts.append(singles + chunks * width)
            chunks += -(-seat.tokens // width)
    padded = Layout(singles, chunks if chunks <= 2 else round_up(chunks, 2), width)
    return Batch(seats, padded if padded.rows <= most_rows else Layout(singles, chunks, width), starts)
