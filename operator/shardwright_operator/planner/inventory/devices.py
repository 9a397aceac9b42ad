"""The devices that pools are divided into. Each can take one shard, and has a name that outlives a plan."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from shardwright.api.plan import CPU, Shard
from shardwright.records import digest
from shardwright_operator.planner.inventory.pools import DevicePool


@dataclass(frozen=True)
class PlannedDevice:
    """One GPU, or one part of a node's CPU memory, on which the planner may put a shard."""

    name: str
    pool: DevicePool
    budget: int  # in bytes, before headroom
    ram_budget: int = 0  # of its node's RAM, likewise, if it may keep experts there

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


def name_devices(
    device_counts: Mapping[DevicePool, int], current: Iterable[Shard], barred: set[str]
) -> list[PlannedDevice]:
    """Returns the devices, largest first. A worker that already runs on a pool keeps its name, and so its pod."""
    taken = barred | {pool.slot for pool in device_counts if pool.slot}
    running = defaultdict(list)
    for shard in current:
        if shard.slot not in taken:
            running[shard.node, shard.resource].append(shard.slot)
    taken.update(*running.values())
    ram_is_for_shards = {pool.node for pool, count in device_counts.items() if pool.spare and count}
    devices = []
    for pool, count in device_counts.items():
        names = [pool.slot] if pool.slot else running[pool.node, pool.resource]
        budget = pool.budget // (count or 1) if pool.resource == CPU else pool.budget
        has_ram = pool.is_gpu and not pool.shares_host_memory and pool.node not in ram_is_for_shards
        for index in range(count):
            name = names[index] if index < len(names) else take_new_name(pool.node, taken)
            devices.append(PlannedDevice(name, pool, budget, (pool.host_budget or 0) if has_ram else 0))
    return sorted(devices, key=lambda device: (-device.budget, -device.ram_budget))


def worker_name(slot: str, node: str, resource: str, pods_digest: str, host_request: int | None = None) -> str:
    """All that its pod is made from is in a worker's name, so a pod is never changed, only replaced."""
    parts: list[object] = [node, resource, pods_digest]
    if host_request:
        parts.append(host_request)
    return f"{slot}-{digest(parts)[:5]}"


def take_new_name(node: str, taken: set[str]) -> str:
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
