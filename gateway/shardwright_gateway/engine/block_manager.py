"""The gateway's account of the workers' KV cache: each request's block table, and the prefix cache.

The workers own the memory. The gateway counts the same pages, so that it never schedules more than they can hold.
"""

import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.frames import (
    PAGE_TOKENS,
    CacheNotice,
    Release,
    Reserve,
    SharePrefix,
    Trim,
    is_short,
    pages_for,
)
from shardwright.protocol.kv_pages import NamedPrefix, Restore, Seal
from shardwright_gateway.engine.block_table import NO_PREFIX, CachedPrefix, PageReferences, RequestBlocks, common_length
from shardwright_gateway.engine.sequence import Sequence

MAX_CACHED_REQUESTS = 256  # each new prompt is compared with all of them


class BlockManager:
    """The allocator of one replica's KV cache pages, with prefix caching.

    A prefix is shared in whole pages. Eviction takes the last pages of the conversation that was least recently used.
    """

    def __init__(self, cache_tokens: int = 0, can_trim: bool = True) -> None:
        """Unless it `can_trim`, the workers evict only whole requests."""
        self.total_pages = pages_for(cache_tokens)
        self.used_pages = 0  # by running requests or by the prefix cache
        self.running_pages = 0  # by running requests, and so not to be evicted
        self._can_trim = can_trim
        self._frames: list[CacheNotice] = []
        self._running: list[RequestBlocks] = []
        self._cached: list[RequestBlocks] = []  # least recently used first
        self._request_ids = itertools.count(1)
        self._found: dict[Sequence, CachedPrefix] = {}  # since a page last changed hands

    def take_frames(self) -> list[CacheNotice]:
        """Returns what the workers must be told before any later step."""
        frames = self._frames
        self._frames = []
        return frames

    def prefix_of(self, sequence: Sequence) -> CachedPrefix:
        """Finds a waiting sequence's prefix. It is remembered, since comparing prompts at every step slows decode."""
        if found := self._found.get(sequence):
            return found
        prompt = sequence.as_array()[: sequence.reusable_end + 1]
        prefix = self.find_prefix(prompt, sequence.cache_scope, sequence.can_rewind)
        if not prefix.is_being_computed:
            self._found[sequence] = prefix
        return prefix

    def find_prefix(self, prompt: NDArray[np.int32], scope: bytes, can_rewind: bool) -> CachedPrefix:
        """Finds the longest cached prefix. It never has the last token, which must be run to get logits."""
        best = NO_PREFIX
        for blocks in self._cached + self._running:
            if blocks.scope == scope:
                length = common_length(blocks.tokens, prompt[:-1])
                length -= length % PAGE_TOKENS
                if length > best.length:
                    best = CachedPrefix(blocks, length)
        return best

    def wait_for(self, prefix: CachedPrefix) -> None:
        """Notes that a request waits to begin with this prefix, so that it is still there when the request starts."""
        if prefix.source in self._cached:
            self._mark_used(prefix.source)

    def is_short(self, new_tokens: int) -> bool:
        return is_short(pages_for(new_tokens), self.total_pages)

    def fits_beside(self, others: Iterable[RequestBlocks], prompt_tokens: int, prefix: CachedPrefix) -> bool:
        """Returns whether there would be pages for a prompt if no requests ran but these."""
        others = list(others)
        reused = self._reused_pages(prefix)
        held = {page for blocks in others for page in blocks.pages}.union(reused)
        return len(held) + max(pages_for(prompt_tokens) - len(reused), 0) + len(others) <= self.total_pages

    def allocate(self, prompt: NDArray[np.int32], scope: bytes, prefix: CachedPrefix) -> RequestBlocks | None:
        """Returns a block table with pages for the whole prompt, or None if the request has to wait."""
        reused = self._reused_pages(prefix)
        already_running = sum(1 for page in reused if page.running)
        needed = max(pages_for(len(prompt)), len(reused)) - already_running
        # Without a spare page for each running request, the new one would be preempted at once.
        if needed + len(self._running) > self.total_pages - self.running_pages:
            return None
        if blocks := self._begin(prompt, scope, prefix):
            self.grow(blocks, len(prompt))
        return blocks

    def reserve(self, blocks: RequestBlocks, arrived_at: int) -> None:
        """Asks the workers for the pages of a new block table, which another gateway's requests may be holding."""
        blocks.before_reserving = blocks.sent, blocks.high_water, blocks.unsettled
        self._frames.append(Reserve(blocks.request, blocks.sent, len(blocks.tokens), arrived_at))

    def prefix_beside_restore(self, prefix: CachedPrefix) -> CachedPrefix:
        """Returns the part of a cached prefix that a request can use when more is restored for it."""
        return prefix

    def restore(self, blocks: RequestBlocks, prefix: NamedPrefix) -> None:
        """Has the workers fill the pages that a new block table has reserved, as far as this prefix goes."""
        blocks.sent = blocks.high_water = blocks.min_position = prefix.tokens
        self._frames.append(Restore(blocks.request, prefix))

    def seal(self, seal: Seal | None) -> None:
        if seal:
            self._frames.append(seal)

    def plan_checkpoints(self, blocks: RequestBlocks, sequence: Sequence) -> None:
        """Chooses where a new request's prefill stops for checkpoints. Layers that have only pages need none."""

    def save_checkpoint(self, blocks: RequestBlocks) -> None:
        """Saves the request's next planned checkpoint, if the step that was just scheduled ends there."""

    def grow(self, blocks: RequestBlocks, tokens: int) -> bool:
        """Makes the block table large enough for `tokens`, evicting cached prefixes. Returns whether it could."""
        missing = pages_for(tokens) - len(blocks.pages)
        if missing <= 0:
            return True
        if missing > self.total_pages - self.running_pages:
            return False
        while (lacking := missing - (self.total_pages - self.used_pages)) > 0:
            self._shorten(next(cached for cached in self._cached if not cached.pages[-1].running), lacking)
        new_pages = [PageReferences() for _ in range(missing)]
        blocks.pages += new_pages
        self._add_references(new_pages, total=1, running=1)
        return True

    def free(self, blocks: RequestBlocks, tokens: list[int] | None = None) -> None:
        """Ends a running request. If its `tokens` are given, its pages stay in the prefix cache."""
        self._running.remove(blocks)
        blocks.before_reserving = blocks.source = None
        self._add_references(blocks.pages, running=-1)
        self._cached.append(blocks)
        if tokens is None or blocks.sent < PAGE_TOKENS:
            self._evict(blocks)
            return
        blocks.tokens = np.array(tokens[: blocks.sent], np.int32)
        # Any later pages were reserved for a part of the prompt that was never sent.
        self._drop_pages(blocks, pages_for(blocks.high_water))
        self._frames.append(Release(blocks.request, keep=True))
        self._evict_redundant(blocks)

    def evict_after_fault(self, blocks: RequestBlocks, position: int) -> None:
        """Evicts what was cached of a request beyond `position`, which the workers have not computed."""
        parent = blocks.parent
        while parent and parent.sent > position:
            if parent in self._cached:
                self._evict(parent)
            parent = parent.parent

    def evict_source(self, blocks: RequestBlocks) -> None:
        """Evicts the prefix that a request began with, which the workers have given to another gateway."""
        if blocks.source in self._cached:
            self._evict(blocks.source)

    def evict_all(self) -> None:
        """Empties the prefix cache. Running requests keep their pages."""
        while self._cached:
            self._evict(self._cached[0])

    def _reused_pages(self, prefix: CachedPrefix) -> list[PageReferences]:
        return prefix.source.pages[: prefix.length // PAGE_TOKENS] if prefix.source else []

    def _begin(self, prompt: NDArray[np.int32], scope: bytes, prefix: CachedPrefix) -> RequestBlocks | None:
        """Starts a request on the pages of its prefix. The rest of their source is of no use to it, and ages on."""
        source, length = prefix
        reused = self._reused_pages(prefix)
        blocks = RequestBlocks(next(self._request_ids), scope, prompt, length, length, reused, source=source)
        self._add_references(reused, total=1, running=1)
        if source:
            self._frames.append(SharePrefix(blocks.request, source.request, len(reused)))
        self._running.append(blocks)
        return blocks

    def _evict_redundant(self, newest: RequestBlocks) -> None:
        for older in self._cached[:-1]:
            if _has_all_pages_of(newest, older):
                self._evict(older)
        if len(self._cached) > MAX_CACHED_REQUESTS:
            self._evict(self._cached[0])

    def _shorten(self, blocks: RequestBlocks, pages: int) -> None:
        """Frees up to so many pages from the end of a cached request. It goes whole if none that is left is its own."""
        kept = len(blocks.pages) - pages
        if not self._can_trim or kept <= 0 or blocks.pages[kept - 1].total > 1:
            self._evict(blocks)
            return
        self._drop_pages(blocks, kept)
        blocks.sent = blocks.high_water = min(blocks.sent, kept * PAGE_TOKENS)
        blocks.tokens = blocks.tokens[: blocks.sent]
        self._frames.append(Trim(blocks.request, kept))

    def _drop_pages(self, blocks: RequestBlocks, kept: int) -> None:
        self._add_references(blocks.pages[kept:], total=-1)
        del blocks.pages[kept:]

    def _mark_used(self, blocks: RequestBlocks) -> None:
        self._cached.remove(blocks)
        self._cached.append(blocks)

    def _evict(self, blocks: RequestBlocks) -> None:
        self._cached.remove(blocks)
        self._add_references(blocks.pages, total=-1)
        self._frames.append(Release(blocks.request))

    def _add_references(self, pages: list[PageReferences], total: int = 0, running: int = 0) -> None:
        """Changes the pages' counts. Each is taken out of the totals as it was, and put back as it now is."""
        self._found.clear()
        for page in pages:
            if page.total:
                self.used_pages -= 1
            if page.running:
                self.running_pages -= 1
            page.total += total
            page.running += running
            if page.total:
                self.used_pages += 1
            if page.running:
                self.running_pages += 1


def _has_all_pages_of(blocks: RequestBlocks, other: RequestBlocks) -> bool:
    """Compares only the other's last full page, since a page is shared only together with all before it."""
    last = other.sent // PAGE_TOKENS - 1
    return last < blocks.sent // PAGE_TOKENS and other.pages[last] is blocks.pages[last]
