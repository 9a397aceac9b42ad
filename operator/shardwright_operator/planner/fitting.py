"""Fitting a model to the inventory: how far each thing gives way, and what takes back the room that is left."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self, TypeVar

from shardwright.api.plan import CPU, ReplicaPlan
from shardwright.api.spec import MAX_SHARDS, Mode, Precision, Strategy
from shardwright.errors import NoFitError
from shardwright_operator.planner.cost.workload import PipelineTimes
from shardwright_operator.planner.inventory.devices import PlannedDevice, after_headroom
from shardwright_operator.planner.layouts import best_layout, group_planner, split_task
from shardwright_operator.planner.request import PlanRequest
from shardwright_operator.planner.search import Layout, PlannedShard
from shardwright_operator.planner.strategies import SplitTask
from shardwright_operator.planner.terms import (
    AMPLE_CONTEXT,
    SHORT_CONTEXT,
    CpuUse,
    Terms,
    giving_way,
    is_context_free,
    may_go_beside_gpus,
)

CONTEXT_UNIT = 1024
_LEAST_GPU_SHARE = 0.25  # of the model. GPUs that hold less speed it up too little to give anything up for
_DEVICES_TO_REORDER = 5  # a search of every order takes too long to repeat for more
T = TypeVar("T")


class Losses(NamedTuple):
    """What a layout's shards have given up, the gravest first. Less is better."""

    cpu_layers: int
    int4_shards: int
    int4_layers: int
    layers_with_experts_in_ram: int
    int8_shards: int
    int8_layers: int

    @classmethod
    def of(cls, shards: Iterable[PlannedShard], cpus: CpuUse) -> Self:
        shards = list(shards)
        on_cpus = [shard for shard in shards if not shard.device.pool.is_gpu and cpus is not CpuUse.ANY]
        int4, int8 = ([s for s in shards if s.precision is each] for each in (Precision.INT4, Precision.INT8))
        in_ram = sum(shard.experts_in_ram for shard in shards)
        return cls(_layers(on_cpus), len(int4), _layers(int4), in_ram, len(int8), _layers(int8))

    @classmethod
    def of_plan(cls, plan: ReplicaPlan, cpus: CpuUse) -> Self:
        """Counts the shards whose devices are gone too."""
        shards = plan.shards
        on_cpus = [len(shard.layers) for shard in shards if shard.resource == CPU and cpus is not CpuUse.ANY]
        int4, int8 = ([len(s.layers) for s in shards if s.weights is each] for each in (Precision.INT4, Precision.INT8))
        in_ram = sum(shard.experts_in_ram or 0 for shard in shards)
        return cls(sum(on_cpus), len(int4), sum(int4), in_ram, len(int8), sum(int8))


@dataclass(frozen=True)
class Fit:
    """A layout, with the request on whose terms it fits and the task that it was found for."""

    request: PlanRequest
    task: SplitTask
    layout: Layout

    @property
    def terms(self) -> Terms:
        return self.request.terms

    @property
    def losses(self) -> Losses:
        return Losses.of(self.layout.shards, self.terms.cpus)

    @property
    def times(self) -> PipelineTimes:
        return group_planner(self.request, self.task).times(self.layout.shards)

    @property
    def seconds(self) -> float:
        """The time for an output token, over the whole workload."""
        return self.times.total

    def fetches_more_than(self, other: "Fit") -> bool:
        task = other.task
        return task.has_weights and task.bytes_to_load(self.layout) > task.bytes_to_load(other.layout)

    def on_same_devices(self, request: PlanRequest) -> "Fit | None":
        """Lays the model on these devices in this order again, for a request on other terms."""
        count = len(self.layout.shards)
        pinned = replace(self.task, devices=self.layout.devices, shard_count=count, pinned=frozenset(range(count)))
        found = lay_out(request, pinned)
        return found and replace(found, task=replace(self.task, limits=request.limits))


def best_fit(request: PlanRequest) -> Fit | None:
    """Returns the best layout on the best terms that fit. A context that has been served gives way last of all."""
    for kept_context in dict.fromkeys([request.served_seq_len or 0, 0]):
        steps = steps_for(request, kept_context)
        for terms in steps:
            trial = request.on(terms)
            try:
                task = split_task(trial)
            except NoFitError:
                continue
            if terms == steps[0]:
                if found := lay_out(trial, task):
                    return found
            elif can_hold(trial, task) and (found := _take_back(trial, task, steps[0])):
                return found
    return None


