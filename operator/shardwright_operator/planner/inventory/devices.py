"""The devices that pools are divided into. Each can take one shard, and has a name that outlives a plan."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardwright.api.plan import CPU, Shard
from shardwright.records import digest
from shardwright_operator.planner.inventory.nodes import DevicePool


@dataclass(frozen=True)
class PlannedDevice:
    """One GPU, or one part of a node's CPU memory, on which the planner may put a shard."""

    name: str
    pool: DevicePool
    budget: int  # in bytes, before headroom

    @property
    def node(self) -> str:
        return self.pool.node


def after_headroom(budget: int, headroom_percent: int) -> int:
    return budget * (100 - headroom_percent) // 100


def before_headroom(needed: int, headroom_percent: int) -> int:
    """Returns the least budget that leaves `needed` bytes after headroom."""
    return math.ceil(needed * 100 / (100 - headroom_percent))


def divide_cpu_memory(
    device_counts: dict[DevicePool, int], pools: list[DevicePool], wanted: int, least_bytes: int
) -> bool:
    """Increases `device_counts` until these pools have `wanted` devices, and tells whether that could be done.

    Each new device comes from the CPU pool whose parts then stay largest, and no part falls below `least_bytes`.
    """

    def bytes_if_divided(pool: DevicePool) -> int:
        return pool.budget // (device_counts[pool] + 1)

    for _ in range(wanted - sum(device_counts[pool] for pool in pools)):
        divisible = [
            pool
            for pool in pools
            if pool.resource == CPU and device_counts[pool] < pool.max_workers and bytes_if_divided(pool) >= least_bytes
        ]
        if not divisible:
            return False
        device_counts[max(divisible, key=bytes_if_divided)] += 1
    return True


def name_devices(device_counts: Mapping[DevicePool, int], current: Iterable[Shard]) -> list[PlannedDevice]:
    """Returns the devices, largest first. A worker that already runs on a pool keeps its name, and so its pod."""
    running = defaultdict(list)
    for shard in current:
        running[shard.node, shard.resource].append(shard.slot)
    taken = {name for names in running.values() for name in names}
    devices = []
    for pool, count in device_counts.items():
        names = running[pool.node, pool.resource]
        for index in range(count):
            name = names[index] if index < len(names) else _take_new_name(pool.node, taken)
            budget = pool.budget // count if pool.resource == CPU else pool.budget
            devices.append(PlannedDevice(name, pool, budget))
    return sorted(devices, key=lambda device: -device.budget)


def _take_new_name(node: str, taken: set[str]) -> str:
    """Makes a name that can be part of a pod's, and adds it to `taken`."""
    stem = re.sub("[^a-z0-9]+", "-", node.lower())[:40].strip("-")
    if stem != node:
        stem = f"{stem}-{digest(node)[:5]}".lstrip("-")
    name = stem
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    taken.add(name)
    return name
