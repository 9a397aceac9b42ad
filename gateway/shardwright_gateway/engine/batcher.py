"""Batching: which tokens of the running sequences go into each step, and how many steps are in flight."""

import math
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from shardwright.protocol.frames import LinkError, Step, StepResult
from shardwright_gateway.engine.batch import RunningSequence, ScheduledBatch
from shardwright_gateway.engine.block_table import RequestBlocks
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.engine.speculation.speculator import Speculator
from shardwright_gateway.engine.step_budget import SentStep, StepBudget, TokenCost, overlapping_chunk


class BatchLimits(NamedTuple):
    """What bounds a step, and may change from one to the next."""

    max_seq_len: int
    timeout_seconds: float
    speculation: bool
    grow: Callable[[RequestBlocks, int], bool]  # takes pages for draft tokens, if there are any to take

    def tokens_left(self, sequence: Sequence) -> int:
        """Returns how many draft tokens fit before the last token that the sequence may have."""
        return min(sequence.max_length, self.max_seq_len) - len(sequence.tokens) - 1


class Batcher:
    """The steps of one session: it builds each, keeps it until its result is back, and learns from its time."""

    def __init__(self, shards: int, step_tokens: int, speculator: Speculator) -> None:
        self._depth = shards  # how many steps the pipeline works on at once
        self._step_tokens = step_tokens
        self._speculator = speculator
        self._budget = StepBudget(step_tokens, shards)
        self._in_flight: deque[ScheduledBatch] = deque()
        self._step_number = 0

    def next_batch(
        self, everyone: Collection[RunningSequence], limits: BatchLimits, now: float
    ) -> ScheduledBatch | None:
        """Returns a step that counts as in flight from now on, or None if the pipeline has no use for another."""
        return self._new_batch(everyone, limits, now) or self._continuation(everyone, limits, now)

    def to_step(self, batch: ScheduledBatch, everyone: Collection[RunningSequence]) -> Step:
        *ahead, last = self._in_flight
        # Each step that samples a token is followed by another, as soon as its result is back.
        more_follow = any(running.unsent for running in everyone) or any(
            entry.wanted for each in ahead for entry in each.entries
        )
        return batch.to_step(leads=batch is self._in_flight[0], trails=batch is last and not more_follow)

    def finish(self, result: StepResult, now: float) -> ScheduledBatch:
        """Returns the oldest step in flight, since results come in the order of their steps."""
        if not self._in_flight or len(result.tokens) != len(self._in_flight[0].entries):
            raise LinkError("a result does not match its step")
        batch = self._in_flight.popleft()
        # In place of a token, a negative number says why a worker could not run the entry.
        if any(tokens and tokens[0] < 0 for tokens in result.tokens):
            return batch  # a refusal takes no time, and so says nothing of speed
        self._budget.record(batch.sent_steps, now)
        is_one_decode = len(batch.entries) == 1 and batch.members[0].is_decode
        if is_one_decode and not (batch.is_continuation or batch.follows_continuation):
            self._speculator.record_trip(len(batch.token_ids), now - batch.began, result, len(batch.sent_steps) == 1)
        return batch

    @property
    def prefill_cost(self) -> TokenCost | None:
        return self._budget.prefill_cost

    def clear(self) -> None:
        self._in_flight.clear()

    def _new_batch(
        self, everyone: Collection[RunningSequence], limits: BatchLimits, now: float
    ) -> ScheduledBatch | None:
        """Builds the next step, if the pipeline has use for one: first its share of decode, and then prefill."""
        decoding = [running for running in everyone if running.is_decoding]
        # A step that corrects wrong drafts must not wait for those that continued them.
        if sum(not batch.is_continuation for batch in self._in_flight) >= self._max_in_flight(bool(decoding)):
            return None
        prefilling = [running for running in everyone if running.unsent and not running.is_decoding]
        self._step_number += 1
        batch = ScheduledBatch(self._step_number, now)
        self._add_decode(batch, decoding, limits, bool(prefilling))
        prefill_tokens = self._add_prefill(batch, prefilling, limits, bool(decoding)) if prefilling else 0
        return self._dispatch(batch, has_prefill=prefill_tokens > 0) if batch.entries else None

    def _continuation(
        self, everyone: Collection[RunningSequence], limits: BatchLimits, now: float
    ) -> ScheduledBatch | None:
        """Builds a step of further draft tokens for a sequence whose last step is still in flight."""
        if not (self._may_speculate(len(everyone), limits) and all(running.is_decoding for running in everyone)):
            return None
        for running in everyone:
            if running.unsent or running.blocks.before_reserving or not running.sequence.has_output:
                continue
            room = min(limits.tokens_left(running.sequence), self._budget.max_tokens(limits.timeout_seconds))
            grow = partial(limits.grow, running.blocks)
            ahead = len(self._in_flight)
            if drafts := self._speculator.continue_draft(running.sequence, running.speculation, room, grow, ahead):
                self._step_number += 1
                batch = ScheduledBatch(self._step_number, now, is_continuation=True)
                batch.add(running, 0, drafts)
                return self._dispatch(batch, has_prefill=False)
        return None

    def _dispatch(self, batch: ScheduledBatch, has_prefill: bool) -> ScheduledBatch:
        position_sum = sum(entry.position * entry.tokens for entry in batch.entries)
        sent = SentStep(batch.began, len(batch.token_ids), position_sum, has_prefill)
        batch.follows_continuation = any(ahead.is_continuation for ahead in self._in_flight)
        batch.sent_steps = [*(ahead.sent_steps[-1] for ahead in self._in_flight), sent]
        self._in_flight.append(batch)
        return batch

    def _max_in_flight(self, has_decode: bool) -> int:
        # The first step is small and goes alone: those behind it can then be as large as its time allows.
        if not self._budget.is_measured:
            return 1
        # A step for each shard keeps all of them busy. One more may queue if no decode would have to wait behind it.
        return self._depth if has_decode else self._depth + 1

    def _add_decode(
        self, batch: ScheduledBatch, decoding: list[RunningSequence], limits: BatchLimits, has_prefill: bool
    ) -> None:
        """Adds one shard's share of the decoding sequences, beginning with those that have waited longest."""
        max_tokens = self._step_tokens // 2 if has_prefill else self._step_tokens
        max_tokens = min(max_tokens, self._budget.max_tokens(limits.timeout_seconds))
        share = math.ceil(len(decoding) / self._depth)
        may_speculate = self._may_speculate(len(decoding), limits) and not has_prefill
        ready = sorted((running for running in decoding if running.unsent), key=lambda running: running.last_step)
        for running in ready[: min(share, max_tokens)]:
            room = min(limits.tokens_left(running.sequence), max_tokens - 1) if may_speculate else 0
            grow = partial(limits.grow, running.blocks)
            batch.add(running, 1, self._speculator.draft(running.sequence, running.speculation, room, grow))

    def _add_prefill(
        self, batch: ScheduledBatch, prefilling: list[RunningSequence], limits: BatchLimits, has_decode: bool
    ) -> int:
        """Adds chunks of prompts, and returns how many tokens that was."""
        budget_at = self._budget.max_prefill_beside_decode if has_decode else self._budget.max_tokens
        limit = overlapping_chunk(sum(running.prefill_tokens for running in prefilling), self._depth)
        if batch.number % 2:  # short prompts pass long ones, but only in every other step
            prefilling.sort(key=lambda running: running.unsent)
        added = 0
        for running in prefilling:
            limit = min(limit, budget_at(limits.timeout_seconds, running.blocks.sent))
            if added >= limit:
                break
            count = min(running.max_chunk, limit - added)
            batch.add(running, count, self._speculator.no_drafts)
            added += count
        return added

    def _may_speculate(self, sequences: int, limits: BatchLimits) -> bool:
        """With more sequences than shards, no shard has time to spare for draft tokens."""
        return limits.speculation and sequences <= self._depth
