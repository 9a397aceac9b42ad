"""Saying how things stand: Ready, Reconciling, Stalled and Degraded."""

from collections.abc import Mapping
from datetime import UTC, datetime

from shardwright.control import GATEWAY, Problem
from shardwright.deciding import gpus
from shardwright.deciding.health import Verdict, is_alive, is_blind
from shardwright.deciding.observation import Contact, Event, Observation
from shardwright.errors import NoFitError, ShardwrightError
from shardwright.plan import Plan, ShardState
from shardwright.quantity import counted
from shardwright.spec import shown_source
from shardwright.status import Condition, Status

PASSING_SECONDS = 15  # a pod's trouble often ends by itself, as when it waits for a GPU that is being freed
MAX_MESSAGE = 1000
Finding = tuple[bool | None, str, str]


def judge_conditions(
    seen: Observation, status: Status, verdicts: Mapping[str, Verdict], problem: Problem | None
) -> tuple[list[Condition], list[Event]]:
    report = seen.gateway_report if is_alive(seen, GATEWAY) and seen.member(GATEWAY).routable else None
    # The gateway may switch before the new workers' next reports come. Until they do, the old plan stands for it.
    reached = [plan for plan in status.plans[::-1] if report and plan.epoch <= (report.serving or 0)]
    serving = next((p for p in reached if all(verdicts[s.worker].state is ShardState.HEALTHY for s in p.shards)), None)
    problem = problem or _member_problem(seen, status)
    unused = gpus.unused(status)
    if problem and unused and problem.reason == NoFitError.reason:
        problem = Problem(reason=problem.reason, message=f"{unused}. Meanwhile {problem.message}")
    settled = serving is not None and serving is status.plan and not status.previous_plan
    doing = _activity(seen, status, verdicts)
    findings: dict[str, Finding] = {
        "Ready": (False, *((problem.reason, problem.message) if problem else doing)),
        "Reconciling": (False, "Stalled" if problem else "Settled", "") if problem or settled else (True, *doing),
        "Stalled": (True, problem.reason, problem.message) if problem else (False, "NoProblem", ""),
        "Degraded": _degraded(seen, serving or status.plan, unused),
    }
    if is_blind(seen) and not is_alive(seen, GATEWAY):
        findings["Ready"] = (None, "Unreachable", "the operator reaches none of the pods; they may still be serving")
    elif serving:
        findings["Ready"] = (
            True,
            "Serving",
            f"epoch {serving.epoch} serves on {counted(len(serving.shards), 'shard')}",
        )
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
    conditions, events = [], []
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
            events.append(Event("NotServing", condition.message, warning=True))
    return conditions, events


def _member_problem(seen: Observation, status: Status) -> Problem | None:
    shards = status.plan.shards if status.plan else []
    for name, title in [(GATEWAY, "the gateway"), *((shard.worker, f"the worker on {shard.node}") for shard in shards)]:
        sighting = seen.member(name)
        lasting = sighting.seconds > PASSING_SECONDS or sighting.crashes >= seen.spec.fault_tolerance.failure_threshold
        problem = sighting.trouble if lasting and sighting.contact is not Contact.ANSWERED else None
        if (report := seen.worker_report(name)) and not problem:
            problem = report.problem
        if problem:
            return Problem(reason=problem.reason, message=f"{title}: {problem.message}")
    return None


def _activity(seen: Observation, status: Status, verdicts: Mapping[str, Verdict]) -> tuple[str, str]:
    plan, gateway = status.plan, seen.gateway_report
    if gateway is None or not is_alive(seen, GATEWAY) or not seen.member(GATEWAY).routable:
        return "StartingGateway", "waiting for the gateway"
    if plan is None or plan.model != status.model:
        return "ReadingModel", f"the gateway is reading {shown_source(seen.spec.model.source)}"
    pending = []
    for shard in plan.shards:
        report, verdict = seen.worker_report(shard.worker), verdicts[shard.worker]
        if shard.progress and shard.progress.percent < 100:
            pending.append(f"{shard.node}: its worker has loaded {shard.progress.percent}%")
        elif verdict.cause or not report or plan.epoch not in report.ready:
            pending.append(f"{shard.node}: {verdict.cause or 'its worker is loading'}")
    if pending:
        return "LoadingShards", f"preparing epoch {plan.epoch}; {'; '.join(pending)}"
    delay = f" ({gateway.link_error})" if gateway.link_error else ""
    return "Switching", f"the gateway is moving to epoch {plan.epoch}{delay}"


def _degraded(seen: Observation, plan: Plan | None, unused_gpus: str | None) -> Finding:
    preferred, shards = seen.spec.quantization.preferred, plan.shards if plan else []
    weights = [f"layers {s.span} on {s.node} are {s.weights}" for s in shards if s.weights.rank > preferred.rank]
    links = [f"the link from {s.node} is {s.link}" for s in shards if s.link.rank > preferred.rank]
    lowered = f"below {preferred}: {', '.join(weights + links)}" if weights or links else ""
    if unused_gpus:
        return True, "GpuUnused", "; ".join(filter(None, [unused_gpus, lowered]))
    if not lowered:
        return False, "AsPreferred", ""
    return True, "WeightsLowered" if weights else "LinksLowered", lowered
