"""Whether the current plan has to change, and whether a change that it does not need is worth making."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import pairwise

from shardwright.api.plan import CPU, ReplicaPlan
from shardwright.api.spec import Strategy
from shardwright.quantity import counted
from shardwright_operator.planner.cost.speculation import Speculation
from shardwright_operator.planner.cost.timing import SLOW_LINE_BYTES_PER_SECOND, Timing
from shardwright_operator.planner.fitting import Fit, Losses
from shardwright_operator.planner.layouts import group_planner
from shardwright_operator.planner.overlap import bytes_to_fetch, overlap, why_overcommitted
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import PlannedShard
from shardwright_operator.planner.strategies import WORTH_MOVING
from shardwright_operator.planner.tensor_parallel.grouping import groups_of
from shardwright_operator.planner.terms import AMPLE_CONTEXT, SHORT_CONTEXT

_NOTABLY_LONGER = 1.25
_REPAY_SECONDS = 3600  # of work, within which a faster plan must win back the time that the change costs


def why_invalid(request: PlanRequest) -> str | None:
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
    if current.mtp and not request.spec.speculation:  # the layer costs time in every step, even with no drafts
        return "speculative decoding was turned off"
    needed = current.without_kv_stores().shards
    return why_overcommitted(needed, request.offered, headroom_percent=0) or _why_miscounted(request, current)


def _why_miscounted(request: PlanRequest, plan: ReplicaPlan) -> str | None:
    """A shard takes other amounts on a GPU than on a CPU, and a worker may not find the device that was planned on."""
    as_planned = request.on_terms_of(plan)
    for shard, planned in zip(plan.shards, request.planned_shards(plan), strict=True):
        if shard.host_memory_bytes and as_planned.memory_of(planned) != shard.memory_bytes:
            return f"the worker on {shard.node} computes on {'its GPU' if planned.device.pool.is_gpu else 'the CPU'}"
        if planned.device.pool.shares_host_memory and not shard.host_request_bytes:
            return f"the GPU of {shard.node} shares the node's memory"
    return None


def gives_up_more(current: ReplicaPlan, fit: Fit) -> bool:
    """Tells whether the fit has a shorter context or, on the whole, a lower precision than a plan that still works."""
    now, then = _losses_now(current, fit), fit.losses
    if fit.terms.max_seq_len < current.max_seq_len:
        return True
    is_lowered = any(shard.precision is not fit.request.spec.quantization.preferred for shard in fit.layout.shards)
    has_more_lowered = is_lowered and (then.int4_shards, then.int8_shards) > (now.int4_shards, now.int8_shards)
    has_lower_cache = fit.terms.cache_precision.rank > current.cache_precision.rank
    return (has_more_lowered or has_lower_cache) and _rank(fit) >= _rank_now(current, fit)


def why_better(current: ReplicaPlan, fit: Fit) -> str | None:
    """Returns why the fit is closer to the spec than a plan that still works, if it is."""
    request, layout, shards = fit.request, fit.layout, current.shards
    if _rank(fit) < _rank_now(current, fit) and (reason := _what_comes_back(current, fit)):
        return reason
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


def with_returned_nodes(current: ReplicaPlan, plan: ReplicaPlan, request: PlanRequest) -> ReplicaPlan:
    """Puts the first cause before the plan's reason, if that is the return of nodes which earlier plans had."""
    earlier = {slot for layout in request.earlier_layouts for slot in layout.slots}
    nodes = sorted({shard.node for shard in plan.shards if shard.slot in earlier} - {s.node for s in current.shards})
    if not nodes:
        return plan
    returned = f"{', '.join(nodes)} {'is' if len(nodes) == 1 else 'are'} back"
    return plan.model_copy(update={"reason": f"{returned}, and {plan.reason}"})


def why_cramped(current: ReplicaPlan, fit: Fit) -> str | None:
    """Returns why the current plan lacks its headroom. It still runs, so that is not worth a layer on a CPU."""
    if fit.losses.cpu_layers > _losses_now(current, fit).cpu_layers:
        return None
    needed = current.without_kv_stores().shards
    return why_overcommitted(needed, fit.request.offered, fit.request.limits.headroom_percent)


def replaces_pods(current: ReplicaPlan, new: ReplicaPlan) -> bool:
    workers = {shard.slot: shard.worker for shard in current.shards}
    return any(workers.get(shard.slot, shard.worker) != shard.worker for shard in new.shards)


