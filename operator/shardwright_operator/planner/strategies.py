"""The strategies of spec.placement. Each says what to minimise and which orders to try; the search does the rest."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardwright.api.plan import CPU, Shard
from shardwright.api.spec import MAX_SHARDS, Precision, Strategy
from shardwright_operator.planner.cost.limits import MemoryLimits
from shardwright_operator.planner.cost.memory import RangeTable
from shardwright_operator.planner.cost.timing import EXPERT_HANDOVER_SECONDS, Timing
from shardwright_operator.planner.cost.workload import Workload
from shardwright_operator.planner.inventory.cached_layers import CachedLayers, spans
from shardwright_operator.planner.inventory.devices import PlannedDevice
from shardwright_operator.planner.inventory.pools import DevicePool
from shardwright_operator.planner.search import Layout, LayoutSearch, Objective, PlannedShard, cheapest

WORTH_MOVING = 0.15  # the share of a token's time that must be gained to move a whole model
WORTH_BALANCING = 0.005  # the share that Fastest gives up for even shards, which overlap requests better
_FORCED_MOVING_FACTOR = 100  # after a fault, a byte to fetch weighs so much more
_LOADING_SHARE = 0.02  # what a byte from the node's disk costs, as a share of one that is fetched
_REQUANTIZING_SHARE = 0.5  # likewise, for one that is on the disk at its stored precision
LayerRanges = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class SplitTask:
    """A strategy's input: the candidate devices, what fits on them, how fast they are and what they run now."""

    limits: MemoryLimits
    timing: Timing
    workload: Workload
    devices: Sequence[PlannedDevice]  # the first are preferred
    shard_count: int | None = None  # if None, any number will do
    pinned: frozenset[int] = frozenset()  # if any, shard i goes on devices[i], and the user chose these positions
    running: Mapping[str, Shard] = field(default_factory=dict)  # what each device's worker has loaded, by device name
    cached: CachedLayers = field(default_factory=CachedLayers)
    is_forced: bool = False
    is_balanced: bool = False  # whether a layout for Fastest is then adapted to prefill and throughput

    @property
    def has_weights(self) -> bool:
        """Whether any device has a head start."""
        return bool(self.running or self.cached.nodes)

    def hop_seconds(self, a: PlannedDevice, b: PlannedDevice) -> float:
        return self.timing.hop_seconds(a.pool, b.pool) + self.sending_seconds(a, b)

    def sending_seconds(self, a: PlannedDevice, b: PlannedDevice) -> float:
        """Returns for how long one token's activations occupy a link."""
        return self.workload.link_bytes / self.timing.bandwidth(a.pool, b.pool)

    def decode_seconds(self, device: PlannedDevice, precision: Precision) -> NDArray[np.float64]:
        """Returns, for each range, the time of one decode step on the device."""
        sizes = self.limits.footprint
        table: NDArray[np.float64] = sizes.bytes_read[precision] / self.timing.speed(device.pool)
        if (in_ram := self.limits.experts_in_ram(device, precision)) is not None:
            read = of_first_layers(sizes.experts_read[precision], in_ram)
            table += read * self.host_seconds_per_byte(device) + in_ram * EXPERT_HANDOVER_SECONDS
        return table

    def seconds_per_moved_byte(self, token_seconds: float) -> float:
        """Returns what a byte to fetch adds to the cost of a layout that takes about this long for a token."""
        model_bytes = int(self.limits.footprint.weights[self.limits.precisions[0]][0, -1])
        factor = _FORCED_MOVING_FACTOR if self.is_forced and self.cached.nodes else 1
        return factor * WORTH_MOVING * token_seconds / model_bytes

    def token_seconds(self, layout: Layout) -> float:
        """Returns the time of one decode step through a pipeline without tensor parallelism."""
        bytes_read = self.limits.footprint.bytes_read
        computing = sum(
            bytes_read[shard.precision][shard.start, shard.end] / self.timing.speed(shard.device.pool)
            + self.host_seconds(shard)
            for shard in layout.shards
        )
        return float(computing + sum(self.hop_seconds(*pair) for pair in pairwise(layout.devices)))

    def host_seconds(self, shard: PlannedShard) -> float:
        """Returns how much longer a shard's decode step takes because of its experts in host RAM."""
        read = self.limits.footprint.experts_read[shard.precision][shard.start, shard.start + shard.experts_in_ram]
        return float(read * self.host_seconds_per_byte(shard.device) + shard.experts_in_ram * EXPERT_HANDOVER_SECONDS)

    def host_seconds_per_byte(self, device: PlannedDevice) -> float:
        return 1 / self.timing.host_speed(device.pool) - 1 / self.timing.speed(device.pool)

    def missing_bytes(self, device: PlannedDevice, precision: Precision) -> RangeTable:
        """Returns, for each range, the bytes of weights that the device lacks. Those on its node's disk count less."""
        weights = self.limits.footprint.weights[precision]
        shard = self.running.get(device.name)
        loaded = set(shard.layers) if shard and shard.weights is precision else set()
        if not self.cached.nodes:
            return _without(weights, loaded)
        ready = self.cached.layers(device.node, precision)
        stored = ready | self.cached.layers(device.node, Precision.FULL)
        missing: NDArray[np.float64] = (
            _LOADING_SHARE * _without(weights, loaded & ready)
            + (_REQUANTIZING_SHARE - _LOADING_SHARE) * _without(weights, ready)
            + (1 - _REQUANTIZING_SHARE) * _without(weights, stored)
        )
        return missing.astype(np.int64)

    def bytes_to_load(self, layout: Layout) -> int:
        return sum(
            int(self.missing_bytes(shard.device, shard.precision)[shard.start, shard.end]) for shard in layout.shards
        )


