"""What it takes for a new plan to succeed an old one: whether their shards fit together, and what must be fetched."""

from collections import Counter, defaultdict

from shardwright.api.plan import CPU, ReplicaPlan, Shard
from shardwright.api.spec import Precision
from shardwright.quantity import format_bytes
from shardwright_operator.planner.cost.memory import RangeTable
from shardwright_operator.planner.inventory.devices import after_headroom
from shardwright_operator.planner.inventory.nodes import Inventory
from shardwright_operator.planner.request import PlanRequest


def overlap(old: ReplicaPlan, new: ReplicaPlan, request: PlanRequest) -> ReplicaPlan | None:
    """Returns `old` as a previous plan, or None if there is no memory to load `new` while it still serves."""
    shards = [
        shard.model_copy(update={"shared_bytes": min(_shared_bytes(shard, old, new, request), shard.memory_bytes)})
        for shard in old.shards
    ]
    new_pools = {(shard.node, shard.resource) for shard in new.shards}
    in_the_way = [shard for shard in shards if (shard.node, shard.resource) in new_pools]
    if why_overcommitted([*in_the_way, *new.shards], request.offered, request.limits.headroom_percent):
        return None
    return old.with_shards(shards).model_copy(update={"excluded": []})


def bytes_to_fetch(old: ReplicaPlan, new: ReplicaPlan, request: PlanRequest) -> int:
    """Returns the weights of `new` that its workers have not loaded for `old`, at their size in the source."""
    total = 0
    for shard in new.shards:
        weights = request.footprint_of(shard.slice, False).weights[Precision.FULL]
        total += int(weights[shard.layer_start, shard.layer_end])
        loaded = old.shard(shard.worker)
        if loaded and (old.model, loaded.weights, loaded.slice) == (new.model, shard.weights, shard.slice):
            total -= _in_common_layers(weights, loaded, shard)
    return total


def why_overcommitted(shards: list[Shard], inventory: Inventory, headroom_percent: int) -> str | None:
    """Returns why these shards cannot all be loaded at once, if they cannot."""
    needs_by_pool: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for shard in shards:
        needs_by_pool[shard.node, shard.resource][shard.worker] += shard.memory_bytes - (shard.shared_bytes or 0)
    for (node, resource), need_by_worker in needs_by_pool.items():
        pool = inventory.pool(node, resource)
        if pool is None:
            why = inventory.why_excluded(node) or f"it or its {resource} is gone"
            return f"{node} is left out: {why}"
        if len(need_by_worker) > pool.max_workers:
            return f"{node} has room for only {pool.max_workers} workers"
        # CPU workers share their node's memory, while each GPU worker has a device to itself.
        needed = need_by_worker.total() if resource == CPU else max(need_by_worker.values())
        available = after_headroom(pool.budget, headroom_percent)
        if needed > available:
            return f"{node} now offers {format_bytes(available)}, and its layers take {format_bytes(needed)}"
    return None


def _shared_bytes(shard: Shard, old: ReplicaPlan, new: ReplicaPlan, request: PlanRequest) -> int:
    """Returns the memory that the worker of one of `old`'s shards holds once for both plans."""
    successor = new.shard(shard.worker)
    if successor is None:
        return 0
    pool = request.inventory.pool(shard.node, shard.resource)
    on_gpu = pool is not None and pool.is_gpu
    shared = request.limits.gpu_footprint.runtime if on_gpu else 0
    if (old.model, shard.weights, shard.slice) != (new.model, successor.weights, successor.slice):
        return shared
    # Each epoch of a tensor-parallel group has a KV cache of its own, since its rank 0 allocates the pages.
    if _cache_terms(old) == _cache_terms(new) and shard.layers == successor.layers and not shard.slice:
        return shard.memory_bytes
    weights = request.footprint_of(shard.slice, on_gpu).weights[shard.weights]
    return shared + _in_common_layers(weights, shard, successor)


def _in_common_layers(weights: RangeTable, a: Shard, b: Shard) -> int:
    start, end = max(a.layer_start, b.layer_start), min(a.layer_end, b.layer_end)
    return int(weights[start, end]) if start < end else 0


def _cache_terms(plan: ReplicaPlan) -> tuple[int, int, int | None, int]:
    return plan.cache_tokens, plan.max_seq_len, plan.slots, plan.step_tokens