def steps_for(request: PlanRequest, kept_context: int = 0) -> list[Terms]:
    """Returns the terms to try, in order. The RAM beside the GPUs is the last resort, after even a served context."""
    steps = _steps_on_devices(request, kept_context)
    if not kept_context and may_go_beside_gpus(request.spec) and any(pool.spare for pool in request.offered.pools):
        steps.append(replace(steps[-1], beside_gpus=True))
    return steps


def _steps_on_devices(request: PlanRequest, kept_context: int) -> list[Terms]:
    """CPU nodes come last, unless the model has to be mostly on them anyway."""
    spec, profile = request.spec, request.profile
    steps = giving_way(spec, profile, kept_context)
    pools = request.offered.pools
    if any(pool.is_gpu for pool in pools):
        limits = request.on((giving_way(spec, profile) if kept_context else steps)[-1]).limits
        sizes, lowest = limits.gpu_footprint, limits.lowest_precision
        needed = sizes.weights[lowest][0, -1] + sizes.cache_bytes
        if limits.precisions_with_experts_in_ram:
            needed -= sizes.experts[lowest][0, -1]
        usable = ((after_headroom(pool.budget, limits.headroom_percent), pool.units) for pool in pools if pool.is_gpu)
        if sum(max(size - sizes.overhead, 0) * units for size, units in usable) >= _LEAST_GPU_SHARE * needed:
            return steps
    steps = giving_way(spec, profile, kept_context, CpuUse.ANY)
    served = request.served_seq_len
    if served and is_context_free(spec) and _may_get_gpus_back(request):
        # A context that grew in the CPUs' memory would keep the model there.
        steps = [terms.with_context(min(terms.max_seq_len, served)) for terms in steps]
    return list(dict.fromkeys(steps))


def _may_get_gpus_back(request: PlanRequest) -> bool:
    shards = request.current.shards if request.current else []
    resources = {each.resource for each in shards} | {each.resource for each in request.measurements.speeds}
    return bool(resources - {CPU}) or any(pool.is_gpu for pool in request.offered.pools)


def lay_out(request: PlanRequest, task: SplitTask) -> Fit | None:
    task = replace(task, limits=request.limits)
    layout = best_layout(request, task)
    if layout is None and request.terms.cpus is CpuUse.FEWEST and not task.pinned:
        # GPUs come first, so a strategy that takes only the first few devices may not have reached a large CPU.
        layout = best_layout(request, replace(task, devices=_largest_first(task.devices)))
    return Fit(request, task, layout) if layout else None


def can_hold(request: PlanRequest, task: SplitTask) -> bool:
    """Tells whether any layout fits, which is much quicker than finding the best.

    It tries only the lowest precision, and Pack, which finds a layout whenever Fastest or Proportional would.
    """
    limits = request.limits
    limits = replace(limits, precisions=[limits.lowest_precision], avoids_cpus=False)
    devices = task.devices if task.pinned else _largest_first(task.devices)
    strategy = Strategy.EVEN if request.spec.placement.strategy is Strategy.EVEN else Strategy.PACK
    if request.mode is not Mode.PIPELINE:  # there the strategy also decides which slices are tried
        strategy = request.spec.placement.strategy
    return best_layout(request, replace(task, limits=limits, devices=devices, running={}), strategy) is not None


def most_that_works(least: int, most: int, unit: int, attempt: Callable[[int], T | None]) -> T | None:
    """Bisects for the largest number above `least` whose attempt succeeds: `most`, or a multiple of `unit`."""
    if most <= least:
        return None
    if best := attempt(most):
        return best
    works, fails = least // unit, -(-most // unit)
    tried = works + 1  # often there is no room at all, which one attempt shows
    while works < tried < fails:
        if result := attempt(tried * unit):
            best, works = result, tried
        else:
            fails = tried
        tried = (works + fails) // 2
    return best


