"""Allocating the KV cache to requests, a page at a time, and a slot to each where layers need one.

Each gateway counts pages as if it had the cache to itself, so it is here that several take turns. The oldest request
wins: a prompt starts only if it fits beside all that run and all older ones that wait, and an answer that needs another
page takes it from the youngest. But a short prompt may pass a long one that has to wait for older requests anyway.
"""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import whole_spans
from shardwright.protocol.frames import MUST_WAIT, NO_ROOM, PAGE_TOKENS, CopySlot, LinkError, is_short, pages_for
from shardwright.protocol.kv_pages import PageName
from shardwright_worker.kv_cache.page_names import NamedPages, Page

_CLAIM_SECONDS = 5  # a gateway asks again several times a second, for as long as its request waits


class CacheFullError(Exception):
    """The KV cache has no free page or slot for a request.

    A gateway counts pages and never asks for too many, but another gateway's requests may hold some.
    """


@dataclass(eq=False)
class BlockTable:
    """One request's part of the KV cache."""

    length: int = 0
    max_length: int = 0  # the longest that it has been
    min_position: int = 0  # a checkpoint has only one window, so a request cannot go back beyond its own
    slot: int = 0  # its sliding-window cache and its recurrent state, if `has_slot`
    has_slot: bool = False
    to_restore: "BlockTable | None" = None  # the checkpoint that it begins with, until its slot has been copied
    pages: list[Page] = field(default_factory=list)
    names: list[PageName] = field(default_factory=list)  # of the pages that have been sealed
    fault: int = 0  # why it can take no more tokens
    arrived_at: int = field(default_factory=time.time_ns)  # at its gateway, if that says so
    reserved_pages: int = 0  # how many it is sure to get in all. They are only counted until a step needs them
    cached_cells: tuple[tuple[int, int], NDArray[np.int32]] | None = None  # see PageAllocator.cells

    def indices(self) -> list[int]:
        return [page.index for page in self.pages]


@dataclass(frozen=True)
class PagedEntry:
    """A batch entry: one request's tokens in a step, with the block table that says where they go."""

    table: BlockTable
    position: int
    tokens: int
    drafts: int = 0  # see BatchEntry
    following: tuple[int, ...] = ()  # the token after each of its own, as far as it is known

    @property
    def settled_before(self) -> int:
        """How many of the request's tokens come before both the entry and all drafts."""
        return self.position - max(self.drafts - self.tokens, 0)

    def split(self, tokens: int) -> tuple["PagedEntry", "PagedEntry"]:
        """Return an entry of its first tokens, and one of the rest."""
        rest = self.tokens - tokens
        return (
            PagedEntry(self.table, self.position, tokens, max(self.drafts - rest, 0), self.following[:tokens]),
            PagedEntry(self.table, self.position + tokens, rest, self.drafts, self.following[tokens:]),
        )


class _Claim(NamedTuple):
    """A refused request's place in the queue for pages."""

    pages: int
    expires_at: float


