"""Sharing one model's requests among its replicas: by load and cached prefix, and away from one that fails."""

import random
import time
from collections.abc import Callable

from shardwright.api.plan import ModelRef
from shardwright.protocol.control import Assignment
from shardwright_gateway.engine.replica import MAX_WAITING, Replica, unavailable
from shardwright_gateway.engine.scheduler import Sequence
from shardwright_gateway.engine.session import Caller
from shardwright_gateway.errors import ApiError

_TOKENS_PER_REQUEST = 256  # of a prompt, which it is worth computing again to run beside one request fewer


class Balancer:
    def __init__(
        self, caller: Caller, model: ModelRef, silence: Callable[[str], float], on_connect: Callable[[], None]
    ) -> None:
        self.model = model
        self.pipelines: dict[int, Replica] = {}  # by replica
        self.last_ended = 0.0  # when a request last left
        self._caller, self._silence, self._on_connect = caller, silence, on_connect

    @property
    def open(self) -> list[Replica]:
        """Those that take new requests, even if they are down just now."""
        return [pipeline for pipeline in self.pipelines.values() if pipeline.is_open]

    @property
    def is_closed(self) -> bool:
        return not self.open

    def assign(self, assignment: Assignment) -> None:
        replicas = {plan.replica for plan in assignment.plans if plan.model == self.model}
        gone = [self.pipelines.pop(replica) for replica in self.pipelines.keys() - replicas]
        for replica in replicas - self.pipelines.keys():
            self.pipelines[replica] = Replica(self._caller, self.model, replica, self._silence, self._changed)
        for pipeline in self.pipelines.values():
            pipeline.learn(assignment)
        for pipeline in self.pipelines.values():  # only now, since one that goes down hands over to the others
            pipeline.follow()
        for pipeline in gone:
            pipeline.close()
            heirs = self._up() or list(self.pipelines.values())
            self._move(pipeline, heirs)
            for sequence in pipeline.hand_over():
                sequence.emit(unavailable("the model was replaced before this answer ended; send it again", 0))
        self.balance()

    def submit(self, sequences: list[Sequence]) -> None:
        up = [pipeline for pipeline in self.open if pipeline.session]
        target = _best(up or self.open, sequences[0])
        waiting = sum(len(pipeline.scheduler.waiting) for pipeline in self.pipelines.values())
        if waiting + len(sequences) > MAX_WAITING:
            if not up:
                raise target.unavailable(f"{waiting} requests are already waiting for a plan")
            raise ApiError(429, f"{waiting} requests are already waiting; try again shortly", retry_after=1)
        target.submit(sequences)
        self.balance()

    def withdraw(self, sequence: Sequence) -> None:
        for pipeline in self.pipelines.values():
            pipeline.withdraw(sequence)
        self.last_ended = time.monotonic()
        self.balance()

    def balance(self) -> None:
        """No request stays on a pipeline that is down while another is up, nor queues while another has room."""
        if len(self.pipelines) < 2 or not (up := self._up()):
            return
        for pipeline in self.pipelines.values():
            if not pipeline.session:
                self._move(pipeline, up)
            for _ in range(len(pipeline.scheduler.waiting)):
                free = [other for other in up if other.has_room and other is not pipeline]
                if not (free and pipeline.is_blocked):
                    break
                sequence = pipeline.scheduler.waiting[0]
                pipeline.withdraw(sequence)
                _best(free, sequence).submit([sequence])

    def _changed(self, connected: bool) -> None:
        if connected:
            self._on_connect()
        self.balance()

    def _up(self) -> list[Replica]:
        """One that drains is better than none for an answer that has begun."""
        up = [pipeline for pipeline in self.pipelines.values() if pipeline.session]
        return [pipeline for pipeline in up if pipeline.is_open] or up

    def _move(self, source: Replica, targets: list[Replica]) -> None:
        for sequence in source.hand_over() if targets else ():
            _best(targets, sequence).submit([sequence])


def _best(pipelines: list[Replica], sequence: Sequence) -> Replica:
    def cost(pipeline: Replica) -> tuple[bool, int, float]:
        scheduler = pipeline.scheduler
        cached = scheduler.pool.source(sequence.as_array(), sequence.scope, sequence.rewinds)[1]
        # By chance among equals, or gateways that cannot see each other's requests would all choose the first.
        return not pipeline.has_room, scheduler.load * _TOKENS_PER_REQUEST - cached, random.random()

    return min(pipelines, key=cost) if len(pipelines) > 1 else pipelines[0]
