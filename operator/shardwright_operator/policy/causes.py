"""The cause of each plan change, as a label for metrics. The plan's own reason has the figures."""

from enum import StrEnum, auto

from shardwright.api.plan import ReplicaPlan
from shardwright.api.status import QuarantinedNode, Status
from shardwright_operator.planner.inventory.pools import Inventory


class PlanCause(StrEnum):
    """Why a replica got a new epoch."""

    FIRST = auto()
    MODEL = auto()
    SPEC = auto()
    PODS = auto()
    FAILURE = auto()
    PACKET_LOSS = auto()
    NODE_LEFT = auto()
    LINK_PRECISION = auto()
    REBALANCE = auto()


def causes(before: Status, after: Status, inventory: Inventory) -> list[PlanCause]:
    """Returns one cause for each epoch that is new in `after`."""
    old = {plan.replica: plan for plan in before.plans}
    return [
        cause_of(old.get(new.replica), new, after.suspects, inventory)
        for new in after.plans
        if new.epoch > before.epoch
    ]


def cause_of(
    old: ReplicaPlan | None, new: ReplicaPlan, quarantined: list[QuarantinedNode], inventory: Inventory
) -> PlanCause:
    """Returns the cause of one change. If several apply, it is the one that the planner looks at first."""
    if old is None:
        return PlanCause.FIRST
    if old.model != new.model:
        return PlanCause.MODEL
    if old.spec_digest != new.spec_digest:
        return PlanCause.SPEC
    if old.pods_digest != new.pods_digest:
        return PlanCause.PODS
    dropped = {shard.node for shard in old.shards} - {shard.node for shard in new.shards}
    if at_fault := [entry for entry in quarantined if entry.left_out and entry.node in dropped]:
        return PlanCause.PACKET_LOSS if all(entry.lossy for entry in at_fault) else PlanCause.FAILURE
    if any(inventory.pool(shard.node, shard.resource) is None for shard in old.shards):
        return PlanCause.NODE_LEFT
    before, after = ([(shard.worker, shard.layers, shard.weights) for shard in plan.shards] for plan in (old, new))
    return PlanCause.LINK_PRECISION if before == after else PlanCause.REBALANCE
