"""How a rollout asks the planner: for the nodes that each replica keeps to, and for one replica's next plan."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from shardwright.api.plan import ReplicaPlan
from shardwright.errors import ShardwrightError
from shardwright.protocol.control import Problem
from shardwright_operator.planner.replicas import NodeAllotment, Planner, arrange, request_for
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.policy.link_quality import LinkQuality, with_link_precisions
from shardwright_operator.policy.phases import ReplicaRollout


@dataclass(frozen=True)
class PlanRefusal:
    """The planner's last refusal for a replica, with the request that it refused."""

    problem: Problem
    request: PlanRequest


@dataclass(frozen=True)
class PlanningInputs:
    """Everything that new plans are made from in one reconcile."""

    base: PlanRequest  # for the whole inventory, with no current plan
    planner: Planner
    exclusion_sets: list[dict[str, str]]  # quarantined nodes to plan without, with reasons. The strictest is first
    links: LinkQuality

    def is_outdated(self, plan: ReplicaPlan) -> bool:
        """Tells whether the model, the spec or the pods have changed since the plan was made."""
        base = self.base
        return (plan.model, plan.spec_digest, plan.pods_digest) != (base.model, base.spec_digest, base.pods_digest)

    def allot_nodes(self, current: Mapping[int, ReplicaPlan], wanted: int) -> NodeAllotment | None:
        """Returns the nodes that each replica must keep to, or None if each may take the best that are free."""
        if wanted < 2:
            return None
        base = replace(self.base, inventory=self.base.inventory.without(self.exclusion_sets[0]))
        as_planned = {number: _as_planned(plan) for number, plan in current.items()}
        try:
            return arrange(base, as_planned, wanted, self.planner).allotment
        except ShardwrightError:
            return None

    def next_plan(
        self, replica: ReplicaRollout, all_plans: list[ReplicaPlan], allotment: NodeAllotment | None
    ) -> ReplicaPlan | PlanRefusal:
        """Plans on the allotted nodes, then on any free ones, and then with more and more of the quarantined ones."""
        attempts: list[tuple[dict[str, str], NodeAllotment | None]] = []
        if allotment:
            attempts.append((self.exclusion_sets[0], allotment))
        attempts += [(excluded, None) for excluded in self.exclusion_sets]
        current = _as_planned(replica.current) if replica.current else None
        for excluded, allotted in attempts:
            inventory = self.base.inventory.without(excluded)
            request = replace(self.base, inventory=inventory, settled=replica.phase.is_settled)
            request = request_for(request, replica.number, all_plans, current, allotted)
            try:
                return with_link_precisions(request, self.planner(request), self.links)
            except ShardwrightError as error:
                problem = Problem(reason=error.reason, message=str(error))
        return PlanRefusal(problem, request)


def _as_planned(plan: ReplicaPlan) -> ReplicaPlan:
    """Strips what changes between reconciles, so that the planner's memo recognises the request."""
    return plan.bare().with_pipeline(draining_since=None).model_copy(update={"excluded": []})
