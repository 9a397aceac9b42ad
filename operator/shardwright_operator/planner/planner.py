"""The planner's entry point: it keeps the current plan while that is good enough, or makes a new epoch and says why."""

from collections import Counter
from dataclasses import replace

from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.api.plan import CPU, Exclusion, Pipeline, ReplicaPlan, Shard
from shardwright.api.spec import Mode, Precision, Strategy
from shardwright.errors import NoFitError
from shardwright.quantity import format_bytes
from shardwright.records import digest
from shardwright_operator.planner.cost.step_size import gpu_step_sizes
from shardwright_operator.planner.explain.shortfall import explain_shortfall
from shardwright_operator.planner.inventory.devices import after_headroom
from shardwright_operator.planner.layouts import best_layout, group_planner, split_task
from shardwright_operator.planner.overlap import bytes_to_fetch, overlap, why_overcommitted
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import Layout, PlannedShard
from shardwright_operator.planner.strategies import WORTH_MOVING, SplitTask

_WORTH_A_LARGER_STEP = 0.02  # the share of a token's time that moving a boundary for it may cost
_SLOW_LINE_BYTES_PER_SECOND = 100e6 / 8  # a source's speed is not measured, so a home's internet line is assumed


def make_plan(request: PlanRequest) -> ReplicaPlan:
    """Returns one replica's plan, which has the current plan's epoch if that should stay.

    Raises SpecError or NoFitError.
    """
    request.check_against_model()
    current = request.current
    if reason := _why_invalid(request):
        task = split_task(request)
        layout = best_layout(request, task)
        if layout is None:
            raise NoFitError(explain_shortfall(request, task))
        return _new_plan(request, task, layout, reason)

    assert current is not None
    if not request.settled:
        return current
    try:
        task = split_task(request)
        layout = best_layout(request, task)
    except NoFitError:
        layout = None
    if layout and not _lowers_precision(current, layout):
        if reason := _why_better(request, current, task, layout):
            return _new_plan(request, task, layout, reason)
        if reason := _why_faster(request, current, task, layout):
            faster = _new_plan(request, task, layout, reason)
            if _can_switch_without_failing_requests(request, current, faster):
                return faster
    return current.model_copy(update={"excluded": left_out(request, current.shards)})


def left_out(request: PlanRequest, shards: list[Shard]) -> list[Exclusion]:
    """Returns every node without a shard, and why. With no shards, it returns only the nodes that cannot take one."""
    spec = request.spec
    if any(shard.node for shard in spec.shards):
        unneeded = "not named in spec.shards"
    elif request.shard_count:
        unneeded = f"not needed: the {request.shard_count} shards asked for are better placed elsewhere"
    elif spec.placement.strategy is Strategy.FASTEST:
        unneeded = "not needed: the model fits without it, and would not be notably faster with it"
    else:
        unneeded = "not needed: the model fits without it"
    smallest = "one layer" if request.mode is Mode.PIPELINE else "the thinnest slice"
    reasons = {item.node: item.reason for item in request.offered.excluded}
    # A node's largest pool comes last, and so gives its reason.
    for pool in sorted((pool for pool in request.offered.pools if not pool.spare), key=lambda pool: pool.budget):
        reasons[pool.node] = unneeded if shards else ""
        if request.is_too_small(pool):
            reasons[pool.node] = (
                f"too small: it offers {format_bytes(pool.budget)}, and {smallest} takes "
                f"{format_bytes(request.smallest_shard_bytes(pool.is_gpu))} before headroom"
            )
    used = {shard.node for shard in shards}
    return [Exclusion(node=node, reason=why) for node, why in sorted(reasons.items()) if why and node not in used]


def _why_invalid(request: PlanRequest) -> str | None:
    """Returns why there has to be a new plan, if there has."""
    current = request.current
    if current is None:
        return "the first plan"
    if current.model != request.model:
        return "the model changed"
    if current.spec_digest != request.spec_digest:
        return "the spec changed"
    if current.pods_digest != request.pods_digest:
        return "the workers' image or settings changed"
    return why_overcommitted(current.shards, request.offered, headroom_percent=0) or _why_miscounted(request, current)


def _why_miscounted(request: PlanRequest, plan: ReplicaPlan) -> str | None:
    """A shard takes other amounts on a GPU than on a CPU, and a worker may not find the device that was planned on."""
    at_its_step = replace(request, step_tokens=plan.step_tokens)
    for shard, planned in zip(plan.shards, request.planned_shards(plan), strict=True):
        if shard.host_memory_bytes and at_its_step.memory_of(planned) != shard.memory_bytes:
            return f"the worker on {shard.node} computes on {'its GPU' if planned.device.pool.is_gpu else 'the CPU'}"
    return None


def _lowers_precision(current: ReplicaPlan, layout: Layout) -> bool:
    lowered_now, lowered_then = _lowered_now_and_then(current, layout)
    return bool(layout.precision_loss) and lowered_then > lowered_now


