"""From a request to a plan: the current one while it is good enough, else a new epoch with its reason."""

from collections import Counter, defaultdict
from dataclasses import replace

from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.api.plan import CPU, Exclusion, Pipeline, ReplicaPlan, Shard
from shardwright.api.spec import Mode, Precision, Strategy
from shardwright.errors import NoFitError
from shardwright.quantity import format_bytes
from shardwright.records import digest
from shardwright_operator.planner.cost.step_size import gpu_steps
from shardwright_operator.planner.explain import shortfall
from shardwright_operator.planner.inventory.devices import PlannedDevice, usable
from shardwright_operator.planner.inventory.nodes import Inventory
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import Layout
from shardwright_operator.planner.strategies import WORTH_MOVING, SplitTask

_WORTH_A_LARGER_STEP = 0.02  # the share of a token's time that moving a cut for it may cost


def make_plan(request: PlanRequest) -> ReplicaPlan:
    """Raises SpecError or NoFitError."""
    request.check_against_model()
    current = request.current
    broken = _why_broken(request)
    if current and not broken and not request.settled:
        return current
    try:
        task = request.task()
        layout = request.layout(task)
        if layout is None and broken:
            raise NoFitError(shortfall.explain(request, task))
    except NoFitError:
        if broken:
            raise
        layout = None
    reason = broken or (_why_better(request, task, layout) if layout else None)
    if current and not (layout and reason):
        return current.model_copy(update={"excluded": left_out(request, current.shards)})
    assert layout is not None
    step_tokens, layout = _largest_step(request, task, layout)
    shards = _shards(replace(request, step_tokens=step_tokens), layout)
    return ReplicaPlan(
        epoch=current.epoch + 1 if current else 1,
        reason=reason or "",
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
    """The step takes the memory that the layout leaves. A cut may move for it, if that costs next to nothing."""
    if not any(device.pool.is_gpu for device in layout.devices):
        return CPU_STEP_TOKENS, layout
    headroom, seconds = request.limits.headroom_percent, request.grouping(task).seconds
    for tokens in gpu_steps(request.profile):
        larger = replace(request, step_tokens=tokens)
        if all(larger.memory_of(cut) <= usable(cut.device.budget, headroom) for cut in layout.cuts):
            return tokens, layout
        count = len(layout.cuts)
        in_place = replace(
            task, limits=larger.limits, devices=layout.devices, count=count, pinned=frozenset(range(count))
        )
        recut = larger.layout(in_place)
        if (
            recut
            and sorted(cut.precision for cut in recut.cuts) == sorted(cut.precision for cut in layout.cuts)
            and recut.loss <= layout.loss
            and seconds(recut.cuts) <= seconds(layout.cuts) * (1 + _WORTH_A_LARGER_STEP)
            and (not task.held or task.moved(recut) <= task.moved(layout))
        ):
            return tokens, recut
    return CPU_STEP_TOKENS, layout  # a CPU shard among the GPUs has no room for more


def left_out(request: PlanRequest, shards: list[Shard]) -> list[Exclusion]:
    """Every node without a shard, and why. With no shards, only the nodes that cannot take one."""
    spec = request.spec
    if any(shard.node for shard in spec.shards):
        unneeded = "not named in spec.shards"
    elif request.shard_count:
        unneeded = f"not needed: the {request.shard_count} shards asked for are better placed elsewhere"
    elif spec.placement.strategy is Strategy.FASTEST:
        unneeded = "not needed: the model fits without it, and would not be notably faster with it"
    else:
        unneeded = "not needed: the model fits without it"
    least = "one layer" if request.mode is Mode.PIPELINE else "the thinnest slice"
    reasons = {item.node: item.reason for item in request.offered.excluded}
    for pool in sorted((pool for pool in request.offered.pools if not pool.spare), key=lambda pool: pool.budget):
        reasons[pool.node] = unneeded if shards else ""
        if request.is_too_small(pool):
            reasons[pool.node] = (
                f"too small: it offers {format_bytes(pool.budget)}, and {least} takes "
                f"{format_bytes(request.smallest_shard(pool.is_gpu))} before headroom"
            )
    used = {shard.node for shard in shards}
    return [Exclusion(node=node, reason=why) for node, why in sorted(reasons.items()) if why and node not in used]


def overlap(old: ReplicaPlan, new: ReplicaPlan, request: PlanRequest) -> ReplicaPlan | None:
    """`old` as a previous plan, if there is room to load `new` while it still serves."""
    shards = []
    for shard in old.shards:
        shared, heir = 0, new.shard(shard.worker)
        pool = request.inventory.pool(shard.node, shard.resource)
        gpu = pool is not None and pool.is_gpu
        if heir and gpu:
            shared = request.limits.gpu_footprint.runtime
        if heir and (old.model, shard.weights, shard.slice) == (new.model, heir.weights, heir.slice):
            start, end = max(shard.layer_start, heir.layer_start), min(shard.layer_end, heir.layer_end)
            # Each epoch of a group has a cache of its own, since its rank 0 lends the pages.
            if (_room(old), shard.layers) == (_room(new), heir.layers) and not shard.slice:
                shared = shard.memory_bytes
            elif start < end:
                shared += int(request.footprint_of(shard.slice, gpu).weights[shard.weights][start, end])
        shards.append(shard.model_copy(update={"shared_bytes": min(shared, shard.memory_bytes)}))
    pools = {(shard.node, shard.resource) for shard in new.shards}
    in_the_way = [shard for shard in shards if (shard.node, shard.resource) in pools]
    if _overdrawn([*in_the_way, *new.shards], request.offered, request.limits.headroom_percent):
        return None
    return old.with_shards(shards).model_copy(update={"excluded": []})


def _room(plan: ReplicaPlan) -> tuple[int, int, int | None, int]:
    return plan.cache_tokens, plan.max_seq_len, plan.slots, plan.step_tokens


def _overdrawn(shards: list[Shard], inventory: Inventory, headroom_percent: int) -> str | None:
    """Why these shards cannot all be loaded at once, if they cannot."""
    workers: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for shard in shards:
        workers[shard.node, shard.resource][shard.worker] += shard.memory_bytes - (shard.shared_bytes or 0)
    for (node, resource), needs in workers.items():
        pool = inventory.pool(node, resource)
        if pool is None:
            return f"{node} is left out: {inventory.why_not(node) or f'it or its {resource} is gone'}"
        if len(needs) > pool.max_workers:
            return f"{node} has room for only {pool.max_workers} workers"
        need, room = needs.total() if resource == CPU else max(needs.values()), usable(pool.budget, headroom_percent)
        if need > room:
            return f"{node} now offers {format_bytes(room)}, and its layers take {format_bytes(need)}"
    return None


def _why_broken(request: PlanRequest) -> str | None:
    current = request.current
    if current is None:
        return "the first plan"
    if current.model != request.model:
        return "the model changed"
    if current.spec_digest != request.spec_digest:
        return "the spec changed"
    if current.pods_digest != request.pods_digest:
        return "the workers' image or settings changed"
    return _overdrawn(current.shards, request.offered, 0) or _miscounted(request, current)


def _miscounted(request: PlanRequest, plan: ReplicaPlan) -> str | None:
    """A shard takes other amounts on a GPU than on a CPU, and a worker may not find the device that was planned on."""
    counted = replace(request, step_tokens=plan.step_tokens)
    for shard, cut in zip(plan.shards, request.cuts_of(plan), strict=True):
        if shard.host_memory_bytes and counted.memory_of(cut) != shard.memory_bytes:
            return f"the worker on {shard.node} computes on {'its GPU' if cut.device.pool.is_gpu else 'the CPU'}"
    return None


def _lowered(precisions: list[Precision]) -> tuple[int, int]:
    return precisions.count(Precision.INT4), precisions.count(Precision.INT8)


def _why_better(request: PlanRequest, task: SplitTask, layout: Layout) -> str | None:
    assert request.current is not None
    shards = request.current.shards
    was, would_be = _lowered([shard.weights for shard in shards]), _lowered([cut.precision for cut in layout.cuts])
    if layout.loss and would_be > was:
        return None
    if would_be < was and any(shard.weights is not request.spec.quantization.preferred for shard in shards):
        return "there is room for a better precision"
    if tight := _overdrawn(shards, request.offered, request.limits.headroom_percent):
        return tight
    if len(shards) < len(layout.cuts) <= (request.shard_count or 0):
        return "there is room for more of the shards asked for"
    if (
        min(map(len, request.current.groups))
        < request.group_size
        <= min(Counter(c.start for c in layout.cuts).values())
    ):
        return "there is room for whole groups"
    doubled = [(shard.node, shard.resource) for shard in shards if shard.resource == CPU]
    if len(set(doubled)) < len(doubled) and len({d.node for d in layout.devices}) > len({s.node for s in shards}):
        return "shards that share a node can spread out"
    if request.spec.placement.strategy is not Strategy.FASTEST:
        return None
    now, then = map(request.grouping(task).seconds, (request.cuts_of(request.current), layout.cuts))
    if then < now * (1 - WORTH_MOVING):
        return f"a token should take {then * 1000:.1f} ms in place of {now * 1000:.1f} ms"
    return None


def _fingerprint(request: PlanRequest, device: PlannedDevice) -> str:
    return digest([device.node, device.pool.resource, request.pods_digest])[:5]


def _shards(request: PlanRequest, layout: Layout) -> list[Shard]:
    names = [shard.name for shard in request.spec.shards] or [None] * len(layout.cuts)
    return [
        Shard(
            name=name or cut.device.name,
            # All that its pod is made from is in the name, so a pod is never changed, only replaced.
            worker=f"{cut.device.name}-{_fingerprint(request, cut.device)}",
            node=cut.device.node,
            resource=cut.device.pool.resource,
            layer_start=cut.start,
            layer_end=cut.end,
            rank=cut.rank,
            slice=cut.slice,
            weights=cut.precision,
            memory_bytes=request.memory_of(cut),
            host_memory_bytes=None if cut.device.pool.resource == CPU else request.gpu_host_bytes,
            budget_bytes=cut.device.budget,
        )
        for name, cut in zip(names, layout.cuts, strict=True)
    ]
