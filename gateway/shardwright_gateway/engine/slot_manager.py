"""The block manager of models with sliding-window or recurrent layers, in which each request also has a slot.

A slot holds what those layers keep of a request, and changes with every token. So a new request cannot begin with
just any of another's pages. It either takes over the whole of a request that has ended, or begins with a checkpoint:
a copy of a slot from the end of some page, with the pages up to there.
"""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.frames import PAGE_TOKENS, SaveCheckpoint
from shardwright_gateway.engine.block_manager import BlockManager
from shardwright_gateway.engine.block_table import NO_PREFIX, CachedPrefix, PageReferences, RequestBlocks, common_length
from shardwright_gateway.engine.checkpoint_policy import (
    MIN_GAIN,
    PlannedCheckpoint,
    Purpose,
    Reuse,
    page_start,
    plan_checkpoints,
)
from shardwright_gateway.engine.sequence import Sequence


class SlotManager(BlockManager):
    """The allocator of one replica's pages, slots and checkpoints."""

    def __init__(self, cache_tokens: int, slots: int, step_tokens: int, checkpoints: int | None) -> None:
        """`checkpoints` is how many the workers keep in host RAM, or None if they cannot make any."""
        super().__init__(cache_tokens, can_trim=False)
        self._slots = slots
        self._step_tokens = step_tokens  # also how far a sliding-window cache can go back
        self._ram_slots = checkpoints or 0
        # A burst of requests takes idle slots back, so checkpoints go there only if host RAM has room for few.
        self._borrows_slots = self._ram_slots <= slots
        self._makes_checkpoints = checkpoints is not None and slots + checkpoints > 1
        self._now = 0  # how many requests have started

    def find_prefix(self, prompt: NDArray[np.int32], scope: bytes, can_rewind: bool) -> CachedPrefix:
        """The source may also be a running request whose prefill has yet to reach the end of what the two share."""
        best = NO_PREFIX
        for blocks, length in self._common_lengths(self._cached, prompt[:-1], scope):
            if length > best.length and self._can_continue(blocks, length, can_rewind):
                best = CachedPrefix(blocks, length)
        prefilling = [blocks for blocks in self._running if blocks.sent < len(blocks.tokens)]
        for blocks, length in self._common_lengths(prefilling if self._makes_checkpoints else [], prompt[:-1], scope):
            end = page_start(min(length, len(blocks.tokens) - 1))
            end = max((each.position for each in blocks.planned if 0 <= end - each.position < MIN_GAIN), default=end)
            if blocks.sent < end and end >= best.length + MIN_GAIN:
                best = CachedPrefix(blocks, end)
        return best

    def wait_for(self, prefix: CachedPrefix) -> None:
        source, length = prefix
        if source in self._running:
            if all(planned.position != length for planned in source.planned):
                source.planned = sorted([*source.planned, PlannedCheckpoint(length, Purpose.PARTING)])
        elif source:
            self._mark_used(source)
            self._mark_ancestors_used(source, source.sent)

    def prefix_beside_restore(self, prefix: CachedPrefix) -> CachedPrefix:
        """A checkpoint's slot would be copied for nothing. The workers still find its pages, by their names."""
        return NO_PREFIX

    def plan_checkpoints(self, blocks: RequestBlocks, sequence: Sequence) -> None:
        if not self._makes_checkpoints:
            return
        others = [other for other in self._cached + self._running if other is not blocks]
        partings = (
            length
            for other, length in self._common_lengths(others, blocks.tokens, blocks.scope)
            if length < other.prompt_length  # or else this prompt only continues that one
        )
        blocks.prompt_length = sequence.prompt_length
        last_saved = blocks.parent.sent if blocks.parent else 0
        # Where a request was restored there is no checkpoint yet, and one lets later requests share its pages.
        is_restored = blocks.before_reserving is not None and blocks.before_reserving[0] < blocks.sent
        blocks.planned = plan_checkpoints(
            sequence.prompt_length,
            sequence.message_ends,
            max(partings, default=0),
            blocks.sent - 1 if is_restored else blocks.sent,
            last_saved,
            self._step_tokens,
        )
        self.save_checkpoint(blocks)

    def save_checkpoint(self, blocks: RequestBlocks) -> None:
        if not blocks.planned or blocks.planned[0].position != blocks.sent:
            return
        length, purpose = blocks.planned.pop(0)
        pages = blocks.pages[: length // PAGE_TOKENS]
        checkpoint = RequestBlocks(next(self._request_ids), blocks.scope, blocks.tokens[:length], length, length, pages)
        checkpoint.is_checkpoint = True
        checkpoint.prompt_length = checkpoint.min_position = length
        checkpoint.parent = blocks.parent
        expected = 0 if purpose is Purpose.FALLBACK else length
        if purpose is Purpose.PARTING:  # what this request had to compute for the lack of it
            expected -= blocks.min_position
        checkpoint.reuse = Reuse(expected, self._now, purpose, self._now, len(blocks.tokens))
        if purpose is Purpose.NEWEST:
            self._supersede(checkpoint)
        if not self._find_place(checkpoint):
            return
        checkpoint.parent = blocks.parent  # the one that it had may have made room
        blocks.parent = checkpoint
        self._cached.append(checkpoint)
        self._add_references(pages, total=1)
        self._frames.append(SaveCheckpoint(checkpoint.request, blocks.request, len(pages), checkpoint.in_ram))

    def free(self, blocks: RequestBlocks, tokens: list[int] | None = None) -> None:
        if blocks.before_reserving and blocks.source is None:
            # If the workers have refused it, they still hold the tokens of the request that it took over.
            blocks.sent, earlier_high_water, _ = blocks.before_reserving
            blocks.high_water = max(blocks.high_water, earlier_high_water)
        has_own_slot = not self._awaits_restore(blocks)
        blocks.planned = []
        blocks.reuse = Reuse(self._gap(blocks), self._now, passed_at=self._now)
        super().free(blocks, tokens if has_own_slot else None)
        if newest := blocks.parent:
            newest.reuse.tokens, newest.reuse.used_at = newest.sent, self._now
        self._mark_ancestors_used(blocks, blocks.sent)

    def _common_lengths(
        self, candidates: list[RequestBlocks], prompt: NDArray[np.int32], scope: bytes
    ) -> Iterator[tuple[RequestBlocks, int]]:
        return ((blocks, common_length(blocks.tokens, prompt)) for blocks in candidates if blocks.scope == scope)

    def _can_continue(self, blocks: RequestBlocks, length: int, can_rewind: bool) -> bool:
        """Returns whether a request can go on from `length` in a cached block table."""
        max_rewind = self._step_tokens if can_rewind else blocks.unsettled
        if blocks.high_water - length > max_rewind or length < max(blocks.min_position, PAGE_TOKENS):
            return False
        return all(page.total == 1 for page in blocks.pages[length // PAGE_TOKENS :])

    def _reused_pages(self, prefix: CachedPrefix) -> list[PageReferences]:
        return list(prefix.source.pages) if prefix.source else []

    def _begin(self, prompt: NDArray[np.int32], scope: bytes, prefix: CachedPrefix) -> RequestBlocks | None:
        source = prefix.source
        pinned = self._pinned()
        available = self._slots - len(self._running) - sum(not checkpoint.in_ram for checkpoint in pinned)
        if not available:
            return None
        self._now += 1
        has_last_slot = source is not None and available == 1 and not source.in_ram and source not in pinned
        if source and (has_last_slot or not source.is_checkpoint):
            blocks = self._take_over(source, prompt, prefix.length)
        else:
            blocks = self._begin_with_checkpoint(prompt, scope, prefix)
        if self._count_used_slots() > self._slots:
            self._evict(min(self._evictable(on_device=True, in_ram=False), key=self._value))
        self._mark_ancestors_used(blocks, len(prompt))
        return blocks

    def _begin_with_checkpoint(self, prompt: NDArray[np.int32], scope: bytes, prefix: CachedPrefix) -> RequestBlocks:
        blocks = super()._begin(prompt, scope, prefix)
        assert blocks is not None
        blocks.parent, blocks.min_position = prefix
        if checkpoint := prefix.source:
            checkpoint.reuse.tokens, checkpoint.reuse.used_at = checkpoint.sent, self._now
        return blocks

    def _take_over(self, blocks: RequestBlocks, prompt: NDArray[np.int32], length: int) -> RequestBlocks:
        self._cached.remove(blocks)
        self._unlink(blocks)
        blocks.is_checkpoint = False
        blocks.tokens = prompt
        blocks.sent = length
        self._add_references(blocks.pages, running=1)
        self._running.append(blocks)
        return blocks

    def _awaits_restore(self, blocks: RequestBlocks) -> bool:
        """The workers copy a checkpoint to a request's slot at its first step, so a refused request costs no copy."""
        return blocks.source is not None and blocks.sent == blocks.min_position

    def _pinned(self) -> set[RequestBlocks]:
        """Returns the checkpoints that running requests have still to copy."""
        sources = (blocks.source for blocks in self._running if self._awaits_restore(blocks))
        return {source for source in sources if source in self._cached}

    def _count_used_slots(self) -> int:
        return len(self._running) + sum(not blocks.in_ram for blocks in self._cached)

    def _evictable(self, on_device: bool, in_ram: bool) -> list[RequestBlocks]:
        pinned = self._pinned()
        return [each for each in self._cached if (in_ram if each.in_ram else on_device) and each not in pinned]

    def _find_place(self, checkpoint: RequestBlocks) -> bool:
        """Sets whether a new checkpoint goes to host RAM. Returns False if all that could make room is worth more."""
        if sum(blocks.in_ram for blocks in self._cached) < self._ram_slots:
            checkpoint.in_ram = True
            return True
        if self._borrows_slots and self._count_used_slots() < self._slots:
            return True
        least = min([*self._evictable(on_device=self._borrows_slots, in_ram=True), checkpoint], key=self._value)
        if least is checkpoint:
            return False
        checkpoint.in_ram = least.in_ram
        self._evict(least)
        return True

    def _supersede(self, newest: RequestBlocks) -> None:
        """The checkpoints of a conversation's earlier turns are now worth only the tokens that this one lacks."""
        for blocks, length in self._common_lengths(self._cached, newest.tokens, newest.scope):
            if not blocks.reuse.is_shared:
                blocks.reuse.tokens = min(blocks.reuse.tokens, blocks.sent - length)

    def _value(self, blocks: RequestBlocks) -> float:
        return blocks.reuse.value(blocks.sent, self._gap(blocks), self._now, bool(blocks.pages[-1].running))

    def _gap(self, blocks: RequestBlocks) -> int:
        return blocks.sent - (blocks.parent.sent if blocks.parent else 0)

    def _mark_ancestors_used(self, blocks: RequestBlocks, reach: int) -> None:
        """The earliest ends up as the most recently used, so a lack of pages evicts a conversation from its end."""
        ancestor = blocks.parent
        while ancestor:
            self._mark_used(ancestor)
            ancestor.reuse.passed_at, ancestor.reuse.reach = self._now, reach
            ancestor = ancestor.parent

    def _evict_redundant(self, newest: RequestBlocks) -> None:
        """None is, since a longer request cannot go back to where a shorter one ends."""

    def _evict(self, blocks: RequestBlocks) -> None:
        super()._evict(blocks)
        self._unlink(blocks)
        if blocks.is_checkpoint and (parent := blocks.parent):  # its prompts begin there from now on
            parent.reuse.tokens = max(parent.reuse.tokens, min(blocks.reuse.tokens, parent.sent))
            if blocks.reuse.tokens:
                parent.reuse.used_at = max(parent.reuse.used_at, blocks.reuse.used_at)

    def _unlink(self, checkpoint: RequestBlocks) -> None:
        for blocks in self._cached + self._running:
            if blocks.parent is checkpoint:
                blocks.parent = checkpoint.parent
