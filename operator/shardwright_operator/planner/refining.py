"""Choices among layouts that give up the same: which devices to leave to others, and what gets the spare memory."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from shardwright.api.caches import layout_digest
from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.api.spec import Mode, Strategy
from shardwright_operator.planner.cost.step_size import gpu_step_sizes
from shardwright_operator.planner.fitting import CONTEXT_UNIT, Fit, lay_out, most_that_works
from shardwright_operator.planner.layouts import balanced_for
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.strategies import WORTH_MOVING, fixed
from shardwright_operator.planner.terms import may_keep_experts_in_ram

# Shares of the time for an output token that may be given up.
_WORTH_A_FREE_CARD = 0.15
_WORTH_A_LARGER_STEP = 0.02
_WORTH_A_LARGER_STEP_WITH_EXPERTS = 0.05  # each step of a prefill copies the experts in RAM, whatever its size
_WORTH_A_LARGER_CACHE = 0.05
_CPU_CONVERSATIONS = 4
_CACHE_SIZES_PER_CONTEXT = 4


def on_best_devices(fit: Fit) -> Fit:
    """Returns the layout that is taken in the end."""
    if fit.request.spec.placement.strategy is Strategy.FASTEST:
        fit = _balanced(fit)
        if not fit.task.pinned:
            fit = _leaving_largest_free(_with_experts_in_ram_if_faster(fit))
    return as_before_loss(fit)


def _balanced(fit: Fit) -> Fit:
    """Balancing takes several searches, so it begins only once the terms are known. Every later layout has it too."""
    request = fit.request
    if request.mode is not Mode.PIPELINE or request.spec.ranges:
        return fit
    task = replace(fit.task, is_balanced=True)
    return Fit(request, task, balanced_for(request, task, fit.layout))


def as_before_loss(fit: Fit) -> Fit:
    """Goes back to an earlier layout of the same devices, for which the nodes have their layers and each other's."""
    request, task = fit.request, fit.task
    devices = {device.name: device for device in fit.layout.devices}
    if request.mode is not Mode.PIPELINE or task.pinned or devices.keys() <= task.running.keys():
        return fit
    key = layout_digest(request.model, request.spec_digest)
    earlier = next(
        (each for each in request.earlier_layouts if (each.digest, set(each.slots)) == (key, set(devices))), None
    )
    if earlier is None:
        return fit
    in_order = replace(task, devices=[devices[slot] for slot in earlier.slots], pinned=frozenset(range(len(devices))))
    layout = fixed(replace(in_order, limits=request.limits), list(pairwise([0, *earlier.layer_ends])))
    other = replace(fit, layout=layout) if layout else None
    # Speeds do not count here, since the lost node's is stale. A gain that noise cannot explain gets a later plan.
    if other is None or other.losses > fit.losses:
        return fit
    return fit if _layers_lacking(other) > _layers_lacking(fit) else other


def _layers_lacking(fit: Fit) -> int:
    cached = fit.request.cached
    return sum(
        len(set(range(each.start, each.end)) - cached.layers(each.device.node, each.precision))
        for each in fit.layout.shards
    )


def _with_experts_in_ram_if_faster(fit: Fit) -> Fit:
    """Even where all experts fit on GPUs, RAM may be nearer than another node."""
    request = fit.request
    is_on_one_node = len({device.node for device in fit.layout.devices}) == 1
    if fit.terms.experts_in_ram or is_on_one_node or not may_keep_experts_in_ram(request.spec, request.profile):
        return fit
    other = lay_out(request.on(replace(fit.terms, experts_in_ram=True)), fit.task)
    if (
        other is None
        or not other.losses.layers_with_experts_in_ram
        or other.losses.int8_layers > fit.losses.int8_layers
    ):
        return fit
    has_them_there = any(shard.experts_in_ram for shard in fit.task.running.values())
    margin = 0 if has_them_there else WORTH_MOVING
    return other if other.seconds < fit.seconds * (1 - margin) else fit


