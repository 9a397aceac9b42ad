"""How many checkpoints a plan keeps in host RAM. They take only what is spare, so nothing gives way for them."""

from collections.abc import Iterator
from dataclasses import replace

from shardwright.quantity import GIB
from shardwright_operator.planner.fitting import Fit
from shardwright_operator.planner.inventory.devices import after_headroom
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import PlannedShard

_MAX_BYTES = 4 * GIB  # for one shard. Of a whole Qwen3.6-27B a checkpoint takes 150 MiB, and of Gemma 4 31B 800 MiB


def with_checkpoints(fit: Fit) -> Iterator[Fit]:
    """Yields the fit with the most checkpoints, and then with as many as the current plan, to load beside it."""
    request, shards = fit.request, fit.layout.shards
    if not request.slots:
        yield fit
        return
    room = [ram_beside_gpu(request, each) if each.device.pool.is_gpu else _ram_on_cpu(request, each) for each in shards]
    sizes = [request.checkpoint_bytes_of(shard) for shard in shards]
    most = min((free // size for free, size in zip(room, sizes, strict=True) if size), default=_useful(request))
    # Powers of two seldom change from plan to plan, and a shard whose capacity stays need not allocate anew.
    count = min(1 << most.bit_length() >> 1, _useful(request))
    yield _with(fit, count)
    before = request.current.checkpoints if request.current else None
    if before and before < count:
        yield _with(fit, before)


def ram_beside_gpu(request: PlanRequest, shard: PlannedShard) -> int:
    """Returns the RAM that a GPU's worker has for checkpoints.

    It does not depend on the shard's layers, since a pod keeps its request and may take over others after a loss.
    """
    device = shard.device
    whole_model = int(request.footprint_of(shard.slice, True).checkpoint[0, -1])
    needed = request.host_memory_of(shard)
    if device.pool.shares_host_memory:
        needed += request.memory_of(shard)
        spare = after_headroom(device.budget, request.limits.headroom_percent) - (needed - request.gpu_host_bytes)
    else:
        spare = request.limits.ram_for_experts(device) - (needed - request.gpu_host_bytes)
    size = min(_useful(request) * whole_model, _MAX_BYTES, spare // 2)
    current = request.current
    for running in current.shards if current and current.pods_digest == request.pods_digest else []:
        if running.slot == device.name and running.host_request_bytes and running.host_request_bytes >= needed:
            size = min(size, running.host_request_bytes - needed)  # checkpoints are not worth a new pod
    return max(size, 0)


def _ram_on_cpu(request: PlanRequest, shard: PlannedShard) -> int:
    return max(min(int(request.cpu_allowance(shard)), _MAX_BYTES), 0)


def _useful(request: PlanRequest) -> int:
    """Returns enough for each conversation's newest, and for earlier ones that serve after an edit or an eviction."""
    return 32 if request.spec.max_concurrency <= 8 else 64


def _with(fit: Fit, count: int) -> Fit:
    return replace(fit, request=fit.request.on(replace(fit.terms, checkpoints=count)))