def _why_better(request: PlanRequest, current: ReplicaPlan, task: SplitTask, layout: Layout) -> str | None:
    """Returns why `layout` is closer to the spec than a plan that still works, if it is."""
    shards = current.shards
    lowered_now, lowered_then = _lowered_now_and_then(current, layout)
    if lowered_then < lowered_now and any(shard.weights is not request.spec.quantization.preferred for shard in shards):
        return "there is room for a better precision"
    if lacks_headroom := why_overcommitted(shards, request.offered, request.limits.headroom_percent):
        return lacks_headroom
    if len(shards) < len(layout.shards) <= (request.shard_count or 0):
        return "there is room for more of the shards asked for"
    smallest_group_now = min(map(len, current.groups))
    smallest_group_then = min(Counter(shard.start for shard in layout.shards).values())
    if smallest_group_now < request.group_size <= smallest_group_then:
        return "there is room for whole groups"
    cpu_nodes = [shard.node for shard in shards if shard.resource == CPU]
    some_share_a_node = len(set(cpu_nodes)) < len(cpu_nodes)
    if some_share_a_node and len({device.node for device in layout.devices}) > len({shard.node for shard in shards}):
        return "shards that share a node can spread out"
    return None


def _why_faster(request: PlanRequest, current: ReplicaPlan, task: SplitTask, layout: Layout) -> str | None:
    """Returns what `layout` gains in speed, if the strategy seeks that and the gain is worth a move."""
    if request.spec.placement.strategy is not Strategy.FASTEST:
        return None
    token_seconds = group_planner(request, task).token_seconds
    seconds_now = token_seconds(request.planned_shards(current))
    seconds_then = token_seconds(layout.shards)
    if seconds_then < seconds_now * (1 - WORTH_MOVING):
        return f"a token should take {seconds_then * 1000:.1f} ms in place of {seconds_now * 1000:.1f} ms"
    return None


def _can_switch_without_failing_requests(request: PlanRequest, current: ReplicaPlan, new: ReplicaPlan) -> bool:
    """Either the current plan serves meanwhile, or the download leaves half of the hold for starting and loading."""
    if overlap(current, new, request):
        return True
    download_seconds = bytes_to_fetch(current, new, request) / _SLOW_LINE_BYTES_PER_SECOND
    return download_seconds < request.spec.fault_tolerance.hold_seconds / 2


def _lowered_now_and_then(current: ReplicaPlan, layout: Layout) -> tuple[tuple[int, int], tuple[int, int]]:
    """Returns how many shards are at Int4 and at Int8, in the current plan and in the layout."""
    now = Counter(shard.weights for shard in current.shards)
    then = Counter(shard.precision for shard in layout.shards)
    return (now[Precision.INT4], now[Precision.INT8]), (then[Precision.INT4], then[Precision.INT8])


def _new_plan(request: PlanRequest, task: SplitTask, layout: Layout, reason: str) -> ReplicaPlan:
    step_tokens, layout = _largest_step(request, task, layout)
    shards = _shards(replace(request, step_tokens=step_tokens), layout)
    return ReplicaPlan(
        epoch=request.current.epoch + 1 if request.current else 1,
        reason=reason,
        model=request.model,
        max_seq_len=request.max_seq_len,
        cache_tokens=request.cache_tokens,
        slots=request.slots,
        step_tokens=step_tokens,
        spec_digest=request.spec_digest,
        pods_digest=request.pods_digest,
        pipelines=[Pipeline(shards=shards)],
        excluded=left_out(request, shards),
    )


def _largest_step(request: PlanRequest, task: SplitTask, layout: Layout) -> tuple[int, Layout]:
    """Returns the largest step size that fits in the memory which the layout leaves, with the layout for it.

    A boundary between shards may move for a larger step, if that costs next to nothing.
    """
    if not any(device.pool.is_gpu for device in layout.devices):
        return CPU_STEP_TOKENS, layout
    headroom = request.limits.headroom_percent
    token_seconds = group_planner(request, task).token_seconds

    def is_as_good(shifted: Layout) -> bool:
        return (
            sorted(shard.precision for shard in shifted.shards) == sorted(shard.precision for shard in layout.shards)
            and shifted.precision_loss <= layout.precision_loss
            and token_seconds(shifted.shards) <= token_seconds(layout.shards) * (1 + _WORTH_A_LARGER_STEP)
            and (not task.running or task.bytes_to_load(shifted) <= task.bytes_to_load(layout))
        )

    count = len(layout.shards)
    for tokens in gpu_step_sizes(request.profile):
        larger = replace(request, step_tokens=tokens)
        if all(larger.memory_of(shard) <= after_headroom(shard.device.budget, headroom) for shard in layout.shards):
            return tokens, layout
        on_same_devices = replace(
            task, limits=larger.limits, devices=layout.devices, shard_count=count, pinned=frozenset(range(count))
        )
        shifted = best_layout(larger, on_same_devices)
        if shifted and is_as_good(shifted):
            return tokens, shifted
    return CPU_STEP_TOKENS, layout  # a CPU shard among the GPUs has no memory for more


def _shards(request: PlanRequest, layout: Layout) -> list[Shard]:
    names = [shard.name for shard in request.spec.shards] or [None] * len(layout.shards)
    return [_shard(request, name, planned) for name, planned in zip(names, layout.shards, strict=True)]


def _shard(request: PlanRequest, name: str | None, planned: PlannedShard) -> Shard:
    device = planned.device
    # All that its pod is made from is in the worker's name, so a pod is never changed, only replaced.
    fingerprint = digest([device.node, device.pool.resource, request.pods_digest])[:5]
    return Shard(
        name=name or device.name,
        worker=f"{device.name}-{fingerprint}",
        node=device.node,
        resource=device.pool.resource,
        layer_start=planned.start,
        layer_end=planned.end,
        rank=planned.rank,
        slice=planned.slice,
        weights=planned.precision,
        memory_bytes=request.memory_of(planned),
        host_memory_bytes=None if device.pool.resource == CPU else request.gpu_host_bytes,
        budget_bytes=device.budget,
    )
