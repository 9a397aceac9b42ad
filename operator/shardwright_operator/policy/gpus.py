"""GPU findings: what workers find of the GPUs that labels promised them, and when a plan may rely on it."""

from shardwright.api.plan import CPU, Shard
from shardwright.api.status import GpuFinding, Status
from shardwright.quantity import format_bytes
from shardwright_operator.planner.inventory.gpu_labels import back_end
from shardwright_operator.policy.observation import Event, Observation

FIRST_WAIT_SECONDS = 60  # for how long there must be more memory before plans count on it
LONGEST_WAIT_SECONDS = 3600
RETRY_SECONDS = 600  # after which a model that is not Ready forgets an idle finding, and so tries that GPU again
_NOTABLE_CHANGE = 0.02  # a smaller change is not worth a write to status
_NODES_NAMED = 5
_LONGEST_CAUSE = 400


def review(observation: Observation) -> tuple[list[GpuFinding], list[Event]]:
    """Updates the findings from the workers' reports.

    A finding outlives its worker. Otherwise the next plan would go back to the device that the last one fled.
    """
    status = observation.status
    gpu_shards = {shard.worker: shard for plan in status.plans for shard in plan.shards if shard.resource != CPU}
    findings = {}
    for finding in status.gpus or []:
        idle_since = None
        if finding.worker not in gpu_shards:
            idle_since = finding.idle_since or int(observation.now)
        if not idle_since or _is_worth_keeping(observation, finding, idle_since):
            findings[finding.worker] = finding.model_copy(update={"idle_since": idle_since, "larger_since": None})
    events = []
    for worker, shard in gpu_shards.items():
        before = status.gpu(worker)
        if fresh := _read_finding(observation, shard, before):
            findings[worker] = fresh.model_copy(update={"idle_since": None})
            if warning := _shortage_warning(observation, fresh, before):
                events.append(warning)
    return [findings[worker] for worker in sorted(findings)], events


def _is_worth_keeping(observation: Observation, finding: GpuFinding, idle_since: int) -> bool:
    if finding.pods_digest != observation.pods_digest:
        return False
    if observation.inventory.pool(finding.node, finding.resource) is None:
        return False
    return observation.now - idle_since <= RETRY_SECONDS or observation.status.holds("Ready")


def _shortage_warning(observation: Observation, finding: GpuFinding, before: GpuFinding | None) -> Event | None:
    """Returns an Event if the GPU has only now turned out to have less memory than its labels say."""
    pool = observation.inventory.pool(finding.node, finding.resource)
    headroom = observation.spec.placement.headroom_percent
    if not (pool and finding.found and pool.is_short(finding, headroom)):
        return None
    if before and pool.is_short(before, headroom):
        return None
    sizes = f"{format_bytes(finding.memory_bytes or 0)} of its {format_bytes(pool.budget)}"
    return Event("GpuMemoryShort", f"{finding.node}: a GPU has only {sizes} free", warning=True)


def _read_finding(observation: Observation, shard: Shard, before: GpuFinding | None) -> GpuFinding | None:
    """Memory falls at once and rises late, so a neighbour that comes and goes changes little."""
    report = observation.worker_report(shard.worker)
    pool = observation.inventory.pool(shard.node, shard.resource)
    if not (report and report.device and pool):
        return None
    reported = report.gpu_bytes if report.on_gpu else pool.host_budget
    if before is None or before.found != report.on_gpu or before.memory_bytes is None or reported is None:
        return GpuFinding(
            worker=shard.worker,
            node=shard.node,
            resource=shard.resource,
            pods_digest=next(plan.pods_digest for plan in observation.status.plans if plan.shard(shard.worker)),
            found=report.on_gpu,
            why_not_found=report.why_no_gpu and report.why_no_gpu[:_LONGEST_CAUSE],
            memory_bytes=reported,
        )
    known = before.memory_bytes
    # Even a small change counts if it decides whether the shard fits.
    has_fallen = reported < known * (1 - _NOTABLE_CHANGE) or reported < shard.memory_bytes <= known
    has_risen = reported > known * (1 + _NOTABLE_CHANGE) or known < shard.memory_bytes <= reported
    if has_fallen:
        return before.model_copy(update={"memory_bytes": reported, "larger_since": None})
    if not has_risen:
        return before.model_copy(update={"larger_since": None})
    larger_since = before.larger_since or int(observation.now)
    if observation.now - larger_since < min(FIRST_WAIT_SECONDS * 2**before.rises, LONGEST_WAIT_SECONDS):
        return before.model_copy(update={"larger_since": larger_since})
    return before.model_copy(update={"memory_bytes": reported, "larger_since": None, "rises": before.rises + 1})


def held_back(status: Status) -> list[str]:
    """Returns the workers that must not load yet: nobody has seen their device, or their shard is too large for it."""

    def may_load(shard: Shard) -> bool:
        finding = status.gpu(shard.worker)
        return finding is not None and (finding.memory_bytes is None or shard.memory_bytes <= finding.memory_bytes)

    shards = status.plan.shards if status.plan else []
    return [shard.worker for shard in shards if shard.resource != CPU and not may_load(shard)]


def unused_gpu_message(status: Status) -> str | None:
    """Returns what to tell the user, if a worker finds no GPU."""
    missing = [gpu for gpu in status.gpus or [] if not gpu.found]
    if not missing:
        return None
    nodes = sorted({gpu.node for gpu in missing})
    named = ", ".join(nodes[:_NODES_NAMED])
    if len(nodes) > _NODES_NAMED:
        named += f" and {len(nodes) - _NODES_NAMED} more"
    images = " and ".join(sorted({f"gpuImages.{back_end(gpu.resource)}" for gpu in missing}))
    cause = next((f" ({gpu.node}: {gpu.why_not_found})" for gpu in missing if gpu.why_not_found), "")
    return (
        f"a worker finds no GPU on {named}{cause}, so only the CPU and the node's own memory can be used there; check "
        f"the runtime class (spec.pods.runtimeClassName; k3s needs nvidia), the driver and the chart's {images}, "
        "or set spec.useGpu to false"
    )
