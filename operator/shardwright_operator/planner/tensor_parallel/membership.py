"""The choice of devices for each tensor-parallel group: those on one node, or with the shortest round trips."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from shardwright.api.spec import MAX_SHARDS
from shardwright_operator.planner.inventory.devices import PlannedDevice
from shardwright_operator.planner.strategies import SplitTask

DeviceGroup = tuple[PlannedDevice, ...]  # by rank


def candidate_groupings(task: SplitTask, count: int, size: int) -> list[tuple[DeviceGroup, ...]]:
    """Returns the ways worth trying to put `count` devices in groups of `size`. The last group may be smaller."""
    if task.pinned:
        return [tuple(tuple(task.devices[start : start + size]) for start in range(0, count, size))]
    rankings = [
        sorted(task.devices, key=lambda device: device.name not in task.running),
        task.devices,
        sorted(task.devices, key=lambda device: -task.timing.speed(device.pool)),
    ]
    # The best few are taken whatever their distance, in case those that are near each other are too small or slow.
    choices = dict.fromkeys(tuple(ranking[:most]) for ranking in rankings for most in (count, MAX_SHARDS))
    groupings = [tuple(_nearest_groups(task, devices, count, size)) for devices in choices]
    if repaired := _repaired_groups(task, count, size):
        groupings.insert(0, repaired)
    return list(dict.fromkeys(_in_running_order(task, groups) for groups in groupings))


def longest_round_trip(task: SplitTask, group: Sequence[PlannedDevice]) -> float:
    pairs = ((device, earlier) for index, device in enumerate(group) for earlier in group[:index])
    return max((task.timing.round_trip_seconds(a.pool, b.pool) for a, b in pairs), default=0)


def _nearest_groups(task: SplitTask, devices: Sequence[PlannedDevice], count: int, size: int) -> Iterator[DeviceGroup]:
    """Yields the tightest group first. Of equals, it takes the devices that come first."""
    # A device is nearest to itself, then to those on its node, and then by round trip.
    distances = [
        [(a is not b, a.node != b.node, task.timing.round_trip_seconds(a.pool, b.pool)) for b in devices]
        for a in devices
    ]
    indices = range(len(devices))
    nearest_first = [sorted(indices, key=row.__getitem__) for row in distances]
    taken: set[int] = set()
    for placed in range(0, count, size):
        wanted = min(size, count - placed)
        around = {
            centre: [index for index in nearest_first[centre] if index not in taken][:wanted]
            for centre in indices
            if centre not in taken
        }
        radius = {centre: distances[centre][members[-1]] for centre, members in around.items()}
        members = sorted(around[min(radius, key=radius.__getitem__)])
        taken.update(members)
        yield tuple(devices[index] for index in members)


def _repaired_groups(task: SplitTask, count: int, size: int) -> tuple[DeviceGroup, ...] | None:
    """Returns the running groups, with the nearest idle device in the place of each that is lost."""
    running = [list(group) for _, group in groupby(task.running.values(), lambda shard: shard.layers)]
    has_same_shape = len(running) * size == count and all(len(group) == size for group in running)
    if not has_same_shape or len(task.devices) < count:
        return None
    by_name = {device.name: device for device in task.devices}
    idle = [device for device in task.devices if device.name not in task.running]
    groups = [[by_name[shard.slot] for shard in group if shard.slot in by_name] for group in running]
    for group in groups:
        while len(group) < size:
            nearest = min(idle, key=lambda device: longest_round_trip(task, [*group, device]))
            idle.remove(nearest)
            group.append(nearest)
    return tuple(map(tuple, groups))


def _in_running_order(task: SplitTask, groups: tuple[DeviceGroup, ...]) -> tuple[DeviceGroup, ...]:
    """Running workers keep their ranks and their order where they can, and so their weights."""

    def with_old_ranks(group: DeviceGroup) -> DeviceGroup:
        by_old_rank = {task.running[device.name].rank or 0: device for device in group if device.name in task.running}
        kept = {rank: device for rank, device in by_old_rank.items() if rank < len(group)}
        others = (device for device in group if device not in kept.values())
        return tuple(kept.get(rank) or next(others) for rank in range(len(group)))

    def mean_old_start(group: DeviceGroup) -> float:
        starts = [task.running[device.name].layer_start for device in group if device.name in task.running]
        return sum(starts) / len(starts) if starts else task.limits.footprint.layer_count

    return tuple(sorted(map(with_old_ranks, groups), key=mean_old_start))
