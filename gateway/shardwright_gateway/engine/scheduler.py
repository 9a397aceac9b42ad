"""Choosing what runs next. It knows tokens and pages, not sockets or tensors."""

import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.api.plan import ReplicaPlan
from shardwright.api.spec import Timeouts
from shardwright.protocol.frames import (
    NO_ROOM,
    BatchEntry,
    LinkError,
    Release,
    SharePrefix,
    Step,
    StepResult,
    TokenLogprobs,
)
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_gateway.engine.block_manager import BlockManager, RequestBlocks
from shardwright_gateway.engine.ngram_proposer import NgramProposer, TripTimes
from shardwright_gateway.engine.step_budget import Departure, StepBudget, overlapping_chunk
from shardwright_gateway.structured_output.guide import Guide


@dataclass(eq=False)
class Sequence:
    """A request's tokens. They are the truth: every cache can be made again from them."""

    tokens: list[int]
    max_length: int
    sampling: SamplingParams
    stop_ids: frozenset[int]
    emit: Callable[[int | Exception | None], None] = lambda _: None  # each token, then None or an error
    scope: bytes = b""  # who asks
    rewinds: bool = True  # not with recurrent layers
    guide: Guide | None = None
    replays: int = 0  # since its last new token
    reused: int | None = None  # of its prompt, when it first started
    is_adopted: bool = False  # it ran on a pipeline that failed, and has yet to run on this one
    plan: ReplicaPlan | None = None  # the last that it was given to
    _array: NDArray[np.int32] = field(default_factory=lambda: np.empty(0, np.int32))

    def as_array(self) -> NDArray[np.int32]:
        """Made once, since a prompt that waits for room is looked at in every step."""
        if len(self._array) != len(self.tokens):
            self._array = np.array(self.tokens, np.int32)
        return self._array


@dataclass(eq=False)
class _Run:
    """A sequence from when it starts until it ends or is set aside."""

    sequence: Sequence
    holding: RequestBlocks
    lookup: NgramProposer
    prefill: int  # how many tokens it began with that were not cached
    turn: int = 0  # the last step that it was in
    told: int = 0  # how many of its tokens the last worker knows, if it has a guide

    @property
    def unsent(self) -> int:
        """0 while a token is on its way, 1 when that has come, and more while its prompt is read."""
        return len(self.sequence.tokens) - self.holding.sent


@dataclass
class _Flight:
    """A step on its way."""

    began: float
    runs: list[tuple[_Run, list[int]]] = field(default_factory=list)  # each with its guesses
    entries: list[BatchEntry] = field(default_factory=list)
    ids: list[int] = field(default_factory=list)
    departures: list[Departure] = field(default_factory=list)  # of the steps in flight when it left, and its own


