"""Giving each replica nodes of its own.

In turn, each takes the best that the others leave. Where that starves the last ones, the nodes are dealt out evenly.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import count, islice

from shardwright.api.plan import Plan, ReplicaPlan
from shardwright.errors import NoFitError
from shardwright_operator.planner.planner import make_plan
from shardwright_operator.planner.request import PlanRequest

Planner = Callable[[PlanRequest], ReplicaPlan]
Plans = Mapping[int, ReplicaPlan]  # by replica
NodeAllotment = Mapping[int, frozenset[str]]  # the nodes that each replica is to keep to


def nodes_of(plan: Plan | ReplicaPlan) -> set[str]:
    return {shard.node for shard in plan.shards}


def free_numbers(used: Iterable[int], how_many: int) -> list[int]:
    taken = set(used)
    return list(islice((number for number in count() if number not in taken), max(how_many, 0)))


def request_for(
    base: PlanRequest,
    number: int,
    plans: Iterable[ReplicaPlan],
    current: ReplicaPlan | None,
    hands: NodeAllotment | None = None,
) -> PlanRequest:
    """Without the nodes of other replicas: those that `plans` use, and those that were dealt to them."""
    others = (hand for other, hand in (hands or {}).items() if other != number)
    barred = {node: "it is set aside for another replica" for hand in others for node in hand}
    barred |= {node: f"it holds replica {p.replica}" for p in plans if p.replica != number for node in nodes_of(p)}
    return replace(base, inventory=base.inventory.without(barred) if barred else base.inventory, current=current)


@dataclass(frozen=True)
class Arrangement:
    plans: dict[int, ReplicaPlan]  # of the replicas that fit
    hands: NodeAllotment | None = None  # if the nodes have to be dealt out for this; a replica without one has to go
    error: NoFitError | None = None  # why not all fit

    @property
    def merit(self) -> tuple[int, int, int]:
        """Replicas come before precision, which spec.quantization.minimum bounds."""
        ranks = [plan.precision.rank for plan in self.plans.values()]
        return len(ranks), -max(ranks, default=0), -sum(ranks)


def arrange(base: PlanRequest, current: Plans, wanted: int, planner: Planner = make_plan) -> Arrangement:
    """Where the replicas will be once they have settled. Raises SpecError."""
    numbers = [*sorted(current), *free_numbers(current, wanted - len(current))]
    greedy = _in_turn(base, current, numbers, None, planner)
    best = (wanted, -base.spec.quantization.preferred.rank)
    if wanted < 2 or greedy.merit[:2] >= best:
        return greedy
    sizes = _sizes(base)
    for size in range(min(wanted, len(sizes)), max(len(greedy.plans), 1) - 1, -1):
        piles = _deal(sizes, size)
        if not _fits(base, piles[-1], planner):
            continue
        # Those that fit stay, and so does one that does not if it is the last, since it may still serve.
        staying = [number for number in current if number in greedy.plans] or sorted(current)[:1]
        kept = {number: current[number] for number in staying}
        hands = _match(piles, kept, free_numbers(current, size - len(kept)))
        # The first round makes way, and the second takes what was given up.
        dealt = _in_turn(base, kept, list(hands), hands, planner)
        if kept.keys() <= dealt.plans.keys():
            dealt = _in_turn(base, dealt.plans, list(hands), hands, planner)
            if len(dealt.plans) == size:
                return replace(dealt, error=greedy.error) if dealt.merit > greedy.merit else greedy
    return greedy


def _in_turn(
    base: PlanRequest, current: Plans, numbers: list[int], hands: NodeAllotment | None, planner: Planner
) -> Arrangement:
    held, fitting, error = dict(current), {}, None
    for number in numbers:
        try:
            plan = planner(request_for(base, number, held.values(), current.get(number), hands))
            held[number] = fitting[number] = plan.with_pipeline(replica=number)
        except NoFitError as refusal:
            error = error or refusal
            if number not in current and hands is None:  # the next would have the same nodes to choose from
                break
    return Arrangement(fitting, hands, error)


def _sizes(base: PlanRequest) -> Counter[str]:
    sizes: Counter[str] = Counter()
    for pool in base.offered.pools:
        if not (pool.spare or base.is_too_small(pool)):
            sizes[pool.node] += pool.units * pool.budget
    return sizes


def _deal(sizes: Counter[str], piles: int) -> list[frozenset[str]]:
    """The largest node that is left goes to the smallest pile. The largest pile comes first."""
    dealt: list[Counter[str]] = [Counter() for _ in range(piles)]
    for node, size in sizes.most_common():
        min(dealt, key=Counter.total)[node] = size
    return [frozenset(pile) for pile in sorted(dealt, key=Counter.total, reverse=True)]


def _fits(base: PlanRequest, nodes: frozenset[str], planner: Planner) -> bool:
    others = {pool.node: "" for pool in base.inventory.pools if pool.node not in nodes}
    try:
        planner(replace(base, inventory=base.inventory.without(others), current=None))
    except NoFitError:
        return False
    return True


def _match(piles: list[frozenset[str]], kept: Plans, new: list[int]) -> NodeAllotment:
    """Each replica that stays takes the pile on which it holds the most, and others the least."""
    hands, left = {}, list(piles)
    for number, plan in sorted(kept.items()):
        theirs = set[str]().union(*(nodes_of(other) for other in kept.values() if other is not plan))
        held = {pile: sum(shard.memory_bytes for shard in plan.shards if shard.node in pile) for pile in left}
        hands[number] = max(left, key=lambda pile: (bool(held[pile]), -len(pile & theirs), held[pile]))
        left.remove(hands[number])
    return hands | dict(zip(new, left, strict=True))


def combined(plans: Iterable[ReplicaPlan], latest: Plan | ReplicaPlan | None = None) -> Plan | None:
    """One plan of all. The nodes that are left out are those of the `latest` to be planned, less those in use."""
    whole = Plan.joined(plans)
    if whole is None:
        return None
    used = nodes_of(whole)
    return whole.model_copy(update={"excluded": [item for item in (latest or whole).excluded if item.node not in used]})
