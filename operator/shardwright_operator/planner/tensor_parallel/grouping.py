"""Laying a model over tensor-parallel groups. To the search for cuts, a group is one device."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from shardwright.api.slices import Slice
from shardwright.api.spec import MAX_SHARDS, Precision, Strategy
from shardwright.model.profile import ModelProfile
from shardwright_operator.planner.cost.memory import Footprint
from shardwright_operator.planner.inventory.devices import PlannedDevice, usable
from shardwright_operator.planner.search import Cut, Layout, MemoryLimits, Search
from shardwright_operator.planner.strategies import BALANCE, WORTH_MOVING, SplitTask, even_ranges
from shardwright_operator.planner.tensor_parallel import shares
from shardwright_operator.planner.tensor_parallel.membership import DeviceGroup, formations, longest_trip

SUM_SECONDS = 60e-6  # what a sum takes beside the link's own delay
_BLENDS = (0.25, 0.5, 0.75)  # from slices that suit speed towards those that suit memory
Deal = tuple[Slice | None, ...]  # by rank; a group of one has no slice
Seconds = NDArray[np.float64]  # for each range


@dataclass(frozen=True)
class _Fitting(MemoryLimits):
    fitting: Callable[[PlannedDevice, Precision], NDArray[np.bool_]]

    def fits(self, device: PlannedDevice, precision: Precision) -> NDArray[np.bool_]:
        return self.fitting(device, precision)


@dataclass(frozen=True)
class Grouping:
    task: SplitTask
    profile: ModelProfile
    footprint_of: Callable[[Slice | None, bool], Footprint]  # of a slice, on a GPU or not
    strategy: Strategy

    def tensor(self) -> Layout | None:
        """One group. With no count: of the fastest size, or else the smallest that fits."""
        most = min(len(self.task.devices), shares.ShareCounts.of(self.profile).largest_group)
        sizes = [self.task.count] if self.task.count else range(min(most, 2) or 1, most + 1)
        return self._best([found for size in sizes for found in self._layouts(size, size)])

    def hybrid(self, size: int, recovering: bool) -> Layout | None:
        """With no count: the fewest groups that fit. After a loss, one of them may be smaller."""
        most = min(len(self.task.devices), size * (len(self.task.limits.footprint.cuts) - 1), MAX_SHARDS)
        counts = [*range(size, most + 1, size), *[most] * bool(recovering and most % size)]
        found: list[Layout] = []
        for count in [self.task.count] if self.task.count else counts:
            found += self._layouts(count, size)
            if any(not layout.loss for layout in found):
                break
        return self._best(found)

    def seconds(self, cuts: Sequence[Cut]) -> float:
        """For one token."""
        groups = [list(group) for _, group in groupby(cuts, lambda cut: cut.start)]
        hops = sum(self.task.hop(a[0].device, b[0].device) for a, b in pairwise(groups))
        return hops + sum(map(self.computing, groups)) + sum(map(self.summing, groups))

    def computing(self, group: Sequence[Cut]) -> float:
        devices, deal = zip(*((cut.device, cut.slice) for cut in group), strict=True)
        return float(self._computing(devices, deal, group[0].precision)[group[0].start, group[0].end])

    def summing(self, group: Sequence[Cut]) -> float:
        return float(self._summing([cut.device for cut in group])[group[0].start, group[0].end])

    def _footprint(self, device: PlannedDevice, own: Slice | None) -> Footprint:
        return self.footprint_of(own, device.pool.is_gpu)

    def _computing(self, group: DeviceGroup, deal: Deal, precision: Precision) -> Seconds:
        works = (self._footprint(device, own).work[precision] for device, own in zip(group, deal, strict=True))
        slowest: Seconds = np.max([w / self.task.timing.speed(d.pool) for w, d in zip(works, group, strict=True)], 0)
        return slowest

    def _summing(self, group: Sequence[PlannedDevice]) -> Seconds:
        return self.task.limits.footprint.sums * (SUM_SECONDS + longest_trip(self.task, group) / 2) * (len(group) > 1)

    def _deals(self, group: DeviceGroup, precision: Precision) -> Iterator[Deal]:
        """The strategy's own first, and then those that lean more and more on the shards with room."""
        if len(group) == 1:
            yield (None,)
            return
        limits, parts = self.task.limits, shares.ShareCounts.of(self.profile)
        rooms = np.array([max(self._room(device) - limits.on(device.pool).overhead, 1) for device in group], float)
        if self.strategy is Strategy.FASTEST:
            yield from self._inherited(group)
            speeds = np.array([self.task.timing.speed(device.pool) for device in group])
            for blend in (0, *_BLENDS):
                yield shares.for_time(parts, list((1 - blend) * speeds / speeds.sum() + blend * rooms / rooms.sum()))
        wanted = [1.0] * len(group) if self.strategy is Strategy.EVEN else list(rooms)
        yield shares.for_memory(parts, self.profile, precision, limits.on(group[0].pool), wanted)

    def _inherited(self, group: DeviceGroup) -> Iterator[Deal]:
        """Where spares take lost ranks, the others keep their slices. Any gain in speed is a later plan's."""
        held, present = self.task.held, {device.name for device in self.task.devices}
        ranges = {held[device.name].layers for device in group if device.name in held}
        before = [shard for shard in held.values() if {shard.layers} == ranges]
        if len(before) == len(group):
            replaced = {shard.slot for shard, device in zip(before, group, strict=True) if shard.slot != device.name}
            if replaced and not replaced & present:
                yield tuple(shard.slice for shard in before)

    def _room(self, device: PlannedDevice) -> int:
        return usable(device.budget, self.task.limits.headroom_percent)

    def _dealt(self, group: DeviceGroup, precision: Precision) -> tuple[list[Deal], NDArray[np.int64]]:
        """Some deals, and for each range the number of the first that fits, or -1."""
        allowed, deals = self.task.limits.footprint.allowed, list[Deal]()
        first = np.full(allowed.shape, -1)
        for deal in self._deals(group, precision):
            needs = (self._footprint(device, own).memory[precision] for device, own in zip(group, deal, strict=True))
            fits = np.all([need <= self._room(device) for need, device in zip(needs, group, strict=True)], axis=0)
            first[allowed & fits & (first < 0)] = len(deals)
            deals.append(deal)
            if first[0, -1] >= 0:
                break
        return deals, first

    def _layouts(self, count: int, size: int) -> Iterator[Layout]:
        if self.task.limits.may_hold(self.task.devices[:count]):
            yield from filter(None, map(self._cut, formations(self.task, count, size)))

    def _cut(self, groups: tuple[DeviceGroup, ...]) -> Layout | None:
        limits, led = self.task.limits, {group[0]: group for group in groups}
        dealt = {(group[0], p): self._dealt(group, p) for group in groups for p in limits.precisions}
        share = limits.widths() / limits.footprint.layer_count

        def aim(leader: PlannedDevice, precision: Precision) -> Seconds:
            group, (deals, first) = led[leader], dealt[leader, precision]
            if self.strategy is Strategy.FASTEST:
                each = [self._computing(group, deal, precision) for deal in deals]
                seconds: Seconds = np.choose(first.clip(0), each) + self._summing(group)
                return seconds + BALANCE * float(each[0][0, -1]) * share**2
            if self.strategy is Strategy.EVEN:
                allowed = np.full(share.shape, np.inf)
                allowed[even_ranges(limits.footprint.cuts, len(groups))[groups.index(group)]] = 0
                return allowed
            if self.strategy is Strategy.PACK:
                return share * groups.index(group) / MAX_SHARDS
            return share**2 * sum(d.budget for each in groups for d in each) / sum(d.budget for d in group)

        fitting = _Fitting(
            limits.footprint, limits.gpu_footprint, limits.precisions, 0, lambda leader, p: dealt[leader, p][1] >= 0
        )
        found = Search(fitting, aim).sequence(list(led))
        if found is None:
            return None
        cuts = []
        for cut in found.cuts:
            deals, first = dealt[cut.device, cut.precision]
            deal = deals[first[cut.start, cut.end]]
            for rank, (device, own) in enumerate(zip(led[cut.device], deal, strict=True)):
                cuts.append(replace(cut, device=device, rank=rank if own else None, slice=own))
        return replace(found, cuts=tuple(cuts))

    def _best(self, layouts: list[Layout]) -> Layout | None:
        def merit(layout: Layout) -> tuple[float, ...]:
            moved = sum(map(self._to_fetch, layout.cuts)) / len(layout.cuts)
            if self.strategy is Strategy.FASTEST:
                return layout.loss, self.seconds(layout.cuts) * (1 + WORTH_MOVING * moved)
            groups = ([cut.device for cut in group] for _, group in groupby(layout.cuts, lambda cut: cut.start))
            return layout.loss, len(layout.cuts), max(longest_trip(self.task, group) for group in groups), moved

        return min(layouts, key=merit, default=None)

    def _to_fetch(self, cut: Cut) -> float:
        """The share of its layers that its worker lacks."""
        held = self.task.held.get(cut.device.name)
        if held is None or (held.slice, held.weights) != (cut.slice, cut.precision):
            return 1
        return 1 - len(range(max(cut.start, held.layer_start), min(cut.end, held.layer_end))) / (cut.end - cut.start)
