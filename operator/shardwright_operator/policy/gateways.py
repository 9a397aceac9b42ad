"""What the gateways, taken together, say of the plans and of demand."""

from shardwright.api.plan import ReplicaPlan
from shardwright.protocol.control import OTHER_GATEWAY, GatewayReport, is_gateway
from shardwright_operator.policy.health import is_alive
from shardwright_operator.policy.observation import Contact, Observation


def living(seen: Observation, routable: bool = False) -> list[GatewayReport]:
    """With `routable`, only those that the Service sends requests to."""
    return [
        probe.report
        for name, probe in seen.members.items()
        if isinstance(probe.report, GatewayReport) and is_alive(seen, name) and (probe.routable or not routable)
    ]


def starting(seen: Observation) -> list[str]:
    """Those beside the one in charge that have no address yet, or cannot run."""
    others = {name: probe for name, probe in seen.members.items() if name.startswith(OTHER_GATEWAY)}
    return [name for name, s in others.items() if not s.routable and (s.contact is Contact.ABSENT or s.trouble)]


def has_left(seen: Observation, plan: ReplicaPlan, heir: ReplicaPlan) -> bool:
    reports = living(seen)
    return any(heir.epoch in r.connected for r in reports) and not any(plan.epoch in r.in_use for r in reports)


def is_drained(seen: Observation, plan: ReplicaPlan) -> bool:
    """One that has not heard yet could still give it a request."""
    reports = living(seen)
    return bool(reports) and all(
        plan.epoch not in r.in_use and (plan.epoch in r.draining or plan.epoch not in r.connected) for r in reports
    )


def is_asleep(seen: Observation) -> bool:
    spec, reports = seen.spec, living(seen)
    if not spec.idle_seconds or any(report.has_requests for report in reports):
        return False
    if seen.status.asleep or not (spec.replicas or seen.status.plan):
        return True
    # One that is lost, or that a new one replaces, may have had requests until then.
    silences = [s.seconds for name, s in seen.members.items() if is_gateway(name) and not is_alive(seen, name)]
    return bool(reports) and min([*(report.idle_seconds for report in reports), *silences]) >= spec.idle_seconds