def brings_experts_back(current: ReplicaPlan, fit: Fit) -> bool:
    """Tells whether at least half of the experts in RAM return to GPUs, as they do when a lost node is back."""
    in_ram = _losses_now(current, fit).layers_with_experts_in_ram
    return in_ram > 0 and fit.losses.layers_with_experts_in_ram <= in_ram // 2


def why_roomier(current: ReplicaPlan, fit: Fit) -> str | None:
    """Returns what the KV cache would gain. That is welcome, but not worth a failed request."""
    slows_prompts = fit.losses.layers_with_experts_in_ram and (fit.request.step_tokens or 0) < current.step_tokens
    if slows_prompts or _rank(fit) >= _rank_now(current, fit):
        return None
    if fit.terms.cache_precision.rank < current.cache_precision.rank:
        return "there is room for a Full KV cache"
    longer = min(current.max_seq_len * _NOTABLY_LONGER, fit.request.best_terms.max_seq_len)
    return _room_for_context(fit) if current.max_seq_len < longer <= fit.terms.max_seq_len else None


def why_speculating(current: ReplicaPlan, fit: Fit) -> str | None:
    """Returns what speculative decoding would gain, if the fit is otherwise about as good as the current plan."""
    speculation = fit.request.speculation
    if speculation.rank <= Speculation.of(current).rank:
        return None
    # A draft that the spec names may cost what is less grave than the weights' precision.
    is_worse = fit.losses > _losses_now(current, fit) if speculation.draft else _rank(fit) > _rank_now(current, fit)
    if is_worse or fit.seconds > _seconds_now(current, fit) * (1 + WORTH_MOVING):
        return None
    return "the draft model can run" if speculation.draft else "there is room for speculative decoding"


def why_faster(current: ReplicaPlan, fit: Fit) -> str | None:
    """Returns what the fit gains in speed, if the strategy seeks that and noise cannot explain the gain."""
    if fit.request.spec.placement.strategy is not Strategy.FASTEST:
        return None
    # Speculative decoding is worth more than these times show.
    if fit.request.spec.speculation and fit.request.speculation.rank < Speculation.of(current).rank:
        return None
    now = fit.request.planned_shards(current)
    before, after = group_planner(fit.request, fit.task).times(now), fit.times
    worthwhile = before.total * WORTH_MOVING
    if before.total - after.total <= worthwhile or _least_gain(now, fit) <= worthwhile:
        return None
    if after.decode < before.decode * (1 - WORTH_MOVING):
        return f"a token should take {after.decode * 1000:.1f} ms in place of {before.decode * 1000:.1f} ms"
    if before.weighted.prefill - after.weighted.prefill >= before.weighted.under_load - after.weighted.under_load:
        return f"prefill should reach {1 / after.prefill:.0f} tokens/s in place of {1 / before.prefill:.0f}"
    streams = fit.task.workload.streams
    speeds = f"{streams / after.under_load:.0f} tokens/s in place of {streams / before.under_load:.0f}"
    return f"{counted(streams, 'request')} at once should get {speeds}"


def repays_itself(current: ReplicaPlan, new: ReplicaPlan, fit: Fit) -> bool:
    """A change costs its download, and the prefill of a whole conversation, in case its pages cannot be moved."""
    request = fit.request
    download = sum(bytes_to_fetch(current, new, request).values()) / SLOW_LINE_BYTES_PER_SECOND
    prefill = current.max_seq_len * fit.times.prefill
    return download + prefill < _REPAY_SECONDS * (1 - fit.seconds / _seconds_now(current, fit))


def fails_no_request(current: ReplicaPlan, new: ReplicaPlan, request: PlanRequest) -> bool:
    """Either the current plan serves until the weights are there, or fetching them leaves half of the hold."""
    to_fetch = bytes_to_fetch(current, new, request)
    download_seconds = sum(to_fetch[node] for node in request.cached.unreliable) / SLOW_LINE_BYTES_PER_SECOND
    return download_seconds <= request.spec.fault_tolerance.hold_seconds / 2 or bool(overlap(current, new, request))


