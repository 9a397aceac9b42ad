"""Lending the attention cache to requests, a page at a time."""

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
    pages: list[int] = field(default_factory=list)

    def cells(self) -> NDArray[np.int64]:
        """Where each of its positions is."""
        cells = np.array(self.pages, np.int64)[:, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)
        return cells.ravel()[: self.length]


class Pages:
    def __init__(self, tokens: int) -> None:
        self.total = pages_for(tokens)
        self._free = list(range(self.total))
        self._lock = threading.Lock()

    @property
    def lent(self) -> int:
        return self.total - len(self._free)

    def grow(self, lease: Lease, tokens: int) -> None:
        wanted = pages_for(lease.length + tokens) - len(lease.pages)
        with self._lock:
            if wanted > len(self._free):
                raise CacheFullError
            for _ in range(wanted):
                # Low pages keep the window small. Rising ones keep the order of sums, and so the answer, the same.
                index = bisect(self._free, lease.pages[-1]) if lease.pages else 0
                lease.pages.append(self._free.pop(index % len(self._free)))
        lease.length += tokens

    def release(self, lease: Lease) -> None:
        with self._lock:
            while lease.pages:
                insort(self._free, lease.pages.pop())
        lease.length = 0