class Scheduler:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.waiting: deque[Sequence] = deque()
        self.running: dict[Sequence, _Run] = {}  # oldest first
        self.max_concurrency, self.prefix_reuse, self.speculation = 1, False, False
        self.timeout_seconds = Timeouts().request_seconds  # for one step
        self.crowded = False  # nothing starts until its owner clears this, so that a full cache is not hammered
        self.expects_prefix = False  # the first that waits does so only for another's prompt
        self.pool = BlockManager()
        self.reused = self.guessed = self.accepted = 0  # tokens, ever
        self._clock = clock
        self._flying: deque[_Flight] = deque()
        self._pace = TripTimes()
        self._depth, self._turn, self._step_tokens = 1, 0, CPU_STEP_TOKENS
        self._budget = StepBudget(self._step_tokens, self._depth)

    @property
    def sequences(self) -> list[Sequence]:
        return [*self.running, *self.waiting]

    @property
    def load(self) -> int:
        return len(self.running) + len(self.waiting)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._stop(sequence, keep=True)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)

    def restart(
        self, cache_tokens: int, shards: int, slots: int | None = None, step_tokens: int = CPU_STEP_TOKENS
    ) -> None:
        """The caches are gone. Whatever ran goes back to the front, to be replayed."""
        self.waiting.extendleft(reversed(self.running))
        self.running.clear()
        self._flying.clear()
        self.pool, self._depth, self._pace = BlockManager(cache_tokens, slots, step_tokens), shards, TripTimes()
        self._step_tokens, self._budget = step_tokens, StepBudget(step_tokens, shards)

    def take(self, result: StepResult) -> None:
        """Results come in the order of their steps."""
        if not self._flying or len(result.tokens) != len(self._flying[0].entries):
            raise LinkError("a result does not match its step")
        flight, now = self._flying.popleft(), self._clock()
        if not any(tokens and tokens[0] < 0 for tokens in result.tokens):  # what was refused took no time
            self._budget.note(flight.departures, now)
        if len(flight.entries) == 1 and flight.entries[0].wanted == len(flight.ids):
            self._pace.note(len(flight.ids), now - flight.began)
        for index, ((run, guesses), tokens) in enumerate(zip(flight.runs, result.tokens, strict=True)):
            if tokens and tokens[0] < 0:  # what is kept may be at fault too, or lost to another gateway
                self.pool.forget()
            if self.running.get(run.sequence) is run:
                self._advance(run, flight.entries[index], guesses, tokens, result.logprobs.get(index, []))

    def frames(self) -> list[Step | Release | SharePrefix]:
        """All that can be sent now. Links keep order, so a page is always released before it is used again."""
        if not self.prefix_reuse:
            self.pool.forget()
        self._make_room()
        self._admit()
        flights = list(iter(self._next_flight, None))
        notices, self.pool.notices = self.pool.notices, []
        alone = len(self._flying) == 1 and not any(run.unsent for run in self.running.values())
        return [*notices, *(Step(tuple(f.entries), np.array(f.ids, np.int32)[:, None], alone) for f in flights)]

    def _advance(
        self, run: _Run, part: BatchEntry, guesses: list[int], tokens: tuple[int, ...], scores: list[TokenLogprobs]
    ) -> None:
        """Each token after the first was chosen as if the guess before it were right, so it counts only if that was."""
        sequence, guide = run.sequence, run.sequence.guide
        for index, token in enumerate(tokens):
            if token == NO_ROOM:
                self.waiting.appendleft(self._stop(sequence))
                self.crowded = True
                return
            if token < 0:
                self._stop(sequence).emit(FloatingPointError("the model's output is not finite"))
                return
            sequence.replays, position = 0, part.position + part.tokens - part.wanted + 1 + index
            if guide and index < len(scores):
                guide.note(position, scores[index])
            if position < len(sequence.tokens):  # of the prompt, and only scored
                continue
            sequence.tokens.append(token)
            sequence.emit(token)
            if token in sequence.stop_ids or len(sequence.tokens) >= sequence.max_length:
                self._stop(sequence, keep=True).emit(None)
                return
            if guide and (error := guide.accept(token)):
                self._stop(sequence).emit(error)
                return
            if guesses[index : index + 1] != [token]:
                return
            run.holding.sent += 1
            self.accepted += 1

    def _make_room(self) -> None:
        """The youngest give way, so the oldest always ends."""
        for sequence, run in list(self.running.items()):
            while sequence in self.running and not self.pool.extend(run.holding, len(sequence.tokens)):
                self.waiting.appendleft(self._stop(next(reversed(self.running)), keep=True))

    def _admit(self) -> None:
        at, self.expects_prefix = 0, False
        while at < len(self.waiting) and not self.crowded:
            sequence = self.waiting[at]
            # A stream that has begun does not wait for another to end, if the cache has room for both.
            if len(self.running) >= self.max_concurrency and not sequence.is_adopted:
                return
            prompt = sequence.as_array()
            reusable = prompt[: sequence.guide.unscored] if sequence.guide else prompt
            source, length = (
                self.pool.source(reusable, sequence.scope, sequence.rewinds) if self.prefix_reuse else (None, 0)
            )
            if source and source.sent < length:  # it is being computed for another request just now
                self.expects_prefix = True
                if (at := at + 1) >= self.max_concurrency:
                    return
                continue
            if not (holding := self.pool.open(prompt, sequence.scope, source, length)):
                return
            del self.waiting[at]
            sequence.is_adopted = False
            self.running[sequence] = _Run(sequence, holding, NgramProposer(self._pace.odds), len(prompt) - length)
            sequence.reused = length if sequence.reused is None else sequence.reused
            self.reused += length

    def _next_flight(self) -> _Flight | None:
        """A step for each shard keeps all busy, so each step takes its share of the streams, and then of prompts."""
        streams = [run for run in self.running.values() if run.unsent <= 1]
        # The first step is small and goes alone: those behind it can then be as large as its time allows.
        if len(self._flying) >= (self._depth + (not streams) if self._budget.is_measured else 1):
            return None
        readers = [run for run in self.running.values() if run.unsent > 1]
        flight, self._turn = _Flight(self._clock()), self._turn + 1
        most = min(self._budget.tokens(self.timeout_seconds), self._step_tokens // (2 if readers else 1))
        ready = sorted((run for run in streams if run.unsent), key=lambda run: run.turn)
        for run in ready[: min(-(-len(streams) // self._depth), most)]:
            # With more streams than shards, no shard has time to spare for guesses.
            may_guess = len(streams) <= self._depth and not readers
            self._board(flight, run, 1, self._guesses(run, most - 1) if may_guess else [])
        prefilled = self._board_prefill(flight, readers, bool(streams)) if readers else 0
        if not flight.entries:
            return None
        positions = sum(part.position * part.tokens for part in flight.entries)
        own = Departure(flight.began, len(flight.ids), positions, has_prefill=prefilled > 0)
        flight.departures = [*(ahead.departures[-1] for ahead in self._flying), own]
        self._flying.append(flight)
        return flight

    def _board_prefill(self, flight: _Flight, readers: list[_Run], has_streams: bool) -> int:
        """Returns how many tokens it added."""
        budget = self._budget.beside_streams if has_streams else self._budget.tokens
        room, added = overlapping_chunk(sum(run.prefill for run in readers), self._depth), 0
        if self._turn % 2:  # short prompts pass long ones, but only every other step
            readers.sort(key=lambda run: run.unsent)
        for run in readers:
            room = min(room, budget(self.timeout_seconds, run.holding.sent))
            if added >= room:
                break
            count = min(run.unsent, room - added)
            self._board(flight, run, count, [])
            added += count
        return added

    def _guesses(self, run: _Run, most: int) -> list[int]:
        sequence = run.sequence
        if not (self.speculation and sequence.rewinds) or (sequence.guide and sequence.guide.matcher):
            return []
        run.lookup.follow(sequence.tokens)
        count = min(self._pace.worth(run.lookup.matched), sequence.max_length - len(sequence.tokens) - 1, most)
        if count <= 0 or not self.pool.extend(run.holding, len(sequence.tokens) + count):
            return []
        self.guessed += count
        return run.lookup.guesses(sequence.tokens, count)

    def _board(self, flight: _Flight, run: _Run, count: int, guesses: list[int]) -> None:
        sequence, holding = run.sequence, run.holding
        wanted = 1 + len(guesses) if count == run.unsent else 0
        logits_params = b""
        if guide := sequence.guide:
            if guide.unscored is not None:
                wanted = max(wanted, min(count, holding.sent + count + 1 - guide.unscored))
            if wanted:
                logits_params = guide.logits_params(run.told, sequence.tokens[run.told :] + guesses)
                run.told = len(sequence.tokens)
        flight.runs.append((run, guesses))
        rows = count + len(guesses)
        flight.entries.append(
            BatchEntry(holding.request, holding.sent, rows, wanted, sequence.sampling, logits_params=logits_params)
        )
        flight.ids += sequence.tokens[holding.sent : holding.sent + count] + guesses
        holding.sent += count
        holding.reach, run.turn = max(holding.reach, holding.sent + len(guesses)), self._turn

    def _stop(self, sequence: Sequence, keep: bool = False) -> Sequence:
        self.pool.close(self.running.pop(sequence).holding, sequence.tokens if keep and self.prefix_reuse else None)
        return sequence
