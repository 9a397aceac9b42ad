"""The ways to split. Each says what to minimise and which orders to try; the search does the rest."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardwright.api.plan import CPU, Shard
from shardwright.api.spec import MAX_SHARDS, Precision, Strategy
from shardwright_operator.planner.cost.memory import RangeTable
from shardwright_operator.planner.cost.timing import Timing
from shardwright_operator.planner.inventory.devices import PlannedDevice
from shardwright_operator.planner.inventory.nodes import DevicePool
from shardwright_operator.planner.search import Hop, Layout, MemoryLimits, Search, cheapest

WORTH_MOVING = 0.15  # the share of a token's time that must be gained to move a whole model
BALANCE = 0.005  # the share that Fastest gives up for even shards, which overlap requests better
Ranges = Sequence[tuple[int, int]]


@dataclass(frozen=True)
class SplitTask:
    limits: MemoryLimits
    timing: Timing
    devices: Sequence[PlannedDevice]  # the first are preferred
    count: int | None = None
    pinned: frozenset[int] = frozenset()  # if any, shard i goes on devices[i], and these places are the user's
    held: Mapping[str, Shard] = field(default_factory=dict)  # what each device's worker has loaded

    def hop(self, a: PlannedDevice, b: PlannedDevice) -> float:
        return self.timing.hop(a.pool, b.pool)

    def seconds(self, layout: Layout) -> float:
        """For one token."""
        work = self.limits.footprint.work
        computing = sum(work[c.precision][c.start, c.end] / self.timing.speed(c.device.pool) for c in layout.cuts)
        return float(computing + sum(self.hop(*pair) for pair in pairwise(layout.devices)))

    def to_fetch(self, device: PlannedDevice, precision: Precision) -> RangeTable:
        """For each range, the bytes that the device lacks."""
        weights = self.limits.footprint.weights[precision]
        shard = self.held.get(device.name)
        if shard is None or shard.weights is not precision:
            return weights
        edges = np.arange(len(weights)).clip(shard.layer_start, shard.layer_end)
        lacking: RangeTable = weights - weights[edges[:, None], edges[None, :]] * (edges[:, None] < edges[None, :])
        return lacking

    def moved(self, layout: Layout) -> int:
        return sum(int(self.to_fetch(cut.device, cut.precision)[cut.start, cut.end]) for cut in layout.cuts)


def even_ranges(cuts: list[int], count: int) -> list[tuple[int, int]]:
    """As even as they can be with these cuts, of which there must be more than `count`."""
    edges = [0]
    for left in range(count, 0, -1):
        ideal = edges[-1] - (edges[-1] - cuts[-1]) // left
        choices = cuts[cuts.index(edges[-1]) + 1 : len(cuts) - left + 1]
        edges.append(min(choices, key=lambda cut: abs(cut - ideal)))
    return list(pairwise(edges))


def fixed(task: SplitTask, ranges: Ranges) -> Layout | None:
    """These ranges, on the preferred devices in turn, or else with the largest range on the largest device."""
    devices = list(task.devices[: len(ranges)])
    if len(devices) < len(ranges):
        return None
    allowed = np.full(task.limits.widths().shape, np.inf)
    allowed[tuple(zip(*ranges, strict=True))] = 0
    search = Search(task.limits, lambda device, precision: allowed)
    found = search.sequence(_shared_by_need(devices, ranges, task.limits.footprint.memory[task.limits.precisions[0]]))
    if found and not found.loss:
        return found
    movable = [index for index in range(len(ranges)) if index not in task.pinned]
    by_size = sorted((devices[index] for index in movable), key=lambda device: -device.budget)
    kinds = {device.pool.is_gpu: task.limits.on(device.pool) for device in devices}.values()
    for precision in task.limits.precisions:
        for sizes in kinds:  # the first range is among the largest on a CPU, but not on a GPU
            needs = sizes.memory[precision]
            matched = dict(zip(sorted(movable, key=lambda index: -needs[ranges[index]]), by_size, strict=True))
            order = [matched.get(index, device) for index, device in enumerate(devices)]
            shared = _shared_by_need(order, ranges, task.limits.footprint.memory[precision])
            found = cheapest(found, search.sequence(shared))
    return found


def _shared_by_need(devices: list[PlannedDevice], ranges: Ranges, needs: RangeTable) -> list[PlannedDevice]:
    """Shards that double up divide their node's memory equally, unless their sizes are known, as here."""
    budgets: Counter[DevicePool] = Counter()
    wanted: Counter[DevicePool] = Counter()
    for device, span in zip(devices, ranges, strict=True):
        budgets[device.pool] += device.budget
        wanted[device.pool] += int(needs[span])
    return [
        replace(device, budget=budgets[device.pool] * int(needs[span]) // wanted[device.pool])
        if device.pool.resource == CPU
        else device
        for device, span in zip(devices, ranges, strict=True)
    ]


def even(task: SplitTask) -> Layout | None:
    footprint = task.limits.footprint
    found = None
    for count in (
        [task.count] if task.count else range(1, min(len(task.devices), len(footprint.cuts) - 1, MAX_SHARDS) + 1)
    ):
        if task.limits.may_hold(task.devices[:count]):
            found = cheapest(found, fixed(task, even_ranges(footprint.cuts, count)))
        if found and not found.loss:
            break
    return found


def pack(task: SplitTask) -> Layout | None:
    devices = task.devices[: task.count or MAX_SHARDS]
    turn = {device: index / MAX_SHARDS for index, device in enumerate(devices)}
    shares = task.limits.widths() / task.limits.footprint.layer_count
    search = Search(task.limits, lambda device, precision: turn[device] * shares)
    found = search.subsequence(devices, task.count)
    if task.pinned or (found and not found.loss):
        return found
    # The embeddings and the head may only fit in another order.
    reordered = search.any_order([devices], task.count)
    return reordered if reordered and (not found or reordered.loss < found.loss) else found


def proportional(task: SplitTask) -> Layout | None:
    packed = pack(task)
    if packed is None:
        return None
    total = sum(device.budget for device in packed.devices)
    # The sum of layers squared over budget is least where layers are in proportion to budget.
    squares = (task.limits.widths() / task.limits.footprint.layer_count) ** 2
    return Search(task.limits, lambda device, precision: squares * (total / device.budget)).sequence(packed.devices)


def fastest(task: SplitTask) -> Layout | None:
    """The least time for a token. With layers already loaded, the bytes that would have to move count too."""
    footprint, speed = task.limits.footprint, task.timing.speed
    if not task.devices:
        return None
    shortest = footprint.work[task.limits.precisions[-1]][0, -1] / max(speed(device.pool) for device in task.devices)
    imbalance = BALANCE * shortest * (task.limits.widths() / footprint.layer_count) ** 2

    def seconds(device: PlannedDevice, precision: Precision) -> NDArray[np.float64]:
        table: NDArray[np.float64] = footprint.work[precision] / speed(device.pool) + imbalance
        return table

    def seconds_per_byte(device: PlannedDevice) -> float:
        return 1 / speed(device.pool) + task.hop(device, device) / device.budget

    rankings = [
        [device for device in task.devices if device.name in task.held],
        sorted(task.devices, key=lambda device: (seconds_per_byte(device), device.pool.place)),
        task.devices,
    ]

    def run(search: Search) -> Layout | None:
        return search.sequence(task.devices) if task.pinned else search.any_order(rankings, task.count)

    hop: Hop = task.hop
    best = run(Search(task.limits, seconds, hop))
    if best is None or not task.held or not task.moved(best):
        return best
    price = WORTH_MOVING * task.seconds(best) / footprint.weights[task.limits.precisions[0]][0, -1]
    near = run(Search(task.limits, lambda d, p: seconds(d, p) + price * task.to_fetch(d, p), hop))
    return near if near and near.loss <= best.loss else best


STRATEGIES: dict[Strategy, Callable[[SplitTask], Layout | None]] = {
    Strategy.FASTEST: fastest,
    Strategy.PACK: pack,
    Strategy.EVEN: even,
    Strategy.PROPORTIONAL: proportional,
}
