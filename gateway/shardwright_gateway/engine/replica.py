"""Keeping one replica's requests going: on its newest plan that can serve, replayed after each fault or switch."""

import asyncio
import logging
import time
from collections.abc import Callable

from shardwright.api.plan import ModelRef, ReplicaPlan
from shardwright.protocol.control import Assignment
from shardwright.protocol.frames import LinkError, Ping, StepResult
from shardwright_gateway.engine.scheduler import Scheduler, Sequence
from shardwright_gateway.engine.session import Caller, Session
from shardwright_gateway.errors import ApiError

log = logging.getLogger(__name__)
MAX_WAITING = 256
_REDIAL_SECONDS = 0.1
_WATCH_SECONDS = 0.25


def unavailable(message: str, down_seconds: float) -> ApiError:
    """Nobody knows when it will be back. The best guess is that an outage lasts as long again."""
    return ApiError(503, message, code="model_unavailable", retry_after=min(max(round(down_seconds), 1), 60))


class Replica:
    def __init__(
        self,
        caller: Caller,
        model: ModelRef,
        replica: int,
        silence: Callable[[str], float],
        on_change: Callable[[bool], None],
    ) -> None:
        """`on_change` hears when requests may be better off elsewhere, and whether that is for a new session."""
        self.model, self.replica = model, replica
        self.scheduler = Scheduler()
        self.session: Session | None = None
        self.last_plan: ReplicaPlan | None = None
        self.failure = "the workers are still loading"
        self.resumed = 0
        self.is_superseded = False  # its replica serves a newer model
        self._caller, self._silence, self._on_change = caller, silence, on_change
        self._plans: dict[int, ReplicaPlan] = {}
        self._down_since = time.monotonic()
        self._arrivals: dict[Sequence, float] = {}
        self._dialling: dict[int, tuple[object, asyncio.Task[None]]] = {}
        self._reading: list[asyncio.Task[None]] = []
        self._pinged = False
        self._watching = asyncio.create_task(self._watch())

    @property
    def is_open(self) -> bool:
        """Whether it takes new requests."""
        stays = any(plan.draining_since is None for plan in self._plans.values())
        return stays and self.last_plan is not None and not self.is_superseded

    @property
    def has_room(self) -> bool:
        scheduler = self.scheduler
        return not (scheduler.waiting or scheduler.crowded) and len(scheduler.running) < scheduler.max_concurrency

    @property
    def is_blocked(self) -> bool:
        """Whether a request waits for room, and not just for a prefix that is being computed."""
        return bool(self.scheduler.waiting) and not self.scheduler.expects_prefix

    def learn(self, assignment: Assignment) -> None:
        self._assignment = assignment
        self._plans = {p.epoch: p for p in assignment.plans if (p.model, p.replica) == (self.model, self.replica)}
        self.scheduler.max_concurrency = assignment.max_concurrency
        self.scheduler.timeout_seconds = assignment.timeouts.request_seconds
        self.scheduler.prefix_reuse, self.scheduler.speculation = assignment.prefix_reuse, assignment.speculation

    def follow(self) -> None:
        """Act on what it has learnt."""
        if self.session and self.session.plan.epoch not in self._plans:
            self._lose("a new plan is loading", replay=False)
        self._dial()
        self._pump()

    def submit(self, sequences: list[Sequence]) -> None:
        for sequence in sequences:
            if not self.last_plan or self._fit(sequence, self.last_plan):
                self._arrivals[sequence] = time.monotonic()
                self.resumed += sequence.is_adopted
                (self.scheduler.waiting.appendleft if sequence.is_adopted else self.scheduler.waiting.append)(sequence)
        self._pump()

    def withdraw(self, sequence: Sequence) -> None:
        if self._arrivals.pop(sequence, None) is not None:
            self.scheduler.remove(sequence)
            self._pump()

    def hand_over(self) -> list[Sequence]:
        """Give up all requests. It must be down."""
        sequences = self.scheduler.sequences
        for sequence in sequences:
            sequence.is_adopted |= sequence in self.scheduler.running
            self.withdraw(sequence)
        return sequences

    def close(self) -> None:
        self._hang_up()
        for task in [self._watching, *(task for _, task in self._dialling.values())]:
            task.cancel()

    def _dial(self) -> None:
        """Keep trying each plan that is newer than the one in use, afresh whenever one of its workers moves."""
        serving, addresses = self.session.plan.epoch if self.session else 0, self._assignment.addresses
        plans = {epoch: plan for epoch, plan in self._plans.items() if epoch > serving}
        routes = {epoch: [addresses.get(shard.worker) for shard in plan.shards] for epoch, plan in plans.items()}
        for epoch, (route, task) in list(self._dialling.items()):
            if routes.get(epoch) != route:
                task.cancel()
                del self._dialling[epoch]
        for epoch in plans.keys() - self._dialling.keys():
            self._dialling[epoch] = (routes[epoch], asyncio.create_task(self._connect(plans[epoch])))

    async def _connect(self, plan: ReplicaPlan) -> None:
        began = time.monotonic()
        while True:
            try:
                session = await Session.open(self._caller, self._assignment, plan)
                break
            except LinkError as error:
                self.failure = str(error)
                await asyncio.sleep(min(_REDIAL_SECONDS + (time.monotonic() - began) / 50, 2))
        del self._dialling[plan.epoch]
        self._hang_up()
        log.info("serving epoch %d: %s", plan.epoch, plan.summary())
        self.session, self.last_plan, self._pinged = session, plan, False
        self.resumed += len(self.scheduler.running)
        self.scheduler.restart(plan.cache_tokens, len(plan.groups), plan.slots, plan.step_tokens)
        for sequence in self.scheduler.sequences:
            self._fit(sequence, plan)
        self._reading = [asyncio.create_task(self._read(session, results)) for results in (True, False)]
        self._dial()
        self._pump()
        self._on_change(True)

    def _fit(self, sequence: Sequence, plan: ReplicaPlan) -> bool:
        sequence.plan, sequence.max_length = plan, min(sequence.max_length, plan.max_seq_len)
        if len(sequence.tokens) >= sequence.max_length:
            self._fail(sequence, unavailable("the context was shortened before this answer ended", 0))
        return len(sequence.tokens) < sequence.max_length

    async def _read(self, session: Session, results: bool) -> None:
        try:
            while results:
                frame = await session.receive()
                if isinstance(frame, StepResult):
                    self.scheduler.take(frame)
                    self._pump()
                else:
                    self._pinged = False
            await session.closed()
        except LinkError as error:
            self._lose(str(error))

    def _pump(self) -> None:
        if self.session:
            self.session.send(*self.scheduler.frames())

    def _hang_up(self) -> None:
        if self.session:
            self.session.close()
        for task in self._reading:
            task.cancel()
        self.session, self._reading = None, []

    def _lose(self, cause: str, replay: bool = True) -> None:
        """`replay` is whether this counts against the requests: one that breaks a worker must not do so for ever."""
        log.info("replica %d is down: %s", self.replica, cause)
        self._hang_up()
        self.failure, self._down_since = cause, time.monotonic()
        for sequence in list(self.scheduler.running):
            sequence.replays += replay
            if sequence.replays > self._assignment.fault_tolerance.max_retries:
                self._fail(sequence, self.unavailable(f"this request failed {sequence.replays} times in a row"))
        self._dial()
        self._on_change(False)

    def _fail(self, sequence: Sequence, error: ApiError) -> None:
        self.scheduler.remove(sequence)
        sequence.emit(error)

    def unavailable(self, what: str) -> ApiError:
        return unavailable(f"{what} ({self.failure}); see the model's conditions", time.monotonic() - self._down_since)

    async def _watch(self) -> None:
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if self.session:
                self._on_change(False)  # first, while it shows that another gateway has filled the cache
                self.scheduler.crowded = False
                self._pump()
                self._check(self.session)
                continue
            hold = self._assignment.fault_tolerance.hold_seconds
            for sequence in self.scheduler.sequences:
                if time.monotonic() - max(self._down_since, self._arrivals[sequence]) > hold:
                    self._fail(sequence, self.unavailable(f"no plan could serve this request for {hold} s"))

    def _check(self, session: Session) -> None:
        """A busy worker still sends probes, so a long step is told from a frozen worker well before it times out."""
        quiet, tolerance = time.monotonic() - session.heard, self._assignment.fault_tolerance
        limit = self._assignment.timeouts.request_seconds * len(session.plan.shards)
        silent = [shard.node for shard in session.plan.shards if self._silence(shard.worker) > tolerance.patience]
        if silent and quiet > tolerance.patience:
            self._lose(f"the worker on {silent[0]} has been silent for {tolerance.patience} s")
        elif quiet > limit + 1:
            self._lose(f"no step came back in {limit} s; on slow nodes raise spec.timeouts.requestSeconds")
        elif quiet > 0.5 and not self._pinged:
            self._pinged = True
            session.send(Ping())
