"""The names of the pages on a device.

A page that is final has a name, and keeps it when it is freed. Until it is used again, any session can restore it.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.kv_pages import PageName


@dataclass(eq=False)
class Page:
    """A block of the KV cache, for PAGE_TOKENS tokens. Block tables share the object, so all of them see it move."""

    index: int  # where it is now
    name: PageName | None = None


class NamedPages:
    """Which page has which name, and the order in which free pages lose theirs. Its owner holds the lock."""

    def __init__(self, pages: int) -> None:
        self._by_name: dict[PageName, Page] = {}
        self._freed_at = np.zeros(pages, np.int64)  # by index; 0 if unnamed
        self._freed_so_far = 0

    def find(self, name: PageName) -> Page | None:
        return self._by_name.get(name)

    def give(self, page: Page, name: PageName) -> None:
        """Name a page. Another of the same name loses it."""
        self.forget(page)
        if twin := self.find(name):
            self.forget(twin)
        page.name = name
        self._by_name[name] = page

    def forget(self, page: Page) -> None:
        if page.name:
            del self._by_name[page.name]
            page.name = None
            self._freed_at[page.index] = 0

    def mark_freed(self, pages: list[Page]) -> None:
        """A conversation's last pages count as freed first, since they are useless without the earlier ones."""
        named = [page.index for page in reversed(pages) if page.name]
        self._freed_at[named] = self._freed_so_far + 1 + np.arange(len(named))
        self._freed_so_far += len(named)

    def first_to_reuse(self, free: NDArray[np.intp], count: int) -> NDArray[np.intp]:
        """Of these indices, choose those without a name first, and then those that were freed longest ago."""
        return np.sort(free[np.argsort(self._freed_at[free], kind="stable")[:count]])

    def swap(self, one: int, other: int) -> None:
        """Follow two pages that change places."""
        self._freed_at[[one, other]] = self._freed_at[[other, one]]
