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


class RowGroup(NamedTuple):
    """Rows that are attended by one node, in chunks that each belong to one request."""

    start: int
    chunks: int
    chunk_size: int

    @property
    def rows(self) -> int:
        return self.chunks * self.chunk_size

    def entries(self, batch: "PaddedBatch") -> list[tuple[PagedEntry, int]]:
        """Return its entries, each with its first chunk."""
        rows = range(self.start, self.start + self.rows)
        return [(entry, (row - self.start) // self.chunk_size) for entry, row in batch.with_rows() if row in rows]


class RowLayout(NamedTuple):
    """A graph's rows: some that stand alone, and then chunks of equal size, each of one request's tokens."""

    singles: int
    chunks: int = 0
    chunk_size: int = 0
    long_singles: int = 0  # how many of the singles, which come first, have far longer contexts than the rest

    @property
    def rows(self) -> int:
        return self.singles + self.chunks * self.chunk_size

    def groups(self) -> list[RowGroup]:
        groups = (
            RowGroup(0, self.long_singles, 1),
            RowGroup(self.long_singles, self.singles - self.long_singles, 1),
            RowGroup(self.singles, self.chunks, self.chunk_size),
        )
        return [group for group in groups if group.chunks]


@dataclass(frozen=True)
class PaddedBatch:
    """A batch's entries, with the row at which each begins. The rows between them are padding."""

    entries: list[PagedEntry]
    layout: RowLayout
    starts: list[int]

    def rows_of_tokens(self) -> list[int]:
        return [row for entry, start in self.with_rows() for row in range(start, start + entry.tokens)]

    def with_rows(self) -> "zip[tuple[PagedEntry, int]]":
        return zip(self.entries, self.starts, strict=True)


def round_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def bucket(count: int) -> int:
    """Return a small count as it is, and round others up to 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 320, 384..."""
    if count <= _EXACT_UP_TO:
        return count
    next_power_of_two = 1 << (count - 1).bit_length()
    return round_up(count, min(next_power_of_two // 4, CHUNK_TOKENS))


def in_order(entries: list[PagedEntry], rows: int | None = None) -> PaddedBatch:
    """Lay entries out one after another, with any padding at the end."""
    starts = []
    end = 0
    for entry in entries:
        starts.append(end)
        end += entry.tokens
    return PaddedBatch(entries, RowLayout(rows or end), starts)


def in_chunks(entries: list[PagedEntry], max_rows: int, exact: bool) -> PaddedBatch:
    """Lay out the entries of one token first, and then the others in chunks.

    The batch may have more than `max_rows`, unless there is only one entry.
    `exact` is for one entry, or for entries of one token each, and leaves out all padding.
    """
    single_entries = [entry for entry in entries if entry.tokens == 1]
    longest = max(entry.tokens for entry in entries)
    singles = len(single_entries)
    if exact and longest > 1:
        return PaddedBatch(entries, RowLayout(0, 1, longest), [0])
    if longest == 1:
        chunk_size = 0
        if not exact:
            singles = max(min(bucket(singles), max_rows), singles)
    elif singles:  # what comes together here varies the most, so its shapes are the coarsest
        singles = round_up(singles, _BESIDE_CHUNKS)
        chunk_size = _EXACT_UP_TO if longest <= _EXACT_UP_TO else CHUNK_TOKENS
    else:
        chunk_size = min(bucket(longest), CHUNK_TOKENS, max_rows)
    long_singles = _count_long(single_entries, singles)
    if long_singles:
        single_entries.sort(key=lambda entry: -entry.position)
    starts = {entry.table: row for row, entry in enumerate(single_entries)}
    chunks = 0
    for entry in entries:
        if entry.tokens > 1:
            starts[entry.table] = singles + chunks * chunk_size
            chunks += round_up(entry.tokens, chunk_size) // chunk_size
    layout = RowLayout(singles, chunks if chunks <= 2 else round_up(chunks, 2), chunk_size, long_singles)
    if layout.rows > max_rows:
        layout = layout._replace(chunks=chunks)
    return PaddedBatch(entries, layout, [starts[entry.table] for entry in entries])


def _count_long(entries: list[PagedEntry], rows: int) -> int:
    """Return how many single rows are best attended apart, if any.

    A GPU shares out its processors by the padded length of the lists, and only then skips the padding. So one long
    context among fifteen short ones would get a sixteenth of the card.
    """
    if rows == 1 or not entries or max(entry.position for entry in entries) < _LONG_FROM:
        return 0
    lengths = [*sorted((entry.position for entry in entries), reverse=True), 0]
    counts = [count for count in range(1, min(len(entries), rows - 1) + 1) if count == bucket(count)]
    saved, count = max(((rows - count) * (lengths[0] - lengths[count]), count) for count in counts)
    return count if saved > rows * lengths[0] // 3 else 0