def of_first_layers(table: RangeTable, counts: RangeTable) -> RangeTable:
    """Returns, for each range, what a table of sums has for so many of its first layers."""
    before = table[0]
    part: RangeTable = before[np.arange(len(before))[:, None] + counts] - before[:, None]
    return part


def _without(weights: RangeTable, layers: Iterable[int]) -> RangeTable:
    """Returns each range's weights, less those of these layers."""
    rest = weights
    for start, end in spans(layers):
        clipped = np.arange(len(weights)).clip(start, end)
        starts, ends = clipped[:, None], clipped[None, :]  # of the part of each range that is in this span
        rest = np.maximum(rest - np.where(starts < ends, weights[starts, ends], 0), 0)
    return rest


def fastest(task: SplitTask) -> Layout | None:
    """Minimises the time for a token. With layers already loaded, the bytes that would have to move count too."""
    if not task.devices:
        return None
    limits, speed = task.limits, task.timing.speed
    bytes_read = limits.footprint.bytes_read
    least_seconds = bytes_read[limits.lowest_precision][0, -1] / max(speed(device.pool) for device in task.devices)
    imbalance_penalty = WORTH_BALANCING * least_seconds * limits.range_fractions() ** 2

    def seconds(device: PlannedDevice, precision: Precision) -> NDArray[np.float64]:
        table: NDArray[np.float64] = task.decode_seconds(device, precision) + imbalance_penalty
        return table

    def seconds_per_byte(device: PlannedDevice) -> float:
        return 1 / speed(device.pool) + task.hop_seconds(device, device) / device.budget

    rankings = [
        [device for device in task.devices if device.name in task.running],
        [device for device in task.devices if device.node in task.cached.nodes],
        sorted(task.devices, key=lambda device: (seconds_per_byte(device), device.pool.location)),
        task.devices,
    ]

    def kind_of(device: PlannedDevice) -> Hashable:
        if device.name in task.running or device.node in task.cached.nodes:
            return device.name
        return _size_of(device), speed(device.pool), task.timing.host_speed(device.pool)

    kinds = {device.name: kind_of(device) for device in task.devices}

    def minimise(objective: Objective) -> Layout | None:
        search = LayoutSearch(
            limits, objective, task.hop_seconds, objective_counts_experts=True, kind_of=lambda each: kinds[each.name]
        )
        return search.in_order(task.devices) if task.pinned else search.any_order(rankings, task.shard_count)

    best = minimise(seconds)
    if best is None or not task.has_weights or not task.bytes_to_load(best):
        return best
    penalty_per_byte = task.seconds_per_moved_byte(task.token_seconds(best))

    def seconds_with_moving(device: PlannedDevice, precision: Precision) -> NDArray[np.float64]:
        table = seconds(device, precision)
        table += penalty_per_byte * task.missing_bytes(device, precision)
        return table

    moving_less = minimise(seconds_with_moving)
    return moving_less if moving_less and moving_less.precision_loss <= best.precision_loss else best


def pack(task: SplitTask) -> Layout | None:
    """Fills the preferred devices one after another."""
    devices = task.devices[: task.shard_count or MAX_SHARDS]
    penalty = {device: index / MAX_SHARDS for index, device in enumerate(devices)}
    fractions = task.limits.range_fractions()
    search = LayoutSearch(task.limits, lambda device, precision: penalty[device] * fractions)
    if task.pinned:
        return search.in_order(devices)
    best = search.subsequence(devices, task.shard_count)
    if best and not best.precision_loss:
        return best
    # The embedding and the LM head may only fit in another order.
    reordered = search.any_order([devices], task.shard_count)
    if reordered and (best is None or reordered.precision_loss < best.precision_loss):
        return reordered
    return best


