"""Lending the attention cache to requests, a page at a time, and a slot to each where layers need one."""

import threading
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import whole_spans
from shardwright.protocol.frames import NO_ROOM, PAGE_TOKENS, LinkError, pages_for


class CacheFullError(Exception):
    """A gateway counts pages and never asks for too many, but another gateway's requests may hold some."""


@dataclass(eq=False)
class Page:
    index: int  # where it is now


@dataclass(eq=False)
class BlockTable:
    """One request's part of the cache."""

    length: int = 0
    reach: int = 0  # the longest that it has been
    slot: int = 0  # its ring and its recurrent state, while it has pages
    pages: list[Page] = field(default_factory=list)
    fault: int = 0  # why it can take no more tokens
    known_cells: tuple[tuple[int, int], NDArray[np.int32]] | None = None  # see Pages.cells

    def indices(self) -> list[int]:
        return [page.index for page in self.pages]


@dataclass(frozen=True)
class PagedEntry:
    """A request's tokens in a step."""

    lease: BlockTable
    position: int
    tokens: int


class PageAllocator:
    def __init__(self, tokens: int, slots: int | None = None) -> None:
        self.slots, self._taken = slots, set[int]()
        self.total = pages_for(tokens)
        self._pages = [Page(index) for index in range(self.total)]
        self._holders = np.zeros(self.total, np.int32)
        self._workers = np.zeros(self.total, np.int32)  # the holders that do not rest
        self._resting: dict[BlockTable, None] = {}  # the longest at rest first
        self._moves = 0
        self._lock = threading.RLock()

    @property
    def lent(self) -> int:
        return int(np.count_nonzero(self._holders))

    def cells(self, lease: BlockTable) -> NDArray[np.int32]:
        """Where each position of its pages is. Every step asks, so it is kept until it gains a page or any moves."""
        now = len(lease.pages), self._moves
        if not lease.known_cells or lease.known_cells[0] != now:
            starts = np.array(lease.indices(), np.int32) * PAGE_TOKENS
            cells = np.add.outer(starts, np.arange(PAGE_TOKENS, dtype=np.int32))
            lease.known_cells = now, cells.reshape(-1)
        return lease.known_cells[1]

    def seat(self, lease: BlockTable, position: int, tokens: int) -> PagedEntry:
        """Whatever the lease held from `position` on is forgotten."""
        with self._lock:
            if lease.fault:
                raise CacheFullError
            if position > lease.length:
                raise LinkError(f"a step at position {position} does not follow the {lease.length} tokens cached")
            if position < lease.length and self._holders[lease.indices()[position // PAGE_TOKENS :]].max() > 1:
                raise LinkError(f"a step at position {position} would overwrite a shared page")
            self._rest(lease, False)
            if (wanted := pages_for(position + tokens) - len(lease.pages)) > 0:
                self._make_room(wanted, slot=not lease.pages)
                free = np.flatnonzero(self._holders == 0)[:wanted]
                if self.slots and not lease.pages:
                    lease.slot = next(slot for slot in range(self.slots) if slot not in self._taken)
                    self._taken.add(lease.slot)
                self._hold(lease, [self._pages[index] for index in free])
        lease.length = position + tokens
        lease.reach = max(lease.reach, lease.length)
        return PagedEntry(lease, position, tokens)

    def share(self, lease: BlockTable, source: BlockTable, pages: int) -> None:
        """Begin a lease with the first pages of another."""
        if self.slots or lease.pages:
            raise LinkError("only a new request can share pages, and not in layers with slots")
        with self._lock:
            if source.fault or source.length < pages * PAGE_TOKENS:
                raise CacheFullError
            self._hold(lease, source.pages[:pages])
        lease.length = lease.reach = pages * PAGE_TOKENS

    def keep(self, lease: BlockTable) -> None:
        """For a later request that begins the same."""
        with self._lock:
            self._rest(lease, True)
            lease.known_cells = None

    def release(self, lease: BlockTable) -> None:
        with self._lock:
            self._rest(lease, False)
            if lease.pages:
                self._taken.discard(lease.slot)
                self._holders[lease.indices()] -= 1
                self._workers[lease.indices()] -= 1
            lease.pages, lease.length, lease.reach, lease.known_cells = [], 0, 0, None

    def gather(self, lease: BlockTable) -> list[tuple[int, int]]:
        """Bring its pages down among those at work. Returns the pairs whose contents must change places, in order."""
        swaps = []
        with self._lock:
            limit = whole_spans(int(np.count_nonzero(self._workers)) * PAGE_TOKENS) // PAGE_TOKENS
            for page in (page for page in lease.pages if page.index >= limit):
                other = self._pages[int(self._workers.argmin())]
                swaps.append((page.index, other.index))
                for counts in (self._holders, self._workers):
                    counts[[page.index, other.index]] = counts[[other.index, page.index]]
                page.index, other.index = other.index, page.index
                self._pages[page.index], self._pages[other.index] = page, other
            self._moves += bool(swaps)
        return swaps

    def _make_room(self, pages: int, slot: bool) -> None:
        """What another gateway only keeps must not stop a request. It hears of the loss if it tries to use it."""
        while self.total - self.lent < pages or (slot and len(self._taken) == self.slots):
            if not self._resting:
                raise CacheFullError
            self.release(evicted := next(iter(self._resting)))
            evicted.fault = NO_ROOM

    def _hold(self, lease: BlockTable, pages: list[Page]) -> None:
        indices = [page.index for page in pages]
        self._holders[indices] += 1
        self._workers[indices] += 1
        lease.pages += pages

    def _rest(self, lease: BlockTable, resting: bool) -> None:
        if (lease in self._resting) != resting:
            if resting:
                self._resting[lease] = None
            else:
                del self._resting[lease]
            self._workers[lease.indices()] += -1 if resting else 1
