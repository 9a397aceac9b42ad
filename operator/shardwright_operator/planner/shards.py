"""The shards of a plan, made from a layout: their workers' names, and the memory that their pods request."""

from collections import Counter

from shardwright.api.plan import CPU, ReplicaPlan, Shard
from shardwright.api.spec import Precision
from shardwright_operator.planner.fitting import Fit
from shardwright_operator.planner.inventory.devices import after_headroom, worker_name
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import PlannedShard
from shardwright_operator.planner.spare_ram.checkpoints import ram_beside_gpu
from shardwright_operator.planner.terms import may_keep_experts_in_ram


def shards_of(fit: Fit) -> list[Shard]:
    names = [shard.name for shard in fit.request.spec.shards] or [None] * len(fit.layout.shards)
    named = list(zip(names, fit.layout.shards, strict=True))
    shards = [_shard(fit, name, planned, fit.request.current) for name, planned in named]
    if crowded := _crowded_nodes(fit, shards):
        pairs = zip(shards, named, strict=True)
        return [_shard(fit, *each, current=None) if shard.node in crowded else shard for shard, each in pairs]
    return shards


def _crowded_nodes(fit: Fit, shards: list[Shard]) -> set[str]:
    """Returns the nodes where the requests that running workers keep leave too little RAM for the others."""
    requested = Counter[str]()
    for shard in shards:
        requested[shard.node] += shard.host_request_bytes or shard.host_memory_bytes or shard.memory_bytes
    reserving = {shard.node for shard in shards if shard.host_request_bytes}
    return {node for node in reserving if requested[node] > fit.request.offered.ram_beside_gpus(node) > 0}


def _shard(fit: Fit, name: str | None, planned: PlannedShard, current: ReplicaPlan | None) -> Shard:
    request, device = fit.request, planned.device
    resource = device.pool.resource
    for_checkpoints = ram_beside_gpu(request, planned) if device.pool.is_gpu else 0
    host_request = None if resource == CPU else _host_request(fit, planned, current, for_checkpoints)
    return Shard(
        name=name or device.name,
        worker=worker_name(device.name, device.node, resource, request.pods_digest, host_request),
        node=device.node,
        resource=resource,
        layer_start=planned.start,
        layer_end=planned.end,
        rank=planned.rank,
        slice=planned.slice,
        weights=planned.precision,
        memory_bytes=request.memory_of(planned),
        host_memory_bytes=None if resource == CPU else request.host_memory_of(planned) + for_checkpoints,
        checkpoint_bytes=for_checkpoints or None,
        experts_in_ram=planned.experts_in_ram or None,
        host_request_bytes=host_request,
        budget_bytes=device.budget,
    )


def _most_weights_in_ram(request: PlanRequest, precision: Precision) -> int:
    """Returns the most that any GPU's worker could take of host RAM for lookup tables and experts."""
    sizes, tables = request.limits.gpu_footprint, request.limits.table_bytes(precision)
    if not may_keep_experts_in_ram(request.spec, request.profile):
        return tables
    return tables + int(sizes.experts[precision][0, -1]) + sizes.working


def _host_request(fit: Fit, planned: PlannedShard, current: ReplicaPlan | None, for_checkpoints: int) -> int | None:
    """Returns the RAM that a GPU's worker requests, if it may come to hold weights there.

    A larger request takes a new pod, which has to load everything again. So a worker keeps its request while that is
    enough, and a new one also has room for the largest other shard, which it may have to take over.
    """
    request, device = fit.request, planned.device
    is_shared = device.pool.shares_host_memory
    needed = request.host_memory_of(planned) + (request.memory_of(planned) if is_shared else 0)
    for running in current.shards if current and current.pods_digest == request.pods_digest else []:
        if (running.slot, running.resource) == (device.name, device.pool.resource):
            if running.host_request_bytes is None and needed == request.gpu_host_bytes:
                return None
            if device.name in fit.task.running and (running.host_request_bytes or 0) >= needed:
                return running.host_request_bytes

    others = [shard for shard in fit.layout.shards if shard is not planned]
    takeover = max((request.memory_of(shard) + request.host_memory_of(shard) for shard in others), default=0)
    headroom = request.limits.headroom_percent
    if is_shared:
        most = request.gpu_host_bytes + after_headroom(device.budget, headroom)
    elif device.ram_budget and (in_ram := _most_weights_in_ram(request, planned.precision)):
        most = request.gpu_host_bytes + min(in_ram + for_checkpoints, request.limits.ram_for_experts(device))
    else:
        return None
    if not others and needed > request.gpu_host_bytes:  # a little more must not cost a new pod either
        takeover = needed // 10
    needed += for_checkpoints
    requested = max(needed, min(needed + takeover, most))
    return requested if requested > request.gpu_host_bytes + for_checkpoints else None
