"""Lending the attention cache to requests, a page at a time."""

import threading
from bisect import bisect, insort
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwright.wire import PAGE_TOKENS, LinkError, pages_for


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
        self._returned = threading.Condition()

    @property
    def lent(self) -> int:
        return self.total - len(self._free)

    def grow(self, lease: Lease, tokens: int, wait_seconds: float = 0) -> None:
        """A gateway never asks for more than there is, but the session before its own may still be closing."""
        wanted = pages_for(lease.length + tokens) - len(lease.pages)
        with self._returned:
            if not self._returned.wait_for(lambda: len(self._free) >= wanted, wait_seconds):
                raise LinkError("the attention cache is full; raise spec.cacheTokens")
            for _ in range(wanted):
                # Low pages keep the window small. Rising ones keep the order of sums, and so the answer, the same.
                index = bisect(self._free, lease.pages[-1]) if lease.pages else 0
                lease.pages.append(self._free.pop(index % len(self._free)))
        lease.length += tokens

    def release(self, lease: Lease) -> None:
        with self._returned:
            while lease.pages:
                insort(self._free, lease.pages.pop())
            self._returned.notify_all()
        lease.length = 0