def _leaving_largest_free(fit: Fit) -> Fit:
    """Moves to ever smaller GPUs while that costs little, since a later model may need the large ones."""
    slowest = fit.seconds * (1 + _WORTH_A_FREE_CARD)
    task = fit.task
    bytes_read = task.limits.footprint.bytes_read[task.limits.lowest_precision][0, -1]
    while all(device.pool.is_gpu for device in fit.layout.devices):
        largest = max(device.budget for device in fit.layout.devices)
        smaller = [device for device in task.devices if device.pool.is_gpu and device.budget < largest]
        if not smaller or bytes_read / max(task.timing.speed(device.pool) for device in smaller) >= slowest:
            break
        other = lay_out(fit.request, replace(task, devices=smaller))
        if other is None or other.losses > fit.losses or other.seconds >= slowest or other.fetches_more_than(fit):
            break
        if sum(device.budget for device in other.layout.devices) > sum(each.budget for each in fit.layout.devices):
            break  # it would leave others less
        fit = replace(other, task=task)
    return fit


def with_largest_step(fit: Fit) -> Fit:
    """Returns the fit with the largest step size that its memory allows."""
    if any(device.pool.is_gpu for device in fit.layout.devices):
        has_experts_in_ram = bool(fit.losses.layers_with_experts_in_ram)
        tolerance = _WORTH_A_LARGER_STEP_WITH_EXPERTS if has_experts_in_ram else _WORTH_A_LARGER_STEP
        for tokens in gpu_step_sizes(fit.request.profile):
            if larger := _making_room(fit, fit.request.on(fit.terms, tokens), tolerance, has_experts_in_ram):
                return larger if fit.request.served_seq_len else _with_longest_context(larger)
    # With GPUs too, if a CPU shard among them has no memory for more.
    return replace(fit, request=fit.request.on(fit.terms, CPU_STEP_TOKENS))


def _with_longest_context(fit: Fit) -> Fit:
    """Experts go to RAM a whole layer at a time, which may leave more room than was asked for."""

    def attempt(tokens: int) -> Fit | None:
        trial = fit.request.on(fit.terms.with_context(tokens))
        return replace(fit, request=trial) if all(map(trial.holds, fit.layout.shards)) else None

    return most_that_works(fit.terms.max_seq_len, fit.request.best_terms.max_seq_len, CONTEXT_UNIT, attempt) or fit


def with_spare_cache(fit: Fit) -> Iterator[Fit]:
    """Yields the fit with the largest KV cache, and then with smaller ones that may load beside the current plan."""
    request, terms = fit.request, fit.terms
    context = terms.max_seq_len
    most = request.most_cache_tokens(context)
    on_cpus = [shard for shard in fit.layout.shards if not shard.device.pool.is_gpu]
    if on_cpus:
        most = min(most, _CPU_CONVERSATIONS * context)

    def attempt(tokens: int) -> Fit | None:
        trial = request.on(replace(terms, cache_tokens=tokens))
        if not on_cpus:
            return _making_room(fit, trial, _WORTH_A_LARGER_CACHE)
        if any(trial.memory_of(each) - request.memory_of(each) > request.cpu_allowance(each) for each in on_cpus):
            return None
        return replace(fit, request=trial) if all(map(trial.holds, fit.layout.shards)) else None

    unit = max(context // _CACHE_SIZES_PER_CONTEXT // CONTEXT_UNIT, 1) * CONTEXT_UNIT
    if largest := most_that_works(terms.cache_tokens, most, unit, attempt):
        yield largest
    current = request.current
    if current and current.max_seq_len == context and current.cache_tokens > terms.cache_tokens:
        as_before = request.on(replace(terms, cache_tokens=current.cache_tokens))
        if not request.spec.cache_tokens and all(map(as_before.holds, fit.layout.shards)):
            yield replace(fit, request=as_before)
    yield fit


def _making_room(fit: Fit, request: PlanRequest, tolerance: float, may_move_experts: bool = False) -> Fit | None:
    """Fits a request that takes more memory on the same devices. A boundary may move, if that costs next to nothing."""
    if all(map(request.holds, fit.layout.shards)):
        return replace(fit, request=request)
    shifted = fit.on_same_devices(request)
    if shifted is None or shifted.fetches_more_than(fit) or shifted.seconds > fit.seconds * (1 + tolerance):
        return None
    losses = shifted.losses
    if may_move_experts:
        losses = losses._replace(layers_with_experts_in_ram=0)
    return shifted if all(new <= old for new, old in zip(losses, fit.losses, strict=True)) else None
