"""Standby fetches: the weights that each node would need if another were lost, found by planning for each loss."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from shardwright.api.caches import Standby, StandbyRange, WeightRange, model_digest
from shardwright.api.plan import ReplicaPlan
from shardwright.protocol.control import FetchOrder
from shardwright.records import digest
from shardwright_operator.planner.replicas import nodes_of
from shardwright_operator.policy.observation import Observation
from shardwright_operator.policy.replanning import PlanningInputs
from shardwright_operator.policy.weights.caches import merged
from shardwright_operator.policy.weights.preparing import Errand, orders_of, preparing_worker


def review(
    observation: Observation, plans: Sequence[ReplicaPlan], planning: PlanningInputs
) -> tuple[Standby, list[Errand]]:
    """Plans for one more loss, which keeps a reconcile short, and returns the errands so far. All `plans` serve."""
    places = planning.base.inventory.places_digest
    key = digest([[plan.epoch for plan in plans], places, sorted(planning.exclusion_sets[0])])
    standby = observation.status.standby
    if standby is None or standby.digest != key:
        standby = Standby(digest=key)
    losses, ranges = list(standby.losses), list(standby.ranges)
    unplanned = [(node, plan) for plan in plans for node in sorted(nodes_of(plan)) if node not in losses]
    if unplanned:
        node, plan = unplanned.pop(0)
        losses.append(node)
        if recovery := planning.plan_without(node, plan, plans):
            ranges = _with_shards_of(recovery, ranges)

    errands, kept = [], []
    for wanted in ranges:
        errand = _errand(observation, wanted, plans, planning)
        # A spare node needs no pod once it is done. A worker's order stays, so that its cache goes on keeping it.
        if errand and not (errand.preparer and errand.is_done(observation)):
            errands.append(errand)
            kept.append(wanted)
    is_done = not unplanned and all(errand.is_done(observation) for errand in errands)
    return Standby(digest=key, losses=losses, ranges=kept, done=is_done), errands


def _with_shards_of(plan: ReplicaPlan, ranges: Iterable[StandbyRange]) -> list[StandbyRange]:
    by_place: dict[tuple[str, str], list[WeightRange]] = defaultdict(list)
    for each in ranges:
        by_place[each.node, each.resource].append(each.range)
    for shard, order in orders_of(plan):
        by_place[shard.node, shard.resource].append(order.range)
    return [
        StandbyRange(node=node, resource=resource, range=each)
        for node, resource in sorted(by_place)
        for each in merged(by_place[node, resource])
    ]


def _errand(
    observation: Observation, wanted: StandbyRange, plans: Sequence[ReplicaPlan], planning: PlanningInputs
) -> Errand | None:
    """Returns None for a spare node that has the weights, or could not keep them."""
    base, node = planning.base, wanted.node
    model = base.draft.ref if base.draft and wanted.range.model_digest == model_digest(base.draft.ref) else base.model
    is_draft = model != base.model
    order = FetchOrder(model=model, range=wanted.range, standby=True, optional=is_draft)
    if worker := next((shard.worker for plan in plans for shard in plan.shards if shard.node == node), None):
        return Errand(worker, node, order)
    has_weights = not is_draft and base.cached.covers(node, wanted.range)
    if not observation.cache_lasts or node in base.cached.unreliable or has_weights:
        return None
    preparer = preparing_worker(node, wanted.resource, base.pods_digest, standby=True)
    return Errand(preparer.worker, node, order, preparer)
