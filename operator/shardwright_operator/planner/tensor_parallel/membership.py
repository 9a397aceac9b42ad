"""Which devices make a tensor-parallel group: those on one node, or with the shortest round trips."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from shardwright.api.spec import MAX_SHARDS
from shardwright_operator.planner.inventory.devices import PlannedDevice
from shardwright_operator.planner.strategies import SplitTask

DeviceGroup = tuple[PlannedDevice, ...]  # by rank


def formations(task: SplitTask, count: int, size: int) -> list[tuple[DeviceGroup, ...]]:
    """The ways worth trying to put `count` devices in groups of `size`. The last group may be smaller."""
    if task.pinned:
        return [tuple(tuple(task.devices[start : start + size]) for start in range(0, count, size))]
    rankings = [
        sorted(task.devices, key=lambda device: device.name not in task.held),
        task.devices,
        sorted(task.devices, key=lambda device: -task.timing.speed(device.pool)),
    ]
    # The best few are taken whatever their distance, in case those that are near each other are too small or slow.
    choices = dict.fromkeys(tuple(ranking[:most]) for ranking in rankings for most in (count, MAX_SHARDS))
    formed = [tuple(_nearest(task, list(devices), count, size)) for devices in choices]
    if mended := _mended(task, count, size):
        formed.insert(0, mended)
    return list(dict.fromkeys(_as_held(task, groups) for groups in formed))


def longest_trip(task: SplitTask, group: Sequence[PlannedDevice]) -> float:
    return max((task.timing.trip(a.pool, b.pool) for i, a in enumerate(group) for b in group[:i]), default=0)


def _nearest(task: SplitTask, left: list[PlannedDevice], count: int, size: int) -> Iterator[DeviceGroup]:
    """The tightest group first. Of equals, the devices that come first."""
    place = {device.name: index for index, device in enumerate(left)}
    distances = {
        a.name: sorted((a is not b, a.node != b.node, task.timing.trip(a.pool, b.pool), place[b.name]) for b in left)
        for a in left
    }
    taken: set[int] = set()
    for start in range(0, count, size):
        wanted, free = min(size, count - start), (name for name, index in place.items() if index not in taken)
        around = ([near for near in distances[name] if near[-1] not in taken][:wanted] for name in free)
        members = sorted(near[-1] for near in min(around, key=lambda group: group[-1][:-1]))
        taken.update(members)
        yield tuple(left[index] for index in members)


def _mended(task: SplitTask, count: int, size: int) -> tuple[DeviceGroup, ...] | None:
    """The running groups, with the nearest idle device in the place of each that is lost."""
    held = [[shard.slot for shard in group] for _, group in groupby(task.held.values(), lambda shard: shard.layers)]
    by_name, idle = {d.name: d for d in task.devices}, [d for d in task.devices if d.name not in task.held]
    if [len(names) for names in held] != [size] * (count // size) or count % size or len(by_name) < count:
        return None
    groups = [[by_name[name] for name in names if name in by_name] for names in held]
    for group in groups:
        while len(group) < size:
            group.append(min(idle, key=lambda device: longest_trip(task, [*group, device])))
            idle.remove(group[-1])
    return tuple(map(tuple, groups))


def _as_held(task: SplitTask, groups: tuple[DeviceGroup, ...]) -> tuple[DeviceGroup, ...]:
    """Running workers keep their ranks and their order where they can, and so their weights."""

    def seated(group: DeviceGroup) -> DeviceGroup:
        by_rank = {task.held[d.name].rank or 0: d for d in group if d.name in task.held}
        kept = {rank: device for rank, device in by_rank.items() if rank < len(group)}
        others = (device for device in group if device not in kept.values())
        return tuple(kept.get(rank) or next(others) for rank in range(len(group)))

    def start(group: DeviceGroup) -> float:
        starts = [task.held[device.name].layer_start for device in group if device.name in task.held]
        return sum(starts) / len(starts) if starts else task.limits.footprint.layer_count

    return tuple(sorted(map(seated, groups), key=start))
