"""The gateway's state: the models that its assignment names, and a router for each that has a plan."""

import asyncio
import logging
import time
from collections.abc import Callable

from shardwright.api.plan import ModelRef, Plan, ReplicaPlan
from shardwright.api.spec import FaultTolerance
from shardwright.api.status import ASLEEP, SCALED_TO_ZERO
from shardwright.errors import ShardwrightError
from shardwright.protocol.control import Assignment, GatewayReport, Problem
from shardwright.protocol.frames import PAGE_TOKENS
from shardwright_gateway.engine.balancer import Balancer
from shardwright_gateway.engine.replica import MAX_WAITING, Replica, unavailable
from shardwright_gateway.engine.session import Caller
from shardwright_gateway.metrics.meter import Meter
from shardwright_gateway.model import Model, load_model
from shardwright_gateway.plan_history import PlanHistory

log = logging.getLogger(__name__)
_LONGEST_BACK_OFF = 30


class Gateway:
    def __init__(self, caller: Caller, silence: Callable[[str], float]) -> None:
        self.assignment: Assignment | None = None
        self.routers: dict[ModelRef, Balancer] = {}
        self.started = time.time()
        self.meter = Meter()
        self.history = PlanHistory()
        self._caller, self._silence = caller, silence
        self._models: dict[ModelRef, Model | Problem] = {}
        self._loading: dict[ModelRef, asyncio.Task[None]] = {}
        self._waiting = 0
        self._last_had_model = self._last_busy = time.monotonic()

    def assign(self, assignment: Assignment) -> None:
        if self.current():
            self._last_had_model = time.monotonic()
        self.assignment = assignment
        self.history.note(assignment.plans, time.time())
        planned = {plan.model for plan in assignment.plans}
        for ref in self._loading.keys() - planned - {assignment.model}:
            self._loading.pop(ref).cancel()
        for ref in {*planned, assignment.model} - self._loading.keys():
            self._loading[ref] = asyncio.create_task(self._load(ref))
            for model in [model for model in self._models.values() if isinstance(model, Model) and model.ref == ref]:
                self._models[ref] = model  # the same one, now named by its commit
        self._models = {ref: model for ref, model in self._models.items() if ref in self._loading}
        for ref in planned - self.routers.keys():
            self.routers[ref] = Balancer(self._caller, ref, self._silence, self._supersede)
        for router in self.routers.values():
            router.assign(assignment)
        self.routers = {ref: router for ref, router in self.routers.items() if ref in planned}
        self._supersede()

    async def _load(self, ref: ModelRef) -> None:
        delay = 1
        while not isinstance(self._models.get(ref), Model):
            try:
                self._models[ref] = await asyncio.to_thread(load_model, ref)
            except Exception as error:  # whatever it is, it belongs in status and not in a lost task
                known = isinstance(error, ShardwrightError)
                log.log(
                    logging.INFO if known else logging.ERROR, "cannot read the model: %s", error, exc_info=not known
                )
                self._models[ref] = Problem(reason=getattr(error, "reason", "Failed"), message=str(error))
                await asyncio.sleep(delay)
                delay = min(delay * 2, _LONGEST_BACK_OFF)

    @property
    def pipelines(self) -> list[Replica]:
        return [pipeline for router in self.routers.values() for pipeline in router.pipelines.values()]

    def _supersede(self) -> None:
        served = {pipeline: pipeline.last_plan.epoch for pipeline in self.pipelines if pipeline.last_plan}
        newest = {pipeline.replica: pipeline for pipeline in sorted(served, key=served.__getitem__)}
        for pipeline in served:
            pipeline.is_superseded = newest[pipeline.replica] is not pipeline

    def _open(self) -> list[tuple[Model, Replica, ReplicaPlan]]:
        return [
            (model, pipeline, pipeline.last_plan)
            for ref, router in self.routers.items()
            for pipeline in router.open
            if pipeline.last_plan and isinstance(model := self._models.get(ref), Model)
        ]

    def current(self) -> tuple[Model, Balancer, ReplicaPlan] | None:
        """The model for a new request. While two serve, the older one takes what the newer has no room for."""
        if not (choices := self._open()):
            return None
        model, pipeline, plan = max(choices, key=lambda c: (bool(c[1].session), c[1].has_room, c[2].epoch))
        return model, self.routers[pipeline.model], plan

    def serving(self) -> list[ReplicaPlan]:
        """Those that new requests go to, oldest first."""
        return sorted((plan for _, pipeline, plan in self._open() if pipeline.session), key=lambda plan: plan.epoch)

    def plan(self) -> Plan | None:
        """For each replica the one that serves, or else the newest, with what the operator has observed of it."""
        plans, serving = self.assignment.plans if self.assignment else [], {plan.epoch for plan in self.serving()}
        ranked = sorted(plans, key=lambda plan: (plan.epoch in serving, plan.epoch))
        return Plan.joined({plan.replica: plan for plan in ranked}.values())

    def next_plan(self) -> Plan | None:
        """The pipelines that load while older ones serve."""
        plans, serving = self.assignment.plans if self.assignment else [], {p.replica: p for p in self.serving()}
        return Plan.joined(plan for plan in plans if plan.epoch > serving.get(plan.replica, plan).epoch)

    @property
    def is_asleep(self) -> bool:
        return self.assignment is not None and self.assignment.asleep

    @property
    def is_scaled_to_zero(self) -> bool:
        """On purpose, by sleep or by spec.replicas."""
        conditions = self.assignment.standing.conditions if self.assignment else []
        return self.is_asleep or any(each.reason == SCALED_TO_ZERO for each in conditions)

    def load(self) -> tuple[int, int]:
        """How many requests run, and how many wait."""
        running = sum(len(p.scheduler.running) for p in self.pipelines if p.session)
        return running, self._waiting + sum(p.scheduler.load for p in self.pipelines) - running

    def cache(self) -> dict[str, int]:
        """In tokens, by whole pages: its size, what running requests hold, and what is only kept for reuse."""
        pools = [pipeline.scheduler.pool for pipeline in self.pipelines if pipeline.session]
        total, held, working = (
            PAGE_TOKENS * sum(getattr(p, key) for p in pools) for key in ("total", "held", "working")
        )
        return {"total": total, "running": working, "kept": held - working}

    def why_not_serving(self) -> str:
        problems = [model.message for model in self._models.values() if isinstance(model, Problem)]
        problems += [pipeline.failure for pipeline in self.pipelines if not pipeline.session]
        conditions = self.assignment.standing.conditions if self.assignment else []
        problems += [each.message for each in conditions if (each.type, each.status) == ("Stalled", "True")]
        problems += [each.message for each in conditions if each.reason in (ASLEEP, SCALED_TO_ZERO)]
        problems += ["its pipelines are letting their last answers end"] * bool(self.pipelines)
        return next(iter(problems), "there is no plan yet")

    async def wait_for_model(self) -> tuple[Model, Balancer, ReplicaPlan]:
        began = time.monotonic()
        self._waiting += 1
        try:
            while not (current := self.current()):
                hold = (self.assignment.fault_tolerance if self.assignment else FaultTolerance()).hold_seconds
                if time.monotonic() - began >= hold or self._waiting > MAX_WAITING:
                    outage = time.monotonic() - self._last_had_model
                    raise unavailable(f"the model is not ready: {self.why_not_serving()}", outage)
                await asyncio.sleep(0.05)
            return current
        finally:
            self._waiting -= 1

    def report(self) -> GatewayReport:
        wanted, plans = (self.assignment.model, self.assignment.plans) if self.assignment else (None, [])
        model, serving = self._models.get(wanted) if wanted else None, [plan.epoch for plan in self.serving()]
        sessions = {p.session.plan.epoch: p for p in self.pipelines if p.session}
        used = (p for p in self.pipelines if p.scheduler.load or (p.session and p.is_open))
        has_requests, now = any(self.load()), time.monotonic()
        if has_requests or not serving:  # the time that loading takes is not idle time
            self._last_busy = now
        return GatewayReport(
            model=model.ref if isinstance(model, Model) else wanted,
            profile=model.profile if isinstance(model, Model) else None,
            profile_digest=model.profile_digest if isinstance(model, Model) else None,
            problem=model if isinstance(model, Problem) else None,
            connected=sorted(epoch for epoch, p in sessions.items() if isinstance(self._models.get(p.model), Model)),
            in_use=sorted(p.last_plan.epoch for p in used if p.last_plan),
            draining=[plan.epoch for plan in plans if plan.draining_since is not None],
            has_requests=has_requests,
            idle_seconds=now - max([self._last_busy, *(router.last_ended for router in self.routers.values())]),
            serving=max(serving, default=None),
            link_error=None if serving else self.why_not_serving(),
        )
