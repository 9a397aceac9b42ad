"""Warnings about a plan that fits but would be slow to run or to recover, for `shardwright plan` to show."""

from shardwright.api.plan import CPU, ReplicaPlan
from shardwright.quantity import format_bytes
from shardwright_operator.planner.cost.kv_store import store_demands
from shardwright_operator.planner.layouts import group_planner, task_without_devices
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import PlannedShard
from shardwright_operator.planner.tensor_parallel.grouping import ALL_REDUCE_SECONDS, GroupPlanner, groups_of
from shardwright_operator.planner.tensor_parallel.membership import longest_round_trip


def warnings_about(request: PlanRequest, plan: ReplicaPlan) -> list[str]:
    """Returns a warning for each tensor-parallel group that a plain pipeline should beat, and each overlooked GPU.

    There is also one if the KV stores are too small.
    """
    planner = group_planner(request, task_without_devices(request))
    groups = [group for group in groups_of(request.planned_shards(plan)) if len(group) > 1]
    warnings = (_shared_cores(group) or _slow_links(planner, group) for group in groups)
    return [*filter(None, [*warnings, _small_kv_stores(request, plan)]), *overlooked_gpus(request, plan)]


def overlooked_gpus(request: PlanRequest, plan: ReplicaPlan) -> list[str]:
    pools = dict.fromkeys(request.offered.pool_of(shard) for shard in plan.shards if shard.resource == CPU)
    return [f"{pool.node} is used as a CPU; {pool.advice}" for pool in pools if pool and pool.advice]


def _small_kv_stores(request: PlanRequest, plan: ReplicaPlan) -> str | None:
    kv_cache = request.spec.kv_cache
    if not kv_cache.copies or (len(plan.shards) == 1 and request.spec.replicas <= 1):
        return None
    short = [
        (shard.kv_store_bytes, demand.least, shard.node)
        for shard, demand in zip(plan.shards, store_demands(plan, request.profile, request.spec), strict=True)
        if shard.kv_store_bytes is not None and shard.kv_store_bytes < demand.least
    ]
    if not short:
        return None
    size, needed, node = min(short, key=lambda each: each[0] / each[1])
    is_limited = kv_cache.host_memory_bytes is not None and kv_cache.host_memory_bytes < needed
    cure = "raise spec.kvCache.hostMemory" if is_limited else "free some RAM there, or lower spec.model.maxSeqLen"
    return (
        f"the KV store on {node} has {format_bytes(size)}, and needs {format_bytes(needed)} to protect a conversation "
        f"of {plan.max_seq_len} tokens, so a long one would be computed again after a loss; {cure}"
    )


def _shared_cores(group: list[PlannedShard]) -> str | None:
    first = group[0]
    if first.device.pool.resource != CPU or any(shard.device.pool != first.device.pool for shard in group):
        return None
    return (
        f"the {len(group)} shards of layers {first.start}-{first.end} share the cores of {first.device.node}, "
        "which one shard would use as well; spec.parallelism.mode Pipeline should be faster"
    )


def _slow_links(planner: GroupPlanner, group: list[PlannedShard]) -> str | None:
    # In a pipeline the same devices would do about the same work, but one after another.
    saved = sum(planner.compute_seconds([shard]) for shard in group) - planner.compute_seconds(group)
    spent = planner.all_reduce_seconds(group)
    if saved > spent:
        return None
    start, end = group[0].start, group[0].end
    all_reduces = int(planner.task.limits.footprint.all_reduces[start, end])
    round_trip = longest_round_trip(planner.task, [shard.device for shard in group])
    break_even = round_trip - 2 * (spent - saved) / all_reduces
    if break_even > 0:
        when = f"only with round trips below {break_even * 1000:.2g} ms"
    elif saved / all_reduces > ALL_REDUCE_SECONDS:
        when = "only on links with more bandwidth"
    else:
        when = "on no link, for so small a model"
    nodes = ", ".join(dict.fromkeys(shard.device.node for shard in group))
    return (
        f"the links are too slow for tensor parallelism to pay in layers {start}-{end} on {nodes}: with round trips of "
        f"about {round_trip * 1000:.2g} ms, a token's {all_reduces} sums take {spent * 1000:.1f} ms and save "
        f"{saved * 1000:.1f} ms. It would pay {when}; spec.parallelism.mode Pipeline should be faster"
    )
