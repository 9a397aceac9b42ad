"""Choosing what runs next. It knows tokens and pages, not sockets or tensors."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from shardwright.wire import NO_ROOM, NO_TOKEN, STEP_TOKENS, Release, Result, Sampling, Step, pages_for


@dataclass(eq=False)
class Sequence:
    """A request's tokens. They are the truth: every cache can be made again from them."""

    tokens: list[int]
    max_length: int
    sampling: Sampling
    stop_ids: frozenset[int]
    emit: Callable[[int | Exception | None], None]  # each token, then None or an error
    replays: int = 0  # since its last new token
    sent: int = field(default=0, init=False)
    in_flight: int = field(default=0, init=False)
    pages: int = field(default=0, init=False)


class Scheduler:
    def __init__(self) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[int, Sequence] = {}  # oldest first, by an id that is new each time one starts
        self.max_concurrency = 1
        self.crowded = False  # nothing starts until its owner clears this, so that a full cache is not hammered
        self._ids = itertools.count(1)
        self._releases: list[Release] = []
        self._free_pages = 0
        self._depth = 1
        self._slots: int | None = None

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running.values(), *self.waiting]

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        for request in [request for request, other in self.running.items() if other is sequence]:
            self._stop(request)

    def restart(self, cache_tokens: int, shards: int, slots: int | None = None) -> None:
        """The caches are gone. Whatever ran goes back to the front, to be replayed."""
        for request in reversed(list(self.running)):
            self.waiting.appendleft(self._stop(request))
        self._releases.clear()
        self._free_pages, self._depth, self._slots = pages_for(cache_tokens), shards, slots

    def take(self, result: Result) -> None:
        sequence = self.running.get(result.request)
        if sequence is None:
            return
        sequence.in_flight -= 1
        if result.token == NO_TOKEN:
            return
        if result.token == NO_ROOM:
            self.waiting.appendleft(self._stop(result.request))
            self.crowded = True
            return
        if result.token < 0:
            self._stop(result.request).emit(FloatingPointError("the model's output is not finite"))
            return
        sequence.tokens.append(result.token)
        sequence.replays = 0
        sequence.emit(result.token)
        if result.token in sequence.stop_ids or len(sequence.tokens) >= sequence.max_length:
            self._stop(result.request).emit(None)

    def frames(self) -> Iterator[Step | Release]:
        """All that can be sent now. Links keep order, so a page is always released before it is used again."""
        self._make_room()
        self._admit()
        yield from self._releases
        self._releases.clear()
        for request, sequence in self.running.items():
            # As many chunks of a prompt as there are shards keep all busy, and let other requests in between.
            while sequence.sent < len(sequence.tokens) and sequence.in_flight < self._depth:
                position, chunk = sequence.sent, sequence.tokens[sequence.sent : sequence.sent + STEP_TOKENS]
                sequence.sent += len(chunk)
                sequence.in_flight += 1
                sampling = sequence.sampling if sequence.sent == len(sequence.tokens) else None
                yield Step(request, position, np.array(chunk, np.int32)[:, None], sampling)

    def _make_room(self) -> None:
        """The youngest give way, so the oldest always ends."""
        for request, sequence in list(self.running.items()):
            while request in self.running and not self._reserve(sequence, 0):
                self.waiting.appendleft(self._stop(next(reversed(self.running))))

    def _admit(self) -> None:
        most = min(self.max_concurrency, self._slots or self.max_concurrency)
        # A page is left for each that runs, or a newcomer would be set aside again at once.
        while self.waiting and not self.crowded and len(self.running) < most:
            if not self._reserve(self.waiting[0], len(self.running)):
                break
            self.running[next(self._ids)] = self.waiting.popleft()

    def _reserve(self, sequence: Sequence, spare: int) -> bool:
        lacking = pages_for(len(sequence.tokens)) - sequence.pages
        if lacking + spare > self._free_pages:
            return False
        sequence.pages += lacking
        self._free_pages -= lacking
        return True

    def _stop(self, request: int) -> Sequence:
        sequence = self.running.pop(request)
        self._releases.append(Release(request))
        self._free_pages += sequence.pages
        sequence.pages = sequence.sent = sequence.in_flight = 0
        return sequence
