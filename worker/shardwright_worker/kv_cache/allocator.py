"""Allocating the KV cache to requests, a page at a time, and a slot to each where layers need one."""

import threading
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import whole_spans
from shardwright.protocol.frames import NO_ROOM, PAGE_TOKENS, LinkError, pages_for


class CacheFullError(Exception):
    """The KV cache has no free page or slot for a request.

    A gateway counts pages and never asks for too many, but another gateway's requests may hold some.
    """


@dataclass(eq=False)
class Page:
    """A block of the KV cache, for PAGE_TOKENS tokens. Block tables share the object, so all of them see it move."""

    index: int  # where it is now


@dataclass(eq=False)
class BlockTable:
    """One request's part of the KV cache."""

    length: int = 0
    max_length: int = 0  # the longest that it has been
    slot: int = 0  # its sliding-window cache and its recurrent state, while it has pages
    pages: list[Page] = field(default_factory=list)
    fault: int = 0  # why it can take no more tokens
    cached_cells: tuple[tuple[int, int], NDArray[np.int32]] | None = None  # see PageAllocator.cells

    def indices(self) -> list[int]:
        return [page.index for page in self.pages]


@dataclass(frozen=True)
class PagedEntry:
    """A batch entry: one request's tokens in a step, with the block table that says where they go."""

    table: BlockTable
    position: int
    tokens: int


class PageAllocator:
    """The bookkeeping of which pages and slots are in use. It knows no tensors, and all sessions share it."""

    def __init__(self, tokens: int, slots: int | None = None) -> None:
        self.slots = slots
        self._used_slots = set[int]()
        self.total = pages_for(tokens)
        self._pages = [Page(index) for index in range(self.total)]
        self._ref_counts = np.zeros(self.total, np.int32)
        self._active_counts = np.zeros(self.total, np.int32)  # the references from tables that are not merely kept
        self._kept: dict[BlockTable, None] = {}  # for prefix caching, the oldest first
        self._compactions = 0
        self._lock = threading.RLock()

    @property
    def used_pages(self) -> int:
        """The number of pages that are in use or kept."""
        return int(np.count_nonzero(self._ref_counts))

    @property
    def active_pages(self) -> int:
        """The number of pages that are in use, and not merely kept."""
        return int(np.count_nonzero(self._active_counts))

    def cells(self, table: BlockTable) -> NDArray[np.int32]:
        """Return the cell of each position. Every step asks, so this is cached until a page is added or moved."""
        version = len(table.pages), self._compactions
        if not table.cached_cells or table.cached_cells[0] != version:
            starts = np.array(table.indices(), np.int32) * PAGE_TOKENS
            cells = np.add.outer(starts, np.arange(PAGE_TOKENS, dtype=np.int32))
            table.cached_cells = version, cells.reshape(-1)
        return table.cached_cells[1]

    def allocate(self, table: BlockTable, position: int, tokens: int) -> PagedEntry:
        """Allocate pages for a request's next tokens. Whatever the table held from `position` on is forgotten."""
        with self._lock:
            if table.fault:
                raise CacheFullError
            if position > table.length:
                raise LinkError(f"a step at position {position} does not follow the {table.length} tokens cached")
            if position < table.length and self._ref_counts[table.indices()[position // PAGE_TOKENS :]].max() > 1:
                raise LinkError(f"a step at position {position} would overwrite a shared page")
            self._set_kept(table, kept=False)
            wanted = pages_for(position + tokens) - len(table.pages)
            if wanted > 0:
                self._evict_until_free(wanted, needs_slot=not table.pages)
                free = np.flatnonzero(self._ref_counts == 0)[:wanted]
                if self.slots and not table.pages:
                    table.slot = next(slot for slot in range(self.slots) if slot not in self._used_slots)
                    self._used_slots.add(table.slot)
                self._append_pages(table, [self._pages[index] for index in free])
        table.length = position + tokens
        table.max_length = max(table.max_length, table.length)
        return PagedEntry(table, position, tokens)

    def share(self, table: BlockTable, source: BlockTable, pages: int) -> None:
        """Begin a table with the first pages of another."""
        if self.slots or table.pages:
            raise LinkError("only a new request can share pages, and not in layers with slots")
        with self._lock:
            if source.fault or source.length < pages * PAGE_TOKENS:
                raise CacheFullError
            self._append_pages(table, source.pages[:pages])
        table.length = table.max_length = pages * PAGE_TOKENS

    def keep(self, table: BlockTable) -> None:
        """Keep a finished request's pages for a later one with the same prefix, unless they are needed first."""
        with self._lock:
            self._set_kept(table, kept=True)
            table.cached_cells = None

    def release(self, table: BlockTable) -> None:
        with self._lock:
            self._set_kept(table, kept=False)
            if table.pages:
                self._used_slots.discard(table.slot)
                self._ref_counts[table.indices()] -= 1
                self._active_counts[table.indices()] -= 1
            table.pages = []
            table.length = 0
            table.max_length = 0
            table.cached_cells = None

    def compact(self, table: BlockTable) -> list[tuple[int, int]]:
        """Move its pages down among the active ones. Returns the pairs whose contents must change places, in order."""
        swaps = []
        with self._lock:
            limit = whole_spans(self.active_pages * PAGE_TOKENS) // PAGE_TOKENS
            for page in (page for page in table.pages if page.index >= limit):
                other = self._pages[int(self._active_counts.argmin())]
                swaps.append((page.index, other.index))
                for counts in (self._ref_counts, self._active_counts):
                    counts[[page.index, other.index]] = counts[[other.index, page.index]]
                page.index, other.index = other.index, page.index
                self._pages[page.index] = page
                self._pages[other.index] = other
            if swaps:
                self._compactions += 1
        return swaps

    def _evict_until_free(self, pages: int, needs_slot: bool) -> None:
        """What another gateway only keeps must not stop a request. It hears of the loss if it tries to use it."""
        while self.total - self.used_pages < pages or (needs_slot and len(self._used_slots) == self.slots):
            if not self._kept:
                raise CacheFullError
            evicted = next(iter(self._kept))
            self.release(evicted)
            evicted.fault = NO_ROOM

    def _append_pages(self, table: BlockTable, pages: list[Page]) -> None:
        indices = [page.index for page in pages]
        self._ref_counts[indices] += 1
        self._active_counts[indices] += 1
        table.pages += pages

    def _set_kept(self, table: BlockTable, kept: bool) -> None:
        if kept and table not in self._kept:
            self._kept[table] = None
            self._active_counts[table.indices()] -= 1
        elif not kept and table in self._kept:
            del self._kept[table]
            self._active_counts[table.indices()] += 1
