"""The gateway's state: the models that its assignment names, and a pipeline for each that has a plan."""

import asyncio
import logging
import time
from collections.abc import Callable

from shardwright.control import Assignment, GatewayReport, Problem
from shardwright.errors import ShardwrightError
from shardwright.plan import ModelRef, Plan
from shardwright.spec import FaultTolerance
from shardwright.wire import PAGE_TOKENS
from shardwright_gateway.history import History
from shardwright_gateway.meter import Meter
from shardwright_gateway.model import Model, load_model
from shardwright_gateway.pipeline import MAX_WAITING, Pipeline, unavailable
from shardwright_gateway.session import Caller

log = logging.getLogger(__name__)
_LONGEST_BACK_OFF = 30


class Gateway:
    def __init__(self, caller: Caller, silence: Callable[[str], float]) -> None:
        self.assignment: Assignment | None = None
        self.pipelines: dict[ModelRef, Pipeline] = {}
        self.started = time.time()
        self.meter = Meter()
        self.history = History()
        self._caller, self._silence = caller, silence
        self._models: dict[ModelRef, Model | Problem] = {}
        self._loading: dict[ModelRef, asyncio.Task[None]] = {}
        self._waiting = 0
        self._last_had_model = time.monotonic()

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
        for ref in self.pipelines.keys() - planned:
            self.pipelines.pop(ref).close()
        for ref in planned:
            if ref in self.pipelines:
                self.pipelines[ref].assign(assignment)
            else:
                self.pipelines[ref] = Pipeline(self._caller, ref, assignment, self._silence)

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

    def current(self) -> tuple[Model, Pipeline, Plan] | None:
        """Where new requests go: to the newest plan that has served, even if it is down just now."""
        served = [
            (model, pipeline, pipeline.last_plan)
            for ref, pipeline in self.pipelines.items()
            if pipeline.last_plan and isinstance(model := self._models.get(ref), Model)
        ]
        return max(served, key=lambda item: item[2].epoch, default=None)

    def serving(self) -> Plan | None:
        current = self.current()
        return current[2] if current and current[1].session else None

    def plan(self) -> Plan | None:
        """The one that serves, or else the newest, with what the operator has observed of it."""
        plans, serving = self.assignment.plans if self.assignment else [], self.serving()
        return next((plan for plan in plans[::-1] if not serving or plan.epoch == serving.epoch), None)

    def load(self) -> tuple[int, int]:
        """How many requests run, and how many wait."""
        running = sum(len(p.scheduler.running) for p in self.pipelines.values() if p.session)
        return running, self._waiting + sum(len(p.scheduler.sequences) for p in self.pipelines.values()) - running

    def cache(self) -> dict[str, int]:
        """In tokens, by whole pages: its size, what running requests hold, and what is only kept for reuse."""
        pools = [pipeline.scheduler.pool for pipeline in self.pipelines.values() if pipeline.session]
        total, held, working = (
            PAGE_TOKENS * sum(getattr(p, key) for p in pools) for key in ("total", "held", "working")
        )
        return {"total": total, "running": working, "kept": held - working}

    def why_not_serving(self) -> str:
        problems = [model.message for model in self._models.values() if isinstance(model, Problem)]
        problems += [pipeline.failure for pipeline in self.pipelines.values()]
        conditions = self.assignment.standing.conditions if self.assignment else []
        problems += [each.message for each in conditions if (each.type, each.status) == ("Stalled", "True")]
        return next(iter(problems), "there is no plan yet")

    async def wait_for_model(self) -> tuple[Model, Pipeline, Plan]:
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
        wanted = self.assignment.model if self.assignment else None
        model, serving = self._models.get(wanted) if wanted else None, self.serving()
        busy = [p.session.plan for p in self.pipelines.values() if p.session and p.scheduler.sequences]
        return GatewayReport(
            model=model.ref if isinstance(model, Model) else wanted,
            profile=model.profile if isinstance(model, Model) else None,
            problem=model if isinstance(model, Problem) else None,
            connected=[p.session.plan.epoch for p in self.pipelines.values() if p.session],
            serving=serving.epoch if serving else None,
            in_use=sorted({plan.epoch for plan in [*busy, serving] if plan}),
            link_error=None if serving else self.why_not_serving(),
        )
