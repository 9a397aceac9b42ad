"""The choices of one request, from when they are queued to their last pieces."""

import asyncio
import time
from collections.abc import AsyncIterator
from functools import partial

from shardwright.api.plan import ReplicaPlan
from shardwright.records import Json
from shardwright_gateway.engine.balancer import Balancer
from shardwright_gateway.errors import ApiError
from shardwright_gateway.metrics.meter import Meter, RequestOutcome
from shardwright_gateway.processing.output import Choice, ChoiceDelta

_Event = int | Exception | None


class Generation:
    """Starts at once. It must be closed, which stops its work and frees its cache."""

    def __init__(self, router: Balancer, choices: list[Choice], n: int, meter: Meter, asked: float) -> None:
        self.choices = choices
        self._router, self._n, self._meter, self._asked = router, n, meter, asked
        self._events: asyncio.Queue[tuple[Choice, _Event]] = asyncio.Queue()
        self._open = dict.fromkeys(choices, asked)  # each with the time of its last token
        for choice in choices:
            choice.sequence.emit = partial(self._note, choice)
        router.submit([choice.sequence for choice in choices])

    @property
    def plan(self) -> ReplicaPlan | None:
        """The one that it last ran on."""
        return self.choices[0].sequence.plan

    async def pieces(self) -> AsyncIterator[ChoiceDelta]:
        """One for each token, some of them empty."""
        while self._open:
            choice, event = await self._events.get()
            if choice not in self._open:
                continue
            if isinstance(event, Exception):
                self.close("error")
                raise event if isinstance(event, ApiError) else ApiError(500, str(event))
            piece = choice.take(event)
            if piece.finish_reason:
                self._end(choice, "length" if piece.finish_reason == "length" else "stop")
            yield piece

    def usage(self) -> Json:
        firsts = self.choices[:: self._n]  # a prompt counts once
        prompt, completion = sum(len(c.prompt.ids) for c in firsts), sum(c.tokens for c in self.choices)
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {**counts, "prompt_tokens_details": {"cached_tokens": sum(c.sequence.reused or 0 for c in firsts)}}

    def close(self, outcome: RequestOutcome = "abandoned") -> None:
        for choice in reversed(list(self._open)):  # those that wait go first, or they would start
            self._end(choice, outcome)

    def _note(self, choice: Choice, event: _Event) -> None:
        self._events.put_nowait((choice, event))
        if isinstance(event, int):
            now, is_first = time.monotonic(), len(choice.sequence.tokens) == len(choice.prompt.ids) + 1
            self._meter.token(now - self._open[choice], is_first)
            self._open[choice] = now

    def _end(self, choice: Choice, outcome: RequestOutcome) -> None:
        del self._open[choice]
        self._router.withdraw(choice.sequence)
        self._meter.ended(outcome, len(choice.prompt.ids), choice.tokens, time.monotonic() - self._asked)
