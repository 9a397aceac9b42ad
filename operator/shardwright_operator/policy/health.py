"""Judging each worker from the operator's checks and from what its peers hear."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.api.plan import Plan, ShardState
from shardwright_operator.policy.observation import Contact, Observation

_TIMED_OUT = (Contact.MUTE, Contact.UNREACHABLE)
_SLOWEST_START_SECONDS = 60


@dataclass(frozen=True)
class Verdict:
    state: ShardState
    cause: str = ""
    restart: bool = False
    loading: bool = False

    @property
    def works(self) -> bool:
        return self.state is ShardState.HEALTHY or self.loading


def is_blind(seen: Observation) -> bool:
    """If nobody at all answers, the likelier fault is the operator's own connection."""
    contacts = {sighting.contact for sighting in seen.members.values()}
    return bool(contacts.intersection(_TIMED_OUT)) and not contacts & {Contact.ANSWERED, Contact.REFUSED}


def is_alive(seen: Observation, name: str) -> bool:
    sighting, tolerance = seen.member(name), seen.spec.fault_tolerance
    if sighting.contact not in _TIMED_OUT:
        return sighting.contact is Contact.ANSWERED
    if sighting.misses < tolerance.failure_threshold:
        return True
    # A lossy node misses checks, but some of its many probes still reach its peers.
    recently = max(tolerance.patience - tolerance.health_interval_seconds, 0.9)
    reports = (other.report for other in seen.members.values() if other.contact is Contact.ANSWERED and other.report)
    return any(name in report.links and report.links[name].silent_seconds < recently for report in reports)


def is_loaded(seen: Observation, plan: Plan, verdicts: Mapping[str, Verdict]) -> bool:
    return all(
        verdicts[shard.worker].state is ShardState.HEALTHY
        and (report := seen.worker_report(shard.worker))
        and plan.epoch in report.ready
        for shard in plan.shards
    )


def judge(seen: Observation, worker: str) -> Verdict:
    sighting, spec = seen.member(worker), seen.spec
    tolerance, report = spec.fault_tolerance, seen.worker_report(worker)
    shards = {plan.epoch: shard for plan in seen.status.plans if (shard := plan.shard(worker))}
    if report and is_alive(seen, worker):
        if report.step_seconds > spec.timeouts.request_seconds:
            cause = f"a step has run for over {spec.timeouts.request_seconds} s (spec.timeouts.requestSeconds)"
            return Verdict(ShardState.RECOVERING, cause, restart=True)
        if report.problem and report.failed_loads > tolerance.max_retries:
            return Verdict(ShardState.FAILED, f"its worker cannot load: {report.problem.message}")
        if shards and not shards.keys() & report.ready:
            return Verdict(ShardState.RECOVERING, "its worker is loading", loading=True)
        return Verdict(ShardState.HEALTHY)
    if is_blind(seen):
        return Verdict(next((shard.state for shard in shards.values() if shard.state), ShardState.RECOVERING))
    trouble = f": {sighting.trouble.message}" if sighting.trouble else ""
    if sighting.contact in _TIMED_OUT and not is_alive(seen, worker):
        if sighting.contact is Contact.UNREACHABLE:
            return Verdict(ShardState.FAILED, f"it missed {tolerance.failure_threshold} health checks")
        if report or sighting.misses * tolerance.health_interval_seconds > _SLOWEST_START_SECONDS:
            return Verdict(ShardState.RECOVERING, "its worker is frozen", restart=True)
    if sighting.crashes >= tolerance.failure_threshold:
        times = f" {sighting.crashes} times in a row" if sighting.crashes > 1 else ""
        return Verdict(ShardState.FAILED, f"its worker crashed{times}{trouble}")
    if sighting.trouble and sighting.seconds > _SLOWEST_START_SECONDS and not sighting.crashes:
        return Verdict(ShardState.FAILED, f"its worker cannot start{trouble}")
    # A first start with no trouble may take any time, for the image has to be pulled.
    if any(shard.device for shard in shards.values()) and sighting.seconds > spec.timeouts.connect_seconds:
        return Verdict(ShardState.FAILED, f"its worker was not back in {spec.timeouts.connect_seconds} s{trouble}")
    return Verdict(ShardState.RECOVERING, "its worker is starting")
