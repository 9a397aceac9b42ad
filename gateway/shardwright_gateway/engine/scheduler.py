"""The scheduler: continuous batching with chunked prefill, prefix caching, preemption and speculative decoding.

It knows tokens and KV cache pages, and nothing of sockets or tensors. Its owner sends whatever `schedule` returns to
the workers, and gives each result to `update_from_result`.
"""

import time
from collections import deque
from collections.abc import Callable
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
    Step,
    StepResult,
    TokenLogprobs,
)
from shardwright_gateway.engine.batch import RunningSequence, ScheduledBatch
from shardwright_gateway.engine.batcher import Batcher, BatchLimits
from shardwright_gateway.engine.block_manager import BlockManager
from shardwright_gateway.engine.block_table import NO_PREFIX, CachedPrefix
from shardwright_gateway.engine.recoveries import Resumption
from shardwright_gateway.engine.restoring.lookup import LookupState, PageLookup
from shardwright_gateway.engine.restoring.restorer import Restorer
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.engine.slot_manager import SlotManager
from shardwright_gateway.engine.speculation.speculator import SpeculationTerms, Speculator
from shardwright_gateway.engine.speculation.state import DraftCounts


class Scheduler:
    """The queue of one replica's sequences, and the choice of which of them run. Its `Batcher` fills the steps."""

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
        self._speculator = Speculator(SpeculationTerms(), CPU_STEP_TOKENS, self.draft_counts)
        self._batcher = Batcher(1, CPU_STEP_TOKENS, self._speculator)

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
        self._speculator = Speculator(speculation or SpeculationTerms(), step_tokens, self.draft_counts)
        self._batcher = Batcher(shards, step_tokens, self._speculator)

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
        self._batcher.clear()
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
        everyone = self.running.values()
        limits = BatchLimits(self.max_seq_len, self.timeout_seconds, self.speculation, self.block_manager.grow)
        while batch := self._batcher.next_batch(everyone, limits, self._clock()):
            outgoing += [*self.block_manager.take_frames(), batch]
            for running, _, is_decode in batch.members:
                self.decode_steps += is_decode
                if running.sealer:
                    self.block_manager.seal(running.sealer.after_step(is_decode))
                self.block_manager.save_checkpoint(running.blocks)
        outgoing += self.block_manager.take_frames()
        return [
            self._batcher.to_step(each, everyone) if isinstance(each, ScheduledBatch) else each for each in outgoing
        ]

    def update_from_result(self, result: StepResult) -> list[Sequence]:
        """Applies the result of the oldest step in flight.

        Returns the unfinished sequences that have filled the context. They are no longer scheduled here.
        """
        batch = self._batcher.finish(result, self._clock())
        self.restorer.prefill_cost = self._batcher.prefill_cost or self.restorer.prefill_cost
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

    def _preempt(self, sequence: Sequence, keep_cache: bool) -> None:
        self._stop(sequence, keep_cache)
        older = takewhile(lambda other: other.arrived_at < sequence.arrived_at, self.waiting)
        self.waiting.insert(len(list(older)), sequence)

    def _stop(self, sequence: Sequence, keep_cache: bool) -> None:
        running = self.running.pop(sequence)
        if keep_cache and running.sealer and running.last_step:
            self.block_manager.seal(running.sealer.at_end())
        self.block_manager.free(running.blocks, sequence.tokens if keep_cache and self.prefix_reuse else None)
