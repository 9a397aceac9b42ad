"""Running a step: allocating KV cache to each batch entry, running the entries together, and sampling."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import compress

import numpy as np

from shardwright.protocol.frames import (
    NO_ROOM,
    NOT_FINITE,
    BatchEntry,
    CacheNotice,
    LinkError,
    Release,
    Reserve,
    SaveCheckpoint,
    SharePrefix,
    Step,
    StepResult,
    TokenLogprobs,
    Trim,
)
from shardwright_worker.kv_cache.allocator import BlockTable, CacheFullError, PagedEntry
from shardwright_worker.runner.lm_head import TOP_K, WantedLogits
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.runner.mtp_source import MtpSource
from shardwright_worker.runner.pooling import pool
from shardwright_worker.runner.speed import StepTiming
from shardwright_worker.sampling.logits_processors import LogitsProcessor
from shardwright_worker.sampling.sampler import GREEDY_BELOW, Logits, needs_only, sample
from shardwright_worker.tensor_parallel.communicator import Communicator


class BatchRunner:
    """One session's requests on a model runner: their block tables and their logits processors."""

    def __init__(self, runner: ModelRunner, communicator: Communicator | None = None, timed: bool = True) -> None:
        """Only if it is `timed` do its steps count for the shard's speed."""
        self._runner = runner
        self._timed = timed
        self._runner_seconds = 0.0  # of the step under way
        self._communicator = communicator
        self._tables: dict[int, BlockTable] = defaultdict(BlockTable)
        self._processors: dict[int, LogitsProcessor] = defaultdict(lambda: LogitsProcessor(runner.model.vocab_size))
        # Its own, so that it samples while another session has the device. Only the rows that are used take memory.
        logit_rows = runner.capacity.head_rows if runner.is_last else 0
        self._logits = np.empty((logit_rows, runner.model.vocab_size), np.float32)
        self.draft_source = MtpSource(runner, runner.mtp, self.table) if runner.mtp else None

    def table(self, request: int) -> BlockTable:
        return self._tables[request]

    def apply(self, notice: CacheNotice) -> None:
        match notice:
            case Release():
                self.release(notice)
            case SharePrefix():
                self.share(notice)
            case Reserve():
                self.reserve(notice)
            case SaveCheckpoint():
                self.save(notice)
            case Trim():
                self._runner.pages.trim(self._tables.get(notice.request, BlockTable()), notice.pages)

    def save(self, frame: SaveCheckpoint) -> None:
        """If the checkpoint cannot be made, its gateway hears of that only when a request begins with it."""
        checkpoint = self._tables[frame.checkpoint]
        source = self._tables.get(frame.request, BlockTable())
        if source.fault:  # a refusal need not wait its turn
            checkpoint.fault = NO_ROOM
            return
        with self._own_turn():
            try:
                if order := self._runner.pages.save(checkpoint, source, frame.pages, frame.in_ram):
                    self._runner.copy_slot(order, self._communicator)
            except CacheFullError:
                checkpoint.fault = NO_ROOM

    def share(self, frame: SharePrefix) -> None:
        table = self._tables[frame.request]
        try:
            self._runner.pages.share(table, self._tables.get(frame.source, BlockTable()), frame.pages)
        except CacheFullError:
            table.fault = NO_ROOM

    def reserve(self, frame: Reserve) -> None:
        """Only the first shard decides whether the request may start, so that shards cannot decide differently."""
        table = self._tables[frame.request]
        table.arrived_at = frame.arrived_at
        if table.length < frame.cached_tokens:
            table.fault = table.fault or NO_ROOM
        if self._runner.is_first and not table.fault:
            self._runner.pages.reserve(table, frame.tokens)

    def release(self, frame: Release) -> None:
        self._processors.pop(frame.request, None)
        if frame.keep:
            self._runner.pages.keep(self._tables[frame.request])
        else:
            self._runner.pages.release(self._tables.pop(frame.request, BlockTable()))

    def release_all(self) -> None:
        while self._tables:
            self._runner.pages.release(self._tables.popitem()[1])

    def run(self, step: Step) -> Step | StepResult:
        """Return the step with its activations for the next shard or, on the last shard, the sampled tokens."""
        began = time.monotonic()
        self._runner_seconds = 0
        timing = StepTiming() if self._times_first_token(step) else None
        result = self._run(step, timing)
        token = timing.token if timing else None
        if token:
            # Allocating and sampling take about as long for each token, however many there are.
            sampled = sum(entry.wanted for entry in step.entries)
            beside = (time.monotonic() - began - self._runner_seconds) / sampled
            token = token._replace(device_seconds=token.device_seconds + beside)
        if self._timed:
            self._runner.speed.record_step(token)
        return result

    def _times_first_token(self, step: Step) -> bool:
        """Return whether the step's first token is one of decode, and is either alone or needed as a measurement."""
        if not (self._timed and step.entries):
            return False
        first = step.entries[0]
        is_decode = 0 < first.wanted == first.tokens <= self._runner.capacity.head_rows
        return is_decode and (len(step.data) == 1 or self._runner.speed.needs_lone_token)

    @contextmanager
    def _in_runner(self) -> Iterator[None]:
        began = time.monotonic()
        yield
        self._runner_seconds += time.monotonic() - began

    def _run(self, step: Step, timing: StepTiming | None) -> Step | StepResult:
        if len({entry.request for entry in step.entries}) < len(step.entries):
            raise LinkError("a step names a request twice")
        for entry in step.entries:
            if entry.fault:
                self._tables[entry.request].fault = entry.fault
        logits = None
        if all(self._tables[entry.request].fault for entry in step.entries):  # a refusal need not wait its turn
            step = self._without_faults(step)
        else:
            with self._own_turn():
                step, logits = self._run_layers(step, timing)
        if not self._runner.is_last:
            return step
        if self._runner.model.pooling:
            return pool(self._runner, step)
        result = self._result(step, self._run_lm_head_apart(step) if logits is None else iter(logits))
        if self.draft_source:
            with self._in_runner():
                self.draft_source.after_step(step, result)
        return result

    @contextmanager
    def _own_turn(self) -> Iterator[None]:
        """Keep other sessions out from allocating to computing, since their older requests could take our pages."""
        with self._in_runner():
            self._runner.step_lock.acquire()
        try:
            yield
        finally:
            self._runner.step_lock.release()

    def _run_layers(self, step: Step, timing: StepTiming | None) -> tuple[Step, list[Logits] | None]:
        oldest_first = sorted(step.entries, key=lambda entry: self._tables[entry.request].arrived_at)
        by_request = {entry.request: self._allocate(entry) for entry in oldest_first}
        allocated = [paged for entry in step.entries if (paged := by_request[entry.request])]
        step = self._without_faults(step)
        wanted = self._wanted_logits(step)
        logits = None
        if allocated:
            if step.entries[0].fault:
                timing = None
            with self._in_runner():
                alone = self._is_alone(step)
                output = self._runner.forward(allocated, step.data, alone, self._communicator, wanted, timing)
            step = replace(step, data=output)
            if wanted:
                logits = [wanted.logits[row] for row in _wanted_rows(step)]
            if not np.isfinite(output).all():
                step, logits = self._fail_not_finite(step, logits)
        return step, logits

    def _is_alone(self, step: Step) -> bool:
        """Return whether the other shards are idle while this one runs the step, so that it may take their cores."""
        return step.alone or (step.leads and self._runner.is_first) or (step.trails and self._runner.is_last)

    def _fail_not_finite(self, step: Step, logits: list[Logits] | None) -> tuple[Step, list[Logits] | None]:
        """Fail the entries whose output is not finite, and drop their rows and their logits."""
        for entry, rows in step.rows():
            if not np.isfinite(step.data[rows]).all():
                self._tables[entry.request].fault = NOT_FINITE
        if logits is not None:
            succeeded = (not self._tables[entry.request].fault for entry in step.entries for _ in range(entry.wanted))
            logits = list(compress(logits, succeeded))
        return self._without_faults(step), logits

    def _wanted_logits(self, step: Step) -> WantedLogits | None:
        """Return which logits the step wants, if the LM head can run in the layers' graph."""
        if not self._runner.is_last or self._runner.slice or self._runner.model.pooling:
            return None
        if sum(entry.wanted for entry in step.entries) > len(self._logits):
            return None
        wanted = WantedLogits([], [], self._logits)
        for entry, entry_rows in step.rows():
            rows = wanted.top if needs_only(TOP_K, entry.sampling) and not entry.logits_params else wanted.whole
            rows += range(entry_rows.stop - entry.wanted, entry_rows.stop)
        return wanted

    def _run_lm_head_apart(self, step: Step) -> Iterator[Logits]:
        """Yield logits for a tensor-parallel group, or for prompt logprobs. Each row lasts until the next is taken."""
        greedy = all(
            entry.sampling.temperature < GREEDY_BELOW and not entry.logits_params
            for entry in step.entries
            if entry.wanted
        )
        rows = _wanted_rows(step)
        max_rows = len(self._logits)
        for start in range(0, len(rows), max_rows):
            hidden = step.data[rows[start : start + max_rows]]
            into = self._logits[: len(hidden)]
            with self._in_runner():
                self._runner.logits(hidden, into, step.alone, self._communicator, greedy)
            yield from map(Logits, into)

    def _allocate(self, entry: BatchEntry) -> PagedEntry | None:
        table = self._tables[entry.request]
        try:
            if table.fault:
                return None
            if table.to_restore and (order := self._runner.pages.restore(table)):
                with self._in_runner():
                    self._runner.copy_slot(order, self._communicator)
            following = entry.following if self.draft_source else ()
            return self._runner.allocate(table, entry.position, entry.tokens, entry.drafts, following)
        except CacheFullError:
            table.fault = NO_ROOM
            return None

    def _without_faults(self, step: Step) -> Step:
        """An entry that failed goes on without its rows, so that the gateway hears of it in the order of steps."""
        faults = [self._tables[entry.request].fault for entry in step.entries]
        if not any(faults):
            return step
        succeeded = np.repeat(np.equal(faults, 0), [entry.tokens for entry in step.entries])
        entries = (
            replace(entry, tokens=0, wanted=0, fault=fault) if fault else entry
            for entry, fault in zip(step.entries, faults, strict=True)
        )
        return replace(step, entries=tuple(entries), data=step.data[succeeded])

    def _result(self, step: Step, logits: Iterator[Logits]) -> StepResult:
        chosen: list[tuple[int, ...]] = []
        logprobs: dict[int, list[TokenLogprobs]] = {}
        for index, entry in enumerate(step.entries):
            if entry.logits_params and entry.wanted:
                self._processors[entry.request].update(entry)
            tokens = [entry.fault] if entry.fault else []
            end = entry.position + entry.tokens
            for position in range(end - entry.wanted + 1, end + 1):
                if entry.logits_params:
                    processor = self._processors[entry.request]
                    token, logprob = processor.choose(next(logits).values, entry.sampling, position)
                    if logprob:
                        logprobs.setdefault(index, []).append(logprob)
                else:
                    token = sample(next(logits), entry.sampling, position)
                tokens.append(token)
            chosen.append(tuple(tokens))
        return StepResult(tuple(chosen), logprobs)


def _wanted_rows(step: Step) -> list[int]:
    return [row for entry, entry_rows in step.rows() for row in range(entry_rows.stop - entry.wanted, entry_rows.stop)]