class PageAllocator:
    """The bookkeeping of which pages and slots are in use. It knows no tensors, and all sessions share it."""

    def __init__(self, tokens: int, slots: int | None = None, checkpoints: int = 0) -> None:
        self.slots = slots
        self._device_slots = range(slots or 0)
        self._ram_slots = range(slots, slots + checkpoints) if slots else range(0)
        self._used_slots = set[int]()
        self.total = pages_for(tokens)
        self._pages = [Page(index) for index in range(self.total)]
        self._ref_counts = np.zeros(self.total, np.int32)
        self._active_counts = np.zeros(self.total, np.int32)  # the references from tables that are not merely kept
        self._named = NamedPages(self.total)
        self._kept: dict[BlockTable, None] = {}  # for prefix caching, the oldest first
        self._running = set[BlockTable]()
        self._claims: dict[int, _Claim] = {}  # by the request's time of arrival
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

    def reserve(self, table: BlockTable, tokens: int) -> None:
        """Promise a request the pages for its whole prompt, or else give it the fault MUST_WAIT."""
        with self._lock:
            now = time.monotonic()
            self._claims = {
                arrived_at: claim
                for arrived_at, claim in self._claims.items()
                if claim.expires_at > now and arrived_at != table.arrived_at
            }
            self._set_kept(table, kept=False)
            missing = max(pages_for(tokens) - len(table.pages), 0)
            older = self._claims_ahead(table.arrived_at, missing)
            ahead = len(self._running) + len(older)
            has_slot = not self.slots or ahead < self.slots
            # Without a spare page for each request ahead, the new one would be preempted at once.
            if has_slot and missing + sum(older) + ahead <= self._unpromised_pages():
                table.reserved_pages = pages_for(tokens)
                self._running.add(table)
            else:
                table.fault = MUST_WAIT
                only_its_own = int(np.count_nonzero(self._active_counts[table.indices()] == 1))
                self._claims[table.arrived_at] = _Claim(missing + only_its_own, now + _CLAIM_SECONDS)
                self._set_kept(table, kept=bool(table.pages))  # or two that wait could each block the other

    def allocate(self, table: BlockTable, position: int, tokens: int) -> PagedEntry:
        """Allocate pages for a request's next tokens. Whatever the table held from `position` on is forgotten.

        This may take the pages of younger requests, so none of those may be in a step that is under way.
        """
        with self._lock:
            if table.fault:
                raise CacheFullError
            if position > table.length:
                raise LinkError(f"a step at position {position} does not follow the {table.length} tokens cached")
            if position < table.min_position or table.slot in self._ram_slots:
                raise LinkError(f"a step at position {position} would overwrite a checkpoint")
            if position < table.length:
                self._prepare_overwrite(table.pages[position // PAGE_TOKENS :])
            self._set_kept(table, kept=False)
            wanted = pages_for(position + tokens) - len(table.pages)
            if wanted > 0:
                self._preempt_until_free(table, min(wanted, pages_for(position + tokens) - table.reserved_pages))
                self._evict_until_free(wanted)
                if self.slots and not table.has_slot:
                    self._take_slot(table, self._device_slots)
                self._append_pages(table, self._take_free_pages(wanted))
            self._running.add(table)
            table.length = position + tokens
            table.max_length = max(table.max_length, table.length)
        return PagedEntry(table, position, tokens)

    def reaching(self, table: BlockTable, position: int) -> BlockTable | None:
        """Return a table with a cell for this position, which may be in a free page that lasts until any is taken."""
        with self._lock:
            if table.fault or position >= (len(table.pages) + 1) * PAGE_TOKENS:
                return None
            if position < len(table.pages) * PAGE_TOKENS:
                return table
            borrowed = self._take_free_pages(1)
            return BlockTable(pages=[*table.pages, *borrowed]) if borrowed else None

    def has_named(self, name: PageName) -> bool:
        return self._named.find(name) is not None

    def name_page(self, page: Page, name: PageName) -> None:
        """Name a page that is full and final. Another of the same name loses it."""
        with self._lock:
            self._named.give(page, name)

    def extend(self, table: BlockTable, tokens: int, names: Sequence[PageName], with_slot: bool) -> list[int]:
        """Give a new request pages for so many tokens that it has not computed. The first pages have these names.

        Returns the numbers of those that were not on the device, which the caller must fill before any other step.
        """
        with self._lock:
            if table.fault:
                raise CacheFullError
            if table.has_slot or table.to_restore or not len(table.pages) * PAGE_TOKENS == table.length < tokens:
                raise LinkError("only a new request can be restored, and beyond the pages that it has")
            self._set_kept(table, kept=False)
            numbers = range(len(table.pages), pages_for(tokens))
            named = zip(numbers, names[numbers.start :], strict=False)
            found = {number: page for number, name in named if (page := self._named.find(name))}
            idle = sum(not self._active_counts[page.index] for page in found.values())
            missing = [number for number in numbers if number not in found]
            self._preempt_until_free(table, min(idle + len(missing), numbers.stop - table.reserved_pages))
            self._append_pages(table, list(found.values()))  # first, so that making room does not take them
            self._evict_until_free(len(missing))
            if self.slots and with_slot:
                self._take_slot(table, self._device_slots)
            taken = self._take_free_pages(len(missing))
            self._append_pages(table, taken)
            by_number = found | dict(zip(missing, taken, strict=True))
            table.pages[numbers.start :] = [by_number[number] for number in numbers]
            self._running.add(table)
            table.length = table.max_length = table.min_position = tokens
        return missing

    def share(self, table: BlockTable, source: BlockTable, pages: int) -> None:
        """Begin a table with the first pages of another. Where layers have slots, that must be a whole checkpoint."""
        with self._lock:
            self._share_pages(table, source, pages)
            if self.slots:
                table.to_restore = source
                if source in self._kept:  # it is in demand, so it goes to the back of the queue for eviction
                    self._kept[source] = self._kept.pop(source)

    def save(self, checkpoint: BlockTable, source: BlockTable, pages: int, in_ram: bool) -> CopySlot | None:
        """Make a checkpoint of a running request. Returns the copy that must be made before any other step runs."""
        with self._lock:
            if self.slots and not source.has_slot:
                raise CacheFullError
            self._share_pages(checkpoint, source, pages)
            if not self.slots:
                return None
            try:
                self._take_slot(checkpoint, self._ram_slots if in_ram else self._device_slots, sparing=source)
            except CacheFullError:
                self.release(checkpoint)
                raise
            return CopySlot(source.slot, checkpoint.slot, checkpoint.length)

    def restore(self, table: BlockTable) -> CopySlot | None:
        """Give a slot to a request that begins with a checkpoint. Returns the copy that must be made, if any."""
        with self._lock:
            checkpoint, table.to_restore = table.to_restore, None
            if not (checkpoint and checkpoint.has_slot and checkpoint.max_length == table.length):
                raise CacheFullError
            self._set_kept(table, kept=False)
            source = checkpoint.slot
            self._take_slot(table, self._device_slots, sparing=checkpoint, unless_last=True)
            return None if table.slot == source else CopySlot(source, table.slot, table.length)

    def trim(self, table: BlockTable, pages: int) -> None:
        """Free all but the first pages of a table that is kept."""
        with self._lock:
            if self.slots:
                raise LinkError("layers with slots cannot be trimmed")
            if table in self._kept:
                self._drop_references(table.pages[pages:])
                del table.pages[pages:]
                table.length = table.max_length = min(table.length, pages * PAGE_TOKENS)

    def keep(self, table: BlockTable) -> None:
        """Keep a finished request's pages for a later one with the same prefix, unless they are needed first."""
        with self._lock:
            self._set_kept(table, kept=True)
            self._stop(table)
            if table.fault == MUST_WAIT:
                table.fault = 0
            table.cached_cells = None

    def release(self, table: BlockTable) -> None:
        with self._lock:
            self._set_kept(table, kept=False)
            self._stop(table)
            if table.has_slot:
                self._used_slots.discard(table.slot)
            if table.pages:
                self._drop_references(table.pages)
                self._active_counts[table.indices()] -= 1
            table.pages = []
            table.names = []
            table.length = table.max_length = table.min_position = table.slot = 0
            table.has_slot = False
            table.to_restore = None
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
                self._named.swap(page.index, other.index)
                page.index, other.index = other.index, page.index
                self._pages[page.index] = page
                self._pages[other.index] = other
            if swaps:
                self._compactions += 1
        return swaps

    def _share_pages(self, table: BlockTable, source: BlockTable, pages: int) -> None:
        length = pages * PAGE_TOKENS
        if table.pages or not pages:
            raise LinkError("only a new request can share pages, and at least one")
        if source.fault or source.length < length:
            raise CacheFullError
        if self.slots and source.length != length:
            raise LinkError(f"layers with slots cannot share {length} of {source.length} tokens")
        self._append_pages(table, source.pages[:pages])
        table.length = table.max_length = table.min_position = length
        self._set_kept(table, kept=True)  # a request too, until it may start

    def _claims_ahead(self, arrived_at: int, pages: int) -> list[int]:
        """Return the pages of each waiting request that one which needs so many must leave room for."""
        older = sorted((at, claim.pages) for at, claim in self._claims.items() if at < arrived_at)
        long = [(at, claimed) for at, claimed in older if not is_short(claimed, self.total)]
        if long and is_short(pages, self.total) and not self._fits_beside_older(*long[0]):
            older = [claim for claim in older if claim not in long]
        return [claimed for _, claimed in older]

    def _fits_beside_older(self, arrived_at: int, pages: int) -> bool:
        """Return whether a request waits only for younger ones. From then on none may pass it, so it cannot starve."""
        older = [table for table in self._running if table.arrived_at < arrived_at]
        held = len({page for table in older for page in table.pages})
        promised = sum(max(table.reserved_pages - len(table.pages), 0) for table in older)
        return pages + len(older) <= self.total - held - promised

    def _take_slot(
        self, table: BlockTable, slots: range, sparing: BlockTable | None = None, unless_last: bool = False
    ) -> None:
        """Take a free one of these slots, or else that of the oldest table that is kept."""
        if self._used_slots.issuperset(slots):
            holders = [kept for kept in self._kept if kept.has_slot and kept.slot in slots]
            candidates = [kept for kept in holders if kept is not sparing] or (holders if unless_last else [])
            if not candidates:
                raise CacheFullError
            self._evict(candidates[0])
        table.slot = next(slot for slot in slots if slot not in self._used_slots)
        table.has_slot = True
        self._used_slots.add(table.slot)

    def _stop(self, table: BlockTable) -> None:
        self._running.discard(table)
        table.reserved_pages = 0

    def _unpromised_pages(self) -> int:
        """Count the pages that are free or merely kept, and that no prompt has reserved."""
        promised = sum(max(table.reserved_pages - len(table.pages), 0) for table in self._running)
        return self.total - self.active_pages - promised

    def _preempt_until_free(self, table: BlockTable, pages: int) -> None:
        """A preempted request's gateway hears of it at that request's next step."""
        while pages > 0 and pages > self._unpromised_pages():
            youngest = max(self._running, key=lambda other: other.arrived_at, default=table)
            if youngest.arrived_at <= table.arrived_at:
                raise CacheFullError
            self.release(youngest)
            youngest.fault = NO_ROOM

    def _evict_until_free(self, pages: int) -> None:
        """What another gateway only keeps must not stop a request. It hears of the loss if it tries to use it."""
        while self.total - self.used_pages < pages:
            idle = [kept for kept in self._kept if kept.pages and not self._active_counts[kept.pages[-1].index]]
            # A restored request may have taken the last page of a table, and others of the same names as the rest.
            idle = idle or [kept for kept in self._kept if not self._active_counts[kept.indices()].all()]
            if not idle:
                raise CacheFullError
            # A conversation's last checkpoint goes before its earlier ones, which alone would free nothing.
            self._evict(next((kept for kept in idle if self._ref_counts[kept.pages[-1].index] == 1), idle[0]))

    def _evict(self, table: BlockTable) -> None:
        self.release(table)
        table.fault = NO_ROOM

    def _prepare_overwrite(self, pages: list[Page]) -> None:
        """A gateway never goes back into a page that it has shared, but it cannot know who has restored one."""
        if any(self._ref_counts[page.index] > 1 for page in pages):
            raise CacheFullError
        for page in pages:
            self._named.forget(page)

    def _take_free_pages(self, count: int) -> list[Page]:
        free = np.flatnonzero(self._ref_counts == 0)
        pages = [self._pages[index] for index in self._named.first_to_reuse(free, count)]
        for page in pages:
            self._named.forget(page)
        return pages

    def _drop_references(self, pages: list[Page]) -> None:
        self._ref_counts[[page.index for page in pages]] -= 1
        self._named.mark_freed(pages)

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
