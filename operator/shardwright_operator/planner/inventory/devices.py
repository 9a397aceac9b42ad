"""Dealing pools out into devices: places for one shard each, under names that outlive a plan."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardwright.api.plan import CPU, Shard
from shardwright.records import digest
from shardwright_operator.planner.inventory.nodes import DevicePool


@dataclass(frozen=True)
class PlannedDevice:
    name: str
    pool: DevicePool
    budget: int

    @property
    def node(self) -> str:
        return self.pool.node


def usable(budget: int, headroom_percent: int) -> int:
    return budget * (100 - headroom_percent) // 100


def double_up(slots: dict[DevicePool, int], candidates: list[DevicePool], count: int, least: int) -> bool:
    """Divide CPU memory until `candidates` have `count` slots of `least` bytes or more. False if it cannot be done."""
    for _ in range(count - sum(slots[pool] for pool in candidates)):
        divisible = [
            pool
            for pool in candidates
            if pool.resource == CPU and slots[pool] < pool.max_workers and pool.budget // (slots[pool] + 1) >= least
        ]
        if not divisible:
            return False
        slots[max(divisible, key=lambda pool: pool.budget // (slots[pool] + 1))] += 1
    return True


def name_devices(slots: Mapping[DevicePool, int], current: Iterable[Shard]) -> list[PlannedDevice]:
    """Largest first. A worker that already runs on a pool lends its name, so that its pod is kept."""
    running = defaultdict(list)
    for shard in current:
        running[shard.node, shard.resource].append(shard.slot)
    taken = {name for names in running.values() for name in names}
    devices = []
    for pool, count in slots.items():
        names = running[pool.node, pool.resource]
        for slot in range(count):
            name = names[slot] if slot < len(names) else _fresh_name(pool.node, taken)
            devices.append(PlannedDevice(name, pool, pool.budget // count if pool.resource == CPU else pool.budget))
    return sorted(devices, key=lambda device: -device.budget)


def _fresh_name(node: str, taken: set[str]) -> str:
    stem = re.sub("[^a-z0-9]+", "-", node.lower())[:40].strip("-")
    if stem != node:
        stem = f"{stem}-{digest(node)[:5]}".lstrip("-")
    name, number = stem, 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    taken.add(name)
    return name
