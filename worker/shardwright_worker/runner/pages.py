"""Sealing a request's pages into the KV store, and restoring a request from it."""

from collections.abc import Iterator
from dataclasses import replace

from shardwright.protocol.frames import NO_ROOM, PAGE_TOKENS, LinkError
from shardwright.protocol.kv_pages import (
    NO_PARENT,
    Locate,
    Located,
    NamedPrefix,
    PageName,
    RankPages,
    Restore,
    Seal,
    SnapshotKind,
)
from shardwright_worker.kv_cache.allocator import BlockTable, CacheFullError
from shardwright_worker.kv_cache.transfer import DevicePlace
from shardwright_worker.kv_store.pieces import LayerPart, PagePlace
from shardwright_worker.kv_store.store import KvStore
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.tensor_parallel.communicator import Communicator


class PageKeeper:
    """The way between a model runner's KV cache and its worker's KV store.

    In a tensor-parallel group no page is named on the device, since any rank may restart and lose its part.
    """

    def __init__(self, runner: ModelRunner, store: KvStore, communicator: Communicator | None = None) -> None:
        self._runner = runner
        self._store = store
        self._communicator = communicator
        self._transfer = runner.transfer
        self._paged = [part for part in runner.transfer.parts if part.window is None]
        self._optional = runner.transfer.optional_parts
        self._in_slots = [part for part in runner.transfer.parts if part.window is not None]

    def locate(self, question: Locate) -> Located:
        """This takes no turn on the device, so it is answered while steps run."""
        parts = self._transfer.parts
        if question.fetch_seconds:
            self._store.fetch(question.prefix, parts, self._runner.pages.has_named, question.fetch_seconds)
        return self._store.locate(question.prefix, parts, self._runner.pages.has_named, question.ask_peers)

    def copied_tokens(self, name: PageName) -> int:
        return self._store.copied_tokens(name, self._transfer.parts)

    def seal(self, table: BlockTable, seal: Seal) -> None:
        """On rank 0. A request that has failed or was preempted has nothing to seal."""
        if table.fault:  # a refusal need not wait its turn
            return
        with self._runner.on_device(self._communicator):
            first = seal.numbers.start
            if table.fault or table.length < seal.tokens:
                return
            if first > len(table.names) or seal.parent != (table.names[first - 1] if first else NO_PARENT):
                raise LinkError("a Seal does not follow the pages that were sealed before")
            table.names[first:] = seal.names
            if not self._runner.slice:
                for number in range(first, seal.tokens // PAGE_TOKENS):
                    self._runner.pages.name_page(table.pages[number], table.names[number])
            whole = replace(seal, parent=NO_PARENT, names=tuple(table.names))
            if seal.tokens < table.min_position:  # its slot was filled only with what a later position needs
                whole = replace(whole, snapshot=SnapshotKind.NONE)
            order = RankPages(whole, table.slot, table.max_length, first, tuple(table.indices()))
            self._tell_ranks(order)
            self._save(order, whole)

    def restore(self, table: BlockTable, restore: Restore) -> None:
        """On rank 0. If any piece is missing or damaged, the request gets the fault NO_ROOM."""
        if table.fault or (restore.pages_only and self._runner.slice):  # without names, nobody would find them
            return
        pages, prefix = self._runner.pages, restore.prefix
        full_pages = prefix.names[: prefix.tokens // PAGE_TOKENS]
        with self._runner.on_device(self._communicator):
            try:
                first = len(table.pages)
                missing = pages.extend(table, prefix.tokens, full_pages, with_slot=not restore.pages_only)
                order = RankPages(restore, table.slot, table.max_length, first, tuple(table.indices()))
                self._tell_ranks(order)
                is_whole = self._fill(order, restore, missing)
                is_whole &= self._have_ranks_restored()
            except CacheFullError:
                is_whole = False
            if not is_whole:
                pages.release(table)
                table.fault = NO_ROOM
            elif not self._runner.slice:
                for number in missing:
                    if number < len(full_pages):
                        pages.name_page(table.pages[number], full_pages[number])

    def follow(self, order: RankPages, communicator: Communicator) -> None:
        """On any other rank, do what rank 0 does."""
        request = order.order
        count = len(request.names if isinstance(request, Seal) else request.prefix.names)
        is_within = len(order.pages) >= count and max(order.pages) < self._runner.pages.total
        if not is_within or order.slot >= self._runner.capacity.slots:
            raise LinkError("a RankPages frame does not suit this shard's KV cache")
        with self._runner.on_device(communicator):
            if isinstance(request, Seal):
                self._save(order, request)
                return
            is_whole = self._fill(order, request, list(range(order.first_page, count)))
        communicator.send(0, Located((request.prefix.tokens,) if is_whole else ()))

    def _tell_ranks(self, order: RankPages) -> None:
        if communicator := self._communicator:
            for rank in communicator.links:
                self._runner.wait_for_ranks(communicator.send, rank, order)

    def _have_ranks_restored(self) -> bool:
        if not (communicator := self._communicator):
            return True
        answers = [self._runner.wait_for_ranks(communicator.receive, rank) for rank in communicator.links]
        return all(isinstance(answer, Located) and answer.positions for answer in answers)

    def _save(self, order: RankPages, seal: Seal) -> None:
        prefix = NamedPrefix(seal.names, seal.tokens)
        last = len(prefix.names) - 1
        for number in range(order.first_page, last + 1):
            # After a page that the store had no room for, reading more would only take time. But a last page that is
            # not full has no name on the device, where the others may still be.
            follows = not number or not self._store.lacking(prefix.parent(number), self._paged)
            if follows or (number == last and seal.tokens % PAGE_TOKENS):
                parts = self._store.lacking(prefix.names[number], [*self._paged, *self._optional])
                self._put(order, prefix, number, parts)
        if seal.snapshot is SnapshotKind.NONE:
            return
        lacking = {
            number: self._store.lacking(prefix.names[number], parts) for number, parts in self._slot_pages(prefix)
        }
        is_intact = self._transfer.can_snapshot(seal.tokens, order.max_length)
        if not any(lacking.values()) or (is_intact and self._runner.settle(order.slot, seal.tokens)):
            for number, parts in lacking.items():
                if number < last:
                    self._put(order, prefix, number, parts)
            self._put(order, prefix, last, lacking.get(last, []), seal.snapshot)

    def _put(
        self,
        order: RankPages,
        prefix: NamedPrefix,
        number: int,
        parts: list[LayerPart],
        snapshot: SnapshotKind = SnapshotKind.NONE,
    ) -> None:
        place = _place(order, prefix, number)
        page = PagePlace(prefix.names[number], prefix.parent(number), number, number * PAGE_TOKENS + place.cells)
        self._store.put(page, [self._transfer.read(part, place) for part in parts], snapshot)

    def _fill(self, order: RankPages, restore: Restore, missing: list[int]) -> bool:
        """Write these pages and the slot from the store, and return whether it had them all."""
        prefix = restore.prefix
        wanted = [(number, self._paged) for number in missing]
        if not restore.pages_only:
            wanted += self._slot_pages(prefix)
        if not all(self._write(order, prefix, number, part) for number, parts in wanted for part in parts):
            return False
        for number in missing:
            for part in self._optional:
                if not self._write(order, prefix, number, part):
                    self._transfer.clear(part, _place(order, prefix, number))
        return True

    def _write(self, order: RankPages, prefix: NamedPrefix, number: int, part: LayerPart) -> bool:
        pieces = self._store.read(prefix.names[number], part)
        if pieces is None:
            return False
        try:
            self._transfer.write(part, _place(order, prefix, number), pieces)
        except ValueError:
            return False
        return True

    def _slot_pages(self, prefix: NamedPrefix) -> Iterator[tuple[int, list[LayerPart]]]:
        """Yield the numbers of the pages that a snapshot has pieces of, in order, each with its parts."""
        needed = {part: part.needed_pages(prefix.tokens) for part in self._in_slots}
        end = len(prefix.names)
        for number in range(min((pages.start for pages in needed.values()), default=end), end):
            yield number, [part for part, pages in needed.items() if number in pages]


def _place(order: RankPages, prefix: NamedPrefix, number: int) -> DevicePlace:
    cells = min(prefix.tokens - number * PAGE_TOKENS, PAGE_TOKENS)
    return DevicePlace(number, order.pages[number], order.slot, cells)
