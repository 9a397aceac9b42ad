"""What workers find of the GPUs that labels promised them, and when a plan may rely on it."""

from shardwright.api.plan import CPU, Shard
from shardwright.api.status import GpuFinding, Status
from shardwright.quantity import format_bytes
from shardwright_operator.planner.inventory.gpu_labels import back_end
from shardwright_operator.policy.observation import Event, Observation

FIRST_WAIT_SECONDS = 60  # for how long there must be more memory before plans count on it
LONGEST_WAIT_SECONDS = 3600
RETRY_SECONDS = 600
_NOTABLE = 0.02  # a smaller change is not worth a write to status
_NODES_NAMED = 5
_LONGEST_CAUSE = 400


def review(seen: Observation) -> tuple[list[GpuFinding], list[Event]]:
    """A finding outlives its worker. Otherwise the next plan would go back to the device that the last one fled."""
    shards = {shard.worker: shard for plan in seen.status.plans for shard in plan.shards if shard.resource != CPU}
    gpus, events = {}, []
    for gpu in seen.status.gpus or []:
        since = None if gpu.worker in shards else gpu.idle_since or int(seen.now)
        worth_a_try = since and seen.now - since > RETRY_SECONDS and not seen.status.holds("Ready")
        is_current = gpu.pods_digest == seen.pods_digest and seen.inventory.pool(gpu.node, gpu.resource)
        if not since or (is_current and not worth_a_try):
            gpus[gpu.worker] = gpu.model_copy(update={"idle_since": since, "larger_since": None})
    for worker, shard in shards.items():
        before = seen.status.gpu(worker)
        if fresh := _look(seen, shard, before):
            gpus[worker] = gpu = fresh.model_copy(update={"idle_since": None})
            pool, headroom = seen.inventory.pool(gpu.node, gpu.resource), seen.spec.placement.headroom_percent
            was_short = pool and before and pool.is_short(before, headroom)
            if pool and gpu.found and pool.is_short(gpu, headroom) and not was_short:
                sizes = f"{format_bytes(gpu.memory_bytes or 0)} of its {format_bytes(pool.budget)}"
                events.append(Event("GpuMemoryShort", f"{gpu.node}: a GPU has only {sizes} free", warning=True))
    return [gpus[worker] for worker in sorted(gpus)], events


def _look(seen: Observation, shard: Shard, before: GpuFinding | None) -> GpuFinding | None:
    """Memory falls at once and rises late, so a neighbour that comes and goes changes little."""
    report, pool = seen.worker_report(shard.worker), seen.inventory.pool(shard.node, shard.resource)
    if not (report and report.device and pool):
        return None
    size = report.gpu_bytes if report.on_gpu else pool.host_budget
    if before is None or before.found != report.on_gpu or before.memory_bytes is None or size is None:
        return GpuFinding(
            worker=shard.worker,
            node=shard.node,
            resource=shard.resource,
            pods_digest=next(plan.pods_digest for plan in seen.status.plans if plan.shard(shard.worker)),
            found=report.on_gpu,
            why_not_found=report.why_no_gpu and report.why_no_gpu[:_LONGEST_CAUSE],
            memory_bytes=size,
        )
    known = before.memory_bytes
    if size < known * (1 - _NOTABLE) or size < shard.memory_bytes <= known:
        return before.model_copy(update={"memory_bytes": size, "larger_since": None})
    if size <= known * (1 + _NOTABLE) and not known < shard.memory_bytes <= size:
        return before.model_copy(update={"larger_since": None})
    since = before.larger_since or int(seen.now)
    if seen.now - since < min(FIRST_WAIT_SECONDS * 2**before.rises, LONGEST_WAIT_SECONDS):
        return before.model_copy(update={"larger_since": since})
    return before.model_copy(update={"memory_bytes": size, "larger_since": None, "rises": before.rises + 1})


def held_back(status: Status) -> list[str]:
    """The workers that must not load yet: nobody has seen their device, or their shard is too large for it."""

    def may_load(shard: Shard) -> bool:
        gpu = status.gpu(shard.worker)
        return gpu is not None and (gpu.memory_bytes is None or shard.memory_bytes <= gpu.memory_bytes)

    shards = status.plan.shards if status.plan else []
    return [shard.worker for shard in shards if shard.resource != CPU and not may_load(shard)]


def unused(status: Status) -> str | None:
    """What to tell the user, if a worker finds no GPU."""
    missing = [gpu for gpu in status.gpus or [] if not gpu.found]
    if not missing:
        return None
    nodes = sorted({gpu.node for gpu in missing})
    named = ", ".join(nodes[:_NODES_NAMED]) + f" and {len(nodes) - _NODES_NAMED} more" * (len(nodes) > _NODES_NAMED)
    images = " and ".join(sorted({f"gpuImages.{back_end(gpu.resource)}" for gpu in missing}))
    cause = next((f" ({gpu.node}: {gpu.why_not_found})" for gpu in missing if gpu.why_not_found), "")
    return (
        f"a worker finds no GPU on {named}{cause}, so only the CPU and the node's own memory can be used there; check "
        f"the runtime class (spec.pods.runtimeClassName; k3s needs nvidia), the driver and the chart's {images}, "
        "or set spec.useGpu to false"
    )
