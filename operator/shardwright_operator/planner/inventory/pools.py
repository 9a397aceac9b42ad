"""The inventory of device pools that a plan may use."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby

from shardwright.api.plan import CPU, Exclusion, Shard
from shardwright.api.spec import MAX_SHARDS
from shardwright.api.status import card_place
from shardwright.quantity import GIB, format_bytes
from shardwright.records import digest
from shardwright_operator.planner.inventory.claims import GPU_WORKER_HOST_BYTES

HELD_BY_OTHERS = "other pods hold all of its"  # begins the reason for leaving out a node whose GPUs are taken
_BYTES_PER_CORE_SECOND = 5e9
_ASSUMED_CORES = 4  # of a node that does not say
_MOST_USEFUL_CORES = 8


def cpu_speed(cores: float = 0) -> float:
    return _BYTES_PER_CORE_SECOND * min(max(cores or _ASSUMED_CORES, 1), _MOST_USEFUL_CORES)


def gpu_speed(memory: int) -> float:
    """Labels give no speed, but a card's bandwidth roughly follows its memory."""
    return max(25e9 * memory / GIB, 100e9)


SHARED_MEMORY_SPEED = 200e9  # a GPU that reads the node's RAM is no faster for having much of it


@dataclass(frozen=True)
class DevicePool:
    """The free units of one kind of device on one node. CPU memory is one unit, which shards can divide.

    A GPU that a worker has measured is a pool of its own.
    """

    node: str
    resource: str
    units: int
    budget: int  # of each unit
    speed: float = cpu_speed()  # an estimate, in bytes of weights a second
    location: tuple[str, str] = ("", "")  # region and zone
    max_workers: int = MAX_SHARDS
    spare: bool = False  # a GPU node's own memory, for shards that outnumber the devices or fit nowhere else
    schedulable: int | None = None  # the memory request that the scheduler would still accept
    host_budget: int | None = None  # each GPU's share of the node's own memory
    host_speed: float = cpu_speed()  # of the CPU beside a GPU
    gpu_missing: bool = False  # its workers find none, and compute on the CPU
    shares_host_memory: bool = False
    slot: str | None = None  # of the worker that measured it
    ceiling: int = 0  # up to which a worker's finding may raise the budget
    possible_replicas: int = (
        1  # if more, labels do not tell whether so many units share a card, or the cards are unlike
    )
    card_bytes: int = 0  # the whole card's memory, by its label
    advice: str = ""  # on how more of the node could be used

    @property
    def is_gpu(self) -> bool:
        return self.resource != CPU and not self.gpu_missing

    @property
    def is_ambiguous(self) -> bool:
        """Whether only workers on all of its units can tell what they are."""
        return self.possible_replicas > 1

    @property
    def computes_in_turns(self) -> bool:
        """Whether its units may be one processor, as a CPU's shards and the slices of a time-sliced card are."""
        return not self.is_gpu or self.is_ambiguous or (not self.ceiling and self.budget < self.card_bytes)

    @property
    def place(self) -> str:
        return card_place(self.node, self.slot) if self.slot else self.node


