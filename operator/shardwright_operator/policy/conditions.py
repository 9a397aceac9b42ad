"""Saying how things stand: Ready, Reconciling, Stalled and Degraded."""

from collections.abc import Mapping
from datetime import UTC, datetime

from shardwright.api.plan import ReplicaPlan, Shard, ShardState
from shardwright.api.spec import shown_source
from shardwright.api.status import ASLEEP, SCALED_TO_ZERO, Condition, Status
from shardwright.errors import NoFitError, ShardwrightError
from shardwright.protocol.control import GATEWAY, Problem
from shardwright.quantity import counted
from shardwright_operator.policy import gateways, gpus
from shardwright_operator.policy.health import Health, is_blind
from shardwright_operator.policy.observation import Contact, Event, Observation
from shardwright_operator.policy.rollout import RolloutOutcome

PASSING_SECONDS = 15  # a pod's trouble often ends by itself, as when it waits for a GPU that is being freed
MAX_MESSAGE = 1000
Finding = tuple[bool | None, str, str]


def serving_plans(seen: Observation, status: Status, verdicts: Mapping[str, Health]) -> list[ReplicaPlan]:
    """One for each replica that takes requests."""
    connected = {epoch for report in gateways.living(seen, routable=True) for epoch in report.connected}
    reached = {plan.replica: plan.epoch for plan in status.plans if plan.epoch in connected}
    # A gateway may switch before the new workers' next reports come. Until they do, the old plan stands for it.
    serving = {
        plan.replica: plan
        for plan in status.plans
        if plan.epoch <= reached.get(plan.replica, 0)
        and plan.draining_since is None
        and all(verdicts[shard.worker].state is ShardState.HEALTHY for shard in plan.shards)
    }
    return list(serving.values())


def judge_conditions(
    seen: Observation,
    status: Status,
    verdicts: Mapping[str, Health],
    outcome: RolloutOutcome,
    serving: list[ReplicaPlan],
    wanted: int,
) -> tuple[list[Condition], list[Event]]:
    placed = [
        plan
        for plan in (status.plan.split() if status.plan else [])
        if plan.replica not in outcome.unplaced or outcome.problem
    ]
    problem = outcome.problem or _member_problem(seen, [shard for plan in placed for shard in plan.shards])
    unused = gpus.unused(status)
    if problem and unused and problem.reason == NoFitError.reason:
        problem = Problem(reason=problem.reason, message=f"{unused}. Meanwhile {problem.message}")
    pending = [plan for plan in placed if plan.epoch not in {each.epoch for each in serving}]
    has_gateway = bool(gateways.living(seen, routable=True))
    switching = outcome.previous.keys() - outcome.unplaced.keys()
    settled = has_gateway and bool(placed or not wanted)
    settled &= not (pending or switching or outcome.waiting or gateways.starting(seen))
    doing = _activity(seen, status, verdicts, pending, wanted)
    findings: dict[str, Finding] = {
        "Ready": (False, *((problem.reason, problem.message) if problem else doing)),
        "Reconciling": (False, "Stalled" if problem else "Settled", "") if problem or settled else (True, *doing),
        "Stalled": (True, problem.reason, problem.message) if problem else (False, "NoProblem", ""),
        "Degraded": _degraded(seen, serving or placed, unused, None if problem else _shortage(outcome, wanted)),
    }
    if is_blind(seen) and not gateways.living(seen):
        findings["Ready"] = (None, "Unreachable", "the operator reaches none of the pods; they may still be serving")
    elif serving:
        shards = counted(sum(len(plan.shards) for plan in serving), "shard")
        many = f"{len(serving)} of {wanted} replicas serve{'s' * (len(serving) == 1)}"
        findings["Ready"] = (
            True,
            "Serving",
            f"{many if wanted > 1 else f'epoch {serving[0].epoch} serves'} on {shards}",
        )
    elif status.asleep and has_gateway and not problem:
        findings["Ready"] = (True, ASLEEP, "it is idle and has no workers; the next request brings them back")
    elif not (wanted or status.asleep):
        findings["Ready"] = (False, SCALED_TO_ZERO, "spec.replicas is 0; scale it up, or set spec.idleSeconds")
    return _conditions(findings, seen.status, seen.generation, seen.now)


def stalled(
    status: Status, before: Status, error: ShardwrightError, generation: int, now: float
) -> tuple[Status, list[Event]]:
    """`status`, held up by an error that comes from outside a decision."""
    findings: dict[str, Finding] = {c.type: (c.status == "True", c.reason, c.message) for c in status.conditions}
    findings |= {"Reconciling": (False, "Stalled", ""), "Stalled": (True, error.reason, str(error))}
    if not status.holds("Ready"):
        findings["Ready"] = (False, error.reason, str(error))
    conditions, events = _conditions(findings, before, generation, now)
    return status.model_copy(update={"conditions": conditions, "observed_generation": generation}), events


