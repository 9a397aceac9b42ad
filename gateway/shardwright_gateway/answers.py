"""One answer, from its prompt's tokens to its last piece of text."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator

from shardwright.plan import Plan
from shardwright.records import Json
from shardwright.wire import Sampling
from shardwright_gateway.errors import ApiError
from shardwright_gateway.meter import Meter, Outcome
from shardwright_gateway.model import Model
from shardwright_gateway.pipeline import Pipeline
from shardwright_gateway.requests import ChatRequest, Options
from shardwright_gateway.scheduler import Sequence
from shardwright_gateway.text import Detokenizer, StopFilter


class Answer:
    """Starts at once. It must be closed, which stops its work and frees its cache."""

    def __init__(
        self,
        model: Model,
        pipeline: Pipeline,
        plan: Plan,
        prompt: list[int],
        options: Options,
        scope: bytes,
        meter: Meter,
    ):
        self._meter, self._began, self._last = meter, time.monotonic(), time.monotonic()
        self._outcome: Outcome | None = "abandoned"
        self.finish_reason = "length"
        self._pipeline, self._prompt_tokens, self._tokens = pipeline, len(prompt), 0
        self._events: asyncio.Queue[int | Exception | None] = asyncio.Queue()
        # A completion continues its prompt, so its first space counts; a chat's answer stands alone.
        self._detokenizer = Detokenizer(model.decode, [] if isinstance(options, ChatRequest) else prompt)
        self._stops = StopFilter(options.stop)
        seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self._sequence = Sequence(
            list(prompt),
            min(len(prompt) + (options.token_limit or plan.max_seq_len), plan.max_seq_len),
            Sampling(options.temperature, options.top_p, seed),
            frozenset() if options.ignore_eos else model.stop_ids,
            self._events.put_nowait,
            scope,
            rewinds=not model.profile.is_recurrent,
        )
        pipeline.submit(self._sequence)

    async def pieces(self) -> AsyncIterator[str]:
        """One for each token, some of them empty."""
        while (event := await self._events.get()) is not None:
            if isinstance(event, Exception):
                self._outcome = "error"
                raise event if isinstance(event, ApiError) else ApiError(500, str(event))
            self._tokens += 1
            self._meter.token((now := time.monotonic()) - self._last, self._tokens == 1)
            self._last = now
            if event in self._sequence.stop_ids:
                self.finish_reason = "stop"
                break
            yield self._stops.add(self._detokenizer.add(event))
            if self._stops.stopped:
                break
        self._outcome = "stop" if self.finish_reason == "stop" or self._stops.stopped else "length"
        self.close()
        if not self._stops.stopped:
            yield self._stops.add(self._detokenizer.finish()) + self._stops.finish()
        if self._stops.stopped:
            self.finish_reason = "stop"

    def usage(self) -> Json:
        prompt, completion = self._prompt_tokens, self._tokens
        counts = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
        return {**counts, "prompt_tokens_details": {"cached_tokens": self._sequence.reused or 0}}

    def close(self) -> None:
        self._pipeline.withdraw(self._sequence)
        if self._outcome:
            self._meter.ended(self._outcome, self._prompt_tokens, self._tokens, time.monotonic() - self._began)
            self._outcome = None
