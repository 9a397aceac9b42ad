"""The step from a request to its best layout: choosing the candidate devices, then the search that suits the spec."""

from collections import Counter
from dataclasses import replace
from functools import partial

from shardwright.api.spec import Mode, Spec, Strategy
from shardwright.errors import NoFitError
from shardwright.quantity import MIB, counted, format_bytes
from shardwright_operator.planner import strategies
from shardwright_operator.planner.balancing import balanced
from shardwright_operator.planner.cost.timing import Timing
from shardwright_operator.planner.inventory.devices import (
    PlannedDevice,
    before_headroom,
    divide_cpu_memory,
    name_devices,
)
from shardwright_operator.planner.inventory.lookup_tables import with_ram_for_table
from shardwright_operator.planner.inventory.pools import DevicePool
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import Layout
from shardwright_operator.planner.strategies import SplitTask
from shardwright_operator.planner.tensor_parallel.grouping import GroupPlanner
from shardwright_operator.planner.terms import CpuUse


def split_task(request: PlanRequest) -> SplitTask:
    """Chooses the devices that a layout may use. Raises NoFitError if the nodes that the spec names lack them."""
    spec, current = request.spec, request.current
    pools = [pool for pool in request.offered.pools if not request.is_too_small(pool)]
    device_counts = {pool: 0 if pool.spare and not request.terms.beside_gpus else pool.units for pool in pools}
    least_bytes = before_headroom(request.smallest_shard_bytes(gpu=False), request.limits.headroom_percent)
    _provide_for_named_nodes(request, device_counts, least_bytes)

    shard_count = request.shard_count
    if shard_count and request.is_spec_unchanged and not spec.shards:
        shard_count = _divide_as_before(request, device_counts, shard_count, least_bytes)
    elif shard_count:
        divide_cpu_memory(device_counts, pools, shard_count, least_bytes)
    elif request.group_size > 1 and request.is_spec_unchanged:
        _divide_as_before(request, device_counts, request.group_size, least_bytes)
    elif request.group_size > 1:
        divide_cpu_memory(device_counts, pools, request.group_size, least_bytes)

    # A GPU that is too small, or has failed, keeps its name: another device under it would be taken for that GPU.
    unusable = {pool.slot for pool in request.offered.pools if pool.slot and pool not in device_counts}
    devices = name_devices(device_counts, current.shards if current else [], request.offered.barred_slots | unusable)
    devices = _with_ram_for_table(request, devices)
    if request.terms.cpus is not CpuUse.ANY:
        devices.sort(key=lambda device: not device.pool.is_gpu)
    running = {shard.slot: shard for shard in current.shards} if current and current.model == request.model else {}
    task = replace(task_without_devices(request), devices=devices, shard_count=shard_count, running=running)
    task = _pin(replace(task, cached=request.cached, is_forced=request.is_forced), spec)
    return _without_cpus(request, task) if request.terms.cpus is CpuUse.NONE else task


def task_without_devices(request: PlanRequest) -> SplitTask:
    """Returns what it takes to work out the times of a layout."""
    return SplitTask(request.limits, Timing(request.inventory, request.measurements), request.workload, devices=[])


def best_layout(request: PlanRequest, task: SplitTask, strategy: Strategy | None = None) -> Layout | None:
    """Returns the best layout under the spec's parallelism and, by default, its strategy, or None if nothing fits."""
    smallest_group = 1 if request.is_spec_unchanged else request.group_size  # after a loss, a group may shrink
    if len(task.devices) < (task.shard_count or smallest_group):
        return None
    if not task.limits.may_hold(task.devices):
        return None
    if request.mode is Mode.TENSOR:
        return group_planner(request, task).tensor()
    if request.mode is Mode.HYBRID:
        return group_planner(request, task).hybrid(request.group_size, recovering=_has_short_group(request, task))
    return _best_pipeline(request, task, strategy or request.spec.placement.strategy)


def group_planner(request: PlanRequest, task: SplitTask) -> GroupPlanner:
    return GroupPlanner(task, request.profile, request.footprint_of, request.spec.placement.strategy)


def balanced_for(request: PlanRequest, task: SplitTask, layout: Layout) -> Layout:
    """A spare GPU does more for throughput in another replica, so only a lone replica takes one for speed."""
    may_add_devices = request.spec.replicas <= 1 and not task.shard_count
    return balanced(group_planner(request, task), layout, may_add_devices)


