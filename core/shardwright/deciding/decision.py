"""One turn of the loop: from an observation to the next status. The same on Kubernetes and on local processes."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import pairwise

from shardwright.control import GatewayReport, Problem, WorkerReport
from shardwright.deciding import gpus as gpu_policy
from shardwright.deciding import links as link_policy
from shardwright.deciding import suspects as suspect_policy
from shardwright.deciding.conditions import judge_conditions
from shardwright.deciding.health import Verdict, judge
from shardwright.deciding.links import Links, pair
from shardwright.deciding.observation import Event, Observation
from shardwright.errors import ShardwrightError
from shardwright.plan import Exclusion, ModelRef, Plan, Progress, ShardState
from shardwright.planning import timing
from shardwright.planning.planner import left_out, make_plan, overlap
from shardwright.planning.request import Request
from shardwright.spec import Precision
from shardwright.status import Status, Suspect

Planner = Callable[[Request], Plan]
Verdicts = Mapping[str, Verdict]
_NOTABLE_RATIO = 0.01
PROGRESS_SECONDS = 3


@dataclass(frozen=True)
class Decision:
    status: Status
    events: list[Event]
    restart: list[str]  # workers


@dataclass(frozen=True)
class _Choice:
    plan: Plan | None
    previous: Plan | None
    problem: Problem | None = None
    excluded: list[Exclusion] | None = None


def decide(seen: Observation, planner: Planner = make_plan) -> Decision:
    before = seen.status
    verdicts = {worker: judge(seen, worker) for worker in before.workers}
    restart = [worker for worker, verdict in verdicts.items() if verdict.restart]
    links = link_policy.assess(seen)
    suspects, events = suspect_policy.review(seen, verdicts, links)
    untold = [worker for worker in restart if worker not in seen.restarting]
    events += [Event("WorkerRestarted", f"{seen.member(w).node}: {verdicts[w].cause}", warning=True) for w in untold]
    gpus, findings = gpu_policy.review(seen)
    events += findings

    model, report = seen.wanted_model, _model_report(seen)
    settled = before.plan is not None and not before.previous_plan and _is_loaded(seen, before.plan, verdicts)
    measurements = before.measurements
    if before.plan and settled:
        reports = {worker: found for worker in before.workers if (found := seen.worker_report(worker))}
        nodes = {pool.node for pool in seen.fleet.pools} | {item.node for item in seen.fleet.excluded}
        measurements = timing.record(measurements, before.plan, reports, nodes)

    choice = _Choice(before.plan, _still_needed(seen, verdicts), report.problem if report else None)
    if report and report.model and report.profile:
        model, current = report.model, before.plan.bare() if before.plan else None
        known = [gpu for gpu in gpus if gpu.pods_digest == seen.pods_digest]
        fleet = seen.fleet.corrected(known, seen.spec.placement.headroom_percent)
        request = Request(seen.spec, model, report.profile, fleet, measurements, current, settled, seen.pods_digest)
        choice = _choose(seen, request, planner, choice, suspects, verdicts, links)
    if choice.plan and choice.plan.epoch != (before.plan.epoch if before.plan else 0):
        events.append(
            Event("Planned", f"epoch {choice.plan.epoch}, because {choice.plan.reason}: {choice.plan.summary()}")
        )
        verdicts = {shard.worker: judge(seen, shard.worker) for shard in choice.plan.shards} | verdicts

    plan, previous = (_observed(seen, p, verdicts, links) if p else None for p in (choice.plan, choice.previous))
    status = Status(
        observed_generation=seen.generation,
        endpoint=seen.endpoint,
        model=model,
        shards=len(plan.shards) if plan else None,
        precision=plan.precision if plan else None,
        plan=plan,
        previous_plan=previous,
        excluded=choice.excluded,
        measurements=measurements,
        lossy_links=list(links.lossy.values()),
        suspects=suspects,
        gpus=gpus or None,
    )
    conditions, changes = judge_conditions(seen, status, verdicts, choice.problem)
    return Decision(status.model_copy(update={"conditions": conditions}), events + changes, restart)


def _model_report(seen: Observation) -> GatewayReport | None:
    """The gateway's report, if it is about the model that is wanted now."""
    report, wanted = seen.gateway_report, seen.wanted_model
    about: ModelRef | None = report.model if report else None
    if about and wanted.commit is None:
        about = about.model_copy(update={"commit": None})
    return report if about == wanted else None


def _is_loaded(seen: Observation, plan: Plan, verdicts: Verdicts) -> bool:
    return all(
        verdicts[shard.worker].state is ShardState.HEALTHY
        and (report := seen.worker_report(shard.worker))
        and plan.epoch in report.ready
        for shard in plan.shards
    )