@dataclass(frozen=True)
class Inventory:
    """The device pools that one InferenceCluster may use, and the nodes that it may not."""

    pools: tuple[DevicePool, ...]
    excluded: tuple[Exclusion, ...] = ()

    def pool(self, node: str, resource: str, slot: str | None = None) -> DevicePool | None:
        """Returns the pool that was measured for this slot, or else that of the units which were not measured."""
        return self._by_key.get((node, resource, slot)) or self._by_key.get((node, resource, None))

    def pool_of(self, shard: Shard) -> DevicePool | None:
        return None if shard.slot in self.barred_slots else self.pool(shard.node, shard.resource, shard.slot)

    def without(self, reasons: Mapping[str, str]) -> "Inventory":
        """Returns the inventory with these places left out too, for these reasons. A place is a node or one GPU."""
        if not reasons:
            return self
        pools = list(self.pools)
        gone = {place for pool in pools for place in (pool.node, pool.place) if place in reasons}
        for place in reasons.keys() - gone:  # a GPU that failed before it was measured is any of its node's others
            node, is_card, _ = place.partition("/")
            for index, pool in enumerate(pools if is_card else ()):
                if pool.node == node and pool.resource != CPU and pool.slot is None and pool.units:
                    pools[index] = replace(pool, units=pool.units - 1, max_workers=pool.units - 1)
                    gone.add(place)
                    break
        if not gone:
            return self
        more = (Exclusion(node=place, reason=reasons[place]) for place in sorted(gone))
        kept = tuple(pool for pool in pools if pool.units and pool.node not in gone and pool.place not in gone)
        return Inventory(kept, (*self.excluded, *more))

    @cached_property
    def places_digest(self) -> str:
        """A fingerprint of which nodes offer which kinds of device, whatever their sizes."""
        return digest(sorted({(pool.node, pool.resource) for pool in self.pools}))

    @cached_property
    def barred_slots(self) -> set[str]:
        """The slots of the GPUs that are left out, whose idle workers must not be given a shard."""
        return {item.node.partition("/")[2] for item in self.excluded} - {""}

    def limited_by_host_ram(self, host_bytes: int) -> "Inventory":
        """Keeps only the GPUs whose workers can each have this much host RAM, and the spare memory that they leave."""
        pools: list[DevicePool] = []
        excluded = list(self.excluded)
        for node, group in groupby(self.pools, lambda pool: pool.node):
            node_pools = list(group)
            gpu_pools = [pool for pool in node_pools if pool.host_budget is not None]
            gpus = sum(pool.units for pool in gpu_pools)
            free = sum((pool.host_budget or 0) * pool.units for pool in gpu_pools)
            if gpus * host_bytes <= free:
                extra = gpus * (host_bytes - GPU_WORKER_HOST_BYTES)  # reading the node already reserved the rest
                has_spare = not any(pool.shares_host_memory for pool in gpu_pools)
                for pool in node_pools:
                    if not pool.spare:
                        pools.append(_within_shared_memory(pool, host_bytes))
                    elif has_spare and pool.budget > extra:
                        pools.append(replace(pool, budget=pool.budget - extra))
            elif workers := free // host_bytes:
                share = free // workers
                for pool in sorted(gpu_pools, key=lambda pool: -pool.budget):
                    if units := min(pool.units, workers):
                        fewer = replace(pool, units=units, max_workers=units, host_budget=share)
                        pools.append(_within_shared_memory(fewer, host_bytes))
                        workers -= units
            else:
                asked = f"a GPU worker of this model asks {format_bytes(host_bytes)}"
                excluded.append(Exclusion(node=node, reason=f"has {format_bytes(free)} of memory free, and {asked}"))
        return Inventory(tuple(pools), tuple(excluded))

    def ram_beside_gpus(self, node: str) -> int:
        """Returns the free RAM of a GPU node, which all of its workers share."""
        return sum((pool.host_budget or 0) * pool.units for pool in self.pools if pool.node == node)

    def why_excluded(self, place: str) -> str | None:
        return next((item.reason for item in self.excluded if item.node == place), None)

    def is_held_by_others(self, node: str) -> bool:
        return (self.why_excluded(node) or "").startswith(HELD_BY_OTHERS)

    @cached_property
    def _by_key(self) -> dict[tuple[str, str, str | None], DevicePool]:
        return {(pool.node, pool.resource, pool.slot): pool for pool in self.pools}


def _within_shared_memory(pool: DevicePool, host_bytes: int) -> DevicePool:
    """A GPU that has no memory of its own gets the RAM that its worker's process leaves."""
    if not pool.shares_host_memory or pool.host_budget is None:
        return pool
    budget = max(min(pool.budget, pool.host_budget - host_bytes), 1)
    return replace(pool, budget=budget, speed=min(pool.speed, SHARED_MEMORY_SPEED))