def proportional(task: SplitTask) -> Layout | None:
    """Takes the devices that Pack would, and gives each layers in proportion to its memory."""
    packed = pack(task)
    if packed is None:
        return None
    total = sum(device.budget for device in packed.devices)
    # The sum of layers squared over budget is least where layers are in proportion to budget.
    squares = task.limits.range_fractions() ** 2
    search = LayoutSearch(task.limits, lambda device, precision: squares * (total / device.budget), kind_of=_size_of)
    return search.in_order(packed.devices)


def even(task: SplitTask) -> Layout | None:
    """Gives each shard the same number of layers, on as few devices as keep the best precision."""
    boundaries = task.limits.footprint.boundaries
    most = min(len(task.devices), len(boundaries) - 1, MAX_SHARDS)
    counts = [task.shard_count] if task.shard_count else range(1, most + 1)
    best = None
    for count in counts:
        if task.limits.may_hold(task.devices[:count]):
            best = cheapest(best, fixed(task, even_ranges(boundaries, count)))
        if best and not best.precision_loss:
            break
    return best


def fixed(task: SplitTask, ranges: LayerRanges) -> Layout | None:
    """Puts these ranges on the preferred devices in order, or else the largest range on the largest device."""
    limits = task.limits
    devices = list(task.devices[: len(ranges)])
    if len(devices) < len(ranges):
        return None
    objective = allow_only(limits, ranges)
    search = LayoutSearch(limits, lambda device, precision: objective, kind_of=_size_of)
    best = search.in_order(_with_budgets_by_need(devices, ranges, limits.footprint.memory[limits.precisions[0]]))
    if best and not best.precision_loss:
        return best
    movable = [index for index in range(len(ranges)) if index not in task.pinned]
    largest_devices = sorted((devices[index] for index in movable), key=lambda device: -device.budget)
    # The first range is among the largest on a CPU, but not on a GPU, so each kind of device gives its own ranking.
    footprints = {device.pool.is_gpu: limits.footprint_on(device.pool) for device in devices}.values()
    for precision in limits.precisions:
        for footprint in footprints:
            needs = footprint.memory[precision]
            largest_ranges = sorted(movable, key=lambda index: -needs[ranges[index]])
            matched = dict(zip(largest_ranges, largest_devices, strict=True))
            order = [matched.get(index, device) for index, device in enumerate(devices)]
            order = _with_budgets_by_need(order, ranges, limits.footprint.memory[precision])
            best = cheapest(best, search.in_order(order))
    return best


def even_ranges(boundaries: list[int], count: int) -> list[tuple[int, int]]:
    """Returns ranges as even as they can be with these boundaries, of which there must be more than `count`."""
    chosen = [0]
    for ranges_left in range(count, 0, -1):
        start = chosen[-1]
        ideal_end = start + (boundaries[-1] - start + ranges_left - 1) // ranges_left
        choices = boundaries[boundaries.index(start) + 1 : len(boundaries) - ranges_left + 1]
        chosen.append(min(choices, key=lambda end: abs(end - ideal_end)))
    return list(pairwise(chosen))


def allow_only(limits: MemoryLimits, ranges: LayerRanges) -> NDArray[np.float64]:
    """Returns an objective's table that rules out all other ranges."""
    table = np.full(limits.footprint.allowed.shape, np.inf)
    for start, end in ranges:
        table[start, end] = 0
    return table


def _size_of(device: PlannedDevice) -> Hashable:
    """Returns all that decides what fits on a device."""
    return device.pool.is_gpu, device.budget, device.ram_budget, device.pool.shares_host_memory


def _with_budgets_by_need(devices: list[PlannedDevice], ranges: LayerRanges, needs: RangeTable) -> list[PlannedDevice]:
    """Shards on one node's CPU divide its memory equally, unless their sizes are known, as here."""
    budgets: Counter[DevicePool] = Counter()
    total_needs: Counter[DevicePool] = Counter()
    for device, span in zip(devices, ranges, strict=True):
        budgets[device.pool] += device.budget
        total_needs[device.pool] += int(needs[span])
    resized = []
    for device, span in zip(devices, ranges, strict=True):
        if device.pool.resource == CPU:
            device = replace(device, budget=budgets[device.pool] * int(needs[span]) // total_needs[device.pool])
        resized.append(device)
    return resized


STRATEGIES: dict[Strategy, Callable[[SplitTask], Layout | None]] = {
    Strategy.FASTEST: fastest,
    Strategy.PACK: pack,
    Strategy.EVEN: even,
    Strategy.PROPORTIONAL: proportional,
}
