"""What it takes for a new plan to succeed an old one: whether their shards fit together, and what must be fetched."""

from collections import Counter, defaultdict

from shardwright.api.plan import CPU, ReplicaPlan, Shard
from shardwright.api.spec import Precision
from shardwright.api.status import card_place
from shardwright.quantity import format_bytes
from shardwright_operator.planner.cost.memory import RangeTable
from shardwright_operator.planner.inventory.cached_layers import spans
from shardwright_operator.planner.inventory.devices import after_headroom
from shardwright_operator.planner.inventory.pools import DevicePool, Inventory
from shardwright_operator.planner.request import PlanRequest


def overlap(old: ReplicaPlan, new: ReplicaPlan, request: PlanRequest) -> ReplicaPlan | None:
    """Returns `old` as a previous plan, or None if there is no memory to load `new` while it still serves.

    KV stores do not count, since they shrink to make room.
    """
    stores = [shard.kv_store_bytes for shard in old.shards]
    sized, old, new = new, old.without_kv_stores(), new.without_kv_stores()
    shards = [
        shard.model_copy(update={"shared_bytes": min(_shared_bytes(shard, old, new, request), shard.memory_bytes)})
        for shard in old.shards
    ]
    if any(_outgrows_request(shard, new.shard(shard.worker), request) for shard in shards):
        return None
    new_pools = {request.offered.pool_of(shard) for shard in new.shards}
    in_the_way = [shard for shard in shards if request.offered.pool_of(shard) in new_pools]
    if why_overcommitted([*in_the_way, *new.shards], request.offered, request.limits.headroom_percent):
        return None
    return old.with_shards(_with_stores(shards, stores, sized, request)).model_copy(update={"excluded": []})


def ram_during_overlap(shard: Shard, previous: ReplicaPlan, new: ReplicaPlan, request: PlanRequest) -> int:
    """Returns how much of the RAM that one of `new`'s shards leaves is taken for as long as `previous` is loaded."""
    if shard.resource != CPU:
        old = previous.shard(shard.worker)
        return _more_host_ram(old.with_kv_store(None), shard, request) if old and shard.host_request_bytes else 0
    place = shard.node, CPU
    held = sum(_unshared_bytes(each) for each in previous.shards if (each.node, each.resource) == place)
    return held // sum((each.node, each.resource) == place for each in new.shards)


def _with_stores(shards: list[Shard], stores: list[int | None], new: ReplicaPlan, request: PlanRequest) -> list[Shard]:
    """Gives the previous plan's shards their stores back. A worker that is in both plans has one, of the new size."""
    taken = Counter[str]()
    for shard in [*shards, *new.shards]:
        if shard.resource == CPU:
            taken[shard.node] += _unshared_bytes(shard)
    result = []
    for shard, size in zip(shards, stores, strict=True):
        pool, successor = request.offered.pool_of(shard), new.shard(shard.worker)
        if size and successor:
            size = successor.kv_store_bytes or 0
            if shard.resource == CPU:
                shard = shard.model_copy(update={"shared_bytes": (shard.shared_bytes or 0) + size})
        elif size and pool and shard.resource == CPU:
            size = max(min(size, pool.budget - taken[shard.node]), 0)
            taken[shard.node] += size
        result.append(shard.with_kv_store(size))
    return result


def _unshared_bytes(shard: Shard) -> int:
    return shard.memory_bytes - (shard.shared_bytes or 0)


def bytes_to_fetch(old: ReplicaPlan | None, new: ReplicaPlan, request: PlanRequest) -> Counter[str]:
    """Returns, by node, the weights of `new` that it has neither cached nor loaded for `old`, at their stored size."""
    by_node = Counter[str]()
    for shard in new.shards:
        missing = set(shard.layers) - request.cached.layers(shard.node, shard.weights, shard.slice)
        loaded = old and old.shard(shard.worker)
        if old and loaded and (old.model, loaded.weights, loaded.slice) == (new.model, shard.weights, shard.slice):
            missing -= set(loaded.layers)
        weights = request.footprint_of(shard.slice, False).weights[Precision.FULL]
        by_node[shard.node] += sum(int(weights[span]) for span in spans(missing))
    last, mtp = new.drafting_shard, request.profile.mtp
    # A first load is not given up over it, as it would be whenever it happens to come last.
    if new.mtp and mtp and request.served_seq_len and last.node not in request.cached.holders(last.layer_end):
        by_node[last.node] += mtp.weights[Precision.FULL]
    return by_node


