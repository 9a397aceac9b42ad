"""One session's requests on a stage: seating each part of a step, running them together, and sampling."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from shardwright.wire import NO_ROOM, NOT_FINITE, LinkError, Part, Release, Result, Score, Share, Step
from shardwright_worker.cache import CacheFullError, Lease, Seat
from shardwright_worker.choosing import Chooser, Logits
from shardwright_worker.peers import Peers
from shardwright_worker.sampling import GREEDY_BELOW, sample
from shardwright_worker.stage import Stage


class Requests:
    def __init__(self, stage: Stage, peers: Peers | None = None) -> None:
        self._stage, self._peers = stage, peers
        self._leases: dict[int, Lease] = defaultdict(Lease)
        self._choosers: dict[int, Chooser] = defaultdict(lambda: Chooser(stage.model.vocab_size))

    def share(self, frame: Share) -> None:
        lease = self._leases[frame.request]
        try:
            self._stage.pages.share(lease, self._leases.get(frame.source, Lease()), frame.pages)
        except CacheFullError:
            lease.fault = NO_ROOM

    def release(self, frame: Release) -> None:
        self._choosers.pop(frame.request, None)
        if frame.keep:
            self._stage.pages.keep(self._leases[frame.request])
        else:
            self._stage.pages.release(self._leases.pop(frame.request, Lease()))

    def release_all(self) -> None:
        while self._leases:
            self._stage.pages.release(self._leases.popitem()[1])

    def run(self, step: Step) -> Step | Result:
        if len({part.request for part in step.parts}) < len(step.parts):
            raise LinkError("a step names a request twice")
        seats = [seat for part in step.parts if (seat := self._seat(part))]
        step = self._without_faults(step)
        if seats:
            step = Step(step.parts, self._stage.forward(seats, step.data, step.alone, self._peers), step.alone)
            if not np.isfinite(step.data).all():
                for part, rows in step.rows():
                    if not np.isfinite(step.data[rows]).all():
                        self._leases[part.request].fault = NOT_FINITE
                step = self._without_faults(step)
        return self._result(step) if self._stage.is_last else step

    def _seat(self, part: Part) -> Seat | None:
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
        faults = [self._leases[part.request].fault for part in step.parts]
        if not any(faults):
            return step
        sound = np.repeat(np.equal(faults, 0), [part.tokens for part in step.parts])
        parts = (replace(p, tokens=0, wanted=0, fault=f) if f else p for p, f in zip(step.parts, faults, strict=True))
        return Step(tuple(parts), step.data[sound], step.alone)

    def _result(self, step: Step) -> Result:
        rows, draws = list[int](), list[tuple[int, int]]()  # each wanted row's part, and the position after it
        for index, (part, own) in enumerate(step.rows()):
            rows += range(own.stop - part.wanted, own.stop)
            draws += [(index, part.position + part.tokens - back) for back in reversed(range(part.wanted))]
            if part.steering and part.wanted:
                self._choosers[part.request].follow(part)
        scores: dict[int, list[Score]] = {}

        def choose(row: int, logits: Logits) -> int:
            index, position = draws[row]
            part = step.parts[index]
            if not part.steering:
                return sample(logits, part.sampling, position)
            token, score = self._choosers[part.request].choose(logits, part.sampling, position)
            if score:
                scores.setdefault(index, []).append(score)
            return token

        hidden = step.data if len(rows) == len(step.data) else step.data[rows]
        greedy = all(p.sampling.temperature < GREEDY_BELOW and not p.steering for p in step.parts if p.wanted)
        tokens = iter(self._stage.pick(hidden, choose, step.alone, self._peers, greedy))
        chosen = ((p.fault,) if p.fault else tuple(next(tokens) for _ in range(p.wanted)) for p in step.parts)
        return Result(tuple(chosen), scores)
