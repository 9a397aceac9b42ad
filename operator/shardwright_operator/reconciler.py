"""The reconcile loop of one InferenceCluster: observe, decide, record, apply."""

import asyncio
import logging
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from shardwright.errors import ShardwrightError
from shardwright.protocol.control import GATEWAY, Assignment, ShardFault, ShownStatus
from shardwright_operator.members.monitor import Monitor
from shardwright_operator.planner.memo import MemoizedPlanner, NotAskedYetError
from shardwright_operator.platform import Platform, RefusedError, Snapshot
from shardwright_operator.policy.causes import PlanCause, causes
from shardwright_operator.policy.decide import Decision, decide
from shardwright_operator.policy.drafts import to_inspect
from shardwright_operator.policy.gateways import holds_requests
from shardwright_operator.policy.gpus import held_back
from shardwright_operator.policy.observation import Contact, Observation, ProbeResult
from shardwright_operator.policy.served import tool_formats
from shardwright_operator.waiting import wait_for_event

log = logging.getLogger(__name__)
_LONGEST_BACK_OFF = 5
# Planning for a large inventory would make health probes late, so it runs on threads. After a node changes all models
# plan again, and with more threads than these two they would starve the probes and the renewal of the Lease.
_URGENT = ThreadPoolExecutor(1)
_ROUTINE = ThreadPoolExecutor(1)


class Reconciler:
    """The controller of one InferenceCluster. It reconciles when it is woken, and at each probe interval."""

    def __init__(self, platform: Platform) -> None:
        self.probes: dict[str, ProbeResult] = {}
        self.plan_changes = Counter[PlanCause]()
        self.failed_reconciles = 0
        self.reconciling_since: float | None = None  # when the reconcile under way began
        self._platform = platform
        self._restarting = frozenset[str]()
        self._faults: tuple[ShardFault, ...] = ()
        self._woken = asyncio.Event()
        self._planner = MemoizedPlanner()

    def wake(self) -> None:
        self._woken.set()

    async def run(self) -> None:
        monitor = Monitor(self.wake)
        failures_in_a_row = 0
        try:
            while True:
                self._woken.clear()
                self.reconciling_since = time.monotonic()
                try:
                    await self._reconcile(monitor)
                    failures_in_a_row = 0
                except Exception as error:  # each reconcile starts from what is stored, so any may be dropped
                    log.warning("a reconcile failed: %s", error, exc_info=not isinstance(error, ShardwrightError))
                    failures_in_a_row += 1
                    self.failed_reconciles += 1
                    await asyncio.sleep(min(0.05 * 2 ** min(failures_in_a_row, 10), _LONGEST_BACK_OFF))
                    if not isinstance(error, RefusedError):
                        monitor.reset_misses()
                    continue
                self.reconciling_since = None
                await wait_for_event(self._woken, monitor.interval)
        finally:
            await monitor.close()

    async def _reconcile(self, monitor: Monitor) -> None:
        snapshot, decision = await self._decide(monitor, fresh=False)
        if decision.status.epoch == snapshot.status.epoch:
            await self._platform.record(decision)
        else:
            # A new plan claims memory, so it is decided again, from a fresh snapshot and under the lock.
            monitor.fast_checks = False  # many may be queueing, and their probes would starve the one that plans
            async with self._platform.planning_lock():
                snapshot, decision = await self._decide(monitor, fresh=True)
                await self._platform.record(decision)
        self.plan_changes.update(causes(snapshot.status, decision.status, snapshot.inventory))
        self._restarting = frozenset(decision.restart)
        self._faults = tuple(decision.faults)
        assignment = _assignment(snapshot, decision, holds_requests(self.probes))
        monitor.assign(assignment)
        monitor.fast_checks = decision.status.holds("Reconciling")
        await self._platform.apply(snapshot, decision, assignment)

    async def _decide(self, monitor: Monitor, fresh: bool) -> tuple[Snapshot, Decision]:
        snapshot = await self._platform.observe(fresh)
        monitor.tls = snapshot.tls
        self.probes = await monitor.track(snapshot.uid, snapshot.instances)
        if late := monitor.without_certificates():
            raise ShardwrightError(f"waiting for {', '.join(late)} to be given new certificates")
        observation = Observation(
            spec=snapshot.spec,
            generation=snapshot.generation,
            status=snapshot.status,
            inventory=snapshot.inventory,
            members=self.probes,
            now=time.time(),
            pods_digest=snapshot.pods_digest,
            endpoint=snapshot.endpoint,
            restarting=self._restarting,
            faults=self._faults,
            name=snapshot.name,
            pods=snapshot.pods,
            refusal=snapshot.refusal,
            served_inventory=snapshot.served_inventory,
            upgrade_waits_for=snapshot.upgrade_waits_for,
            cache_lasts=snapshot.cache_lasts,
            cache_notice=snapshot.cache_notice,
            uid=snapshot.uid,
            neighbours=snapshot.neighbours,
            vacate=snapshot.vacate,
        )
        with suppress(NotAskedYetError):  # most reconciles need no new planning, and so no thread
            return snapshot, decide(observation, self._planner.recall)
        is_urgent = fresh or any(probe.contact is not Contact.ANSWERED for probe in self.probes.values())
        executor = _URGENT if is_urgent else _ROUTINE
        return snapshot, await asyncio.get_running_loop().run_in_executor(executor, decide, observation, self._planner)


def _assignment(snapshot: Snapshot, decision: Decision, holding: bool) -> Assignment:
    """Build what the members are told: the plans, each other's addresses, and the spec's serving options."""
    status = decision.status
    assert status.model is not None
    return Assignment(
        name=snapshot.name,
        model=status.model,
        draft=to_inspect(snapshot.spec, status),
        plans=status.plans,
        last_epoch=status.epoch,
        asleep=bool(status.asleep),
        turn_advances=decision.turn_advances,
        holding=holding,
        addresses={
            name: snapshot.instances[name].address for name in [*status.workers, GATEWAY] if name in snapshot.instances
        },
        held_back=held_back(status),
        measuring=[each.worker for each in status.measuring or []],
        fetch=decision.fetch,
        max_concurrency=snapshot.spec.max_concurrency,
        prefix_reuse=snapshot.spec.prefix_reuse,
        kv_copies=snapshot.spec.kv_cache.copies,
        speculation=snapshot.spec.speculation,
        allowed_origins=snapshot.spec.allowed_origins,
        tool_formats=tool_formats(snapshot.spec, status),
        timeouts=snapshot.spec.timeouts,
        fault_tolerance=snapshot.spec.fault_tolerance,
        standing=ShownStatus(
            conditions=status.conditions,
            excluded=status.excluded or [],
            faults=decision.faults,
            quantization=snapshot.spec.quantization,
        ),
    )
