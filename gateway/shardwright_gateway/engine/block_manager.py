"""The gateway's account of the workers' cache: who holds which pages, and what is kept for later prompts."""

import itertools
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.frames import PAGE_TOKENS, Release, SharePrefix, pages_for

MAX_KEPT = 256  # requests; each new prompt is compared with all of them


@dataclass(eq=False)
class _Page:
    holders: int = 0
    workers: int = 0  # the holders that run


@dataclass(eq=False)
class RequestBlocks:
    """What the workers hold under one request id."""

    request: int
    scope: bytes  # only prompts of the same scope may reuse it
    tokens: NDArray[np.int32]  # its prompt while it runs, and all that is cached once it is kept
    sent: int = 0  # how many tokens are cached, or on their way
    reach: int = 0  # the most that there have been, wrong guesses included
    pages: list[_Page] = field(default_factory=list)


def _common(a: NDArray[np.int32], b: NDArray[np.int32]) -> int:
    length = min(len(a), len(b))
    differing = a[:length] != b[:length]
    return int(differing.argmax()) if differing.any() else length


class BlockManager:
    """Pages are shared whole. With slots they are not all that a request has, so a kept one is taken over instead."""

    def __init__(self, cache_tokens: int = 0, slots: int | None = None, step_tokens: int = 0) -> None:
        self._step_tokens = step_tokens  # how far a ring can go back
        self.total, self.slots = pages_for(cache_tokens), slots
        self.held = self.working = 0  # pages
        self.notices: list[Release | SharePrefix] = []  # for the workers, before any later step
        self._running: list[RequestBlocks] = []
        self._kept: list[RequestBlocks] = []  # least recently used first
        self._ids = itertools.count(1)

    def source(self, prompt: NDArray[np.int32], scope: bytes, rewinds: bool) -> tuple[RequestBlocks | None, int]:
        """The holding that has the most of this prompt, or soon will, and how much. Its last token must be run."""
        best: tuple[RequestBlocks | None, int] = None, 0
        for holding in self._kept + ([] if self.slots else self._running):
            length = _common(holding.tokens, prompt[:-1]) if holding.scope == scope else 0
            if not self.slots:
                length -= length % PAGE_TOKENS
            elif holding.reach - length > self._step_tokens * rewinds or length < PAGE_TOKENS:
                continue
            if length > best[1]:
                best = holding, length
        return best

    def open(
        self, prompt: NDArray[np.int32], scope: bytes, source: RequestBlocks | None, length: int
    ) -> RequestBlocks | None:
        """With room for the prompt, and a spare page for each that runs, or it would be set aside at once."""
        reused = source.pages[: None if self.slots else length // PAGE_TOKENS] if source else []
        needed = max(pages_for(len(prompt)), len(reused)) - sum(bool(page.workers) for page in reused)
        if needed + len(self._running) > self.total - self.working or len(self._running) == self.slots:
            return None
        if source in self._kept:
            self._kept.remove(source)
            self._kept += [] if self.slots else [source]
        if source and self.slots:
            holding, source.tokens, source.sent = source, prompt, length
            self._count(holding.pages, workers=1)
        else:
            holding = RequestBlocks(next(self._ids), scope, prompt, length, length, reused)
            self._count(reused, holders=1, workers=1)
            self.notices += [SharePrefix(holding.request, source.request, len(reused))] if source else []
        self._running.append(holding)
        while self.slots and len(self._running) + len(self._kept) > self.slots:
            self._drop(self._kept[0])
        self.extend(holding, len(prompt))
        return holding

    def extend(self, holding: RequestBlocks, tokens: int) -> bool:
        """Whether it now has room for this many. What is only kept gives way."""
        lacking = pages_for(tokens) - len(holding.pages)
        if lacking <= 0 or lacking > self.total - self.working:
            return lacking <= 0
        while lacking > self.total - self.held:
            self._drop(self._kept[0])
        holding.pages += [_Page() for _ in range(lacking)]
        self._count(holding.pages[-lacking:], holders=1, workers=1)
        return True

    def close(self, holding: RequestBlocks, tokens: list[int] | None = None) -> None:
        """With its tokens, it is kept."""
        self._running.remove(holding)
        self._count(holding.pages, workers=-1)
        self._kept.append(holding)
        if tokens is None or holding.sent < PAGE_TOKENS:
            self._drop(holding)
            return
        holding.tokens = np.array(tokens[: holding.sent], np.int32)
        self._count(holding.pages[pages_for(holding.reach) :], holders=-1)  # set aside for a prompt that never came
        del holding.pages[pages_for(holding.reach) :]
        self.notices.append(Release(holding.request, keep=True))
        for other in self._kept[:-1]:
            last = other.sent // PAGE_TOKENS - 1
            if last < holding.sent // PAGE_TOKENS and other.pages[last] is holding.pages[last]:
                self._drop(other)  # the new one has all of it
        if len(self._kept) > MAX_KEPT:
            self._drop(self._kept[0])

    def forget(self) -> None:
        """All that is only kept."""
        while self._kept:
            self._drop(self._kept[0])

    def _drop(self, holding: RequestBlocks) -> None:
        self._kept.remove(holding)
        self._count(holding.pages, holders=-1)
        self.notices.append(Release(holding.request))

    def _count(self, pages: list[_Page], holders: int = 0, workers: int = 0) -> None:
        for page in pages:
            self.held += bool(page.holders + holders) - bool(page.holders)
            self.working += bool(page.workers + workers) - bool(page.workers)
            page.holders += holders
            page.workers += workers
