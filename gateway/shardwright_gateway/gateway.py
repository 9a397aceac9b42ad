"""The gateway's state: the models that its assignment names, and a balancer for each one that has a plan."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from shardwright.api.plan import ModelRef, Plan, ReplicaPlan
from shardwright.api.spec import FaultTolerance
from shardwright.api.status import ASLEEP, SCALED_TO_ZERO, Condition
from shardwright.api.turns import WAITING_FOR_TURN
from shardwright.errors import ShardwrightError
from shardwright.model.pooling import Pooling
from shardwright.protocol.control import Assignment, GatewayReport, Problem, Protection
from shardwright.protocol.frames import PAGE_TOKENS
from shardwright.quantity import format_bytes
from shardwright.sources.peers.directory import PeerDirectory
from shardwright_gateway.draft_inspection import DraftInspector
from shardwright_gateway.engine.balancer import Balancer
from shardwright_gateway.engine.load_watcher import LoadWatcher
from shardwright_gateway.engine.recoveries import RecoveryLog
from shardwright_gateway.engine.replica import MAX_WAITING, Replica
from shardwright_gateway.engine.session import Caller
from shardwright_gateway.errors import unavailable
from shardwright_gateway.metrics.meter import Meter
from shardwright_gateway.model import Model, load_model
from shardwright_gateway.plan_history import FaultHistory, PlanHistory
from shardwright_gateway.tasks import run_in_thread, start_task

log = logging.getLogger(__name__)
_MAX_BACK_OFF_SECONDS = 30
_POLL_SECONDS = 0.05
_PROGRESS_SECONDS = 10  # how lately loading must have advanced, to count as advancing


class ServingModel(NamedTuple):
    """A model that takes requests, with its balancer and the plan whose context they must fit."""

    model: Model
    balancer: Balancer
    plan: ReplicaPlan


class _OpenReplica(NamedTuple):
    """A replica that takes new requests, and whose model the gateway has read."""

    model: Model
    replica: Replica
    plan: ReplicaPlan


class Gateway:
    """The state of one gateway process. It follows the operator's assignments, and tells the API what serves."""

    def __init__(self, caller: Caller, silence: Callable[[str], float], peers: PeerDirectory | None = None) -> None:
        """`silence` gives the seconds since a worker's last probe."""
        self.assignment: Assignment | None = None
        self.started = time.time()
        self.meter = Meter()
        self.history = PlanHistory()
        self.fault_history = FaultHistory()
        self.recoveries = RecoveryLog()
        self._caller = caller
        self._silence = silence
        self._loads = LoadWatcher(caller)
        self._peers = peers or PeerDirectory()
        self._drafts = DraftInspector(self._peers, self._model_named)
        self._balancers: dict[ModelRef, Balancer] = {}
        self._models: dict[ModelRef, Model | Problem] = {}
        self._loaders: dict[ModelRef, asyncio.Task[None]] = {}  # one for each model that is named, even when done
        self._waiting_for_model = 0  # requests
        self._last_had_model = time.monotonic()
        self._last_busy = time.monotonic()

    def assign(self, assignment: Assignment) -> None:
        """Takes up a new assignment from the operator."""
        if self._model_for_request():
            self._last_had_model = time.monotonic()
        self.assignment = assignment
        self._loads.assign(assignment)
        self._peers.set_addresses(assignment.addresses)
        self.history.record(assignment.plans, time.time())
        self.fault_history.record(assignment.standing.faults, time.time())
        planned = {plan.model for plan in assignment.plans}
        self._load_only(planned | {assignment.model})
        self._drafts.assign(assignment.draft, assignment.model)
        for ref in planned - self._balancers.keys():
            self._balancers[ref] = Balancer(
                self._caller, ref, self._silence, self._loads, self.recoveries, self._mark_superseded
            )
        for balancer in self._balancers.values():
            balancer.assign(assignment)
        self._balancers = {ref: balancer for ref, balancer in self._balancers.items() if ref in planned}
        self._mark_superseded()

    async def wait_for_model(self) -> ServingModel:
        """Returns the model for a new request. While none serves, it is held for as long as loading advances."""
        began = time.monotonic()
        self._waiting_for_model += 1
        try:
            while not (serving := self._model_for_request()):
                tolerance = self.assignment.fault_tolerance if self.assignment else FaultTolerance()
                outage = time.monotonic() - self._last_had_model
                if self._waiting_for_model > MAX_WAITING:
                    waiting = f"{MAX_WAITING} requests are already waiting"
                    raise unavailable(f"the model is not ready, and {waiting}: {self.why_not_serving()}", outage)
                if self._loads.has_waited_too_long(began, tolerance.hold_seconds):
                    raise unavailable(f"the model is not ready: {self.why_not_serving()}", outage)
                await asyncio.sleep(_POLL_SECONDS)
            return serving
        finally:
            self._waiting_for_model -= 1

    def serving_model(self, is_wanted: Callable[[Model], bool]) -> ServingModel | None:
        """Returns a model that takes requests and is wanted, if there is one just now."""
        return self._model_for_request(is_wanted)

    @property
    def replicas(self) -> list[Replica]:
        return [replica for balancer in self._balancers.values() for replica in balancer.replicas.values()]

    @property
    def is_asleep(self) -> bool:
        return self.assignment is not None and self.assignment.asleep

    @property
    def is_scaled_to_zero(self) -> bool:
        """This is true if the model has no workers on purpose, by sleep or by spec.replicas."""
        return self.is_asleep or any(condition.reason == SCALED_TO_ZERO for condition in self._conditions)

    def is_making_progress(self) -> bool:
        """Says whether anything is being done for a request that waits: a plan serves, or loading advances."""
        return bool(self.serving_plans()) or not self._loads.has_waited_too_long(-math.inf, _PROGRESS_SECONDS)

    def has_read(self, ref: ModelRef) -> bool:
        return self._model_named(ref) is not None

    def _model_named(self, ref: ModelRef) -> Model | None:
        model = self._models.get(ref)
        return model if isinstance(model, Model) else None

    def pooling(self) -> Pooling | None:
        """Returns that of the model which takes requests or, if none does, of the one that is wanted."""
        if serving := self._model_for_request():
            return serving.model.pooling
        wanted = self._models.get(self.assignment.model) if self.assignment else None
        return wanted.pooling if isinstance(wanted, Model) else None

    def serving_plans(self) -> list[ReplicaPlan]:
        """Returns the plans that new requests go to, oldest first."""
        plans = [plan for _, replica, plan in self._open_replicas() if replica.session]
        return sorted(plans, key=lambda plan: plan.epoch)

    def plan(self) -> Plan | None:
        """Joins each replica's serving plan, or else its newest, with what the operator has observed of them."""
        serving_epochs = {plan.epoch for plan in self.serving_plans()}
        best_last = sorted(self._assigned_plans, key=lambda plan: (plan.epoch in serving_epochs, plan.epoch))
        return Plan.joined({plan.replica: plan for plan in best_last}.values())

    def max_seq_len(self) -> int | None:
        """Returns the context that a new request can count on: the serving plans' or, if none serves, the newest's.

        A prompt goes to a replica that holds it, so the longest of a model's replicas counts. But while one model
        replaces another, a request may go to either.
        """
        by_model: dict[ModelRef, int] = {}
        newest = self.plan()
        for plan in self.serving_plans() or (newest.split() if newest else []):
            by_model[plan.model] = max(plan.max_seq_len, by_model.get(plan.model, 0))
        return min(by_model.values(), default=None)

    def next_plan(self) -> Plan | None:
        """Joins the plans that are loading while older ones of the same replicas serve."""
        serving_epochs = {plan.replica: plan.epoch for plan in self.serving_plans()}
        return Plan.joined(
            plan
            for plan in self._assigned_plans
            if plan.replica in serving_epochs and plan.epoch > serving_epochs[plan.replica]
        )

    def request_counts(self) -> tuple[int, int]:
        """Returns how many requests are running, and how many are waiting."""
        running = sum(len(replica.scheduler.running) for replica in self.replicas if replica.session)
        total = self._waiting_for_model + sum(replica.scheduler.load for replica in self.replicas)
        return running, total - running

    def kv_cache_tokens(self) -> dict[str, int]:
        """Returns the KV cache's size, what running requests hold and what only the prefix cache does, by pages."""
        managers = [replica.scheduler.block_manager for replica in self.replicas if replica.session]
        total = PAGE_TOKENS * sum(manager.total_pages for manager in managers)
        used = PAGE_TOKENS * sum(manager.used_pages for manager in managers)
        running = PAGE_TOKENS * sum(manager.running_pages for manager in managers)
        return {"total": total, "running": running, "kept": used - running}

    def protection(self) -> Protection:
        by_replica = [replica.protection() for replica in self.replicas]
        return Protection(
            running_tokens=sum(each.running_tokens for each in by_replica),
            protected_tokens=sum(each.protected_tokens for each in by_replica),
        )

    def why_not_serving(self) -> str:
        """Returns the most specific cause that is known."""
        for model in self._models.values():
            if isinstance(model, Problem):
                return model.message
        for replica in self.replicas:
            if not replica.session:
                if remaining := self._loads.remaining_bytes:
                    return f"the workers are still loading, with {format_bytes(remaining)} to go"
                return replica.failure
        for condition in self._conditions:
            if condition.type == "Stalled" and condition.status == "True":
                return condition.message
        for condition in self._conditions:
            if condition.reason in (ASLEEP, SCALED_TO_ZERO, WAITING_FOR_TURN):
                return condition.message
        if self.replicas:
            return "its pipelines are letting their last answers end"
        return "there is no plan yet"

    def report(self) -> GatewayReport:
        """Returns what the operator is told when it polls."""
        wanted = self.assignment.model if self.assignment else None
        outcome = self._models.get(wanted) if wanted else None
        model = outcome if isinstance(outcome, Model) else None
        serving_epochs = [plan.epoch for plan in self.serving_plans()]
        connected = []
        in_use = []
        for replica in self.replicas:
            if replica.session and self.has_read(replica.model):
                connected.append(replica.session.plan.epoch)
            if replica.last_plan and (replica.scheduler.load or (replica.session and replica.is_open)):
                in_use.append(replica.last_plan.epoch)
        has_requests = any(self.request_counts())
        now = time.monotonic()
        if has_requests or not serving_epochs:  # the time that loading takes is not idle time
            self._last_busy = now
        idle_since = max([self._last_busy, *(balancer.last_ended for balancer in self._balancers.values())])
        return GatewayReport(
            model=model.ref if model else wanted,
            profile=model.profile if model else None,
            profile_digest=model.profile_digest if model else None,
            problem=outcome if isinstance(outcome, Problem) else None,
            draft=self._drafts.finding,
            connected=sorted(set(connected)),
            in_use=sorted(in_use),
            draining=[plan.epoch for plan in self._assigned_plans if plan.draining_since is not None],
            has_requests=has_requests,
            idle_seconds=now - idle_since,
            serving=max(serving_epochs, default=None),
            link_error=None if serving_epochs else self.why_not_serving(),
            recoveries=self.recoveries.latest,
            protection=self.protection(),
        )

    @property
    def _assigned_plans(self) -> list[ReplicaPlan]:
        return self.assignment.plans if self.assignment else []

    @property
    def _conditions(self) -> list[Condition]:
        return self.assignment.standing.conditions if self.assignment else []

    def _load_only(self, refs: set[ModelRef]) -> None:
        """Begins to read each of these models that is new, and forgets all others."""
        for ref in self._loaders.keys() - refs:
            self._loaders.pop(ref).cancel()
        for ref in refs - self._loaders.keys():
            self._loaders[ref] = start_task(self._load(ref), "reading the model", partial(self._give_up_loading, ref))
            for model in list(self._models.values()):
                if isinstance(model, Model) and model.ref == ref:
                    self._models[ref] = model  # the same one, now named by its commit
        self._models = {ref: model for ref, model in self._models.items() if ref in refs}

    async def _load(self, ref: ModelRef) -> None:
        delay = 1
        while not self.has_read(ref):
            try:
                self._models[ref] = await run_in_thread(partial(load_model, ref, self._peers), "reading the model")
            except Exception as error:  # whatever it is, it belongs in status and not in a lost task
                if isinstance(error, ShardwrightError):
                    log.info("cannot read the model: %s", error)
                else:
                    log.exception("cannot read the model: %s", error)
                self._models[ref] = Problem(reason=getattr(error, "reason", "Failed"), message=str(error))
                await asyncio.sleep(delay)
                delay = min(delay * 2, _MAX_BACK_OFF_SECONDS)

    def _give_up_loading(self, ref: ModelRef) -> None:
        """Reports what `_load` cannot catch, such as a panic in the tokenizers library, which is no Exception."""
        if ref in self._loaders:
            message = "the gateway failed while it read the model; its log has the cause"
            self._models[ref] = Problem(reason="Failed", message=message)

    def _mark_superseded(self) -> None:
        """Closes each replica to new requests once the replica of the same index has served a newer model."""
        epochs = {replica: replica.last_plan.epoch for replica in self.replicas if replica.last_plan}
        newest = {replica.index: replica for replica in sorted(epochs, key=epochs.__getitem__)}
        for replica in epochs:
            replica.is_superseded = newest[replica.index] is not replica

    def _open_replicas(self) -> list[_OpenReplica]:
        found = []
        for ref, balancer in self._balancers.items():
            model = self._models.get(ref)
            for replica in balancer.open_replicas:
                if replica.last_plan and isinstance(model, Model):
                    found.append(_OpenReplica(model, replica, replica.last_plan))
        return found

    def _model_for_request(self, is_wanted: Callable[[Model], bool] = lambda _: True) -> ServingModel | None:
        """Prefers the newest model. While two serve, the older one takes what the newer has no capacity for."""

        def preference(candidate: _OpenReplica) -> tuple[bool, bool, int]:
            return candidate.replica.session is not None, candidate.replica.has_capacity, candidate.plan.epoch

        candidates = [candidate for candidate in self._open_replicas() if is_wanted(candidate.model)]
        best = max(candidates, key=preference, default=None)
        if best is None:
            return None
        balancer = self._balancers[best.replica.model]
        tool_format = self.assignment.tool_formats.get(best.replica.model.source, "") if self.assignment else ""
        return ServingModel(best.model.with_tool_format(tool_format), balancer, balancer.longest_plan)
