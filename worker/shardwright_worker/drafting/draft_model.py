"""A small model as the source of drafts, with a KV cache of its own that holds only a part of each request.

With the whole of a long context, its attention would take as much memory and time as the large model's, and every
failover or prefix cache hit would be followed by its prefill. It sees a request's first tokens, on which attention
relies as a sink, and then the latest, as if nothing lay between. What it misses costs only some acceptance.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from shardwright.protocol.frames import pages_for
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import BlockTable, CacheFullError
from shardwright_worker.runner.lm_head import WantedLogits
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.sampling.draft_source import DraftQuery, DraftSource
from shardwright_worker.sampling.sampler import Logits

FIRST_TOKENS, LATEST_TOKENS = 64, 512  # that a context begins with. It then grows until it is full, and begins again
_MAX_WAITED_TOKENS = 32  # a result waits for no longer a prefill than this


@dataclass
class _Context:
    """What the draft model's KV cache holds of one request."""

    table: BlockTable = field(default_factory=BlockTable)
    tokens: list[int] = field(default_factory=list)
    accepted: int = 0  # how many of them are known not to change
    skipped: int = 0  # how many of the request's tokens are left out, after its first


class DraftModelSource(DraftSource):
    """One session's requests on the draft model's runner."""

    keeps_drafts = True

    def __init__(self, runner: ModelRunner, vocab_size: int, on_failure: Callable[[ggml.EngineError], None]) -> None:
        """`vocab_size` is the large model's. The two may be padded to different sizes."""
        self.runner = runner
        self._on_failure = on_failure
        self._max_length = runner.capacity.max_seq_len
        self._first = min(FIRST_TOKENS, self._max_length // 8)
        self._fresh_length = self._first + min(LATEST_TOKENS, self._max_length // 2)
        self._contexts: dict[int, _Context] = defaultdict(_Context)
        self._vocab_size = vocab_size
        # The sampler's noise depends on the length of a row, which must therefore be the large model's.
        self._row = np.full(max(vocab_size, runner.model.vocab_size), -np.inf, np.float32)

    def next_logits(self, query: DraftQuery) -> Logits | None:
        context, missing = self._align(query)
        if len(missing) > _MAX_WAITED_TOKENS:
            return None
        last = [len(missing) - 1]
        buffer = self._row[None, : self.runner.model.vocab_size]
        wanted = WantedLogits(last, [], buffer) if query.needs_all else WantedLogits([], last, buffer)
        if not self._run(context, missing, query.alone, wanted):
            return None
        logits = wanted.logits[last[0]]
        return Logits(self._row[: self._vocab_size]) if logits.ids is None else logits

    def catch_up(self, query: DraftQuery) -> bool:
        context, missing = self._align(query)
        if len(missing) <= _MAX_WAITED_TOKENS:
            return False
        nothing = WantedLogits([], [], self._row[None])
        # This outlasts the result's way to the gateway, so the first shard will have work meanwhile.
        return self._run(context, missing[: self.runner.capacity.step_tokens], alone=False, wanted=nothing)

    def release(self, request: int) -> None:
        if context := self._contexts.pop(request, None):
            self.runner.pages.release(context.table)

    def _align(self, query: DraftQuery) -> tuple[_Context, list[int]]:
        """Drop what the request's context has that its text has not. Returns it with the tokens that it lacks."""
        if self._contexts[query.request].table.fault:  # an older request has taken its pages
            self.release(query.request)
        context = self._contexts[query.request]
        length = len(query.tokens) - context.skipped
        if length > self._max_length or query.accepted - context.skipped > len(context.tokens) + 2 * self._fresh_length:
            self._begin_again(context, query.accepted)
        elif not context.tokens:
            context.skipped = max(query.accepted - self._fresh_length, 0)
        start = min(context.accepted, len(context.tokens), len(query.tokens) - context.skipped - 1)
        rest = query.tokens[start : self._first] + query.tokens[max(start, self._first) + context.skipped :]
        same = 0
        for held, token in zip(context.tokens[start:], rest[:-1], strict=False):  # the last is run, for its logits
            if held != token:
                break
            same += 1
        del context.tokens[start + same :]
        context.accepted = min(len(context.tokens), query.accepted - context.skipped)
        return context, rest[same:]

    def _begin_again(self, context: _Context, accepted: int) -> None:
        self.runner.pages.release(context.table)
        context.tokens, context.accepted, context.skipped = [], 0, max(accepted - self._fresh_length, 0)

    def _run(self, context: _Context, tokens: list[int], alone: bool, wanted: WantedLogits) -> bool:
        """Add tokens to a context, and return whether that could be done."""
        runner = self.runner
        position = len(context.tokens)
        if position + len(tokens) > self._max_length:
            return False
        ids = np.array(tokens, np.int32)[:, None]
        ids[ids >= runner.model.vocab_size] = 0  # the large model's padding, or a special token that only it has
        try:
            with runner.step_lock:
                entry = runner.allocate(context.table, position, len(tokens))
                runner.forward([entry], ids, alone, wanted=wanted)
        except CacheFullError:
            self._make_room()
            return False
        except ggml.EngineError as error:
            self._on_failure(error)
            return False
        context.tokens += tokens
        return True

    def _make_room(self) -> None:
        """Have the longest context begin again, unless it would soon be as long as before."""
        request, longest = max(self._contexts.items(), key=lambda item: len(item[1].table.pages))
        if len(longest.table.pages) > pages_for(2 * self._fresh_length):
            self.release(request)
