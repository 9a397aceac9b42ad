"""Judging each worker from the operator's checks and from what its peers hear."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.api.plan import ReplicaPlan, ShardState
from shardwright_operator.policy.observation import Contact, Observation

_TIMED_OUT = (Contact.MUTE, Contact.UNREACHABLE)
_SLOWEST_START_SECONDS = 60


@dataclass(frozen=True)
class Health:
    state: ShardState
    cause: str = ""
    restart: bool = False
    loading: bool = False

    @property
    def works(self) -> bool:
        return self.state is ShardState.HEALTHY or self.loading


def is_blind(seen: Observation) -> bool:
    """If nobody at all answers, the likelier fault is the operator's own connection."""
    contacts = {probe.contact for probe in seen.members.values()}
    return bool(contacts.intersection(_TIMED_OUT)) and not contacts & {Contact.ANSWERED, Contact.REFUSED}


def is_alive(seen: Observation, name: str) -> bool:
    probe, tolerance = seen.member(name), seen.spec.fault_tolerance
    if probe.contact not in _TIMED_OUT:
        return probe.contact is Contact.ANSWERED
    if probe.misses < tolerance.failure_threshold:
        return True
    # A lossy node misses checks, but some of its many probes still reach its peers.
    recently = max(tolerance.patience - tolerance.health_interval_seconds, 0.9)
    reports = (other.report for other in seen.members.values() if other.contact is Contact.ANSWERED and other.report)
    return any(name in report.links and report.links[name].silent_seconds < recently for report in reports)


def is_loaded(seen: Observation, plan: ReplicaPlan, verdicts: Mapping[str, Health]) -> bool:
    return all(
        verdicts[shard.worker].state is ShardState.HEALTHY
        and (report := seen.worker_report(shard.worker))
        and plan.epoch in report.ready
        for shard in plan.shards
    )


def judge(seen: Observation, worker: str) -> Health:
    probe, spec = seen.member(worker), seen.spec
    tolerance, report = spec.fault_tolerance, seen.worker_report(worker)
    shards = {plan.epoch: shard for plan in seen.status.plans if (shard := plan.shard(worker))}
    if report and is_alive(seen, worker):
        if report.step_seconds > spec.timeouts.request_seconds:
            cause = f"a step has run for over {spec.timeouts.request_seconds} s (spec.timeouts.requestSeconds)"
            return Health(ShardState.RECOVERING, cause, restart=True)
        if report.problem and report.failed_loads > tolerance.max_retries:
            return Health(ShardState.FAILED, f"its worker cannot load: {report.problem.message}")
        if shards and not shards.keys() & report.ready:
            return Health(ShardState.RECOVERING, "its worker is loading", loading=True)
        return Health(ShardState.HEALTHY)
    if is_blind(seen):
        return Health(next((shard.state for shard in shards.values() if shard.state), ShardState.RECOVERING))
    trouble = f": {probe.trouble.message}" if probe.trouble else ""
    if probe.contact in _TIMED_OUT and not is_alive(seen, worker):
        if probe.contact is Contact.UNREACHABLE:
            return Health(ShardState.FAILED, f"it missed {tolerance.failure_threshold} health checks")
        if report or probe.misses * tolerance.health_interval_seconds > _SLOWEST_START_SECONDS:
            return Health(ShardState.RECOVERING, "its worker is frozen", restart=True)
    if probe.crashes >= tolerance.failure_threshold:
        times = f" {probe.crashes} times in a row" if probe.crashes > 1 else ""
        return Health(ShardState.FAILED, f"its worker crashed{times}{trouble}")
    if probe.trouble and probe.seconds > _SLOWEST_START_SECONDS and not probe.crashes:
        return Health(ShardState.FAILED, f"its worker cannot start{trouble}")
    # A first start with no trouble may take any time, for the image has to be pulled.
    if any(shard.device for shard in shards.values()) and probe.seconds > spec.timeouts.connect_seconds:
        return Health(ShardState.FAILED, f"its worker was not back in {spec.timeouts.connect_seconds} s{trouble}")
    return Health(ShardState.RECOVERING, "its worker is starting")
