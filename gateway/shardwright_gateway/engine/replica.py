"""One replica as the gateway drives it: on its newest plan that can serve, restoring after each fault or switch."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any

from shardwright.api.plan import ModelRef, ReplicaPlan
from shardwright.protocol.control import Assignment, Protection
from shardwright.protocol.drafts import Draft
from shardwright.protocol.frames import LinkError, Ping, StepResult
from shardwright_gateway.engine.dialer import OWN_FAILURE, Dialer
from shardwright_gateway.engine.load_watcher import LoadWatcher
from shardwright_gateway.engine.recoveries import RecoveryLog, Resumption
from shardwright_gateway.engine.restoring.handover import Handover
from shardwright_gateway.engine.restoring.protection import watch_protection
from shardwright_gateway.engine.scheduler import Scheduler
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.engine.session import Caller, Session
from shardwright_gateway.engine.speculation.speculator import SpeculationTerms
from shardwright_gateway.errors import ApiError, internal_error, unavailable
from shardwright_gateway.tasks import start_task

log = logging.getLogger(__name__)
MAX_WAITING = 256  # sequences, over all replicas of a model
_WATCHDOG_SECONDS = 0.25
_PING_AFTER_SECONDS = 0.5
_RESTART_SECONDS = 1  # after a bug, so that one which comes every time does not flood the log
_UPGRADE_SECONDS = 30  # after which a client that needs newer workers should try again


class Replica:
    """The engine loop of one replica: a scheduler, the session that carries its steps, and failover between plans."""

    def __init__(
        self,
        caller: Caller,
        model: ModelRef,
        index: int,
        silence: Callable[[str], float],
        loads: LoadWatcher,
        recoveries: RecoveryLog,
        on_connect: Callable[[], None],
        rebalance: Callable[[], None],
        relocate: Callable[[Sequence], None],
    ) -> None:
        """Starts the replica's watchdog. It connects once it has been given an assignment.

        `silence` gives the seconds since a worker's last probe. `on_connect` is called for each new session, and
        `rebalance` whenever requests may be better off on another replica. `relocate` takes over a sequence that is
        too long for this one.
        """
        self.model = model
        self.index = index
        self.scheduler = Scheduler()
        self.scheduler.on_resumed = self._count_resumption
        self.session: Session | None = None  # None while it is down
        self.last_plan: ReplicaPlan | None = None  # that of its latest session
        self.failure = "the workers are still loading"  # why it is down
        self.resumed = 0  # how many sequences it has gone on with after a fault or a switch, for the metrics
        self.is_superseded = False  # the replica of the same index serves a newer model
        self._caller = caller
        self._silence = silence
        self._loads = loads
        self._recoveries = recoveries
        self._resumptions: list[Resumption] = []  # of the recovery under way
        self._on_connect = on_connect
        self._rebalance = rebalance
        self._relocate = relocate
        self._plans: dict[int, ReplicaPlan] = {}  # by epoch
        self._down_since = time.monotonic()
        self._arrived_at: dict[Sequence, float] = {}
        self._dialer = Dialer(self._open_session, self._hand_over, self._switch_to, self._set_failure, self._start_task)
        self._session_tasks: set[asyncio.Task[None]] = set()
        self._pings: deque[asyncio.Event] = deque()  # that have yet to come back
        self._is_closed = False
        self._watchdog = self._start_task(self._watch(), "watchdog")

    @property
    def is_open(self) -> bool:
        """This is true if it takes new requests, even if it is down just now."""
        is_staying = any(plan.draining_since is None for plan in self._plans.values())
        return is_staying and self.last_plan is not None and not self.is_superseded

    @property
    def has_untried_plan(self) -> bool:
        """This is true until it has found out, for each plan that it could move to, whether that one serves."""
        return self._dialer.has_untried_plan

    @property
    def longest_plan(self) -> ReplicaPlan:
        """This is the plan that serves or, while it is down, the one with the longest context that may serve next."""
        if self.session:
            return self.session.plan
        return max(self._plans.values(), key=lambda plan: (plan.max_seq_len, plan.epoch))

    def holds(self, sequence: Sequence) -> bool:
        """Returns whether its context has room for the sequence's tokens and one more."""
        return len(sequence.tokens) < self.longest_plan.max_seq_len

    @property
    def has_capacity(self) -> bool:
        """This is true if a new request would start at once."""
        scheduler = self.scheduler
        if scheduler.is_cache_full or not all(map(scheduler.restorer.is_looking_up, scheduler.waiting)):
            return False
        return scheduler.load < scheduler.max_concurrency

    @property
    def is_blocked(self) -> bool:
        """This is true if a request waits for capacity, and not just for a prefix that is being computed."""
        return bool(self.scheduler.waiting) and not self.scheduler.awaits_prefix

    def protection(self) -> Protection:
        """Sequences that wait for a plan count as running, with nothing protected."""
        running = self.scheduler.running.values() if self.session else ()
        return Protection(
            running_tokens=sum(sequence.computed for sequence in self.scheduler.sequences),
            protected_tokens=sum(min(each.protected_tokens, each.sequence.computed) for each in running),
        )

    def set_assignment(self, assignment: Assignment) -> None:
        """Stores its plans and settings. Nothing comes of them until `apply_assignment`."""
        self._assignment = assignment
        self._plans = {
            plan.epoch: plan for plan in assignment.plans if plan.model == self.model and plan.replica == self.index
        }
        self.scheduler.max_concurrency = assignment.max_concurrency
        self.scheduler.timeout_seconds = assignment.timeouts.request_seconds
        self.scheduler.prefix_reuse = assignment.prefix_reuse
        self.scheduler.speculation = assignment.speculation
        self._set_naming_terms()

    def apply_assignment(self) -> None:
        """Leaves a plan that has been withdrawn, and begins to connect to newer ones."""
        if self.session and self.session.plan.epoch not in self._plans:
            self._go_down("a new plan is loading", is_fault=False)
        for sequence in self._give_up_too_long():
            self._relocate(sequence)
        self._connect_to_newer_plans()
        self._send_steps()

    def submit(self, sequences: list[Sequence]) -> None:
        """Queues sequences that it `holds`."""
        for sequence in sequences:
            sequence.plan = self.longest_plan
            self._arrived_at[sequence] = time.monotonic()
            if sequence.has_output and not sequence.computed:  # it began at another gateway
                sequence.interrupted_at = len(sequence.tokens) - 1
            if sequence.is_adopted:
                self.resumed += 1
                self.scheduler.waiting.appendleft(sequence)
            else:
                self.scheduler.waiting.append(sequence)
        self._send_steps()

    def withdraw(self, sequence: Sequence) -> None:
        if self._arrived_at.pop(sequence, None) is not None:
            self.scheduler.remove(sequence)
            self._send_steps()

    def give_up(self, sequence: Sequence) -> None:
        """Lets go of a sequence, for another replica to take. It sends nothing, so the others stay as they are."""
        if sequence in self.scheduler.running:
            sequence.is_adopted = True
            sequence.interrupt()
        del self._arrived_at[sequence]
        self.scheduler.remove(sequence)

    def close(self) -> None:
        self._is_closed = True
        self._stop_tasks()

    def unavailable_error(self, what: str) -> ApiError:
        return unavailable(f"{what} ({self.failure}); see the model's conditions", time.monotonic() - self._down_since)

    def _start_task(self, work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        return start_task(work, f"the {name} of replica {self.index}", on_failure=self._restart)

    def _start_session_task(self, work: Coroutine[Any, Any, None], name: str) -> asyncio.Task[None]:
        """Starts a task that ends with the session at the latest."""
        task = self._start_task(work, name)
        self._session_tasks.add(task)
        task.add_done_callback(self._session_tasks.discard)
        return task

    def _set_naming_terms(self) -> None:
        """Once `quantization.minimum` has been raised, new requests find no page that was computed below it."""
        precisions = [self._assignment.standing.quantization.minimum]
        precisions += [self.last_plan.precision] if self.last_plan else []
        lowest = max(precisions, key=lambda precision: precision.rank)
        self.scheduler.restorer.roots.terms = f"{self.model.model_dump_json()} {lowest}"

    def _stop_tasks(self) -> None:
        self._close_session()
        self._watchdog.cancel()
        self._dialer.stop()

    def _restart(self) -> None:
        """Starts afresh after a bug has ended one of its tasks. Until it has connected again, it shows as down.

        Its sequences fail and are not replayed, since any of them may be the cause, or may have been left half changed.
        """
        if self._is_closed:
            return
        self._stop_tasks()
        self.failure = OWN_FAILURE
        self._down_since = time.monotonic()
        self._watchdog = self._start_task(self._reconnect_and_watch(), "watchdog")
        for sequence in self.scheduler.clear():
            sequence.emit(internal_error())
        self._arrived_at.clear()

    async def _reconnect_and_watch(self) -> None:
        await asyncio.sleep(_RESTART_SECONDS)
        self._connect_to_newer_plans()
        await self._watch()

    def _connect_to_newer_plans(self) -> None:
        self._dialer.dial(self._plans, self._assignment.addresses, self.session.plan.epoch if self.session else 0)

    async def _open_session(self, plan: ReplicaPlan) -> Session:
        return await Session.open(self._caller, self._assignment, plan)

    def _set_failure(self, cause: str) -> None:
        self.failure = cause

    async def _hand_over(self, new: Session) -> None:
        """Returns early if the old session ends. Raises LinkError if the new one does, and the old then serves on."""
        old = self.session
        if not old or old.is_older or new.is_older:
            return
        handover = Handover(self.scheduler, old, new, self._flush)
        task = self._start_session_task(handover.run(), "handover")
        try:
            await asyncio.wait([task])
            if handover.is_new_broken:
                raise LinkError("a worker of the new plan failed before it served")
        except BaseException:  # also when the new plan is withdrawn
            task.cancel()
            new.close()
            self.scheduler.is_paused = False
            self._send_steps()
            raise

    def _switch_to(self, session: Session) -> None:
        """Serves on a new session. Whatever was running is restored as far as it can be, and replayed from there."""
        plan = session.plan
        self._close_session()
        self.session = session
        session.last_heard = max(session.last_heard, time.monotonic())  # a handover may have taken minutes
        self.last_plan = plan
        self._set_naming_terms()
        self._loads.forget_loads()
        log.info("serving epoch %d: %s", plan.epoch, plan.summary())
        too_long = self._give_up_too_long()
        self.resumed += len(self.scheduler.running) + self.scheduler.handed_over
        self.scheduler.restorer.is_on = not session.is_older
        self.scheduler.max_seq_len = plan.max_seq_len
        layout = plan.cache_tokens, len(plan.groups), plan.slots, plan.step_tokens, plan.checkpoints or 0
        self.scheduler.restart(*layout, session.is_older, SpeculationTerms.of(plan, session.is_older))
        for sequence in self.scheduler.sequences:
            sequence.plan = plan
        self._start_session_task(self._read_results(session), "engine loop")
        self._start_session_task(self._wait_for_hang_up(session), "link reader")
        self._start_session_task(watch_protection(self.scheduler, session), "protection watcher")
        self._connect_to_newer_plans()
        self._send_steps()
        self._on_connect()
        for sequence in too_long:
            self._relocate(sequence)
        self._rebalance()

    def _give_up_too_long(self) -> list[Sequence]:
        """Returns the sequences that a new plan's shorter context has no room for."""
        too_long = [sequence for sequence in self.scheduler.sequences if not self.holds(sequence)]
        for sequence in too_long:
            self.give_up(sequence)
        return too_long

    async def _read_results(self, session: Session) -> None:
        try:
            while True:
                frame = await session.receive()
                if isinstance(frame, StepResult):
                    for sequence in self.scheduler.update_from_result(frame):
                        self.give_up(sequence)
                        sequence.is_adopted = True
                        self._relocate(sequence)
                    self._send_steps()
                    self._record_recovery(session)
                elif isinstance(frame, Draft):
                    self.scheduler.take_draft(frame)
                    self._send_steps()
                elif self._pings:
                    self._pings.popleft().set()
        except LinkError as error:
            self._go_down(str(error), is_fault=True)

    async def _wait_for_hang_up(self, session: Session) -> None:
        try:
            await session.wait_closed()
        except LinkError as error:
            self._go_down(str(error), is_fault=True)

    def _send_steps(self) -> None:
        if session := self.session:
            if session.is_older:
                self._refuse_embeddings()
            session.send(*self.scheduler.schedule())
            for lookup in self.scheduler.restorer.take_new_lookups():
                self._start_session_task(lookup.run(session.ask_all, self._send_steps), "lookup")

    def _refuse_embeddings(self) -> None:
        message = "the workers are of the previous release, which has no embeddings; try again after the upgrade"
        for sequence in self.scheduler.sequences:
            if sequence.pooler:
                self._fail(sequence, unavailable(message, _UPGRADE_SECONDS))

    def _ping(self, session: Session) -> asyncio.Event:
        self._pings.append(asyncio.Event())
        session.send(Ping())
        return self._pings[-1]

    async def _flush(self) -> None:
        """Returns once every worker has done all that the scheduler has for it so far."""
        self._send_steps()
        if self.session:
            await self._ping(self.session).wait()

    def _count_resumption(self, resumption: Resumption) -> None:
        self._recoveries.count(resumption)
        self._resumptions.append(resumption)

    def _record_recovery(self, session: Session) -> None:
        if self._resumptions and all(sequence.interrupted_at is None for sequence in self.scheduler.sequences):
            self._recoveries.record(session.plan.epoch, self._resumptions)
            self._resumptions = []

    def _close_session(self) -> None:
        if self.session:
            self.session.close()
        self.session = None
        self.scheduler.is_paused = False
        self._pings.clear()
        for task in self._session_tasks:
            task.cancel()

    def _go_down(self, cause: str, is_fault: bool) -> None:
        """Drops the session. A fault counts against the running sequences, so that none breaks workers for ever."""
        log.info("replica %d is down: %s", self.index, cause)
        self._close_session()
        self.failure = cause
        self._down_since = time.monotonic()
        for sequence in list(self.scheduler.running):
            if is_fault:
                sequence.replays += 1
            if sequence.replays > self._assignment.fault_tolerance.max_retries:
                self._fail(sequence, self.unavailable_error(f"this request failed {sequence.replays} times in a row"))
        self._connect_to_newer_plans()
        self._rebalance()

    def _fail(self, sequence: Sequence, error: ApiError) -> None:
        self.scheduler.remove(sequence)
        sequence.emit(error)

    async def _watch(self) -> None:
        """Does what no frame prompts: it retries a full KV cache, and enforces the timeouts."""
        while True:
            await asyncio.sleep(_WATCHDOG_SECONDS)
            if self.session:
                self._rebalance()  # first, while it still shows that another gateway has filled the KV cache
                self.scheduler.is_cache_full = False
                self._send_steps()
                self._check_liveness(self.session)
            else:
                self._fail_overdue()

    def _fail_overdue(self) -> None:
        hold = self._assignment.fault_tolerance.hold_seconds
        for sequence in self.scheduler.sequences:
            waiting_since = max(self._down_since, self._arrived_at[sequence])
            if self._loads.has_waited_too_long(waiting_since, hold):
                self._fail(sequence, self.unavailable_error(f"no plan could serve this request for {hold} s"))

    def _check_liveness(self, session: Session) -> None:
        """Tells a frozen worker from a long step well before the timeout, since a busy worker still sends probes."""
        quiet_seconds = time.monotonic() - session.last_heard
        patience = self._assignment.fault_tolerance.patience
        timeout = self._assignment.timeouts.request_seconds * len(session.plan.shards)
        silent_nodes = [shard.node for shard in session.plan.shards if self._silence(shard.worker) > patience]
        if silent_nodes and quiet_seconds > patience:
            self._go_down(f"the worker on {silent_nodes[0]} has been silent for {patience} s", is_fault=True)
        elif quiet_seconds > timeout + 1:
            cause = f"no step came back in {timeout} s; on slow nodes raise spec.timeouts.requestSeconds"
            self._go_down(cause, is_fault=True)
        elif quiet_seconds > _PING_AFTER_SECONDS and not self._pings:
            self._ping(session)
