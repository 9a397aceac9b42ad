"""The scheduler: continuous batching with chunked prefill, prefix caching, preemption and speculative decoding.

It knows tokens and KV cache pages, and nothing of sockets or tensors. Its owner sends whatever `schedule` returns to
the workers, and gives each result to `update_from_result`.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.api.spec import MAX_TOKENS, Timeouts
from shardwright.protocol.drafts import Draft
from shardwright.protocol.frames import (
    MUST_WAIT,
    NO_ROOM,
    NOT_FINITE,
    BatchEntry,
    CacheNotice,
    LinkError,
    Step,
    StepResult,
    TokenLogprobs,
)
from shardwright_gateway.engine.batch import RunningSequence, ScheduledBatch
from shardwright_gateway.engine.block_manager import BlockManager
from shardwright_gateway.engine.block_table import NO_PREFIX, CachedPrefix
from shardwright_gateway.engine.recoveries import Resumption
from shardwright_gateway.engine.restoring.lookup import LookupState, PageLookup
from shardwright_gateway.engine.restoring.restorer import Restorer
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.engine.slot_manager import SlotManager
from shardwright_gateway.engine.speculation.speculator import SpeculationTerms, Speculator
from shardwright_gateway.engine.speculation.state import DraftCounts
from shardwright_gateway.engine.step_budget import SentStep, StepBudget, overlapping_chunk


class Scheduler:
    """The queue of one replica's sequences, and the choice of which of their tokens go into each step."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, RunningSequence] = {}  # oldest first
        self.block_manager = BlockManager()
        self.restorer = Restorer()
        self.on_resumed: Callable[[Resumption], None] = lambda _: None

        self.max_seq_len = MAX_TOKENS
        self.max_concurrency = 1
        self.prefix_reuse = False
        self.speculation = False
        self.timeout_seconds = Timeouts().request_seconds  # for one step

        # A worker had no free pages. Until the owner clears this only short requests start, so it is not hammered.
        self.is_cache_full = False
        # The first waiting sequence waits only for a prefix that is being computed or looked up.
        self.awaits_prefix = False
        self.handed_over = 0  # sequences that it has queued again for a new plan, since it last started over
        self.is_paused = False  # no step is scheduled, since a new plan is taking over

        # Totals, for the metrics.
        self.prefix_cache_tokens = 0  # that were found in the prefix cache
        self.draft_counts = DraftCounts()
        self.decode_steps = 0  # one for each sequence in a step

        self._clock = clock
        self._refused = set[Sequence]()  # by a worker, since `is_cache_full` was last cleared
        self._in_flight: deque[ScheduledBatch] = deque()
        self._step_number = 0
        self._depth = 1  # how many steps the pipeline works on at once, which is one for each shard
        self._step_tokens = CPU_STEP_TOKENS
        self._budget = StepBudget(self._step_tokens, self._depth)
        self._speculator = Speculator(SpeculationTerms(), self._step_tokens, self.draft_counts)

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.waiting]

    @property
    def load(self) -> int:
        return len(self.running) + len(self.waiting)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence, keep_cache=True)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
            self.restorer.forget(sequence)

    def restart(
        self,
        cache_tokens: int,
        shards: int,
        slots: int | None = None,
        step_tokens: int = CPU_STEP_TOKENS,
        checkpoints: int = 0,
        has_older_workers: bool = False,
        speculation: SpeculationTerms | None = None,
    ) -> None:
        """Starts over with an empty KV cache. Running sequences go to the front of the queue, to be restored.

        Workers of the previous release can neither save a checkpoint nor trim a cached request.
        """
        for sequence in self.running:
            sequence.interrupt()
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self.handed_over = 0
        self.restorer.restart(bool(slots), step_tokens)
        if slots:
            self.block_manager = SlotManager(
                cache_tokens, slots, step_tokens, None if has_older_workers else checkpoints
            )
        else:
            self.block_manager = BlockManager(cache_tokens, can_trim=not has_older_workers)
        self._in_flight.clear()
        self._depth = shards
        self._step_tokens = step_tokens
        self._budget = StepBudget(step_tokens, shards)
        self._speculator = Speculator(speculation or SpeculationTerms(), step_tokens, self.draft_counts)

    def hand_over(self) -> list[Sequence]:
        """Seals all that the running sequences have computed, and queues them again. No step may be in flight."""
        sequences = list(self.running)
        self.handed_over += len(sequences)
        for sequence, running in reversed(list(self.running.items())):
            if running.sealer and running.last_step:
                self.block_manager.seal(running.sealer.at_handover())
            running.sealer = None
            sequence.interrupt()
            self._stop(sequence, keep_cache=True)
            self.waiting.appendleft(sequence)
        return sequences

    def clear(self) -> list[Sequence]:
        """Drops all sequences and returns them. It relies on no other state, so it works after a bug has hit."""
        sequences = self.sequences
        self.waiting.clear()
        self.running.clear()
        self._in_flight.clear()
        self.block_manager = BlockManager()
        return sequences

    def schedule(self) -> list[Step | CacheNotice]:
        """Schedules all that can be sent now. Links keep order, so a page is released before it is used again."""
        if self.is_paused:
            return [*self.block_manager.take_frames()]
        if not self.prefix_reuse:
            self.block_manager.evict_all()
        self._grow_or_preempt()
        self._admit()
        outgoing: list[ScheduledBatch | CacheNotice] = []
        while batch := self._schedule_batch() or self._schedule_continuation():
            outgoing += [*self.block_manager.take_frames(), batch]
            for running, _, is_decode in batch.members:
                self.decode_steps += is_decode
                if running.sealer:
                    self.block_manager.seal(running.sealer.after_step(is_decode))
                self.block_manager.save_checkpoint(running.blocks)
        outgoing += self.block_manager.take_frames()
        return [self._to_step(each) if isinstance(each, ScheduledBatch) else each for each in outgoing]

    def _to_step(self, batch: ScheduledBatch) -> Step:
        *ahead, last = self._in_flight
        # Each step that samples a token is followed by another, as soon as its result is back.
        more_follow = any(running.unsent for running in self.running.values()) or any(
            entry.wanted for each in ahead for entry in each.entries
        )
        return batch.to_step(leads=batch is self._in_flight[0], trails=batch is last and not more_follow)

    def update_from_result(self, result: StepResult) -> list[Sequence]:
        """Applies the result of the oldest step in flight, since results come in the order of their steps.

        Returns the unfinished sequences that have filled the context. They are no longer scheduled here.
        """
        if not self._in_flight or len(result.tokens) != len(self._in_flight[0].entries):
            raise LinkError("a result does not match its step")
        batch = self._in_flight.popleft()
        now = self._clock()
        # In place of a token, a negative number says why a worker could not run the entry.
        was_refused = any(tokens and tokens[0] < 0 for tokens in result.tokens)
        if not was_refused:  # a refusal takes no time, and so says nothing of speed
            self._budget.record(batch.sent_steps, now)
            self.restorer.prefill_cost = self._budget.prefill_cost or self.restorer.prefill_cost
        is_one_decode = len(batch.entries) == 1 and batch.members[0].is_decode
        if is_one_decode and not (was_refused or batch.is_continuation or batch.follows_continuation):
            self._speculator.record_trip(len(batch.token_ids), now - batch.began, result, len(batch.sent_steps) == 1)
        outgrown = []
        for index, (member, tokens) in enumerate(zip(batch.members, result.tokens, strict=True)):
            running = member.running
            if tokens in ((MUST_WAIT,), (NO_ROOM,)):
                self._queue_again(running, batch.entries[index], tokens[0])
                continue
            if tokens[:1] == (NOT_FINITE,):  # cached prefixes may be at fault too
                self.block_manager.evict_all()
                self.restorer.roots.distrust(running.sequence.cache_scope)
            if self.running.get(running.sequence) is running and not member.is_stale:
                entry = batch.entries[index]
                self._confirm_start(running)
                self._advance(running, entry, tokens, result.logprobs.get(index, []))
                self._pool(running.sequence, entry, result, index)
                running.sequence.computed = min(entry.position + entry.tokens, len(running.sequence.tokens) - 1)
                if running.sequence in self.running and len(running.sequence.tokens) >= self.max_seq_len:
                    self._stop(running.sequence, keep_cache=True)
                    outgrown.append(running.sequence)
        for draft in result.drafts:
            self.take_draft(draft)
        return outgrown

    def take_draft(self, draft: Draft) -> None:
        for sequence, running in self.running.items():
            if running.blocks.request == draft.request:
                self._speculator.take_draft(sequence, running.speculation, draft)

    def _confirm_start(self, running: RunningSequence) -> None:
        """A result shows that the workers had what the sequence began with."""
        sequence = running.sequence
        running.blocks.before_reserving = None
        sequence.failed_restores = 0
        if sequence.interrupted_at is not None:
            restored = min(running.first_position, sequence.interrupted_at)
            self.on_resumed(Resumption(restored, sequence.interrupted_at - restored))
            sequence.interrupted_at = None

    def _queue_again(self, running: RunningSequence, entry: BatchEntry, fault: int) -> None:
        """Preempts a sequence whose pages another gateway has. After MUST_WAIT the workers still keep its prefix."""
        sequence, blocks = running.sequence, running.blocks
        if self.running.get(sequence) is not running:
            return
        has_lost_prefix = False
        running.sealer = None
        if blocks.before_reserving:
            blocks.sent, blocks.high_water, blocks.unsettled = blocks.before_reserving
            self.prefix_cache_tokens -= running.first_position
            has_lost_prefix = fault == NO_ROOM and running.first_position > 0
            sequence.failed_restores += has_lost_prefix and running.is_restored
        self.block_manager.evict_after_fault(blocks, min(entry.position, blocks.sent))
        if has_lost_prefix:  # it tries again at once, with the longest prefix that is left
            self.block_manager.evict_source(blocks)
            if not sequence.has_output:
                sequence.cached_tokens = None
        else:
            self.is_cache_full = True
            self._refused.add(sequence)
        self._preempt(sequence, keep_cache=fault == MUST_WAIT)

    def _advance(
        self, running: RunningSequence, entry: BatchEntry, tokens: tuple[int, ...], logprobs: list[TokenLogprobs]
    ) -> None:
        """Appends the sampled tokens to their sequence, and verifies its draft tokens.

        Each token after the first was sampled as if the draft token before it were right, so it counts only if it was.
        """
        sequence = running.sequence
        guide = sequence.guide
        first_position = entry.position + entry.tokens - entry.wanted + 1
        for index, token in enumerate(tokens):
            if token < 0:
                self._stop(sequence, keep_cache=False)
                sequence.emit(FloatingPointError("the model's output is not finite"))
                return
            sequence.replays = 0
            position = first_position + index
            if guide and index < len(logprobs):
                guide.record_logprobs(position, logprobs[index])
            if position < len(sequence.tokens):  # a token of the prompt, of which only the logprob was wanted
                continue
            sequence.tokens.append(token)
            sequence.emit(token)
            if token in sequence.stop_ids or len(sequence.tokens) >= sequence.max_length:
                self._stop(sequence, keep_cache=True)
                sequence.emit(None)
                return
            if guide and (error := guide.accept(token)):
                self._stop(sequence, keep_cache=False)
                sequence.emit(error)
                return
            if not running.speculation.verify(token):
                return
            running.blocks.advance(1)
            if running.sealer:
                self.block_manager.seal(running.sealer.after_drafts())

    def _pool(self, sequence: Sequence, entry: BatchEntry, result: StepResult, index: int) -> None:
        pooler = sequence.pooler
        if pooler is None or sequence not in self.running:
            return
        pooler.add(entry, result, index)
        if pooler.is_finished:
            self._stop(sequence, keep_cache=pooler.is_finite)
            sequence.emit(None if pooler.is_finite else FloatingPointError("the model's output is not finite"))

    def _grow_or_preempt(self) -> None:
        """Gives each running sequence pages for its tokens. The youngest are preempted, so the oldest always ends."""
        for sequence, running in list(self.running.items()):
            while sequence in self.running and not self.block_manager.grow(running.blocks, len(sequence.tokens)):
                youngest = next(reversed(self.running))
                self._preempt(youngest, keep_cache=True)

    def _admit(self) -> None:
        """Starts waiting sequences in their order, while the KV cache and `max_concurrency` allow.

        Short ones may pass the first that lacks pages, but only while that has to wait for older ones anyway.
        """
        self.awaits_prefix = False
        if not self.is_cache_full:
            self._refused.clear()
        manager = self.block_manager
        blocked: tuple[Sequence, CachedPrefix] | None = None
        passed = 0
        held_places = 0  # by sequences whose lookups are under way, or come after those
        must_keep_order = False
        for sequence in list(self.waiting):
            # An answer that has begun does not wait for another to end, if the KV cache can hold both.
            if len(self.running) + held_places >= self.max_concurrency and not sequence.is_adopted:
                return
            is_passing = self.is_cache_full or blocked is not None
            if passed >= self.max_concurrency and not (is_passing and manager.is_short(len(sequence.tokens))):
                continue  # looking up the prefix of every prompt in a long queue would slow each step
            prefix = manager.prefix_of(sequence) if self.prefix_reuse else NO_PREFIX
            is_short = manager.is_short(len(sequence.tokens) - prefix.length)
            may_start = not prefix.is_being_computed and (is_short or not is_passing)
            lookup = self.restorer.lookup_for(sequence, prefix.length, self.prefix_reuse) if may_start else None
            if prefix.is_being_computed:
                manager.wait_for(prefix)
                self.awaits_prefix |= not is_passing
            elif must_keep_order or (lookup and lookup.state is not LookupState.DONE):
                # Asking takes milliseconds, and is no reason to lose one's place. A fetch may take much longer.
                must_keep_order |= lookup is not None and lookup.state is not LookupState.FETCHING
                self.awaits_prefix |= not is_passing
                manager.wait_for(prefix)
                held_places += 1
                continue
            elif not is_passing:
                if self._start(sequence, prefix, lookup):
                    continue
                manager.wait_for(prefix)
                blocked = sequence, prefix
            elif is_short:
                is_held_back = sequence in self._refused or (blocked and self._waits_only_for_younger(*blocked))
                if is_held_back or not self._start(sequence, prefix, lookup):
                    return
                continue
            passed += 1

    def _waits_only_for_younger(self, sequence: Sequence, prefix: CachedPrefix) -> bool:
        older = (each.blocks for each in self.running.values() if each.sequence.arrived_at <= sequence.arrived_at)
        return self.block_manager.fits_beside(older, len(sequence.tokens), prefix)

    def _start(self, sequence: Sequence, prefix: CachedPrefix, lookup: PageLookup | None) -> bool:
        """Returns False if the KV cache has no room for the sequence."""
        manager = self.block_manager
        restored = lookup.result(prefix.length) if lookup else None
        if restored:
            prefix = manager.prefix_beside_restore(prefix)
        blocks = manager.allocate(sequence.as_array(), sequence.cache_scope, prefix)
        if blocks is None:
            return False
        manager.reserve(blocks, sequence.arrived_at)
        if restored:
            manager.restore(blocks, restored)
        if self.prefix_reuse:
            manager.plan_checkpoints(blocks, sequence)
        self.waiting.remove(sequence)
        self.restorer.forget(sequence)
        drafts = self._speculator.new_state(sequence)
        sealer = self.restorer.sealer_for(sequence, blocks, self.prefix_reuse)
        uncached = len(sequence.tokens) - blocks.sent
        self.running[sequence] = RunningSequence(sequence, blocks, drafts, uncached, sealer, restored is not None)
        sequence.is_adopted = False
        if sequence.cached_tokens is None:
            sequence.cached_tokens = blocks.sent
        self.prefix_cache_tokens += blocks.sent
        return True

    def _schedule_batch(self) -> ScheduledBatch | None:
        """Builds the next step, if the pipeline has use for one: first its share of decode, and then prefill."""
        decoding = [running for running in self.running.values() if running.is_decoding]
        # A step that corrects wrong drafts must not wait for those that continued them.
        if sum(not batch.is_continuation for batch in self._in_flight) >= self._max_in_flight(bool(decoding)):
            return None
        prefilling = [running for running in self.running.values() if running.unsent and not running.is_decoding]
        self._step_number += 1
        batch = ScheduledBatch(self._step_number, self._clock())
        self._add_decode(batch, decoding, bool(prefilling))
        prefill_tokens = self._add_prefill(batch, prefilling, bool(decoding)) if prefilling else 0
        return self._dispatch(batch, has_prefill=prefill_tokens > 0) if batch.entries else None

    def _schedule_continuation(self) -> ScheduledBatch | None:
        """Builds a step of further draft tokens for a sequence whose last step is still in flight."""
        everyone = self.running.values()
        if not (self._may_speculate(len(everyone)) and all(running.is_decoding for running in everyone)):
            return None
        for running in everyone:
            if running.unsent or running.blocks.before_reserving or not running.sequence.has_output:
                continue
            room = min(self._tokens_left(running.sequence), self._budget.max_tokens(self.timeout_seconds))
            grow = partial(self.block_manager.grow, running.blocks)
            ahead = len(self._in_flight)
            if drafts := self._speculator.continue_draft(running.sequence, running.speculation, room, grow, ahead):
                self._step_number += 1
                batch = ScheduledBatch(self._step_number, self._clock(), is_continuation=True)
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

    def _add_decode(self, batch: ScheduledBatch, decoding: list[RunningSequence], has_prefill: bool) -> None:
        """Adds one shard's share of the decoding sequences, beginning with those that have waited longest."""
        max_tokens = self._step_tokens // 2 if has_prefill else self._step_tokens
        max_tokens = min(max_tokens, self._budget.max_tokens(self.timeout_seconds))
        share = math.ceil(len(decoding) / self._depth)
        may_speculate = self._may_speculate(len(decoding)) and not has_prefill
        ready = sorted((running for running in decoding if running.unsent), key=lambda running: running.last_step)
        for running in ready[: min(share, max_tokens)]:
            room = min(self._tokens_left(running.sequence), max_tokens - 1) if may_speculate else 0
            grow = partial(self.block_manager.grow, running.blocks)
            batch.add(running, 1, self._speculator.draft(running.sequence, running.speculation, room, grow))

    def _add_prefill(self, batch: ScheduledBatch, prefilling: list[RunningSequence], has_decode: bool) -> int:
        """Adds chunks of prompts, and returns how many tokens that was."""
        budget_at = self._budget.max_prefill_beside_decode if has_decode else self._budget.max_tokens
        limit = overlapping_chunk(sum(running.prefill_tokens for running in prefilling), self._depth)
        if batch.number % 2:  # short prompts pass long ones, but only in every other step
            prefilling.sort(key=lambda running: running.unsent)
        added = 0
        for running in prefilling:
            limit = min(limit, budget_at(self.timeout_seconds, running.blocks.sent))
            if added >= limit:
                break
            count = min(running.max_chunk, limit - added)
            batch.add(running, count, self._speculator.no_drafts)
            added += count
        return added

    def _may_speculate(self, sequences: int) -> bool:
        """With more sequences than shards, no shard has time to spare for draft tokens."""
        return self.speculation and sequences <= self._depth

    def _tokens_left(self, sequence: Sequence) -> int:
        """Returns how many draft tokens fit before the last token that the sequence may have."""
        return min(sequence.max_length, self.max_seq_len) - len(sequence.tokens) - 1

    def _preempt(self, sequence: Sequence, keep_cache: bool) -> None:
        self._stop(sequence, keep_cache)
        older = takewhile(lambda other: other.arrived_at < sequence.arrived_at, self.waiting)
        self.waiting.insert(len(list(older)), sequence)

    def _stop(self, sequence: Sequence, keep_cache: bool) -> None:
        running = self.running.pop(sequence)
        if keep_cache and running.sealer and running.last_step:
            self.block_manager.seal(running.sealer.at_end())
        self.block_manager.free(running.blocks, sequence.tokens if keep_cache and self.prefix_reuse else None)
