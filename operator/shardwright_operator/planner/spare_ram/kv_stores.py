"""How much RAM each worker's KV store gets.

A store takes only what a finished plan leaves, so nothing gives way for it. A worker can resize its store at any time,
so the size follows the spec and the node's free RAM within an epoch, and is never the reason for a new one.
"""

from collections import Counter
from collections.abc import Sequence

from shardwright.api.capacity import MIN_KV_STORE_BYTES
from shardwright.api.plan import CPU, ReplicaPlan, Shard
from shardwright.quantity import MIB
from shardwright_operator.planner.cost.kv_store import StoreDemand, store_demands
from shardwright_operator.planner.inventory.devices import after_headroom, worker_name
from shardwright_operator.planner.overlap import overlap, ram_during_overlap
from shardwright_operator.planner.request import PlanRequest

# What a store may take of the spare RAM, once it has enough for one context. Other models need a CPU node's RAM.
_SHARE_ON_CPU = 0.25
_SHARE_BESIDE_GPU = 0.5
_WORTH_GROWING = 1.25  # so that status does not follow every pod that comes and goes


def with_kv_stores(plan: ReplicaPlan, request: PlanRequest) -> ReplicaPlan:
    """Returns a new plan with its KV stores, and with room for them in the requests of its new pods."""
    demands = store_demands(plan, request.profile, request.spec)
    plan = _with_larger_requests(plan, demands, request)
    current = request.current
    previous = overlap(current, plan, request) if current and not request.is_down else None
    return _sized(plan, demands, request, previous)


def with_resized_kv_stores(plan: ReplicaPlan, request: PlanRequest) -> ReplicaPlan:
    """Returns a plan that stays, with its KV stores sized for today's spec and free RAM."""
    if any(shard.kv_store_bytes is None for shard in plan.shards):  # its workers are of a release that has none
        return plan
    plan = plan.without_kv_stores()
    return _sized(plan, store_demands(plan, request.profile, request.spec), request, previous=None)


def _with_larger_requests(plan: ReplicaPlan, demands: list[StoreDemand], request: PlanRequest) -> ReplicaPlan:
    """A worker that has its request in its name must stay within it, so a new one adds its store now."""
    running = {shard.worker for shard in request.current.shards} if request.current else set()
    unrequested = _unrequested_ram(plan.shards, request, request.limits.headroom_percent, running)
    shards = []
    for shard, demand, spare in zip(plan.shards, demands, unrequested, strict=True):
        if shard.host_request_bytes and shard.worker not in running:
            more = max(_fair_size(demand, spare, _SHARE_BESIDE_GPU, request), min(MIN_KV_STORE_BYTES, spare))
            requested = shard.host_request_bytes + more
            name = worker_name(shard.slot, shard.node, shard.resource, plan.pods_digest, requested)
            shard = shard.model_copy(update={"worker": name, "host_request_bytes": requested})
        shards.append(shard)
    return plan.with_shards(shards)


def _sized(
    plan: ReplicaPlan, demands: list[StoreDemand], request: PlanRequest, previous: ReplicaPlan | None
) -> ReplicaPlan:
    rooms = _rooms(plan.shards, request, request.limits.headroom_percent)
    whole_rooms = _rooms(plan.shards, request, headroom_percent=0)
    limit = request.spec.kv_cache.host_memory_bytes
    shards = []
    for shard, demand, room, whole_room in zip(plan.shards, demands, rooms, whole_rooms, strict=True):
        size = _target(shard, demand, room, whole_room, request)
        if before := _size_before(shard, demand, plan, request):
            is_notable = size > before * _WORTH_GROWING or before < demand.least <= size or size == limit
            size = size if is_notable else before
        size = min(size, room // MIB * MIB, limit or size)
        if previous:  # for so short a time the headroom may be used, and the store grows back afterwards
            size = min(size, whole_room - ram_during_overlap(shard, previous, plan, request))
        shards.append(shard.with_kv_store(max(size, min(MIN_KV_STORE_BYTES, whole_room))))
    return plan.with_shards(shards)


def _target(shard: Shard, demand: StoreDemand, room: int, whole_room: int, request: PlanRequest) -> int:
    if shard.host_request_bytes:  # its pod has this RAM whether it is used or not
        return _fair_size(demand, room, 1, request)
    if shard.resource != CPU:
        return _fair_size(demand, room, _SHARE_BESIDE_GPU, request)
    size = _fair_size(demand, room, _SHARE_ON_CPU, request)
    if room >= shard.memory_bytes:  # an update's pod can be scheduled beside this one, which must stay so
        size = min(size, (whole_room - shard.memory_bytes - MIN_KV_STORE_BYTES) // MIB * MIB)
    return size


def _fair_size(demand: StoreDemand, spare: int, share: float, request: PlanRequest) -> int:
    size = min(max(demand.one_context, min(demand.wanted, int(share * spare))) + MIB - 1, spare) // MIB * MIB
    return min(size, request.spec.kv_cache.host_memory_bytes or size)


def _size_before(shard: Shard, demand: StoreDemand, plan: ReplicaPlan, request: PlanRequest) -> int:
    """Returns the size that the worker's store should keep. After a loss it holds what the new plan restores from."""
    current = request.current
    running = current and current.shard(shard.worker)
    if not (current and running) or (current.model, current.spec_digest) != (plan.model, plan.spec_digest):
        return 0
    size = running.kv_store_bytes or 0
    return size if request.spec.kv_cache.copies else min(size, -(-demand.wanted // MIB) * MIB)


def _rooms(shards: Sequence[Shard], request: PlanRequest, headroom_percent: int) -> list[int]:
    """Returns the most that each shard's store could have."""
    fixed = {shard.worker for shard in shards}
    return [
        max(shard.host_request_bytes - _ram_needed(shard, request), 0) if shard.host_request_bytes else spare
        for shard, spare in zip(shards, _unrequested_ram(shards, request, headroom_percent, fixed), strict=True)
    ]


def _unrequested_ram(
    shards: Sequence[Shard], request: PlanRequest, headroom_percent: int, fixed: set[str]
) -> list[int]:
    """Shares out the RAM that the shards leave on their nodes. Workers in `fixed` keep the request in their names."""
    taken = [shard.host_request_bytes or _ram_needed(shard, request) for shard in shards]
    taken_by_node, sharing = Counter[str](), Counter[str]()
    for shard, size in zip(shards, taken, strict=True):
        taken_by_node[shard.node] += size
        sharing[shard.node] += not (shard.host_request_bytes and shard.worker in fixed)
    spares = []
    for shard, size in zip(shards, taken, strict=True):
        pool = request.offered.pool_of(shard)
        assert pool is not None
        own = min(pool.budget, shard.budget_bytes) if shard.resource == CPU else pool.host_budget or 0
        if pool.is_gpu and not pool.shares_host_memory:  # a lookup table is no part of a GPU's even share
            own += request.table_bytes_of(shard)
        of_node = request.offered.ram_beside_gpus(shard.node) or (pool.budget if shard.resource == CPU else 0)
        share = (after_headroom(of_node, headroom_percent) - taken_by_node[shard.node]) // (sharing[shard.node] or 1)
        spares.append(max(min(after_headroom(own, headroom_percent) - size, share), 0))
    return spares


def _ram_needed(shard: Shard, request: PlanRequest) -> int:
    """Returns the host RAM of a shard that has no store yet."""
    pool = request.offered.pool_of(shard)
    has_own_memory = pool is not None and pool.is_gpu and not pool.shares_host_memory
    return (shard.host_memory_bytes or 0) + (0 if has_own_memory else shard.memory_bytes)
