"""The status conditions and the Events for their changes."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal, NamedTuple

from shardwright.api.plan import ReplicaPlan, ShardState
from shardwright.api.spec import shown_source
from shardwright.api.status import ASLEEP, SCALED_TO_ZERO, Condition, Status
from shardwright.api.turns import WAITING_FOR_TURN
from shardwright.errors import NoFitError, ShardwrightError, SpecError
from shardwright.protocol.control import Problem
from shardwright.quantity import counted
from shardwright_operator.policy import drafts, gateways, gpus
from shardwright_operator.policy.health import HealthByWorker, is_operator_cut_off
from shardwright_operator.policy.observation import Event, Observation
from shardwright_operator.policy.phases import ReplicaRollout, RolloutPhase
from shardwright_operator.policy.rollout import RolloutOutcome
from shardwright_operator.policy.status import problems
from shardwright_operator.policy.turns.waking import Waiting
from shardwright_operator.policy.weights import caches, preparing
from shardwright_operator.policy.weights.preparing import Errand

MAX_MESSAGE = 1000
_STATUS_TEXT: dict[bool | None, Literal["True", "False", "Unknown"]] = {True: "True", False: "False", None: "Unknown"}


class ConditionValue(NamedTuple):
    """A condition without its type and its times."""

    holds: bool | None  # None is Unknown
    reason: str
    message: str = ""


_NOT_STALLED = ConditionValue(False, "NoProblem")


def serving_plans(observation: Observation, status: Status, health: HealthByWorker) -> list[ReplicaPlan]:
    """Returns one plan for each replica that takes requests."""
    plans = status.plans
    connected = {epoch for report in gateways.live_reports(observation, routable=True) for epoch in report.connected}
    newest_connected = {plan.replica: plan.epoch for plan in plans if plan.epoch in connected}
    # A gateway may switch before the new workers' next reports come. Until they do, the old plan stands for it.
    serving = {
        plan.replica: plan
        for plan in plans
        if plan.epoch <= newest_connected.get(plan.replica, 0)
        and plan.draining_since is None
        and all(health[shard.worker].state is ShardState.HEALTHY for shard in plan.shards)
    }
    return list(serving.values())


def with_conditions(
    observation: Observation,
    status: Status,
    health: HealthByWorker,
    outcome: RolloutOutcome,
    errands: list[Errand],
    serving: list[ReplicaPlan],
    wanted: int,
    waiting: Waiting | None,
) -> tuple[Status, list[Event]]:
    """Returns the new `status` with all that sums it up, and an Event for each change that users should hear of."""
    # A replica that does not fit only degrades the model, unless the rollout as a whole is stalled.
    expected = status.plan.split() if status.plan else []
    if not (outcome.problem or outcome.update_problem):
        expected = [plan for plan in expected if not outcome.replicas[plan.replica].no_fit]
    serving_epochs = {plan.epoch for plan in serving}
    not_serving = [plan for plan in expected if plan.epoch not in serving_epochs]

    closed = problems.closed_api(observation)
    problem = closed or outcome.problem or problems.of_members(observation, expected)
    if not (problem or serving) and wanted:
        problem = problems.of_first_plans(observation)
    unused_gpus = gpus.unused_gpu_message(status)
    if problem and unused_gpus and problem.reason == NoFitError.reason:
        problem = Problem(reason=problem.reason, message=f"{unused_gpus}. Meanwhile {problem.message}")
    held_up = problems.of_preparation(observation, errands)
    is_update = bool(set(map(_made_for, outcome.upcoming)) - set(map(_made_for, expected)))
    stuck_edit = outcome.update_problem or problems.of_new_gateways(observation) or (held_up if is_update else None)
    if not expected and not status.served:  # there is nothing older to fall back on
        problem = problem or stuck_edit
    # While the model is down, that comes first. Otherwise an edit is the likelier cause of whatever else is wrong.
    stalled = (stuck_edit or problem if serving and not closed else problem or stuck_edit) or held_up

    has_gateway = bool(gateways.live_reports(observation, routable=True))
    is_loading = any(not outcome.replicas[plan.replica].no_fit for plan in not_serving)
    is_recovering = not has_gateway or (wanted > 0 and not expected) or is_loading
    is_changing = (
        bool(gateways.starting(observation) or observation.upgrade_waits_for)
        or (wanted > 0 and all(plan.model != status.model for plan in expected))
        or (wanted > 0 and observation.spec.draft is not None and status.draft is None)
        or any(map(_is_mid_rollout, outcome.replicas.values()))
    )
    activity = _activity(observation, status, health, errands, not_serving, wanted)
    if waiting:
        activity = WAITING_FOR_TURN, waiting.message
    if not problem and (is_recovering or (is_changing and not stalled)):
        reconciling = ConditionValue(True, *activity)
    else:
        reconciling = ConditionValue(False, "Stalled" if stalled else "Settled")

    if is_operator_cut_off(observation) and not gateways.live_reports(observation):
        ready = ConditionValue(None, "Unreachable", "the operator reaches none of the pods; they may still be serving")
    elif serving and not closed:
        ready = ConditionValue(True, "Serving", _serving_message(serving, wanted))
    elif status.asleep and has_gateway and not problem:
        ready = ConditionValue(True, ASLEEP, "it is idle and has no workers; the next request brings them back")
    elif not (wanted or status.asleep):
        ready = ConditionValue(False, SCALED_TO_ZERO, "spec.replicas is 0; scale it up, or set spec.idleSeconds")
    else:
        ready = ConditionValue(False, *((problem.reason, problem.message) if problem else activity))

    shortage = None if problem else _shortage(outcome, wanted)
    unused_draft = drafts.why_unused(observation, status.draft, serving or expected)
    values = {
        "Ready": ready,
        "Reconciling": reconciling,
        "Stalled": ConditionValue(True, stalled.reason, stalled.message) if stalled else _NOT_STALLED,
        "Degraded": _degraded(observation, serving or expected, unused_gpus, shortage, unused_draft),
    }
    nodes = {shard.node for plan in expected for shard in plan.shards}
    if limits := caches.limits_message(observation, status.caches or [], nodes):
        values["CacheLimited"] = ConditionValue(True, "WeightsNotKept", limits)
    conditions, events = _conditions_and_events(values, observation.status, observation.generation, observation.now)
    shown_model = serving[-1].model if serving else status.served.model if status.served else observation.wanted_model
    summary = {
        "conditions": conditions,
        "ready_replicas": 0 if closed else len(serving),
        "source": shown_source(shown_model.source),
        "stuck_edit": stuck_edit and stuck_edit.reason,
    }
    return status.model_copy(update=summary), events


def mark_stalled(
    status: Status, before: Status, error: ShardwrightError, generation: int, now: float
) -> tuple[Status, list[Event]]:
    """Marks `status` as Stalled by an error that comes from outside a decision."""
    values = {each.type: ConditionValue(each.status == "True", each.reason, each.message) for each in status.conditions}
    values["Reconciling"] = ConditionValue(False, "Stalled")
    values["Stalled"] = ConditionValue(True, error.reason, str(error))
    if not status.holds("Ready"):
        values["Ready"] = ConditionValue(False, error.reason, str(error))
    conditions, events = _conditions_and_events(values, before, generation, now)
    stuck_edit = error.reason if isinstance(error, SpecError) else status.stuck_edit
    update = {"conditions": conditions, "observed_generation": generation, "stuck_edit": stuck_edit}
    # Its reconciler may get no further than this, so other models must not count on it to sleep or to take its turn.
    return status.model_copy(update=update | {"turn": None, "idle_since": None}), events


def _made_for(plan: ReplicaPlan) -> tuple[object, ...]:
    return plan.model, plan.spec_digest, plan.pods_digest


def _is_mid_rollout(replica: ReplicaRollout) -> bool:
    """Tells whether the replica has a change to finish, even if it serves."""
    if replica.waiting_for:
        return True
    if replica.no_fit:
        return False
    if replica.phase in (RolloutPhase.LOADING, RolloutPhase.FAILED):
        return replica.previous is not None
    return replica.phase in (RolloutPhase.SWITCHING, RolloutPhase.RETIRING)


def _conditions_and_events(
    values: Mapping[str, ConditionValue], before: Status, generation: int, now: float
) -> tuple[list[Condition], list[Event]]:
    timestamp = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    conditions, events = [], []
    for kind, (holds, reason, message) in values.items():
        old = before.condition(kind)
        unchanged = old if old and old.status == _STATUS_TEXT[holds] else None
        condition = Condition(
            type=kind,
            status=_STATUS_TEXT[holds],
            reason=reason,
            message=message[:MAX_MESSAGE],
            observed_generation=generation,
            last_transition_time=unchanged.last_transition_time if unchanged else timestamp,
        )
        conditions.append(condition)
        is_news = unchanged is None or unchanged.reason != reason
        if holds and is_news and kind != "Reconciling":
            events.append(Event(reason, condition.message, warning=kind != "Ready"))
        elif before.asleep and reason == WAITING_FOR_TURN:
            continue  # the turn has its own Events
        elif kind == "Ready" and not holds and before.holds(kind):
            is_expected = reason == SCALED_TO_ZERO or before.asleep  # waking up takes a while
            events.append(Event("NotServing", condition.message, warning=not is_expected))
    return conditions, events


def _serving_message(serving: list[ReplicaPlan], wanted: int) -> str:
    shards = counted(sum(len(plan.shards) for plan in serving), "shard")
    if wanted <= 1:
        return f"epoch {serving[0].epoch} serves on {shards}"
    verb = "serves" if len(serving) == 1 else "serve"
    return f"{len(serving)} of {wanted} replicas {verb} on {shards}"


def _activity(
    observation: Observation,
    status: Status,
    health: HealthByWorker,
    errands: list[Errand],
    not_serving: list[ReplicaPlan],
    wanted: int,
) -> tuple[str, str]:
    """Returns the reason and the message for what the rollout is doing."""
    reports = gateways.live_reports(observation, routable=True)
    if not reports:
        return "StartingGateway", "waiting for the gateway"
    plans = status.plans
    if draining := [str(plan.replica) for plan in plans if plan.draining_since is not None]:
        return "Draining", f"answers are ending on replica {', '.join(draining)}"
    if status.measuring and not plans:
        return "MeasuringGpus", f"measuring the GPUs of {', '.join(sorted({each.node for each in status.measuring}))}"
    for plan in not_serving:
        if unready := _unready_shards(observation, plan, health):
            return "LoadingShards", f"preparing epoch {plan.epoch}; {'; '.join(unready)}"
    if unprepared := preparing.progress(observation, errands):
        return "PreparingNodes", f"preparing for the next plan; {'; '.join(unprepared)}"
    if observation.upgrade_waits_for and not not_serving:
        return (
            "WaitingForUpgrade",
            f"it waits until {observation.upgrade_waits_for} has been upgraded",
        )
    has_read_model = observation.gateway_report and observation.gateway_report.profile
    if wanted and not not_serving and has_read_model and observation.spec.draft and not status.draft:
        return "ReadingModel", f"the gateway is reading the draft {shown_source(observation.spec.draft.source)}"
    if wanted and not not_serving and all(plan.model != status.model for plan in plans):
        return "ReadingModel", f"the gateway is reading {shown_source(observation.spec.model.source)}"
    if gateways.starting(observation) and not not_serving:
        return "StartingGateway", "waiting for a new gateway"
    epoch = not_serving[0].epoch if not_serving else status.epoch
    link_error = f" ({reports[0].link_error})" if reports[0].link_error else ""
    return "Switching", f"the gateway is moving to epoch {epoch}{link_error}"


def _unready_shards(observation: Observation, plan: ReplicaPlan, health: HealthByWorker) -> list[str]:
    """Says, for each shard that is not ready, what its worker is doing."""
    lines = []
    for shard in plan.shards:
        report = observation.worker_report(shard.worker)
        cause = health[shard.worker].cause
        place = shard.name if sum(other.node == shard.node for other in plan.shards) > 1 else shard.node
        if shard.progress and shard.progress.percent < 100:
            lines.append(f"{place}: its worker has loaded {shard.progress.percent}%")
        elif cause or not report or plan.epoch not in report.ready:
            lines.append(f"{place}: {cause or 'its worker is loading'}")
    return lines


def _shortage(outcome: RolloutOutcome, wanted: int) -> str | None:
    """Says how many replicas fit, if not all do."""
    refusals = {number: replica.no_fit for number, replica in outcome.replicas.items() if replica.no_fit}
    if not refusals:
        return None
    fitting = len(outcome.current_plans.keys() - refusals.keys())
    return f"there is room for {fitting} of {wanted} replicas. For another, {refusals[min(refusals)].message}"


def _degraded(
    observation: Observation,
    plans: list[ReplicaPlan],
    unused_gpus: str | None,
    shortage: str | None,
    unused_draft: str | None,
) -> ConditionValue:
    preferred = observation.spec.quantization.preferred
    weights, links = [], []
    for shard in (shard for plan in plans for shard in plan.shards):
        if shard.weights.rank > preferred.rank:
            weights.append(f"layers {shard.span} on {shard.node} are {shard.weights}")
        if shard.link.rank > preferred.rank:
            links.append(f"the link from {shard.node} is {shard.link}")
    lowered = f"below {preferred}: {', '.join(weights + links)}" if weights or links else ""
    causes = {"ReplicasMissing": shortage, "GpuUnused": unused_gpus, "DraftUnavailable": unused_draft}
    if reason := next((reason for reason, message in causes.items() if message), None):
        return ConditionValue(True, reason, "; ".join(filter(None, [*causes.values(), lowered])))
    if not lowered:
        return ConditionValue(False, "AsPreferred")
    return ConditionValue(True, "WeightsLowered" if weights else "LinksLowered", lowered)
