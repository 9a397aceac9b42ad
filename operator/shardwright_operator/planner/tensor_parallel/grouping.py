"""Layouts of tensor-parallel groups. To the search for layer ranges, a group is one device: its rank 0."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, groupby, pairwise

import numpy as np
from numpy.typing import NDArray

from shardwright.api.slices import Slice
from shardwright.api.spec import MAX_SHARDS, Precision, Strategy
from shardwright.model.profile import ModelProfile
from shardwright_operator.planner.cost.limits import MemoryLimits
from shardwright_operator.planner.cost.memory import Footprint
from shardwright_operator.planner.cost.workload import PipelineTimes, StageTimes
from shardwright_operator.planner.inventory.devices import PlannedDevice, after_headroom
from shardwright_operator.planner.search import Layout, LayoutSearch, PlannedShard
from shardwright_operator.planner.strategies import WORTH_BALANCING, WORTH_MOVING, SplitTask, allow_only, even_ranges
from shardwright_operator.planner.tensor_parallel import shares
from shardwright_operator.planner.tensor_parallel.membership import DeviceGroup, candidate_groupings, longest_round_trip

ALL_REDUCE_SECONDS = 60e-6  # what one takes beside the link's own delay
_MEMORY_BLENDS = (0, 0.25, 0.5, 0.75)  # from slices that suit speed towards those that suit memory
_NONE_FITS = -1
SlicesByRank = tuple[Slice | None, ...]  # a group of one has no slice
SecondsByRange = NDArray[np.float64]


@dataclass(frozen=True)
class _Slicings:
    """The ways to slice the layers for one group at one precision, best first."""

    candidates: list[SlicesByRank]
    first_fitting: NDArray[np.int64]  # for each range, an index into the candidates, or _NONE_FITS


@dataclass(frozen=True)
class _GroupLimits(MemoryLimits):
    """Limits under which a range fits on a rank 0 if some slicing of it fits on that whole group."""

    slicings: dict[tuple[PlannedDevice, Precision], _Slicings]

    def fits(self, device: PlannedDevice, precision: Precision) -> NDArray[np.bool_]:
        return self.slicings[device, precision].first_fitting > _NONE_FITS


def processor_of(device: PlannedDevice) -> Hashable:
    """Returns what a device computes on, which is the same for devices that cannot work at the same time."""
    return (device.node, device.pool.resource) if device.pool.computes_in_turns else device.name


def groups_of(shards: Sequence[PlannedShard]) -> list[list[PlannedShard]]:
    """Returns the shards that share each range of layers."""
    return [list(group) for _, group in groupby(shards, lambda shard: shard.start)]


@dataclass(frozen=True)
class GroupPlanner:
    """The search for layouts in the Tensor and Hybrid modes, and the estimate of their time for a token."""

    task: SplitTask
    profile: ModelProfile
    footprint_of: Callable[[Slice | None, bool], Footprint]  # of a slice, on a GPU or not
    strategy: Strategy

    def tensor(self) -> Layout | None:
        """Lays the model on one group. With no shard count, that is the fastest size or else the smallest that fits."""
        if self.task.shard_count:
            sizes: Sequence[int] = [self.task.shard_count]
        else:
            largest = min(len(self.task.devices), shares.ShareCounts.of(self.profile).largest_group)
            sizes = [1] if largest == 1 else range(2, largest + 1)
        return self._best([layout for size in sizes for layout in self._layouts(size, size)])

    def hybrid(self, size: int, recovering: bool) -> Layout | None:
        """Lays the model on a pipeline of groups.

        With no shard count, it takes the fewest groups that fit. While `recovering` from a loss, one may be smaller.
        """
        if self.task.shard_count:
            counts = [self.task.shard_count]
        else:
            most_groups = len(self.task.limits.footprint.boundaries) - 1
            most = min(len(self.task.devices), size * most_groups, MAX_SHARDS)
            counts = list(range(size, most + 1, size))
            if recovering and most % size:
                counts.append(most)
        layouts: list[Layout] = []
        for count in counts:
            layouts += self._layouts(count, size)
            if any(not layout.precision_loss for layout in layouts):
                break
        return self._best(layouts)

    def token_seconds(self, shards: Sequence[PlannedShard]) -> float:
        """Returns the time of one decode step through these shards, whether or not they form groups."""
        groups = groups_of(shards)
        hops = sum(self.task.hop_seconds(group[0].device, after[0].device) for group, after in pairwise(groups))
        return hops + sum(map(self.compute_seconds, groups)) + sum(map(self.all_reduce_seconds, groups))

    def times(self, shards: Sequence[PlannedShard]) -> PipelineTimes:
        return self.task.workload.times(self.stages(shards))

    def stages(self, shards: Sequence[PlannedShard]) -> list[StageTimes]:
        """Returns the times of each group, and then of each link between two."""
        groups = groups_of(shards)
        stages = list(map(self._stage_of, groups))
        for group, after in pairwise(groups):
            a, b = group[0].device, after[0].device
            sending = self.task.sending_seconds(a, b)
            link = frozenset((a.node, b.node))
            stages.append(StageTimes(link, self.task.hop_seconds(a, b), sending, batching=sending, is_link=True))
        return stages

    def _stage_of(self, group: Sequence[PlannedShard]) -> StageTimes:
        """The ranks of a group are taken to share its work by their speeds."""
        task, first = self.task, group[0]
        workload, sizes, span = task.workload, task.limits.footprint, (first.start, first.end)
        pool, precision = first.device.pool, first.precision
        speed = sum({processor_of(shard.device): task.timing.speed(shard.device.pool) for shard in group}.values())
        summing = int(sizes.all_reduces[span]) * self._summing_seconds([shard.device for shard in group])
        in_ram = int(sizes.experts[precision][first.start, first.start + first.experts_in_ram])
        prefill = workload.prefill_seconds(pool.is_gpu, precision, speed)[span]
        prefill += in_ram * workload.seconds_per_expert_byte
        # The requests of a batch share the reading of all weights but the experts, which each chooses for itself.
        batching = workload.product_seconds(pool.is_gpu, precision, speed)[span]
        batching += sizes.experts_read[precision][span] / speed + task.host_seconds(first)
        return StageTimes(
            processor_of(first.device),
            decode=self.compute_seconds(group) + self.all_reduce_seconds(group),
            prefill=float(prefill) + summing,
            kv_reading=float(workload.kv_reading_seconds(speed)[span]),
            batching=float(batching) + summing,
        )

    def _summing_seconds(self, group: Sequence[PlannedDevice]) -> float:
        """Returns for how long a rank sends one token's partial sum to the others, over the group's slowest link."""
        slowest = max((self.task.sending_seconds(*pair) for pair in combinations(group, 2)), default=0)
        return (len(group) - 1) * slowest

    def compute_seconds(self, group: Sequence[PlannedShard]) -> float:
        devices = tuple(shard.device for shard in group)
        slices = tuple(shard.slice for shard in group)
        on_devices = self._compute_table(devices, slices, group[0].precision)[group[0].start, group[0].end]
        return float(on_devices) + self.task.host_seconds(group[0])

    def all_reduce_seconds(self, group: Sequence[PlannedShard]) -> float:
        return float(self._all_reduce_table([shard.device for shard in group])[group[0].start, group[0].end])

    def _compute_table(self, group: DeviceGroup, slices: SlicesByRank, precision: Precision) -> SecondsByRange:
        """A group is as slow as its slowest rank."""
        by_rank = [
            self.footprint_of(rank_slice, device.pool.is_gpu).bytes_read[precision]
            / self.task.timing.speed(device.pool)
            for device, rank_slice in zip(group, slices, strict=True)
        ]
        slowest: SecondsByRange = np.max(by_rank, axis=0)
        return slowest

    def _all_reduce_table(self, group: Sequence[PlannedDevice]) -> SecondsByRange:
        counts = self.task.limits.footprint.all_reduces
        if len(group) == 1:
            return np.zeros(counts.shape)
        seconds_each = ALL_REDUCE_SECONDS + longest_round_trip(self.task, group) / 2 + self._summing_seconds(group)
        return np.multiply(counts, seconds_each, dtype=np.float64)

    def _layouts(self, count: int, size: int) -> Iterator[Layout]:
        """Yields a layout for each promising way to put `count` devices in groups of `size`."""
        if not self.task.limits.may_hold(self.task.devices[:count]):
            return
        for groups in candidate_groupings(self.task, count, size):
            if layout := self._layout_on(groups):
                yield layout

    def _layout_on(self, groups: tuple[DeviceGroup, ...]) -> Layout | None:
        limits = self.task.limits
        group_of = {group[0]: group for group in groups}
        slicings = {
            (group[0], precision): self._slicings(group, precision)
            for group in groups
            for precision in limits.precisions
        }
        group_limits = _GroupLimits(
            limits.footprint, limits.gpu_footprint, limits.precisions, 0, (), 0, False, slicings
        )

        def objective(leader: PlannedDevice, precision: Precision) -> NDArray[np.float64]:
            return self._objective(groups, group_of[leader], precision, slicings[leader, precision])

        of_leaders = LayoutSearch(group_limits, objective).in_order(list(group_of))
        if of_leaders is None:
            return None
        shards = []
        for shard in of_leaders.shards:
            options = slicings[shard.device, shard.precision]
            slices = options.candidates[options.first_fitting[shard.start, shard.end]]
            for rank, (device, rank_slice) in enumerate(zip(group_of[shard.device], slices, strict=True)):
                shards.append(replace(shard, device=device, rank=rank if rank_slice else None, slice=rank_slice))
        return replace(of_leaders, shards=tuple(shards))

    def _objective(
        self, groups: tuple[DeviceGroup, ...], group: DeviceGroup, precision: Precision, slicings: _Slicings
    ) -> NDArray[np.float64]:
        """Returns what the strategy minimises, for each range on one of the groups. `strategies` has the reasons."""
        limits = self.task.limits
        if self.strategy is Strategy.EVEN:
            ranges = even_ranges(limits.footprint.boundaries, len(groups))
            return allow_only(limits, [ranges[groups.index(group)]])
        fractions = limits.range_fractions()
        if self.strategy is Strategy.FASTEST:
            compute = [self._compute_table(group, slices, precision) for slices in slicings.candidates]
            seconds: SecondsByRange = np.choose(slicings.first_fitting.clip(0), compute) + self._all_reduce_table(group)
            return seconds + WORTH_BALANCING * float(compute[0][0, -1]) * fractions**2
        if self.strategy is Strategy.PACK:
            return fractions * groups.index(group) / MAX_SHARDS
        total_budget = sum(device.budget for each in groups for device in each)
        return fractions**2 * total_budget / sum(device.budget for device in group)

    def _slicings(self, group: DeviceGroup, precision: Precision) -> _Slicings:
        """Tries slicings until one fits the whole model, or there are no more."""
        allowed = self.task.limits.footprint.allowed
        candidates: list[SlicesByRank] = []
        first_fitting = np.full(allowed.shape, _NONE_FITS)
        for slices in self._candidate_slices(group, precision):
            newly_fits = allowed & (first_fitting == _NONE_FITS)
            for device, rank_slice in zip(group, slices, strict=True):
                needs = self.footprint_of(rank_slice, device.pool.is_gpu).memory[precision]
                newly_fits &= needs <= self._available_bytes(device)
            first_fitting[newly_fits] = len(candidates)
            candidates.append(slices)
            if first_fitting[0, -1] != _NONE_FITS:
                break
        return _Slicings(candidates, first_fitting)

    def _candidate_slices(self, group: DeviceGroup, precision: Precision) -> Iterator[SlicesByRank]:
        """Yields the strategy's own choice first, and then ones that lean more and more on the ranks with memory."""
        if len(group) == 1:
            yield (None,)
            return
        limits = self.task.limits
        counts = shares.ShareCounts.of(self.profile)
        free_bytes = [self._available_bytes(device) - limits.footprint_on(device.pool).overhead for device in group]
        memory = np.array(free_bytes, dtype=float).clip(1)
        if self.strategy is Strategy.FASTEST:
            if inherited := self._inherited_slices(group):
                yield inherited
            speeds = np.array([self.task.timing.speed(device.pool) for device in group])
            for blend in _MEMORY_BLENDS:
                blended = (1 - blend) * speeds / speeds.sum() + blend * memory / memory.sum()
                yield shares.slices_by_speed(counts, list(blended))
        proportions = [1.0] * len(group) if self.strategy is Strategy.EVEN else list(memory)
        yield shares.slices_by_memory(counts, self.profile, precision, limits.footprint_on(group[0].pool), proportions)

    def _inherited_slices(self, group: DeviceGroup) -> SlicesByRank | None:
        """Where spares take lost ranks, the others keep their slices. Any gain in speed is a later plan's."""
        running = self.task.running
        ranges = {running[device.name].layers for device in group if device.name in running}
        old_group = [shard for shard in running.values() if {shard.layers} == ranges]
        if len(old_group) != len(group):
            return None
        replaced = {shard.slot for shard, device in zip(old_group, group, strict=True) if shard.slot != device.name}
        if not replaced or any(device.name in replaced for device in self.task.devices):
            return None
        return tuple(shard.slice for shard in old_group)

    def _available_bytes(self, device: PlannedDevice) -> int:
        return after_headroom(device.budget, self.task.limits.headroom_percent)

    def _best(self, layouts: list[Layout]) -> Layout | None:
        def cost(layout: Layout) -> tuple[float, ...]:
            moved = sum(map(self._fraction_to_load, layout.shards)) / len(layout.shards)
            if self.strategy is Strategy.FASTEST:
                return layout.precision_loss, self.times(layout.shards).total * (1 + WORTH_MOVING * moved)
            device_groups = ([shard.device for shard in group] for group in groups_of(layout.shards))
            round_trip = max(longest_round_trip(self.task, group) for group in device_groups)
            return layout.precision_loss, len(layout.shards), round_trip, moved

        return min(layouts, key=cost, default=None)

    def _fraction_to_load(self, shard: PlannedShard) -> float:
        """Returns the fraction of a shard's layers that its worker has not loaded."""
        loaded = self.task.running.get(shard.device.name)
        if loaded is None or (loaded.slice, loaded.weights) != (shard.slice, shard.precision):
            return 1
        kept_layers = range(max(shard.start, loaded.layer_start), min(shard.end, loaded.layer_end))
        return 1 - len(kept_layers) / (shard.end - shard.start)
