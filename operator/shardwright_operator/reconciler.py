"""Observe, decide, record, apply: the loop that keeps one InferenceCluster as it should be."""

import asyncio
import logging
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from shardwright.api.status import Status
from shardwright.errors import ShardwrightError
from shardwright.protocol.control import GATEWAY, Assignment, ShownStatus
from shardwright_operator.members.monitor import Monitor
from shardwright_operator.planner.memo import NotAskedYetError, RememberingPlanner
from shardwright_operator.platform import Platform, RefusedError, Snapshot
from shardwright_operator.policy.causes import PlanCause, causes
from shardwright_operator.policy.decide import Decision, decide
from shardwright_operator.policy.gpus import held_back
from shardwright_operator.policy.observation import Contact, Observation, ProbeResult
from shardwright_operator.waiting import nap

log = logging.getLogger(__name__)
_LONGEST_BACK_OFF = 5
# Planning a large fleet would make health checks late, so it has threads. After a node changes all models plan again,
# and with more threads than these they would starve the checks and the Lease.
_URGENT, _ROUTINE = ThreadPoolExecutor(1), ThreadPoolExecutor(1)


class Reconciler:
    def __init__(self, platform: Platform) -> None:
        self.probes: dict[str, ProbeResult] = {}
        self.plan_changes = Counter[PlanCause]()
        self.failed_turns = 0
        self.busy_since: float | None = None  # when the turn under way began
        self._platform = platform
        self._restarting = frozenset[str]()
        self._woken = asyncio.Event()
        self._planner = RememberingPlanner()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        monitor, failures = Monitor(self.wake), 0
        try:
            while True:
                self._woken.clear()
                self.busy_since = time.monotonic()
                try:
                    await self._turn(monitor)
                    failures = 0
                except Exception as error:  # the next turn starts from what is stored, so any turn may be dropped
                    log.warning("a turn failed: %s", error, exc_info=not isinstance(error, ShardwrightError))
                    failures, self.failed_turns = failures + 1, self.failed_turns + 1
                    await asyncio.sleep(min(0.05 * 2 ** min(failures, 10), _LONGEST_BACK_OFF))
                    if not isinstance(error, RefusedError):
                        monitor.forgive()
                    continue
                self.busy_since = None
                await nap(self._woken, monitor.interval)
        finally:
            await monitor.close()

    async def _turn(self, monitor: Monitor) -> None:
        scene, decision = await self._decide(monitor, fresh=False)
        if decision.status.epoch == scene.status.epoch:
            await self._platform.record(decision)
        else:
            monitor.hurry = False  # many may be queueing, and their checks would starve the one that plans
            async with self._platform.planning_lock():
                scene, decision = await self._decide(monitor, fresh=True)
                await self._platform.record(decision)
        self.plan_changes.update(causes(scene.status, decision.status, scene.inventory))
        self._restarting = frozenset(decision.restart)
        assignment = _assignment(scene, decision.status)
        monitor.assign(assignment)
        monitor.hurry = decision.status.holds("Reconciling")
        await self._platform.apply(scene, decision, assignment)

    async def _decide(self, monitor: Monitor, fresh: bool) -> tuple[Snapshot, Decision]:
        scene = await self._platform.observe(fresh)
        monitor.tls = scene.tls
        self.probes = await monitor.track(scene.uid, scene.instances)
        if late := monitor.without_certificates():
            raise ShardwrightError(f"waiting for {', '.join(late)} to be given new certificates")
        seen = Observation(
            spec=scene.spec,
            generation=scene.generation,
            status=scene.status,
            inventory=scene.inventory,
            members=self.probes,
            now=time.time(),
            pods_digest=scene.pods_digest,
            endpoint=scene.endpoint,
            restarting=self._restarting,
            name=scene.name,
        )
        with suppress(NotAskedYetError):
            return scene, decide(seen, self._planner.recall)
        is_urgent = fresh or any(probe.contact is not Contact.ANSWERED for probe in self.probes.values())
        thread = _URGENT if is_urgent else _ROUTINE
        return scene, await asyncio.get_running_loop().run_in_executor(thread, decide, seen, self._planner)


def _assignment(scene: Snapshot, status: Status) -> Assignment:
    assert status.model is not None
    return Assignment(
        name=scene.name,
        model=status.model,
        plans=status.plans,
        last_epoch=status.epoch,
        asleep=bool(status.asleep),
        addresses={
            name: scene.instances[name].address for name in [*status.workers, GATEWAY] if name in scene.instances
        },
        held_back=held_back(status),
        max_concurrency=scene.spec.max_concurrency,
        prefix_reuse=scene.spec.prefix_reuse,
        speculation=scene.spec.speculation,
        timeouts=scene.spec.timeouts,
        fault_tolerance=scene.spec.fault_tolerance,
        standing=ShownStatus(
            conditions=status.conditions, excluded=status.excluded or [], quantization=scene.spec.quantization
        ),
    )
