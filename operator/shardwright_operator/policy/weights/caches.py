"""What each node's weight cache holds, from its workers' reports and from what status remembers."""

from collections import defaultdict
from collections.abc import Iterable

from shardwright.api.caches import EarlierLayout, NodeCache, WeightRange, model_digest
from shardwright.api.plan import ReplicaPlan
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision
from shardwright.protocol.control import WorkerReport
from shardwright_operator.planner.inventory.cached_layers import spans
from shardwright_operator.policy.health import is_alive
from shardwright_operator.policy.observation import Observation

PROBLEM_SECONDS = 600
_MOST_REMEMBERED = 32  # nodes that have no worker now
_LAYOUTS_KEPT = 4
_NODES_NAMED = 3
_LONGEST_PROBLEM = 300


def review(observation: Observation) -> list[NodeCache]:
    """Returns the caches as they are now. One that outlives pods is remembered, so that a plan can return to it."""
    status = observation.status
    reports: dict[str, list[WorkerReport]] = defaultdict(list)
    for worker in status.workers:
        report, node = observation.worker_report(worker), observation.member(worker).node
        if report and node and report.cached is not None and is_alive(observation, worker):
            reports[node].append(report)
    models = [observation.wanted_model, *(plan.model for plan in status.plans)]
    digests = set(map(model_digest, [*models, status.served.model] if status.served else models))

    stored = {each.node: each for each in status.caches or []}

    def cache(node: str, ranges: Iterable[WeightRange], problem: str | None = None) -> NodeCache:
        relevant = merged(each for each in ranges if each.model_digest in digests)
        known = _with_problem(stored.get(node) or NodeCache(node=node), problem, observation.now)
        return known.model_copy(update={"ranges": relevant})

    reported = [
        cache(
            node,
            (held for report in of_node for held in report.cached or []),
            next((report.cache_problem for report in of_node if report.cache_problem), None),
        )
        for node, of_node in reports.items()
    ]
    has_pod = {observation.member(worker).node for worker in status.workers}
    remembered = [
        cache(each.node, each.ranges if observation.cache_lasts or each.node in has_pod else [])
        for each in status.caches or []
        if each.node not in reports
    ]
    remembered.sort(key=lambda each: (each.node not in has_pod, not each.ranges))
    known = [each for each in reported + remembered[:_MOST_REMEMBERED] if each.ranges or each.problem]
    return sorted(known, key=lambda each: each.node)


def _with_problem(cache: NodeCache, reported: str | None, now: float) -> NodeCache:
    """A problem outlasts the order that showed it, or the move that it stopped would be tried again at once."""
    seconds_left = (cache.problem_until or 0) - now
    if reported and seconds_left < PROBLEM_SECONDS / 2:
        return NodeCache(node=cache.node, problem=reported[:_LONGEST_PROBLEM], problem_until=int(now) + PROBLEM_SECONDS)
    return cache if seconds_left > 0 else NodeCache(node=cache.node)


def with_loaded(observation: Observation, caches: list[NodeCache]) -> tuple[NodeCache, ...]:
    """Adds the layers that workers have in memory, which a plan need not fetch either, whatever the cache keeps."""
    by_node = {cache.node: cache for cache in caches}
    for plan in observation.status.plans:
        for shard in plan.shards:
            report = observation.worker_report(shard.worker)
            if report and plan.epoch in report.ready:
                cache = by_node.get(shard.node) or NodeCache(node=shard.node)
                mtp = [WeightRange.of_mtp(plan)] if plan.mtp and shard.worker == plan.drafting_shard.worker else []
                ranges = merged([*cache.ranges, WeightRange.of(plan, shard), *mtp])
                by_node[shard.node] = cache.model_copy(update={"ranges": ranges})
    return tuple(by_node[node] for node in sorted(by_node))


def earlier_layouts(observation: Observation, plans: list[ReplicaPlan]) -> list[EarlierLayout]:
    """Returns the latest layouts that have served, and that have a device which `plans` do not use."""
    in_use = {shard.slot for plan in plans for shard in plan.shards}
    served = (plan for plan in observation.current_plans if all(shard.device for shard in plan.shards))
    layouts = [*map(EarlierLayout.of, served), *(observation.status.earlier_layouts or [])]
    by_devices: dict[frozenset[str], EarlierLayout] = {}
    for layout in layouts:
        if not in_use.issuperset(layout.slots):
            by_devices.setdefault(frozenset(layout.slots), layout)
    return list(by_devices.values())[:_LAYOUTS_KEPT]


def merged(ranges: Iterable[WeightRange]) -> list[WeightRange]:
    """Returns the same weights as the fewest ranges, in a fixed order."""
    layers: dict[tuple[str, Precision, Slice | None], set[int]] = defaultdict(set)
    for each in ranges:
        layers[each.model_digest, each.weights, each.slice].update(each.layers)
    return [
        WeightRange(model_digest=model, weights=weights, slice=part, layer_start=start, layer_end=end)
        for model, weights, part in sorted(layers, key=repr)
        for start, end in spans(layers[model, weights, part])
    ]


def limits_message(observation: Observation, caches: list[NodeCache], nodes: set[str]) -> str | None:
    """Says why weights on these nodes would have to be fetched again, if they would."""
    problems = [f"{cache.node}: {cache.problem}" for cache in caches if cache.problem and cache.node in nodes]
    if len(problems) > _NODES_NAMED:
        problems[_NODES_NAMED:] = [f"and {len(problems) - _NODES_NAMED} more nodes"]
    return "; ".join(filter(None, [observation.cache_notice, *problems])) or None