def serves_sooner(current: ReplicaPlan, new: ReplicaPlan, request: PlanRequest) -> bool:
    """Tells whether the nodes lack so much less of `new` that a load under way should be given up for it."""
    # Workers report their caches one by one. Until then a node seems to lack everything, though it may have it all.
    compared = new.shards if request.served_seq_len else [*new.shards, *current.shards]
    if not {shard.node for shard in compared} <= request.cached.nodes | request.cached.unreliable:
        return False
    lacking = bytes_to_fetch(None, current, request)
    # A node without a cache seems to lack what its worker still has in memory.
    lacking_now = sum(size for node, size in lacking.items() if node not in request.cached.unreliable)
    return bytes_to_fetch(None, new, request).total() < lacking_now / 2


def _what_comes_back(current: ReplicaPlan, fit: Fit) -> str | None:
    now, then = _losses_now(current, fit), fit.losses
    if then.cpu_layers <= now.cpu_layers // 2 and now.cpu_layers:
        return "there is room for more layers on GPUs"
    is_lowered = any(shard.weights is not fit.request.spec.quantization.preferred for shard in current.shards)
    if is_lowered and (then.int4_shards, then.int8_shards) < (now.int4_shards, now.int8_shards):
        return "there is room for a better precision"
    # Fastest weighs experts by their speed, like any other move.
    if fit.request.spec.placement.strategy is not Strategy.FASTEST and brings_experts_back(current, fit):
        return "there is room for more experts on GPUs"
    is_longer = current.max_seq_len * _NOTABLY_LONGER <= min(fit.terms.max_seq_len, AMPLE_CONTEXT)
    return _room_for_context(fit) if is_longer else None


def _room_for_context(fit: Fit) -> str:
    return f"there is room for a context of {fit.terms.max_seq_len} tokens"


def _losses_now(current: ReplicaPlan, fit: Fit) -> Losses:
    return Losses.of(fit.request.planned_shards(current), fit.terms.cpus)


def _seconds_now(current: ReplicaPlan, fit: Fit) -> float:
    return group_planner(fit.request, fit.task).times(fit.request.planned_shards(current)).total


def _rank(fit: Fit) -> tuple[int, ...]:
    return _in_order_of_gravity(fit.losses, fit.terms.max_seq_len, fit.terms.cache_precision.rank)


def _rank_now(current: ReplicaPlan, fit: Fit) -> tuple[int, ...]:
    return _in_order_of_gravity(_losses_now(current, fit), current.max_seq_len, current.cache_precision.rank)


def _in_order_of_gravity(losses: Losses, context: int, cache_rank: int) -> tuple[int, ...]:
    """Returns all that a plan has given up, in the reverse of the order in which things give way. Less is better."""
    short, ample = min(context, SHORT_CONTEXT), min(context, AMPLE_CONTEXT)
    return losses.cpu_layers, -short, *losses[1:3], -ample, *losses[3:], cache_rank, -context


def _least_gain(now: list[PlannedShard], fit: Fit) -> float:
    """Returns the seconds that a token gains, with each device and link at whichever extreme makes that the least."""
    request = fit.request
    timings = (Timing.at_extreme(request.inventory, request.measurements, fastest) for fastest in (False, True))
    slow, fast = (group_planner(request, replace(fit.task, timing=timing)) for timing in timings)
    before, after = (
        list(zip(_noise_sources(shards), slow.stages(shards), fast.stages(shards), strict=True))
        for shards in (now, fit.layout.shards)
    )

    def gain(at_slowest: set[Hashable]) -> float:
        seconds_now, seconds_then = (
            fit.task.workload.times([worst if source in at_slowest else best for source, worst, best in stages]).total
            for stages in (before, after)
        )
        return seconds_now - seconds_then

    # The busiest stage makes this no sum of parts. So each source is turned over in turn, from both ends.
    sources = list(dict.fromkeys(source for source, _, _ in before + after))
    gains = []
    for at_slowest in (set[Hashable](), set(sources)):
        for source in sources:
            at_slowest = min(at_slowest, at_slowest ^ {source}, key=gain)
        gains.append(gain(at_slowest))
    return min(gains)


def _noise_sources(shards: Sequence[PlannedShard]) -> list[Hashable]:
    """Returns, for each stage, the devices or the link whose measurements its times rest on."""
    groups = groups_of(shards)
    devices = [frozenset(shard.device.pool for shard in group) for group in groups]
    return [*devices, *(frozenset((a[0].device.node, b[0].device.node)) for a, b in pairwise(groups))]