def _take_back(request: PlanRequest, task: SplitTask, best: Terms) -> Fit | None:
    """Gives the room that these terms leave to what gave way before, the last to give way first.

    The search itself does that for the shards' losses. So each other step may grow only as far as the graver of those
    stay as they are.
    """
    terms = request.terms
    lowers_weights = len(request.limits.precisions) > 1
    cpu_digits = 1 if terms.cpus is CpuUse.FEWEST else 0
    int4_digits = 3 if lowers_weights and terms.lowest_weights is Precision.INT4 else cpu_digits
    all_digits = len(Losses._fields) if lowers_weights or terms.experts_in_ram or cpu_digits else 0
    room = _Room(request, task)

    def ceiling(tokens: int, is_in_place_of_something: object) -> int:
        """A served context is kept for good. So it must not grow into room that something graver may need back."""
        served = request.served_seq_len and max(request.served_seq_len, request.longest_seq_len)
        return min(tokens, best.max_seq_len, served if served and is_in_place_of_something else tokens)

    for tokens, digits in ((SHORT_CONTEXT, cpu_digits), (AMPLE_CONTEXT, int4_digits)):
        if not room.lengthen_context(ceiling(tokens, digits), digits):
            return room.best_fit()
    # The gaps between whole layers of experts come and go as memory grows, and the precision must not follow them.
    with_experts = terms.experts_in_ram and (fit := room.best_fit()) and fit.losses.layers_with_experts_in_ram
    if terms.cache_precision is not best.cache_precision and not with_experts:
        room.take(replace(room.terms, cache_precision=best.cache_precision), all_digits)
    has_lower_cache = room.terms.cache_precision is not best.cache_precision
    room.lengthen_context(ceiling(best.max_seq_len, all_digits or has_lower_cache), all_digits)
    return room.best_fit()


class _Room:
    """Terms that fit, as they are raised step by step. `digits` says how many of the Losses must not grow meanwhile."""

    def __init__(self, request: PlanRequest, task: SplitTask) -> None:
        self._request = request
        self._task = task
        self.terms = request.terms
        self._fit: Fit | None = None  # the last that was needed, which may be on earlier terms
        self._is_best = False  # whether it comes from a search of all devices on the present terms

    def best_fit(self) -> Fit | None:
        if not self._is_best:
            found = lay_out(self._request.on(self.terms), self._task)
            known = self._fit if self._fit and self._fit.terms == self.terms else None
            if known and (found is None or known.losses[:3] < found.losses[:3]):  # beyond 8 devices it is not exact
                found = known
            self._fit = found or lay_out(self._request, self._task)
            self._is_best = True
        return self._fit

    def take(self, terms: Terms, digits: int) -> None:
        self._accept(self._attempt(digits)(terms))

    def lengthen_context(self, most: int, digits: int) -> bool:
        """Returns whether the context reaches `most`."""
        terms = self.terms
        if terms.max_seq_len < most:
            attempt = self._attempt(digits)
            self._accept(
                most_that_works(terms.max_seq_len, most, CONTEXT_UNIT, lambda n: attempt(terms.with_context(n)))
            )
        return self.terms.max_seq_len >= most

    def _accept(self, result: Terms | Fit | None) -> None:
        if result:
            self._is_best = False
            self.terms, self._fit = (result.terms, result) if isinstance(result, Fit) else (result, None)

    def _attempt(self, digits: int) -> Callable[[Terms], Terms | Fit | None]:
        if not digits:
            return lambda terms: terms if can_hold(self._request.on(terms), self._task) else None
        before = self.best_fit()

        def attempt(terms: Terms) -> Fit | None:
            found = before and _lay_out_nearby(before, self._request.on(terms))
            return found if before and found and found.losses[:digits] <= before.losses[:digits] else None

        return attempt


def _lay_out_nearby(fit: Fit, request: PlanRequest) -> Fit | None:
    """Lays the model out again on other terms, on the same devices and, if those are few, on the largest others."""
    if fit.task.pinned or len(fit.layout.shards) > _DEVICES_TO_REORDER:
        return fit.on_same_devices(request)
    used = {device.name for device in fit.layout.devices}
    idle = _largest_first(device for device in fit.task.devices if device.name not in used)
    names = used | {device.name for device in idle[: _DEVICES_TO_REORDER - len(used)]}
    found = lay_out(request, replace(fit.task, devices=[each for each in fit.task.devices if each.name in names]))
    return found and replace(found, task=replace(fit.task, limits=request.limits))


def _largest_first(devices: Iterable[PlannedDevice]) -> list[PlannedDevice]:
    """Returns as many as a plan can use."""
    return sorted(devices, key=lambda device: -device.budget)[:MAX_SHARDS]


def _layers(shards: list[PlannedShard]) -> int:
    return sum(shard.end - shard.start for shard in shards)
