"""Getting from the pipelines that run to those that are wanted, with no more of them down at once than need be."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shardwright.api.plan import Exclusion, ReplicaPlan, ShardState
from shardwright.errors import ShardwrightError
from shardwright.protocol.control import DRAIN_SECONDS, Problem
from shardwright_operator.planner import replicas
from shardwright_operator.planner.planner import left_out, overlap
from shardwright_operator.planner.replicas import NodeAllotment, Planner
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.shortlist import shortlist
from shardwright_operator.policy import gateways
from shardwright_operator.policy import link_quality as link_policy
from shardwright_operator.policy.health import Health, is_loaded
from shardwright_operator.policy.observation import Event, Observation


@dataclass(frozen=True)
class PlanningInputs:
    """What new plans are made from."""

    base: PlanRequest
    planner: Planner
    avoidances: list[dict[str, str]]
    links: link_policy.LinkQuality


@dataclass
class RolloutOutcome:
    current: dict[int, ReplicaPlan]  # by replica
    previous: dict[int, ReplicaPlan]  # until their heirs serve; those with no heir drain
    epoch: int
    unplaced: dict[int, Problem] = field(default_factory=dict)  # replicas for which nothing fits
    waiting: set[int] = field(default_factory=set)  # for their turn, for answers to end, or for nodes to be given up
    problem: Problem | None = None  # that keeps the spec from being carried out
    excluded: list[Exclusion] | None = None
    latest: ReplicaPlan | None = None  # what the planner last said
    events: list[Event] = field(default_factory=list)


class Rollout:
    def __init__(self, seen: Observation, verdicts: Mapping[str, Health], wanted: int) -> None:
        self._seen, self._verdicts, self._wanted = seen, verdicts, wanted
        status = seen.status
        current, previous = (
            {p.replica: p for p in x.split()} if x else {} for x in (status.plan, status.previous_plan)
        )
        self._loaded = {plan.epoch for plan in status.plans if is_loaded(seen, plan, verdicts)}
        self._settled = {n for n, plan in current.items() if plan.epoch in self._loaded and n not in previous}
        self._connected = {epoch for report in gateways.living(seen) for epoch in report.connected}
        self._draining: set[int] = set()  # replicas that still have to, to make room for another model
        self._to = RolloutOutcome(current, previous, status.epoch)
        self._to.previous = {number: plan for number, plan in previous.items() if self._is_needed(plan)}

    @property
    def settled(self) -> list[ReplicaPlan]:
        return [plan for number, plan in self._to.current.items() if number in self._settled]

    def advance(self, planning: PlanningInputs | None) -> RolloutOutcome:
        """Without `planning`, as while the model cannot be read, pipelines can only go."""
        to = self._to
        for number in self._least_useful(planning)[: max(len(to.current) - self._wanted, 0)]:
            self._retire(number, "fewer are wanted")
        if planning and self._wanted:
            self._plan_all(planning)
        for number in to.current.keys() - self._draining:
            for plans in (to.current, to.previous):
                if number in plans and plans[number].draining_since is not None:
                    plans[number] = plans[number].with_pipeline(draining_since=None)
        return to

    def _is_needed(self, plan: ReplicaPlan) -> bool:
        """A previous plan stays until every gateway has left it, or until it cannot serve."""
        if self._has_failed(plan):
            return False
        if heir := self._to.current.get(plan.replica):
            return not (heir.epoch in self._loaded and gateways.has_left(self._seen, plan, heir))
        overdue = self._seen.now - (plan.draining_since or 0) > DRAIN_SECONDS and self._can_hand_over(plan)
        return not (overdue or gateways.is_drained(self._seen, plan))

    def _has_failed(self, plan: ReplicaPlan) -> bool:
        verdicts = (self._verdicts.get(shard.worker) for shard in plan.shards)
        return any(verdict and verdict.state is ShardState.FAILED for verdict in verdicts)

    def _serving(self, number: int) -> ReplicaPlan | None:
        plans = (self._to.current.get(number), self._to.previous.get(number))
        return next((plan for plan in plans if plan and plan.epoch in self._loaded), None)

    def _others_serving(self, number: int) -> list[ReplicaPlan]:
        found = (self._serving(other) for other in self._to.current if other != number)
        return [plan for plan in found if plan and plan.draining_since is None]

    def _can_hand_over(self, plan: ReplicaPlan) -> bool:
        """Whether its answers could go on elsewhere."""
        return any(other.model == plan.model for other in self._others_serving(plan.replica))

    def _least_useful(self, planning: PlanningInputs | None) -> list[int]:
        def use(number: int) -> tuple[bool, bool, int, int]:
            plan = self._to.current[number]
            is_current = planning is None or not _is_outdated(plan, planning.base)
            return self._serving(number) is not None, is_current, -plan.precision.rank, -number

        return sorted(self._to.current, key=use)

    def _retire(self, number: int, why: str) -> None:
        to, serving = self._to, self._serving(number)
        # Answers of an earlier model may still be ending, and can go nowhere else.
        last = to.previous.get(number) or serving
        if last and serving and last.model != serving.model and serving.epoch in self._connected:
            to.waiting.add(number)  # since only one of the two can drain
            return
        del to.current[number]
        if last:
            last = last.with_shards([shard.model_copy(update={"shared_bytes": None}) for shard in last.shards])
            to.previous[number] = last.with_pipeline(draining_since=int(self._seen.now))
        to.events.append(Event("Draining", f"replica {number} takes no more requests, because {why}"))

    def _plan_all(self, planning: PlanningInputs) -> None:
        to = self._to
        for number, plan in list(to.previous.items()):  # one that is still loaded is the soonest to serve
            usable = plan.epoch in self._loaded and not _is_outdated(plan, planning.base)
            if number not in to.current and len(to.current) < self._wanted and usable:
                to.current[number] = to.previous.pop(number).with_pipeline(draining_since=None)
        hands = self._hands(planning)
        for number in to.current.keys() - (hands or to.current).keys():
            self._retire(number, "its nodes are of more use to the others")
        if hands and to.current.keys() - hands.keys():  # one cannot go yet
            hands = None
        for number in sorted(to.current, key=self._urgency):
            self._plan(number, planning, hands)
        fresh = replicas.free_numbers([*to.current, *to.previous], self._wanted - len(to.current))
        piles = [hand for number, hand in (hands or {}).items() if number not in to.current]
        if hands:
            hands = {number: hands[number] for number in to.current} | dict(zip(fresh, piles, strict=False))
        for number in fresh:
            self._plan(number, planning, hands)
            if number not in to.current:
                break
            self._draining.clear()  # they can serve until this one does
        if not (to.current.keys() - to.unplaced.keys() or to.waiting):
            to.problem = to.problem or next(iter(to.unplaced.values()), None)
        if to.problem is None:
            to.excluded = None

    def _urgency(self, number: int) -> tuple[bool, bool, int]:
        """A failed plan goes before sound ones, which would otherwise wait for it even if nothing can replace it."""
        return self._serving(number) is not None, not self._has_failed(self._to.current[number]), number

    def _hands(self, planning: PlanningInputs) -> NodeAllotment | None:
        if self._wanted < 2:
            return None
        base = replace(planning.base, inventory=planning.base.inventory.without(planning.avoidances[0]))
        current = {number: _bare(plan) for number, plan in self._to.current.items()}
        try:
            return replicas.arrange(base, current, self._wanted, planning.planner).hands
        except ShardwrightError:
            return None

    def _plan(self, number: int, planning: PlanningInputs, hands: NodeAllotment | None) -> None:
        """If nothing fits, the plan stays: it may still serve, and it is the soonest to serve again if not."""
        to, old, serving = self._to, self._to.current.get(number), self._serving(number)
        base = replace(planning.base, settled=number in self._settled)
        held = [*to.current.values(), *to.previous.values()]
        attempts: list[tuple[dict[str, str], NodeAllotment | None]] = [(planning.avoidances[0], hands)] if hands else []
        if hands and not old and any(replicas.nodes_of(plan) & hands.get(number, set()) for plan in held):
            to.waiting.add(number)
            return
        for avoided, hand in [*attempts, *((avoided, None) for avoided in planning.avoidances)]:
            request = replace(base, inventory=base.inventory.without(avoided))
            request = replicas.request_for(request, number, held, _bare(old) if old else None, hand)
            try:
                to.latest = plan = link_policy.with_links(request, planning.planner(request), planning.links)
            except ShardwrightError as error:
                problem = Problem(reason=error.reason, message=str(error))
                continue
            if old and plan.epoch == old.epoch:
                to.current[number] = plan
            else:
                self._replace(number, plan, serving, planning.base)
            return
        heirs = [to.current.get(other) for other in to.previous if other != number]
        if any(heir is None or not self._has_failed(heir) for heir in heirs):  # nodes may be free soon
            to.waiting.add(number)
            return
        to.unplaced[number], to.excluded = problem, to.excluded or shortlist(left_out(request, []))
        if old and serving and _is_outdated(old, planning.base):
            to.problem = to.problem or problem

    def _replace(self, number: int, plan: ReplicaPlan, serving: ReplicaPlan | None, base: PlanRequest) -> None:
        to, previous = self._to, None
        if serving:
            previous = overlap(serving, plan, base)
            if self._must_wait(number, _is_outdated(serving, base), previous is None, base):
                to.waiting.add(number)
                return
            if not previous and plan.model != serving.model and not self._drain(serving):
                to.waiting.add(number)
                return
        to.epoch += 1
        to.current[number] = plan = plan.with_pipeline(replica=number).model_copy(update={"epoch": to.epoch})
        to.previous.pop(number, None)
        if previous:
            to.previous[number] = previous.with_pipeline(draining_since=None)
        self._settled.discard(number)
        whose = f" for replica {number}" if self._wanted > 1 else ""
        to.events.append(Event("Planned", f"epoch {plan.epoch}{whose}, because {plan.reason}: {plan.summary()}"))

    def _must_wait(self, number: int, is_update: bool, interrupts: bool, base: PlanRequest) -> bool:
        """One pipeline changes at a time. An update that fails on one goes no further."""
        to = self._to
        for other, plan in to.current.items() if is_update or interrupts else ():
            if other == number or (self._is_steady(other) and plan.draining_since is None):
                continue
            if other not in to.unplaced:
                # Of two that are both in the middle of a change, one has to go on.
                if self._is_steady(number) or (other < number and not _is_outdated(plan, base)):
                    return to.current[number].draining_since is None
            elif is_update and not _is_outdated(plan, base):
                to.problem = to.problem or to.unplaced[other]
                return True
        return False

    def _is_steady(self, number: int) -> bool:
        return number in self._settled and self._to.current[number].epoch in self._connected

    def _drain(self, serving: ReplicaPlan) -> bool:
        """Whether it may go. Its answers cannot move to another model, and there is no room to load that beside it."""
        to, number, now = self._to, serving.replica, self._seen.now
        if self._can_hand_over(serving):
            return True
        self._draining.add(number)
        if serving.draining_since is None:
            holder = to.current if to.current[number] is serving else to.previous
            holder[number] = serving.with_pipeline(draining_since=int(now))
            return False
        # With no other to take them, new requests are held, and must still have time to wait for the load.
        alone = min(self._seen.spec.fault_tolerance.hold_seconds / 2, DRAIN_SECONDS)
        overdue = not self._others_serving(number) and now - serving.draining_since > alone
        return overdue or gateways.is_drained(self._seen, serving)


def _bare(plan: ReplicaPlan) -> ReplicaPlan:
    return plan.bare().with_pipeline(draining_since=None).model_copy(update={"excluded": []})


def _is_outdated(plan: ReplicaPlan, base: PlanRequest) -> bool:
    return (plan.model, plan.spec_digest, plan.pods_digest) != (base.model, base.spec_digest, base.pods_digest)
