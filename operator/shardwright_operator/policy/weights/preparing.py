"""Preparing for a plan while another serves: its pods are shown to start, and its weights are put on the nodes' disks.

A shard's worker does that itself if it already runs. Otherwise a preparing worker does, which needs no GPU.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from shardwright.api.caches import PreparingWorker, WeightRange
from shardwright.api.plan import ReplicaPlan, Shard
from shardwright.protocol.control import FetchOrder
from shardwright_operator.planner.inventory.devices import take_new_name, worker_name
from shardwright_operator.policy.health import is_alive
from shardwright_operator.policy.observation import Observation


@dataclass(frozen=True)
class Errand:
    """A fetch order, with the worker that carries it out."""

    worker: str
    node: str
    order: FetchOrder
    preparer: PreparingWorker | None = None  # if the worker runs only for this

    def is_done(self, observation: Observation) -> bool:
        report = observation.worker_report(self.worker)
        return report is not None and self.order.range in report.fetched and is_alive(observation, self.worker)


def preparing_worker(node: str, resource: str, pods_digest: str, standby: bool = False) -> PreparingWorker:
    name = worker_name(f"{take_new_name(node, set())}-prep", node, resource, pods_digest)
    return PreparingWorker(worker=name, node=node, resource=resource, pods_digest=pods_digest, standby=standby or None)


def orders_of(plan: ReplicaPlan) -> list[tuple[Shard, FetchOrder]]:
    """Returns all the weights of a plan, with the shards that load them."""
    orders = [(shard, FetchOrder(model=plan.model, range=WeightRange.of(plan, shard))) for shard in plan.shards]
    if plan.mtp:  # first, since the planner would drop it from a node that had only the last layer
        orders.insert(0, (plan.drafting_shard, FetchOrder(model=plan.model, range=WeightRange.of_mtp(plan))))
    return [*orders, (plan.drafting_shard, FetchOrder.of_draft(plan.draft))] if plan.draft else orders


def errands_for(observation: Observation, plan: ReplicaPlan) -> list[Errand]:
    """Returns what has to be done before `plan` may take the place of one that serves."""
    status = observation.status
    running = {shard.worker for each in status.plans for shard in each.shards}
    running |= {idle.worker for idle in status.idle_workers}
    loaded = {(shard.worker, WeightRange.of(each, shard)) for each in status.plans for shard in each.shards}
    loaded |= {(each.drafting_shard.worker, WeightRange.of_draft(each.draft)) for each in status.plans if each.draft}
    loaded |= {(each.drafting_shard.worker, WeightRange.of_mtp(each)) for each in status.plans if each.mtp}
    errands = []
    for shard, order in orders_of(plan):
        if shard.worker not in running:
            preparer = preparing_worker(shard.node, shard.resource, plan.pods_digest)
            errands.append(Errand(preparer.worker, shard.node, order, preparer))
        elif (shard.worker, order.range) not in loaded:
            errands.append(Errand(shard.worker, shard.node, order))
    return errands


def mtp_errand(observation: Observation, plan: ReplicaPlan) -> Errand | None:
    """Returns the fetch of the MTP layer that a serving plan awaits. Nothing waits for it, and it may fail."""
    awaited = plan.awaited_mtp
    if awaited is None:
        return None
    order = FetchOrder(model=plan.model, range=WeightRange.of_mtp(plan, awaited.weights), optional=True)
    if worker := next((shard.worker for shard in plan.shards if shard.node == awaited.node), None):
        return Errand(worker, awaited.node, order)
    preparer = preparing_worker(awaited.node, awaited.resource, plan.pods_digest, standby=True)
    return Errand(preparer.worker, awaited.node, order, preparer) if observation.cache_lasts else None


def is_prepared(observation: Observation, plan: ReplicaPlan) -> bool:
    return all(errand.is_done(observation) for errand in errands_for(observation, plan))


def preparing_workers(
    observation: Observation, errands: Iterable[Errand], loading: Iterable[ReplicaPlan]
) -> list[PreparingWorker]:
    """Returns the preparing workers that should run. A cache that ends with its pod stays until the plan is loaded."""
    workers: dict[str, PreparingWorker] = {}
    for errand in errands:
        if errand.preparer:
            workers.setdefault(errand.worker, errand.preparer)
    if not observation.cache_lasts:
        in_need = {(shard.node, plan.pods_digest) for plan in loading for shard in plan.shards}
        for each in observation.status.preparing or []:
            if (each.node, each.pods_digest) in in_need:
                workers.setdefault(each.worker, each.model_copy(update={"standby": True}))
    return [workers[name] for name in sorted(workers)]


def orders_by_worker(errands: Iterable[Errand]) -> dict[str, list[FetchOrder]]:
    orders: dict[str, dict[WeightRange, FetchOrder]] = {}
    for errand in errands:
        orders.setdefault(errand.worker, {}).setdefault(errand.order.range, errand.order)
    return {worker: list(by_range.values()) for worker, by_range in orders.items()}


def progress(observation: Observation, errands: Iterable[Errand]) -> list[str]:
    """Says what each node that is not prepared yet is doing."""
    lines = {}
    for errand in errands:
        if errand.is_done(observation):
            continue
        report = observation.worker_report(errand.worker)
        if report is None:
            lines[errand.node] = "a pod is starting"
        else:
            percent = 100 * report.fetch_bytes // report.fetch_total_bytes if report.fetch_total_bytes else 0
            lines[errand.node] = f"it has {percent}% of the weights"
    return [f"{node}: {line}" for node, line in lines.items()]
