"""The decision of one reconcile: from an observation to the next status, on Kubernetes and on local processes alike."""

from dataclasses import dataclass, field, replace

from shardwright.api import labels
from shardwright.api.caches import Standby
from shardwright.api.plan import Plan, ReplicaPlan
from shardwright.api.status import FailedUpdate, Measurements, Status
from shardwright.protocol.control import FetchOrder, Problem, ShardFault
from shardwright_operator.planner.cost.measurements import update_measurements
from shardwright_operator.planner.inventory.findings import corrected, still_holds
from shardwright_operator.planner.inventory.pools import Inventory
from shardwright_operator.planner.planner import make_plan
from shardwright_operator.planner.replicas import Planner, join_plans
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.policy import drafts, gateways, gpus, link_quality, measuring, quarantine, served
from shardwright_operator.policy.health import worker_health
from shardwright_operator.policy.observation import Event, Observation
from shardwright_operator.policy.phases import RolloutPhase
from shardwright_operator.policy.replanning import PlanningInputs
from shardwright_operator.policy.rollout import Rollout, RolloutOutcome
from shardwright_operator.policy.status.conditions import serving_plans, with_conditions
from shardwright_operator.policy.status.faults import shard_faults
from shardwright_operator.policy.status.recoveries import protection, review_recoveries
from shardwright_operator.policy.status.shards import with_shard_status
from shardwright_operator.policy.turns import sleep, waking
from shardwright_operator.policy.weights import caches, preparing, standby
from shardwright_operator.policy.weights.preparing import Errand

_REMOTE_SCHEMES = ("hf://", "https://")


@dataclass(frozen=True)
class Decision:
    """What one reconcile should write and do."""

    status: Status
    events: list[Event]
    restart: list[str]  # workers
    lost_gateways: list[str] = field(default_factory=list)
    fetch: dict[str, list[FetchOrder]] = field(default_factory=dict)  # by worker
    faults: list[ShardFault] = field(default_factory=list)
    turn_advances: bool = False  # whether other models are making room for it


def decide(observation: Observation, planner: Planner = make_plan) -> Decision:
    """Judges workers, links and GPUs, advances the rollout, and describes the result as a status."""
    before = observation.status
    rest = sleep.review(observation)
    wanted = _wanted_replicas(observation, rest.is_asleep)

    health = {worker: worker_health(observation, worker) for worker in before.workers}
    restart = [worker for worker in health if health[worker].restart]
    links = link_quality.assess(observation)
    newest = served.newest_request(observation)
    last_good = served.served_request(observation, newest)
    failed = served.failed_update(observation, health, newest, last_good)
    untried = {plan.epoch for plan in before.plans if last_good and not last_good.describes(plan)}
    quarantined, events = quarantine.review(observation, health, links, not wanted, untried)
    for worker in restart:
        if worker not in observation.restarting:
            message = f"{observation.member(worker).node}: {health[worker].cause}"
            events.append(Event("WorkerRestarted", message, warning=True))
    gpu_findings, gpu_events = gpus.review(observation)
    events += gpu_events + rest.events

    rollout = Rollout(observation, health, wanted)
    measurements = _measurements(observation, rollout.settled_plans)
    node_caches = caches.review(observation)

    def inputs(request: PlanRequest, fallback: PlanningInputs | None = None) -> PlanningInputs:
        holding = [gpu for gpu in gpu_findings if still_holds(gpu, request.inventory, request.pods_digest)]
        inventory = corrected(request.inventory, holding, request.spec.placement.headroom_percent)
        held = caches.with_loaded(observation, node_caches)
        request = replace(request, inventory=inventory, measurements=measurements, caches=held)
        request = replace(request, earlier_layouts=tuple(before.earlier_layouts or ()))
        exclusion_sets = quarantine.exclusion_sets(observation, quarantined, health, request)
        return PlanningInputs(request, planner, exclusion_sets, links, fallback)

    must_wait = observation.upgrade_waits_for and (last_good or rollout.has_serving_replica)
    follows_newest = bool(newest and not failed and not must_wait)

    def inputs_on(inventory: Inventory, as_served: Inventory | None, reserved: dict[str, str]) -> PlanningInputs | None:
        fallback = None
        if last_good:
            fallback = inputs(replace(last_good, inventory=(as_served or inventory).without(reserved)))
        if newest and follows_newest:
            return inputs(replace(newest, inventory=inventory.without(reserved)), fallback)
        return fallback

    def trial(gone: frozenset[str], reserved: dict[str, str]) -> ReplicaPlan | None:
        """Only the first replica is worth another model's sleep."""
        inventories = observation.inventory, observation.served_inventory
        if gone and observation.vacate:
            inventories = observation.vacate(gone)
        replicas = Rollout(observation, health, 1).advance(inputs_on(*inventories, reserved)).replicas
        return next((each.current for each in replicas.values() if each.current and not each.no_fit), None)

    planning = inputs_on(observation.inventory, observation.served_inventory, waking.reserved_nodes(observation))
    is_too_early = measuring.is_too_early_to_plan(observation, gpu_findings)
    needs_room = wanted and planning and not is_too_early and rollout.has_no_working_plan
    waiting = waking.review(observation, trial) if needs_room else None
    # While the cards that have come free are measured, they stay reserved.
    turn = waiting.turn if waiting else before.turn if wanted and is_too_early else None
    events += waiting.events if waiting else []
    outcome = rollout.advance(None if is_too_early or waiting else planning)
    report = served.report_on_wanted_model(observation)
    model = newest.model if newest else report.model if report and report.model else observation.wanted_model
    draft = drafts.inspected_draft(observation, model)
    _note_what_holds_up_the_spec(observation, outcome, failed, drafts.refusal(draft))
    new_workers = {shard.worker for plan in outcome.current_plans.values() for shard in plan.shards} - health.keys()
    health |= {worker: worker_health(observation, worker) for worker in new_workers}

    current = [with_shard_status(observation, each, health, links) for each in outcome.current_plans.values()]
    plan = join_plans(current, outcome.last_planned or before.plan)
    previous = Plan.joined(with_shard_status(observation, each, health, links) for each in outcome.previous_plans)
    last_served = before.served
    if newest and follows_newest and outcome.confirmed and not observation.refusal:
        last_served = served.remember(observation, newest, outcome.confirmed)
    newest_epoch = plan.epoch if plan else 0
    reported_recoveries, recovery_events = review_recoveries(observation)
    status = Status(
        observed_generation=observation.generation,
        endpoint=observation.endpoint,
        model=model,
        draft=draft,
        served=last_served,
        failed_update=failed,
        caches=node_caches or None,
        earlier_layouts=caches.earlier_layouts(observation, current) or None,
        replicas=len(current),
        selector=_selector(observation.name, current),
        asleep=rest.is_asleep or None,
        idle_since=rest.idle_since,
        turn=turn,
        last_epoch=None if outcome.epoch == newest_epoch else outcome.epoch,
        shards=len(plan.shards) if plan else None,
        precision=plan.precision if plan else None,
        plan=plan,
        previous_plan=previous and previous.model_copy(update={"excluded": []}),
        excluded=outcome.excluded,
        measurements=measurements,
        lossy_links=list(links.lossy.values()),
        suspects=quarantine.watched_by_planned_workers(quarantined, current),
        gpus=gpu_findings or None,
        protection=protection(observation),
        reported_recoveries=reported_recoveries,
    )
    if wanted and planning:
        idle = measuring.measuring_workers(observation, status, planning.base.gpu_host_bytes)
        status = status.model_copy(update={"measuring": idle or None})
    serving = serving_plans(observation, status, health)
    # A move under the served spec, as for a drain, must not wait for an update's download.
    upcoming = sorted(outcome.upcoming, key=lambda each: not (last_good and last_good.describes(each)))
    errands = [errand for each in upcoming for errand in preparing.errands_for(observation, each)]
    standby_status, standby_errands = _standby(observation, outcome, planning)
    mtp_errands = (preparing.mtp_errand(observation, each) for each in current if each in serving)
    all_errands = [*errands, *filter(None, mtp_errands), *standby_errands]
    loading = [each for each in current if each not in serving]
    preparers = preparing.preparing_workers(observation, all_errands, loading)
    status = status.model_copy(update={"preparing": preparers or None, "standby": standby_status})
    status, condition_events = with_conditions(observation, status, health, outcome, errands, serving, wanted, waiting)
    events += outcome.events + condition_events + recovery_events
    orders = preparing.orders_by_worker(all_errands)
    faults = shard_faults(observation, status, health)
    turn_advances = waiting.advances if waiting else turn is not None
    return Decision(status, events, restart, gateways.lost(observation), orders, faults, turn_advances)


