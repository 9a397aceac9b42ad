"""Load balancing among one model's replicas: by load and by cached prefix, and away from a replica that fails."""

import random
import time
from collections.abc import Callable

from shardwright.api.plan import ModelRef
from shardwright.protocol.control import Assignment
from shardwright_gateway.engine.replica import MAX_WAITING, Replica
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.engine.session import Caller
from shardwright_gateway.errors import ApiError, unavailable

# It is worth computing this many cached tokens again, to run beside one request fewer.
_TOKENS_PER_REQUEST = 256


class Balancer:
    """The replicas of one model, and the way in for its sequences."""

    def __init__(
        self, caller: Caller, model: ModelRef, silence: Callable[[str], float], on_connect: Callable[[], None]
    ) -> None:
        self.model = model
        self.replicas: dict[int, Replica] = {}  # by index
        self.last_ended = 0.0  # when a request last left
        self._caller = caller
        self._silence = silence
        self._on_connect = on_connect

    @property
    def open_replicas(self) -> list[Replica]:
        """These take new requests, even if they are down just now."""
        return [replica for replica in self.replicas.values() if replica.is_open]

    @property
    def is_closed(self) -> bool:
        return not self.open_replicas

    def assign(self, assignment: Assignment) -> None:
        """Adds and removes replicas to match the assignment, and moves the sequences of those that go."""
        indexes = {plan.replica for plan in assignment.plans if plan.model == self.model}
        removed = [self.replicas.pop(index) for index in self.replicas.keys() - indexes]
        for index in indexes - self.replicas.keys():
            self.replicas[index] = Replica(
                self._caller, self.model, index, self._silence, self._on_connect, self.rebalance
            )
        for replica in self.replicas.values():
            replica.set_assignment(assignment)
        for replica in self.replicas.values():  # only now, since one that goes down hands over to the others
            replica.apply_assignment()
        for replica in removed:
            replica.close()
            _move_all(replica, self._connected_replicas() or list(self.replicas.values()))
            for sequence in replica.hand_over():
                sequence.emit(unavailable("the model was replaced before this answer ended; send it again", 0))
        self.rebalance()

    def submit(self, sequences: list[Sequence]) -> None:
        """Queues the sequences of one request on one replica, or raises ApiError if too many are waiting."""
        connected = [replica for replica in self.open_replicas if replica.session]
        target = _best_replica(connected or self.open_replicas, sequences[0])
        waiting = sum(len(replica.scheduler.waiting) for replica in self.replicas.values())
        if waiting + len(sequences) > MAX_WAITING:
            if not connected:
                raise target.unavailable_error(f"{waiting} requests are already waiting for a plan")
            raise ApiError(429, f"{waiting} requests are already waiting; try again shortly", retry_after=1)
        target.submit(sequences)
        self.rebalance()

    def withdraw(self, sequence: Sequence) -> None:
        for replica in self.replicas.values():
            replica.withdraw(sequence)
        self.last_ended = time.monotonic()
        self.rebalance()

    def rebalance(self) -> None:
        """Leaves no sequence on a replica that is down while another is up, or queued while another has capacity."""
        if len(self.replicas) < 2:
            return
        connected = self._connected_replicas()
        if not connected:
            return
        for replica in self.replicas.values():
            if not replica.session:
                _move_all(replica, connected)
            for _ in range(len(replica.scheduler.waiting)):
                free = [other for other in connected if other.has_capacity and other is not replica]
                if not (free and replica.is_blocked):
                    break
                sequence = replica.scheduler.waiting[0]
                replica.withdraw(sequence)
                _best_replica(free, sequence).submit([sequence])

    def _connected_replicas(self) -> list[Replica]:
        """Returns the open ones, or else those that drain, which are better than none for an answer that has begun."""
        connected = [replica for replica in self.replicas.values() if replica.session]
        return [replica for replica in connected if replica.is_open] or connected


def _move_all(source: Replica, targets: list[Replica]) -> None:
    if targets:
        for sequence in source.hand_over():
            _best_replica(targets, sequence).submit([sequence])


def _best_replica(replicas: list[Replica], sequence: Sequence) -> Replica:
    def cost(replica: Replica) -> tuple[bool, int, float]:
        scheduler = replica.scheduler
        prefix = scheduler.block_manager.find_prefix(sequence.as_array(), sequence.cache_scope, sequence.can_rewind)
        # Ties are broken by chance, or gateways that cannot see each other's requests would all choose the first.
        return not replica.has_capacity, scheduler.load * _TOKENS_PER_REQUEST - prefix.length, random.random()

    return min(replicas, key=cost) if len(replicas) > 1 else replicas[0]