def _still_needed(seen: Observation, verdicts: Verdicts) -> Plan | None:
    """The previous plan stays until every gateway has left it, or until it cannot serve."""
    previous, plan, gateway = seen.status.previous_plan, seen.status.plan, seen.gateway_report
    if not (previous and plan) or any(verdicts[shard.worker].state is ShardState.FAILED for shard in previous.shards):
        return None
    reports = [sighting.report for sighting in seen.members.values() if isinstance(sighting.report, GatewayReport)]
    moved_on = gateway and gateway.serving == plan.epoch and not any(previous.epoch in r.in_use for r in reports)
    return None if moved_on and _is_loaded(seen, plan, verdicts) else previous


def _choose(
    seen: Observation,
    base: Request,
    planner: Planner,
    kept: _Choice,
    suspects: list[Suspect],
    verdicts: Verdicts,
    links: Links,
) -> _Choice:
    """If nothing fits, the plan stays: it may still serve, and it is the soonest to serve again if not."""
    for avoided in suspect_policy.avoidances(suspects, verdicts):
        request = replace(base, fleet=base.fleet.without(avoided))
        try:
            plan = _with_links(seen, planner(request), links)
        except ShardwrightError as error:
            problem = Problem(reason=error.reason, message=str(error))
            continue
        if base.current and plan.epoch == base.current.epoch:
            return replace(kept, plan=plan)
        serving = next((old for old in seen.status.plans[::-1] if _is_loaded(seen, old, verdicts)), None)
        return _Choice(plan, overlap(serving, plan, base) if serving else None)
    return replace(kept, problem=problem, excluded=left_out(request, []))


def _with_links(seen: Observation, plan: Plan, links: Links) -> Plan:
    """Give each link the precision that its ratio calls for. The last shard sends only a token."""
    shards, changes = [], []
    for shard, following in pairwise(plan.shards):
        called_for = links.precision(shard.node, following.node)
        precision = min(called_for, seen.spec.quantization.minimum, key=lambda precision: precision.rank)
        shards.append(shard.model_copy(update={"link": precision}))
        if precision is not shard.link:
            ratio = links.ratios.get(pair(shard.node, following.node))
            figure = "is not measured" if ratio is None else f"delivers {ratio:.2f}"
            changes.append(f"{shard.node} {figure}: link to {following.node} now {precision}")
    if not changes:
        return plan
    current = seen.status.plan
    is_new = current is None or plan.epoch != current.epoch
    update = {"epoch": plan.epoch + (not is_new), "reason": "; ".join([plan.reason] * is_new + changes)}
    return plan.with_shards([*shards, plan.shards[-1]]).model_copy(update=update)


def _observed(seen: Observation, plan: Plan, verdicts: Verdicts, links: Links) -> Plan:
    """The plan, with what is known of each shard now."""
    known = {shard.worker: shard for old in seen.status.plans for shard in old.shards}
    route, shards = link_policy.route(seen, plan), []
    for shard, before, after in zip(plan.shards, route, route[2:], strict=False):
        report, old = seen.worker_report(shard.worker), known.get(shard.worker, shard)
        state = verdicts[shard.worker].state
        if state is ShardState.HEALTHY and not (report and plan.epoch in report.ready):
            state = ShardState.RECOVERING
        lossy = any(links.precision(shard.node, end) is not Precision.FULL for end in (before, after) if end)
        if state is ShardState.HEALTHY and (lossy or shard.weights.rank > seen.spec.quantization.preferred.rank):
            state = ShardState.DEGRADED
        ratio = links.ratios.get(pair(shard.node, after)) if after else None
        # Each change is a write to status, so noise is not passed on.
        if ratio is not None and ratio < 1 and abs(ratio - (old.delivery_ratio or -1)) < _NOTABLE_RATIO:
            ratio = old.delivery_ratio
        update = {
            "state": state,
            "delivery_ratio": None if ratio is None else round(ratio, 3),
            "device": report.device if report and report.ready else old.device,
            "progress": _progress(seen, report, old.progress) if report and plan.epoch not in report.ready else None,
            "pid": seen.member(shard.worker).pid,
        }
        shards.append(shard.model_copy(update=update))
    return plan.with_shards(shards)


def _progress(seen: Observation, report: WorkerReport, old: Progress | None) -> Progress | None:
    """All shards move on the same beat, so that a load costs one write to status for each beat."""
    if not report.total_bytes:
        return None
    new = Progress(loaded_bytes=report.loaded_bytes, total_bytes=report.total_bytes, at=int(seen.now))
    if old and (old.at // PROGRESS_SECONDS == new.at // PROGRESS_SECONDS or old.loaded_bytes == new.loaded_bytes):
        return old
    return new