def _note_what_holds_up_the_spec(
    observation: Observation, outcome: RolloutOutcome, failed: FailedUpdate | None, bad_draft: Problem | None
) -> None:
    """Adds the causes that come before planning, and so go before the planner's."""
    report = served.report_on_wanted_model(observation)
    unreadable = report.problem if report else None
    last_served = observation.status.served
    models = {plan.model for plan in observation.status.plans} | ({last_served.model} if last_served else set())
    if not models - {observation.wanted_model}:
        outcome.problem, unreadable = outcome.problem or unreadable, None
    failure = Problem(reason=failed.reason, message=failed.message) if failed else None
    outcome.update_problem = observation.refusal or unreadable or bad_draft or failure or outcome.update_problem


def _standby(
    observation: Observation, outcome: RolloutOutcome, planning: PlanningInputs | None
) -> tuple[Standby | None, list[Errand]]:
    """Nodes fetch ahead only while every replica serves by one spec, from a source that they cache."""
    plans = list(outcome.current_plans.values())
    is_steady = all(replica.phase is RolloutPhase.SERVING for replica in outcome.replicas.values() if replica.plans)
    if not (observation.spec.standby_fetch and plans and is_steady and planning):
        return None, []
    for each in (planning.fallback, planning):
        if each and not any(map(each.is_outdated, plans)) and each.base.model.source.startswith(_REMOTE_SCHEMES):
            return standby.review(observation, plans, each)
    return None, []


def _wanted_replicas(observation: Observation, asleep: bool) -> int:
    spec = observation.spec
    if asleep:
        return 0
    if spec.idle_seconds:  # a request wakes one replica even if spec.replicas is 0
        return max(spec.replicas, 1)
    return spec.replicas


def _selector(name: str, plans: list[ReplicaPlan]) -> str:
    """An autoscaler multiplies by the number of pods that it finds, so it must find one for each replica."""
    first_workers = sorted(plan.shards[0].worker for plan in plans) or ["none"]
    return f"{labels.CLUSTER}={name},{labels.WORKER} in ({','.join(first_workers)})"


def _measurements(observation: Observation, settled_plans: list[ReplicaPlan]) -> Measurements:
    """Returns the stored measurements, updated from the workers of settled replicas."""
    measurements = observation.status.measurements
    if not settled_plans:
        return measurements
    reports = {}
    for worker in observation.status.workers:
        if report := observation.worker_report(worker):
            reports[worker] = report
    inventory = observation.any_inventory
    nodes = {pool.node for pool in inventory.pools} | {item.node for item in inventory.excluded}
    for plan in settled_plans:
        measurements = update_measurements(measurements, plan, reports, nodes, observation.now)
    return measurements
