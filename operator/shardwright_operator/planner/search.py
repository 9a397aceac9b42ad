"""The search for the cheapest way to lay a model's layers over devices, by dynamic programming.

A cost is one integer. From its high digits down: shards at Int4, layers at Int4, shards at Int8, layers at Int8, and
the strategy's objective. So no strategy trades precision for its objective. Where experts may go to host RAM, their
layers take the place of Int8, which has given way before. Where CPUs are avoided, their layers come first of all.

A boundary is a position between layers, from 0 to the number of layers. A shard's range is a pair of boundaries.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardwright.api.slices import Slice
from shardwright.api.spec import MAX_SHARDS, Precision
from shardwright_operator.planner.cost.limits import MemoryLimits
from shardwright_operator.planner.cost.memory import RangeTable
from shardwright_operator.planner.inventory.devices import PlannedDevice

EXACT_DEVICES = 8  # up to here, every choice and order is covered
INFEASIBLE = 2**61  # the cost of what does not fit. Two of these add up without overflow
_RESOLUTION = 1e7  # units of cost for each unit of an objective

# What a strategy minimises, for each range on a device. It is infinite where a range is not allowed.
Objective = Callable[[PlannedDevice, Precision], NDArray[np.float64] | float]
HopSeconds = Callable[[PlannedDevice, PlannedDevice], float]


@dataclass(frozen=True)
class PlannedShard:
    """A range of layers on a device, as the search places it."""

    device: PlannedDevice
    start: int
    end: int
    precision: Precision
    rank: int | None = None
    slice: Slice | None = None
    experts_in_ram: int = 0  # of so many of its first layers


@dataclass(frozen=True)
class Layout:
    """A candidate for a plan: shards in pipeline order that cover the model once, and their cost."""

    shards: tuple[PlannedShard, ...]
    precision_loss: int  # the high digits of the cost; 0 if the shards have given up nothing
    cost: int

    @property
    def devices(self) -> list[PlannedDevice]:
        return [shard.device for shard in self.shards]


def cheapest(*layouts: Layout | None) -> Layout | None:
    return min(filter(None, layouts), key=lambda layout: layout.cost, default=None)


class LayoutSearch:
    """A search for the layout of least cost under one objective."""

    def __init__(
        self,
        limits: MemoryLimits,
        objective: Objective,
        hop_seconds: HopSeconds = lambda a, b: 0.0,
        objective_counts_experts: bool = False,
        kind_of: Callable[[PlannedDevice], Hashable] = lambda device: device,
    ) -> None:
        """Devices of one kind must have the same limits and objective, so that their costs are worked out once."""
        self._kind_of = kind_of
        self._limits = limits
        self._objective = objective
        self._hop_seconds = hop_seconds
        self._objective_counts_experts = objective_counts_experts
        self._layers = limits.footprint.layer_count
        self._lengths = limits.range_lengths().clip(0)
        if limits.avoids_cpus:  # the digit for CPUs leaves no room to count shards
            self._lowered_units = self._lengths
            self._radix = self._layers + 1
        else:  # a lowered shard costs one unit for each layer, and for itself more than all layers together
            self._lowered_units = self._lengths + self._layers + 1
            self._radix = (MAX_SHARDS + 1) * (self._layers + 1)
        self._loss_unit = INFEASIBLE // (self._radix ** (3 if limits.avoids_cpus else 2) + 1)
        # With this cap, the objectives of all shards and hops together stay below one unit of lost precision.
        self._objective_cap = self._loss_unit // (2 * MAX_SHARDS + 1)
        self._costs_by_kind: dict[Hashable, RangeTable] = {}
        self._with_no_shards = np.full(self._layers + 1, INFEASIBLE, dtype=np.int64)  # the cost of each boundary
        self._with_no_shards[0] = 0

    def in_order(self, order: Sequence[PlannedDevice]) -> Layout | None:
        """Returns the best layout on exactly these devices, in this order."""
        reached = [self._with_no_shards]
        for device in order:
            reached.append(self._extend(reached[-1], device))
        total = int(reached[-1][-1])
        if total == INFEASIBLE or len(order) > MAX_SHARDS:
            return None
        shards = []
        end = self._layers
        for device, before in zip(reversed(order), reversed(reached[:-1]), strict=True):
            # Of equal boundaries take the latest, so that spare layers go to the earlier shards.
            start = _last_argmin(before + self._range_costs(device)[:, end])
            precision = next(each for each in self._limits.precisions if self._limits.fits(device, each)[start, end])
            in_ram = self._limits.experts_in_ram(device, precision)
            layers_in_ram = 0 if in_ram is None else int(in_ram[start, end])
            shards.append(PlannedShard(device, start, end, precision, experts_in_ram=layers_in_ram))
            end = start
        hop_costs = sum(self._hop_cost(*pair) for pair in pairwise(order))
        return Layout(tuple(reversed(shards)), total // self._loss_unit, total + hop_costs)

    def subsequence(self, order: Sequence[PlannedDevice], count: int | None) -> Layout | None:
        """Returns the best layout that keeps this order but may skip devices. With `count`, it has that many shards."""
        if not order:
            return None
        # best[index, shard, end]: that device holds that shard, which ends there. Without a count, `shard` stays 0.
        best = np.full((len(order), count or 1, self._layers + 1), INFEASIBLE, dtype=np.int64)
        hops_to = [
            np.array([self._hop_cost(earlier, device) for earlier in order[:index]], dtype=np.int64)
            for index, device in enumerate(order)
        ]
        shard_step = 1 if count else 0

        def arriving_at(index: int) -> RangeTable:
            """Returns the least cost of handing over to a device, by its shard's number and first layer."""
            reached = np.full(best.shape[1:], INFEASIBLE, dtype=np.int64)
            from_earlier = best[:index, : best.shape[1] - shard_step] + hops_to[index][:, None, None]
            reached[shard_step:] = from_earlier.min(axis=0, initial=INFEASIBLE)
            reached[0, 0] = 0
            return reached

        for index, device in enumerate(order):
            # A device can hold only those shards that leave enough devices before it and after it.
            possible = slice(max(0, count - len(order) + index), index + 1) if count else slice(None)
            best[index, possible] = self._extend(arriving_at(index)[possible], device)
        totals = best[:, -1, -1]
        if totals.min() == INFEASIBLE:
            return None

        # Walk back from the last shard to the first.
        index = int(totals.argmin())
        shard = best.shape[1] - 1
        end = self._layers
        chosen = []
        while True:
            chosen.append(order[index])
            end = int((arriving_at(index)[shard] + self._range_costs(order[index])[:, end]).argmin())
            if end == 0:
                return self.in_order(chosen[::-1])
            shard -= shard_step
            index = int((best[:index, shard, end] + hops_to[index]).argmin())

    def any_order(self, rankings: Sequence[Sequence[PlannedDevice]], count: int | None) -> Layout | None:
        """Returns the best layout on any of the devices, of which each ranking lists some, most promising first.

        It is exact for a few devices. For more, it searches the top of each ranking and then refines what it found.
        """
        devices = list(dict.fromkeys(device for ranking in rankings for device in ranking))
        if len(devices) <= EXACT_DEVICES:
            return self._exact(devices, count)
        most = count or MAX_SHARDS
        promising = list(dict.fromkeys(device for ranking in rankings for device in ranking[:most]))
        best = self.subsequence(sorted(promising, key=lambda device: device.pool.location), count)
        if best is None or best.precision_loss:  # memory is tight, so size matters more than the rankings
            largest = sorted(devices, key=lambda device: -device.budget)[:most]
            orders = (tuple(self._with_best_ends(largest, precision)) for precision in self._limits.precisions)
            best = cheapest(best, *(self.subsequence(order, count) for order in dict.fromkeys(orders)))
        if best is None or len(best.shards) <= EXACT_DEVICES:
            preferred = best.devices if best else largest
            few = list(dict.fromkeys([*preferred, *promising]))[:EXACT_DEVICES]
            best = cheapest(best, self._exact(few, count))
        return best

    def _exact(self, devices: list[PlannedDevice], count: int | None) -> Layout | None:
        """Covers every subset and order of the devices, in the manner of Held-Karp."""
        size = len(devices)
        hops = np.array([[self._hop_cost(a, b) for b in devices] for a in devices], dtype=np.int64)
        # best[used, last, end]: the devices in the bit set `used` hold the layers up to `end`, and `last` is the last.
        best = np.full((2**size, size, self._layers + 1), INFEASIBLE, dtype=np.int64)

        def arriving_at(index: int, used: int) -> RangeTable:
            """Returns the least cost of handing over from the devices in `used` to another, by its first layer."""
            if not used:
                return self._with_no_shards
            reached: RangeTable = (best[used] + hops[:, index, None]).min(axis=0, initial=INFEASIBLE)
            return reached

        for used in range(2**size):
            if used.bit_count() >= (count or size) or (used and best[used].min() == INFEASIBLE):
                continue
            for index in range(size):
                bit = 1 << index
                if not used & bit:
                    best[used | bit, index] = self._extend(arriving_at(index, used), devices[index])
        # Of equal layouts take the first devices, in their order.
        endings = [
            (int(best[used, last, -1]), used, -last)
            for used in range(2**size)
            if count in (None, used.bit_count())
            for last in range(size)
        ]
        total, used, negated_last = min(endings, default=(INFEASIBLE, 0, 0))
        if total == INFEASIBLE:
            return None

        # Walk back from the last shard to the first.
        index = -negated_last
        end = self._layers
        chosen = []
        while True:
            chosen.append(devices[index])
            used &= ~(1 << index)
            if not used:
                return self.in_order(chosen[::-1])
            end = int((arriving_at(index, used) + self._range_costs(devices[index])[:, end]).argmin())
            index = _last_argmin(best[used, :, end] + hops[:, index])

    def _with_best_ends(self, devices: list[PlannedDevice], precision: Precision) -> list[PlannedDevice]:
        """Puts first and last the devices that lose the fewest layers to the embedding and the LM head."""
        if len(devices) < 2:
            return devices
        lengths = self._limits.range_lengths()
        fitting = [np.where(self._limits.fits(device, precision), lengths, 0) for device in devices]
        # The most layers that each holds in each position. One that cannot take an end at all gets a penalty.
        in_middle = np.array([table[1:, :-1].max() for table in fitting])
        as_first = np.array([table[0].max() or -self._layers for table in fitting])
        as_last = np.array([table[:, -1].max() or -self._layers for table in fitting])
        layers_lost = (in_middle - as_first)[:, None] + (in_middle - as_last)[None, :]
        np.fill_diagonal(layers_lost, INFEASIBLE)
        first, last = divmod(int(layers_lost.argmin()), len(devices))
        between = [device for index, device in enumerate(devices) if index not in (first, last)]
        return [devices[first], *between, devices[last]]

    def _range_costs(self, device: PlannedDevice) -> RangeTable:
        """Returns what each range costs on a device, at the best precision that fits."""
        kind = self._kind_of(device)
        if kind not in self._costs_by_kind:
            costs = np.full_like(self._lengths, INFEASIBLE)
            for rank, precision in enumerate(self._limits.precisions):
                objective = self._objective(device, precision)
                cost = np.clip(objective * _RESOLUTION, 0, self._objective_cap).astype(np.int64)
                cost = cost + self._loss(device, precision, rank) * self._loss_unit
                is_possible = self._limits.fits(device, precision) & np.isfinite(objective)
                np.copyto(costs, cost, where=is_possible & (costs == INFEASIBLE))
            self._costs_by_kind[kind] = costs
        return self._costs_by_kind[kind]

    def _loss(self, device: PlannedDevice, precision: Precision, rank: int) -> RangeTable | int:
        """Returns the high digits of each range's cost. `rank` counts the better precisions that are allowed."""
        limits = self._limits
        loss: RangeTable | int = 0
        if rank and precision is Precision.INT4:
            loss = self._lowered_units * self._radix
        elif rank and not limits.precisions_with_experts_in_ram:
            loss = self._lowered_units
        if not self._objective_counts_experts and (in_ram := limits.experts_in_ram(device, precision)) is not None:
            loss = loss + in_ram
        if limits.avoids_cpus and not device.pool.is_gpu:
            loss = loss + self._lengths * self._radix**2
        return loss

    def _hop_cost(self, a: PlannedDevice, b: PlannedDevice) -> int:
        return min(int(self._hop_seconds(a, b) * _RESOLUTION), self._objective_cap)

    def _extend(self, reached: RangeTable, device: PlannedDevice) -> RangeTable:
        """From the cost of reaching each boundary, computes that of reaching each with one more shard on `device`."""
        extended: RangeTable = np.minimum((reached[..., :, None] + self._range_costs(device)).min(axis=-2), INFEASIBLE)
        return extended


def _last_argmin(costs: NDArray[np.int64]) -> int:
    return len(costs) - 1 - int(costs[::-1].argmin())