def why_overcommitted(shards: list[Shard], inventory: Inventory, headroom_percent: int) -> str | None:
    """Returns why these shards cannot all be loaded at once, if they cannot."""
    needs_by_pool: dict[DevicePool, Counter[str]] = defaultdict(Counter)
    in_ram: dict[str, Counter[str]] = defaultdict(Counter)  # by node and worker, of those with experts there
    for shard in shards:
        pool = inventory.pool_of(shard)
        if pool is None:
            why = inventory.why_excluded(shard.node) or inventory.why_excluded(card_place(shard.node, shard.slot))
            return f"{shard.node} is left out: {why or f'it or its {shard.resource} is gone'}"
        needs_by_pool[pool][shard.worker] += _unshared_bytes(shard)
        if pool.is_gpu and shard.experts_in_ram:
            in_ram[shard.node][shard.worker] = max(in_ram[shard.node][shard.worker], shard.host_memory_bytes or 0)
            if pool.shares_host_memory:
                return f"the GPU of {shard.node} shares the node's memory"
    for node, ram_by_worker in in_ram.items():
        if (needed := ram_by_worker.total()) > (ram := inventory.ram_beside_gpus(node)):
            return f"{node} now offers {format_bytes(ram)} of RAM for experts that take {format_bytes(needed)}"
    for pool, need_by_worker in needs_by_pool.items():
        if len(need_by_worker) > pool.max_workers:
            return f"{pool.node} has room for only {pool.max_workers} workers"
        # CPU workers share their node's memory, while each GPU worker has a device to itself.
        needed = need_by_worker.total() if pool.resource == CPU else max(need_by_worker.values())
        available = after_headroom(pool.budget, headroom_percent)
        if needed > available:
            return f"{pool.node} now offers {format_bytes(available)}, and its layers take {format_bytes(needed)}"
    return None


def _outgrows_request(old: Shard, new: Shard | None, request: PlanRequest) -> bool:
    """Tells whether a worker that held both shards at once would take more RAM than its pod requests."""
    if new is None or new.host_request_bytes is None:
        return False
    pool = request.offered.pool_of(new)
    needed = (new.host_memory_bytes or 0) + (new.memory_bytes if pool and pool.shares_host_memory else 0)
    return needed + _more_host_ram(old, new, request) > new.host_request_bytes


def _more_host_ram(old: Shard, new: Shard, request: PlanRequest) -> int:
    """Returns how much more host RAM a GPU's worker takes with both shards than with the new one alone."""
    pool = request.offered.pool_of(new)
    more = -(new.checkpoint_bytes or 0)  # it saves none until it serves
    table = request.table_bytes_of(old)
    is_same_model = request.current is None or request.current.model == request.model
    if not is_same_model or (old.weights, table) != (new.weights, request.table_bytes_of(new)):
        more += table  # or else the two shards share it
    if pool and pool.shares_host_memory:
        more += _unshared_bytes(old)
    elif old.experts_in_ram and old.shared_bytes != old.memory_bytes:
        more += max((old.host_memory_bytes or 0) - request.gpu_host_bytes - table, 0)
    return more


def _shared_bytes(shard: Shard, old: ReplicaPlan, new: ReplicaPlan, request: PlanRequest) -> int:
    """Returns the memory that the worker of one of `old`'s shards holds once for both plans."""
    successor = new.shard(shard.worker)
    if successor is None:
        return 0
    pool = request.inventory.pool_of(shard)
    on_gpu = pool is not None and pool.is_gpu
    shared = request.limits.gpu_footprint.runtime if on_gpu else 0
    if (old.model, shard.weights, shard.slice) != (new.model, successor.weights, successor.slice):
        return shared
    # Each epoch of a tensor-parallel group has a KV cache of its own, since its rank 0 allocates the pages.
    is_alike = (shard.layers, shard.experts_in_ram) == (successor.layers, successor.experts_in_ram)
    if old.capacity == new.capacity and is_alike and not shard.slice:
        loses_draft = old.draft != new.draft and shard.worker == old.drafting_shard.worker
        return shard.memory_bytes - (old.draft.memory_bytes if old.draft and loses_draft else 0)
    sizes = request.footprint_of(shard.slice, on_gpu)
    # Only the experts that both plans keep on the device are there once.
    first = max(shard.layer_start, successor.layer_start)
    until = max(shard.layers_with_experts_in_ram.stop, successor.layers_with_experts_in_ram.stop)
    until = min(until, shard.layer_end, successor.layer_end)
    in_ram = int(sizes.experts[shard.weights][first, until]) if first < until else 0
    return shared + _in_common_layers(sizes.weights[shard.weights], shard, successor) - in_ram


def _in_common_layers(weights: RangeTable, a: Shard, b: Shard) -> int:
    start, end = max(a.layer_start, b.layer_start), min(a.layer_end, b.layer_end)
    return int(weights[start, end]) if start < end else 0
