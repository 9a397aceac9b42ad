"""One turn of the loop: from an observation to the next status. The same on Kubernetes and on local processes."""

from collections.abc import Mapping
from dataclasses import dataclass

from shardwright.api import labels
from shardwright.api.plan import LoadProgress, ModelRef, Plan, ReplicaPlan, ShardState
from shardwright.api.spec import Precision
from shardwright.api.status import Measurements, Status
from shardwright.protocol.control import GATEWAY, GatewayReport, WorkerReport
from shardwright_operator.planner.cost import timing
from shardwright_operator.planner.planner import make_plan
from shardwright_operator.planner.replicas import Planner, combined
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.policy import gateways
from shardwright_operator.policy import gpus as gpu_policy
from shardwright_operator.policy import link_quality as link_policy
from shardwright_operator.policy import quarantine as suspect_policy
from shardwright_operator.policy.conditions import judge_conditions, serving_plans
from shardwright_operator.policy.health import Health, judge
from shardwright_operator.policy.link_quality import LinkQuality, pair
from shardwright_operator.policy.observation import Event, Observation
from shardwright_operator.policy.rollout import PlanningInputs, Rollout

HealthByWorker = Mapping[str, Health]
_NOTABLE_RATIO = 0.01
PROGRESS_SECONDS = 3


@dataclass(frozen=True)
class Decision:
    status: Status
    events: list[Event]
    restart: list[str]  # workers


def decide(seen: Observation, planner: Planner = make_plan) -> Decision:
    before, spec = seen.status, seen.spec
    asleep = gateways.is_asleep(seen)
    wanted = 0 if asleep else spec.replicas or int(bool(spec.idle_seconds))
    verdicts = {worker: judge(seen, worker) for worker in before.workers}
    restart = [worker for worker, verdict in verdicts.items() if verdict.restart]
    links = link_policy.assess(seen)
    suspects, events = suspect_policy.review(seen, verdicts, links, resting=not wanted)
    untold = [worker for worker in restart if worker not in seen.restarting]
    events += [Event("WorkerRestarted", f"{seen.member(w).node}: {verdicts[w].cause}", warning=True) for w in untold]
    gpus, findings = gpu_policy.review(seen)
    events += findings

    model, report, planning = seen.wanted_model, _model_report(seen), None
    rollout = Rollout(seen, verdicts, wanted)
    measurements = _measured(seen, rollout.settled)
    if report and report.model and report.profile:
        model, known = report.model, [gpu for gpu in gpus if gpu.pods_digest == seen.pods_digest]
        inventory = seen.inventory.corrected(known, spec.placement.headroom_percent)
        request = PlanRequest(spec, model, report.profile, inventory, measurements, pods_digest=seen.pods_digest)
        planning = PlanningInputs(request, planner, suspect_policy.avoidances(seen, suspects, verdicts, model), links)
    outcome = rollout.advance(planning)
    outcome.problem = outcome.problem or (report.problem if report else None)
    verdicts |= {
        s.worker: judge(seen, s.worker) for p in outcome.current.values() for s in p.shards if s.worker not in verdicts
    }

    current = [_observed(seen, part, verdicts, links) for part in outcome.current.values()]
    plan = combined(current, outcome.latest or before.plan)
    previous = Plan.joined(_observed(seen, part, verdicts, links) for part in outcome.previous.values())
    status = Status(
        observed_generation=seen.generation,
        endpoint=seen.endpoint,
        model=model,
        replicas=len(current),
        selector=_selector(seen.name, current),
        asleep=asleep or None,
        last_epoch=None if plan and plan.epoch == outcome.epoch else outcome.epoch or None,
        shards=len(plan.shards) if plan else None,
        precision=plan.precision if plan else None,
        plan=plan,
        previous_plan=previous and previous.model_copy(update={"excluded": []}),
        excluded=outcome.excluded,
        measurements=measurements,
        lossy_links=list(links.lossy.values()),
        suspects=suspects,
        gpus=gpus or None,
    )
    serving = serving_plans(seen, status, verdicts)
    conditions, changes = judge_conditions(seen, status, verdicts, outcome, serving, wanted)
    status = status.model_copy(update={"conditions": conditions, "ready_replicas": len(serving)})
    return Decision(status, events + outcome.events + changes, restart)


def _selector(name: str, plans: list[ReplicaPlan]) -> str:
    """An autoscaler multiplies by the number of pods that it finds, so it must find one for each replica."""
    firsts = sorted(plan.shards[0].worker for plan in plans) or ["none"]
    return f"{labels.CLUSTER}={name},{labels.WORKER} in ({','.join(firsts)})"


def _measured(seen: Observation, settled: list[ReplicaPlan]) -> Measurements:
    measurements = seen.status.measurements
    if settled:
        reports = {worker: found for worker in seen.status.workers if (found := seen.worker_report(worker))}
        nodes = {pool.node for pool in seen.inventory.pools} | {item.node for item in seen.inventory.excluded}
        for plan in settled:
            measurements = timing.record(measurements, plan, reports, nodes)
    return measurements


def _model_report(seen: Observation) -> GatewayReport | None:
    """The gateway's report, if it is about the model that is wanted now."""
    report, wanted = seen.gateway_report, seen.wanted_model
    about: ModelRef | None = report.model if report else None
    if about and wanted.commit is None:
        about = about.model_copy(update={"commit": None})
    return report if about == wanted else None


def _observed(seen: Observation, plan: ReplicaPlan, verdicts: HealthByWorker, links: LinkQuality) -> ReplicaPlan:
    """A pipeline's plan, with what is known of each shard now."""
    known = {shard.worker: shard for old in seen.status.plans for shard in old.shards}
    gateway, shards = seen.member(GATEWAY).node, []
    sends = {s.worker: [other.node for other in plan.receivers(s)] for s in plan.shards}
    hears: dict[str, list[str | None]] = {shard.worker: [] for shard in plan.shards}
    hears[plan.shards[0].worker].append(gateway)
    sends[plan.groups[-1][0].worker] += [gateway] if gateway else []
    for shard in plan.shards:
        for other in plan.receivers(shard):
            hears[other.worker].append(shard.node)
    for shard in plan.shards:
        report, old = seen.worker_report(shard.worker), known.get(shard.worker, shard)
        state, ends = verdicts[shard.worker].state, [*hears[shard.worker], *sends[shard.worker]]
        if state is ShardState.HEALTHY and not (report and plan.epoch in report.ready):
            state = ShardState.RECOVERING
        lossy = any(links.precision(shard.node, end) is not Precision.FULL for end in ends if end)
        if state is ShardState.HEALTHY and (lossy or shard.weights.rank > seen.spec.quantization.preferred.rank):
            state = ShardState.DEGRADED
        pairs = (pair(shard.node, end) for end in sends[shard.worker])
        ratio = min((links.ratios[ends] for ends in pairs if ends in links.ratios), default=None)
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


def _progress(seen: Observation, report: WorkerReport, old: LoadProgress | None) -> LoadProgress | None:
    """All shards move on the same beat, so that a load costs one write to status for each beat."""
    if not report.total_bytes:
        return None
    new = LoadProgress(loaded_bytes=report.loaded_bytes, total_bytes=report.total_bytes, at=int(seen.now))
    if old and (old.at // PROGRESS_SECONDS == new.at // PROGRESS_SECONDS or old.loaded_bytes == new.loaded_bytes):
        return old
    return new
