"""Lending the attention cache to requests, a page at a time, and a slot to each where layers need one."""

import threading
from bisect import bisect, insort
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwright.wire import PAGE_TOKENS, pages_for


class CacheFullError(Exception):
    """A gateway counts pages and never asks for too many, but another gateway's session may hold some."""


@dataclass
class Lease:
    """One request's part of the cache."""

    length: int = 0
    slot: int = 0  # its ring and its recurrent state, while it has pages
    pages: list[int] = field(default_factory=list)

    def cells(self) -> NDArray[np.int64]:
        """Where each of its positions is."""
        cells = np.array(self.pages, np.int64)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
        return cells.ravel()[: self.length]


class Pages:
    def __init__(self, tokens: int, slots: int | None = None) -> None:
        self._slots, self._taken = slots, set[int]()
        self.total = pages_for(tokens)
        self._free = list(range(self.total))
        self._lock = threading.Lock()

    @property
    def lent(self) -> int:
        return self.total - len(self._free)

    @property
    def slots_reach(self) -> int:
        """One more than the highest slot that is lent."""
        with self._lock:
            return max(self._taken, default=0) + 1

    def grow(self, lease: Lease, tokens: int) -> None:
        wanted = pages_for(lease.length + tokens) - len(lease.pages)
        with self._lock:
            if wanted > len(self._free):
                raise CacheFullError
            if self._slots and not lease.pages:
                if len(self._taken) == self._slots:
                    raise CacheFullError
                lease.slot = next(slot for slot in range(self._slots) if slot not in self._taken)
                self._taken.add(lease.slot)
            for _ in range(wanted):
                # Low pages keep the span small. Rising ones keep the order of sums, and so the answer, the same.
                index = bisect(self._free, lease.pages[-1]) if lease.pages else 0
                lease.pages.append(self._free.pop(index % len(self._free)))
        lease.length += tokens

    def release(self, lease: Lease) -> None:
        with self._lock:
            if lease.pages:
                self._taken.discard(lease.slot)
            while lease.pages:
                insort(self._free, lease.pages.pop())
        lease.length = 0
