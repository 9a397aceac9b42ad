"""All that a plan is made from, and the first step from there: the best layout, if there is one."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import pairwise

from shardwright.api.capacity import CPU_STEP_TOKENS, ShardCapacity
from shardwright.api.plan import ModelRef, ReplicaPlan, Shard
from shardwright.api.slices import Slice
from shardwright.api.spec import Mode, Spec
from shardwright.api.status import Measurements
from shardwright.errors import NoFitError, SpecError
from shardwright.model.profile import ModelProfile
from shardwright.quantity import counted, format_bytes
from shardwright.records import digest
from shardwright_operator.planner import strategies
from shardwright_operator.planner.cost.memory import Footprint, footprint, gpu_host_bytes
from shardwright_operator.planner.cost.step_size import gpu_steps
from shardwright_operator.planner.cost.timing import Timing
from shardwright_operator.planner.inventory.devices import PlannedDevice, double_up, name_devices, usable
from shardwright_operator.planner.inventory.nodes import DevicePool, Inventory
from shardwright_operator.planner.search import Cut, Layout, MemoryLimits
from shardwright_operator.planner.strategies import SplitTask
from shardwright_operator.planner.tensor_parallel.grouping import Grouping
from shardwright_operator.planner.tensor_parallel.shares import ShareCounts


@dataclass(frozen=True)
class PlanRequest:
    spec: Spec
    model: ModelRef
    profile: ModelProfile
    inventory: Inventory
    measurements: Measurements = field(default_factory=Measurements)
    current: ReplicaPlan | None = None
    settled: bool = True  # if not, the current plan is still loading, and only a need replaces it
    pods_digest: str = ""
    overhead: int | None = None  # in place of a worker's real share of memory
    step_tokens: int | None = None  # if None, each device is counted for the least step that suits it

    @property
    def max_seq_len(self) -> int:
        own = self.profile.max_seq_len
        return self.spec.model.max_seq_len or min(own, self.spec.cache_tokens or own)

    @property
    def cache_tokens(self) -> int:
        return self.spec.cache_tokens or self.max_seq_len

    @property
    def slots(self) -> int | None:
        return self.spec.max_concurrency if self.profile.needs_slots else None

    @property
    def mode(self) -> Mode:
        return self.spec.parallelism.mode

    @property
    def shard_count(self) -> int | None:
        """How many are asked for."""
        return self.spec.shard_count or (self.spec.parallelism.group_size if self.mode is Mode.TENSOR else None)

    @property
    def group_size(self) -> int:
        """Or the least that would do, for a Tensor group of any size."""
        if self.mode is Mode.PIPELINE:
            return 1
        return (self.shard_count if self.mode is Mode.TENSOR else self.spec.parallelism.group_size) or 2

    @cached_property
    def spec_digest(self) -> str:
        spec = self.spec
        shaping = [spec.placement.strategy, spec.shard_count, spec.placement.headroom_percent, spec.use_gpu]
        shaping += [self.slots] if self.slots else []
        grouping = [spec.parallelism.to_json()] if self.mode is not Mode.PIPELINE else []
        by_hand = [shard.to_json() for shard in spec.shards]
        return digest([*shaping, *grouping, by_hand, spec.quantization.allowed, self.max_seq_len, self.cache_tokens])

    @property
    def is_unchanged(self) -> bool:
        return self.current is not None and self.current.spec_digest == self.spec_digest

    def _room(self, step_tokens: int) -> ShardCapacity:
        return ShardCapacity(self.cache_tokens, self.max_seq_len, self.slots or 1, step_tokens)

    @cached_property
    def footprint_of(self) -> Callable[[Slice | None, bool], Footprint]:
        """Of a slice or the whole, on a GPU or not."""
        profile, overhead = self.profile, self.overhead
        on_cpu, on_gpu = (self._room(self.step_tokens or least) for least in (CPU_STEP_TOKENS, gpu_steps(profile)[-1]))
        return cache(
            lambda own, gpu: footprint(
                profile.sliced(own) if own else profile, on_gpu if gpu else on_cpu, overhead, gpu
            )
        )

    def memory_of(self, cut: Cut) -> int:
        return int(self.footprint_of(cut.slice, cut.device.pool.is_gpu).memory[cut.precision][cut.start, cut.end])

    @cached_property
    def gpu_host_bytes(self) -> int:
        """For the largest step and the best precision, since a later plan may give the same pod either."""
        room = self._room(gpu_steps(self.profile)[0])
        return gpu_host_bytes(self.profile, room, self.spec.quantization.preferred, self.group_size)

    @cached_property
    def offered(self) -> Inventory:
        """The fleet, as far as this model's workers can use it."""
        return self.inventory.with_gpu_workers_of(self.gpu_host_bytes)

    @cached_property
    def limits(self) -> MemoryLimits:
        on_cpu, on_gpu = self.footprint_of(None, False), self.footprint_of(None, True)
        return MemoryLimits(on_cpu, on_gpu, self.spec.quantization.allowed, self.spec.placement.headroom_percent)

    @cached_property
    def _smallest_shards(self) -> dict[bool, int]:
        own, smallest = None if self.mode is Mode.PIPELINE else ShareCounts.of(self.profile).thinnest, {}
        for gpu in (False, True):
            sizes = self.footprint_of(own, gpu)
            memory = sizes.memory[self.limits.precisions[-1]]
            smallest[gpu] = int(memory[0, -1] if self.mode is Mode.TENSOR else memory[sizes.allowed].min())
        return smallest

    def smallest_shard(self, gpu: bool) -> int:
        return self._smallest_shards[gpu]

    def is_too_small(self, pool: DevicePool) -> bool:
        return usable(pool.budget, self.limits.headroom_percent) < self.smallest_shard(pool.is_gpu)

    def check_against_model(self) -> None:
        layers, spec = len(self.profile.layers), self.spec
        if spec.ranges and spec.ranges[-1][1] != layers:
            raise SpecError(
                f"spec.shards ends at layer {spec.ranges[-1][1]}, but the model has {layers} layers; "
                f"the ranges must cover 0-{layers}"
            )
        ShareCounts.of(self.profile).check(self.group_size)
        stages = (self.shard_count or 1) // self.group_size
        asked = f"{stages} {'shards' if self.mode is Mode.PIPELINE else 'groups'}"
        if stages > layers:
            raise SpecError(f"{asked} are more than the model's {layers} layers; ask for fewer")
        cuts = self.profile.cuts
        for start, end in pairwise(cuts):
            why = f"layers {start}-{end} share a cache and cannot be cut"
            if inside := [cut for cut, _ in spec.ranges if start < cut < end]:
                raise SpecError(f"spec.shards cuts at layer {inside[0]}, but {why}; keep them in one shard")
            if end - start > 1 and stages >= len(cuts):
                raise SpecError(f"{asked} are too many, as {why}; ask for {len(cuts) - 1} at most")
        if self.max_seq_len > self.profile.max_seq_len:
            own = self.profile.max_seq_len
            raise SpecError(f"spec.model.maxSeqLen is {self.max_seq_len}, above the model's own {own}; lower it")

    def task(self) -> SplitTask:
        """Raises NoFitError if there are not even enough devices."""
        spec, count = self.spec, self.shard_count
        pools = [pool for pool in self.offered.pools if not self.is_too_small(pool)]
        slots = {pool: 0 if pool.spare else pool.units for pool in pools}
        least = -(-self.smallest_shard(gpu=False) * 100 // (100 - self.limits.headroom_percent))
        each = f"each takes a GPU of its own or {format_bytes(least)} of memory at the least"
        for node, wanted in Counter(shard.node for shard in spec.shards if shard.node).items():
            if not any(pool.node == node for pool in self.offered.pools):
                reason = self.offered.why_not(node) or "there is no such node"
                raise NoFitError(f"spec.shards names the node {node}, which cannot be used: {reason}")
            if not double_up(slots, [pool for pool in pools if pool.node == node], wanted, least):
                raise NoFitError(f"{node} has no room for {counted(wanted, 'shard')}: {each}; choose another node")
        running = self.current.shards if self.current else []
        if count and self.is_unchanged and not spec.shards:
            count = self._keep_doubling(slots, count, least)
        elif count:
            double_up(slots, pools, count, least)
        elif self.group_size > 1 and self.is_unchanged:
            self._keep_doubling(slots, self.group_size, least)
        elif self.group_size > 1:
            double_up(slots, pools, self.group_size, least)
        devices = name_devices(slots, running)
        same_model = self.current and self.current.model == self.model
        held = {shard.slot: shard for shard in running if same_model}
        task = SplitTask(self.limits, Timing(self.inventory, self.measurements), devices, count, held=held)
        return _pin(task, spec)

    def _keep_doubling(self, slots: dict[DevicePool, int], count: int, least: int) -> int:
        """How many shards there are to be, where `count` may be more than the devices.

        After a loss the survivors take over as they are, since more pods on them would only cost time and memory.
        Shards double up again only on a node that joins a whole pipeline.
        """
        present = Counter((shard.node, shard.resource) for shard in (self.current.shards if self.current else []))
        is_whole = present.keys() <= {(pool.node, pool.resource) for pool in slots}
        most = {pool: present[pool.node, pool.resource] or count * (is_whole and not pool.spare) for pool in slots}
        while sum(slots.values()) < count:
            pools = [pool for pool in slots if slots[pool] < most[pool]]
            if not double_up(slots, pools, sum(slots[pool] for pool in pools) + 1, least):
                break
        return min(count, sum(slots.values())) or count

    def grouping(self, task: SplitTask) -> Grouping:
        return Grouping(task, self.profile, self.footprint_of, self.spec.placement.strategy)

    def cuts_of(self, plan: ReplicaPlan) -> list[Cut]:
        """Those of its shards whose devices are still there."""
        return [
            Cut(PlannedDevice(s.slot, pool, s.budget_bytes), s.layer_start, s.layer_end, s.weights, s.rank, s.slice)
            for s in plan.shards
            if (pool := self.offered.pool(s.node, s.resource))
        ]

    def layout(self, task: SplitTask) -> Layout | None:
        if len(task.devices) < (task.count or (1 if self.is_unchanged else self.group_size)):
            return None
        if self.mode is Mode.TENSOR:
            return self.grouping(task).tensor()
        if self.mode is Mode.HYBRID:
            names = {device.name for device in task.devices}
            groups = self.current.groups if self.current and self.is_unchanged else []
            is_short = any(sum(shard.slot in names for shard in group) < self.group_size for group in groups)
            return self.grouping(task).hybrid(self.group_size, recovering=is_short)
        strategy = strategies.STRATEGIES[self.spec.placement.strategy]
        if self.spec.ranges:
            strategy = partial(strategies.fixed, ranges=self.spec.ranges)
        found = strategy(task)
        if found and self.is_unchanged and task.held and not task.pinned and strategy is not strategies.fastest:
            near = strategy(replace(task, devices=_as_before(task, list(task.held.values()))))
            if near and (near.loss, task.moved(near)) < (found.loss, task.moved(found)):
                return near
        return found


def _pin(task: SplitTask, spec: Spec) -> SplitTask:
    """Put each shard that names a node on a device there, and the others on the largest that are left."""
    pinned = frozenset(index for index, shard in enumerate(spec.shards) if shard.node)
    if not pinned or len(task.devices) < len(spec.shards):
        return task
    left = sorted(task.devices, key=lambda device: (device.pool.spare, device.name not in task.held))
    chosen = {}
    for index in sorted(range(len(spec.shards)), key=lambda index: index not in pinned):
        chosen[index] = next(device for device in left if spec.shards[index].node in (None, device.node))
        left.remove(chosen[index])
    return replace(task, devices=[chosen[index] for index in sorted(chosen)], pinned=pinned)


def _as_before(task: SplitTask, shards: list[Shard]) -> list[PlannedDevice]:
    """The running workers in their order, with the largest idle devices in the places of lost ones."""
    by_name = {device.name: device for device in task.devices}
    idle = (device for device in task.devices if device.name not in task.held)
    order = [by_name.get(shard.slot) or next(idle, None) for shard in shards]
    return [*filter(None, order), *idle]