def _conditions(
    findings: Mapping[str, Finding], before: Status, generation: int, now: float
) -> tuple[list[Condition], list[Event]]:
    conditions, events, waking = [], [], bool(before.asleep)
    for kind, (holds, reason, message) in findings.items():
        old, value = before.condition(kind), {True: "True", False: "False", None: "Unknown"}[holds]
        unchanged = old is not None and old.status == value
        since = datetime.fromtimestamp(now, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        condition = Condition(
            type=kind,
            status=value,
            reason=reason,
            message=message[:MAX_MESSAGE],
            observed_generation=generation,
            last_transition_time=old.last_transition_time if old and unchanged else since,
        )
        conditions.append(condition)
        if holds and kind != "Reconciling" and not (old and unchanged and old.reason == reason):
            events.append(Event(reason, condition.message, warning=kind != "Ready"))
        elif kind == "Ready" and not holds and before.holds(kind):
            events.append(Event("NotServing", condition.message, warning=reason != SCALED_TO_ZERO and not waking))
    return conditions, events


def _member_problem(seen: Observation, shards: list[Shard]) -> Problem | None:
    titles = {GATEWAY: "the gateway"} | dict.fromkeys(gateways.starting(seen), "a new gateway")
    for name, title in (titles | {shard.worker: f"the worker on {shard.node}" for shard in shards}).items():
        probe = seen.member(name)
        lasting = probe.seconds > PASSING_SECONDS or probe.crashes >= seen.spec.fault_tolerance.failure_threshold
        problem = probe.trouble if lasting and probe.contact is not Contact.ANSWERED else None
        if (report := seen.worker_report(name)) and not problem:
            problem = report.problem
        if problem:
            return Problem(reason=problem.reason, message=f"{title}: {problem.message}")
    return None


def _activity(
    seen: Observation, status: Status, verdicts: Mapping[str, Health], plans: list[ReplicaPlan], wanted: int
) -> tuple[str, str]:
    """`plans` are those that do not serve yet."""
    reports = gateways.living(seen, routable=True)
    if not reports:
        return "StartingGateway", "waiting for the gateway"
    if draining := [str(plan.replica) for plan in status.plans if plan.draining_since is not None]:
        return "Draining", f"answers are ending on replica {', '.join(draining)}"
    if wanted and all(plan.model != status.model for plan in status.plans):
        return "ReadingModel", f"the gateway is reading {shown_source(seen.spec.model.source)}"
    for plan in plans:
        pending = []
        for shard in plan.shards:
            report, verdict = seen.worker_report(shard.worker), verdicts[shard.worker]
            if shard.progress and shard.progress.percent < 100:
                pending.append(f"{shard.node}: its worker has loaded {shard.progress.percent}%")
            elif verdict.cause or not report or plan.epoch not in report.ready:
                pending.append(f"{shard.node}: {verdict.cause or 'its worker is loading'}")
        if pending:
            return "LoadingShards", f"preparing epoch {plan.epoch}; {'; '.join(pending)}"
    if gateways.starting(seen) and not plans:
        return "StartingGateway", "waiting for a new gateway"
    delay = f" ({reports[0].link_error})" if reports[0].link_error else ""
    return "Switching", f"the gateway is moving to epoch {plans[0].epoch if plans else status.epoch}{delay}"


def _shortage(outcome: RolloutOutcome, wanted: int) -> str | None:
    if not outcome.unplaced:
        return None
    fitting = len(outcome.current.keys() - outcome.unplaced.keys())
    why = outcome.unplaced[min(outcome.unplaced)].message
    return f"there is room for {fitting} of {wanted} replicas. For another, {why}"


def _degraded(seen: Observation, plans: list[ReplicaPlan], unused_gpus: str | None, shortage: str | None) -> Finding:
    preferred, shards = seen.spec.quantization.preferred, [shard for plan in plans for shard in plan.shards]
    weights = [f"layers {s.span} on {s.node} are {s.weights}" for s in shards if s.weights.rank > preferred.rank]
    links = [f"the link from {s.node} is {s.link}" for s in shards if s.link.rank > preferred.rank]
    lowered = f"below {preferred}: {', '.join(weights + links)}" if weights or links else ""
    if shortage or unused_gpus:
        reason = "ReplicasMissing" if shortage else "GpuUnused"
        return True, reason, "; ".join(filter(None, [shortage, unused_gpus, lowered]))
    if not lowered:
        return False, "AsPreferred", ""
    return True, "WeightsLowered" if weights else "LinksLowered", lowered
