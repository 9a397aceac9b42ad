"""Why a plan changed, in one of a few words. The plan's own reason has the figures."""

from enum import StrEnum, auto

from shardwright.api.plan import Plan
from shardwright.api.status import Status, Suspect
from shardwright_operator.planner.inventory.nodes import Fleet


class Cause(StrEnum):
    FIRST = auto()
    MODEL = auto()
    SPEC = auto()
    PODS = auto()
    FAILURE = auto()
    PACKET_LOSS = auto()
    NODE_LEFT = auto()
    LINK_PRECISION = auto()
    REBALANCE = auto()


def causes(before: Status, after: Status, fleet: Fleet) -> list[Cause]:
    """One for each new epoch."""
    old = {plan.replica: plan for plan in before.plans}
    return [
        cause_of(old.get(new.replica), new, after.suspects, fleet) for new in after.plans if new.epoch > before.epoch
    ]


def cause_of(old: Plan | None, new: Plan, suspects: list[Suspect], fleet: Fleet) -> Cause:
    """Of several, the one that the planner looks at first."""
    if old is None:
        return Cause.FIRST
    if old.model != new.model:
        return Cause.MODEL
    if old.spec_digest != new.spec_digest:
        return Cause.SPEC
    if old.pods_digest != new.pods_digest:
        return Cause.PODS
    dropped = {shard.node for shard in old.shards} - {shard.node for shard in new.shards}
    if blamed := [suspect for suspect in suspects if suspect.left_out and suspect.node in dropped]:
        return Cause.PACKET_LOSS if all(suspect.lossy for suspect in blamed) else Cause.FAILURE
    if any(fleet.pool(shard.node, shard.resource) is None for shard in old.shards):
        return Cause.NODE_LEFT
    before, after = ([(shard.worker, shard.layers, shard.weights) for shard in plan.shards] for plan in (old, new))
    return Cause.LINK_PRECISION if before == after else Cause.REBALANCE