def _best_pipeline(request: PlanRequest, task: SplitTask, name: Strategy) -> Layout | None:
    strategy = strategies.STRATEGIES[name]
    if request.spec.ranges:
        strategy = partial(strategies.fixed, ranges=request.spec.ranges)
    best = strategy(task)
    if best and strategy is strategies.fastest and task.is_balanced:
        return balanced_for(request, task, best)
    # Fastest counts the cost of moving weights itself. The others try again, with the workers in their old order.
    if best and request.is_spec_unchanged and task.running and not task.pinned and strategy is not strategies.fastest:
        in_old_order = strategy(replace(task, devices=_in_running_order(task)))
        if in_old_order:
            return min(best, in_old_order, key=lambda layout: (layout.precision_loss, task.bytes_to_load(layout)))
    return best


def _with_ram_for_table(request: PlanRequest, devices: list[PlannedDevice]) -> list[PlannedDevice]:
    limits, headroom = request.limits, request.limits.headroom_percent
    sizes = [before_headroom(limits.table_bytes(precision), headroom) for precision in limits.precisions]
    if not any(sizes):
        return devices
    holder = request.current.shards[0].slot if request.current else None
    return with_ram_for_table(devices, sizes, before_headroom(limits.gpu_host_bytes, headroom) + MIB, holder)


def _without_cpus(request: PlanRequest, task: SplitTask) -> SplitTask:
    """Leaves no device at all if a whole group would need a CPU, since the spec asks for whole groups."""
    gpus = [device for device in task.devices if device.pool.is_gpu]
    return replace(task, devices=gpus if len(gpus) >= min(request.group_size, len(task.devices)) else [])


def _has_short_group(request: PlanRequest, task: SplitTask) -> bool:
    if not (request.current and request.is_spec_unchanged):
        return False
    names = {device.name for device in task.devices}
    survivors = ([shard for shard in group if shard.slot in names] for group in request.current.groups)
    return any(len(group) < request.group_size for group in survivors)


def _provide_for_named_nodes(request: PlanRequest, device_counts: dict[DevicePool, int], least_bytes: int) -> None:
    """Makes sure that each node has a device for every shard that spec.shards puts on it."""
    for node, wanted in Counter(shard.node for shard in request.spec.shards if shard.node).items():
        if not any(pool.node == node for pool in request.offered.pools):
            reason = request.offered.why_excluded(node) or "there is no such node"
            raise NoFitError(f"spec.shards names the node {node}, which cannot be used: {reason}")
        pools = [pool for pool in device_counts if pool.node == node]
        if not divide_cpu_memory(device_counts, pools, wanted, least_bytes):
            raise NoFitError(
                f"{node} has no room for {counted(wanted, 'shard')}: each takes a GPU of its own or "
                f"{format_bytes(least_bytes)} of memory at the least; choose another node"
            )


def _divide_as_before(request: PlanRequest, device_counts: dict[DevicePool, int], wanted: int, least_bytes: int) -> int:
    """Divides CPU memory no further than the current plan does, and returns how many shards there are to be.

    After a loss the survivors take over as they are, since more pods on them would only cost time and memory.
    Shards double up again only on a node that joins a pipeline which has lost nothing.
    """
    shards = request.current.shards if request.current else []
    shards_by_pool = Counter((shard.node, shard.resource) for shard in shards)
    has_lost_nothing = shards_by_pool.keys() <= {(pool.node, pool.resource) for pool in device_counts}
    most = {}
    for pool in device_counts:
        if (pool.node, pool.resource) in shards_by_pool:
            most[pool] = shards_by_pool[pool.node, pool.resource]
        else:
            most[pool] = wanted if has_lost_nothing and not pool.spare else 0
    while sum(device_counts.values()) < wanted:
        pools = [pool for pool in device_counts if device_counts[pool] < most[pool]]
        one_more = sum(device_counts[pool] for pool in pools) + 1
        if not divide_cpu_memory(device_counts, pools, one_more, least_bytes):
            break
    return min(wanted, sum(device_counts.values())) or wanted


def _pin(task: SplitTask, spec: Spec) -> SplitTask:
    """Puts each shard that names a node on a device there, and the others on the largest that are left."""
    pinned = frozenset(index for index, shard in enumerate(spec.shards) if shard.node)
    if not pinned or len(task.devices) < len(spec.shards):
        return task
    free = sorted(task.devices, key=lambda device: (device.pool.spare, device.name not in task.running))
    chosen = {}
    for index in sorted(range(len(spec.shards)), key=lambda index: index not in pinned):
        chosen[index] = next(device for device in free if spec.shards[index].node in (None, device.node))
        free.remove(chosen[index])
    return replace(task, devices=[chosen[index] for index in sorted(chosen)], pinned=pinned)


def _in_running_order(task: SplitTask) -> list[PlannedDevice]:
    """Returns the running workers in their order, with the largest idle devices in the places of lost ones."""
    by_name = {device.name: device for device in task.devices}
    idle = (device for device in task.devices if device.name not in task.running)
    order = [by_name.get(name) or next(idle, None) for name in task.running]
    return [*filter(None, order), *idle]
