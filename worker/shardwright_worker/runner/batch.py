"""One session's requests on a stage: seating each part of a step, running them together, and sampling."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import numpy as np

from shardwright.protocol.frames import (
    NO_ROOM,
    NOT_FINITE,
    BatchEntry,
    LinkError,
    Release,
    SharePrefix,
    Step,
    StepResult,
    TokenLogprobs,
)
from shardwright_worker.kv_cache.allocator import BlockTable, CacheFullError, PagedEntry
from shardwright_worker.runner.lm_head import TOP_K, WantedLogits
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.sampling.logits_processors import LogitsProcessor
from shardwright_worker.sampling.sampler import GREEDY_BELOW, Logits, needs_only, sample
from shardwright_worker.tensor_parallel.communicator import Communicator


class BatchRunner:
    def __init__(self, stage: ModelRunner, peers: Communicator | None = None) -> None:
        self._stage, self._peers = stage, peers
        self._leases: dict[int, BlockTable] = defaultdict(BlockTable)
        self._choosers: dict[int, LogitsProcessor] = defaultdict(lambda: LogitsProcessor(stage.model.vocab_size))
        # Its own, so that it samples while another session has the device. Only the rows that are used take memory.
        self._logits = np.empty((stage.capacity.head_rows * stage.is_last, stage.model.vocab_size), np.float32)

    def share(self, frame: SharePrefix) -> None:
        lease = self._leases[frame.request]
        try:
            self._stage.pages.share(lease, self._leases.get(frame.source, BlockTable()), frame.pages)
        except CacheFullError:
            lease.fault = NO_ROOM

    def release(self, frame: Release) -> None:
        self._choosers.pop(frame.request, None)
        if frame.keep:
            self._stage.pages.keep(self._leases[frame.request])
        else:
            self._stage.pages.release(self._leases.pop(frame.request, BlockTable()))

    def release_all(self) -> None:
        while self._leases:
            self._stage.pages.release(self._leases.popitem()[1])

    def run(self, step: Step) -> Step | StepResult:
        if len({part.request for part in step.entries}) < len(step.entries):
            raise LinkError("a step names a request twice")
        seats = [seat for part in step.entries if (seat := self._seat(part))]
        step = self._without_faults(step)
        wanted, logits = self._wanted(step), None
        if seats:
            step = Step(
                step.entries, self._stage.forward(seats, step.data, step.alone, self._peers, wanted), step.alone
            )
            is_finite = np.isfinite(step.data).all(axis=1)
            if wanted:
                logits = [wanted.logits[row] for row in _wanted_rows(step)]
            if not is_finite.all():
                for part, rows in step.rows():
                    if not is_finite[rows].all():
                        self._leases[part.request].fault = NOT_FINITE
                if logits is not None:
                    sound = (not self._leases[part.request].fault for part in step.entries for _ in range(part.wanted))
                    logits = list(compress(logits, sound))
                step = self._without_faults(step)
        if not self._stage.is_last:
            return step
        return self._result(step, self._head_apart(step) if logits is None else iter(logits))

    def _wanted(self, step: Step) -> WantedLogits | None:
        """If the head can run in the layers' graph."""
        if (
            not self._stage.is_last
            or self._stage.slice
            or sum(part.wanted for part in step.entries) > len(self._logits)
        ):
            return None
        wanted = WantedLogits([], [], self._logits)
        for part, own in step.rows():
            rows = wanted.top if needs_only(TOP_K, part.sampling) and not part.logits_params else wanted.whole
            rows += range(own.stop - part.wanted, own.stop)
        return wanted

    def _head_apart(self, step: Step) -> Iterator[Logits]:
        """For a group, or for a prompt that is scored. Each lasts until the next is taken."""
        greedy = all(p.sampling.temperature < GREEDY_BELOW and not p.logits_params for p in step.entries if p.wanted)
        rows, most = _wanted_rows(step), len(self._logits)
        for start in range(0, len(rows), most):
            hidden = step.data[rows[start : start + most]]
            self._stage.logits(hidden, into := self._logits[: len(hidden)], step.alone, self._peers, greedy)
            yield from map(Logits, into)

    def _seat(self, part: BatchEntry) -> PagedEntry | None:
        lease = self._leases[part.request]
        if part.fault:
            lease.fault = part.fault
        try:
            return None if lease.fault else self._stage.seat(lease, part.position, part.tokens)
        except CacheFullError:
            lease.fault = NO_ROOM
            return None

    def _without_faults(self, step: Step) -> Step:
        """A part that failed goes on without its rows, so that the gateway hears of it in its turn."""
        faults = [self._leases[part.request].fault for part in step.entries]
        if not any(faults):
            return step
        sound = np.repeat(np.equal(faults, 0), [part.tokens for part in step.entries])
        parts = (replace(p, tokens=0, wanted=0, fault=f) if f else p for p, f in zip(step.entries, faults, strict=True))
        return Step(tuple(parts), step.data[sound], step.alone)

    def _result(self, step: Step, logits: Iterator[Logits]) -> StepResult:
        chosen, scores = list[tuple[int, ...]](), dict[int, list[TokenLogprobs]]()
        for index, part in enumerate(step.entries):
            if part.logits_params and part.wanted:
                self._choosers[part.request].follow(part)
            tokens, end = [part.fault] if part.fault else [], part.position + part.tokens
            for position in range(end - part.wanted + 1, end + 1):
                if part.logits_params:
                    token, score = self._choosers[part.request].choose(next(logits).values, part.sampling, position)
                    if score:
                        scores.setdefault(index, []).append(score)
                else:
                    token = sample(next(logits), part.sampling, position)
                tokens.append(token)
            chosen.append(tuple(tokens))
        return StepResult(tuple(chosen), scores)


def _wanted_rows(step: Step) -> list[int]:
    return [row for part, own in step.rows() for row in range(own.stop - part.wanted, own.stop)]
