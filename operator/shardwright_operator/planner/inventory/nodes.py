"""The inventory of device pools that a plan may use, read from Node objects, with a reason for each unusable node."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from shardwright.api import labels
from shardwright.api.plan import CPU, Exclusion
from shardwright.api.spec import MAX_SHARDS, Spec
from shardwright.api.status import GpuFinding
from shardwright.quantity import GIB, format_bytes
from shardwright.records import Json
from shardwright_operator.planner.inventory import gpu_labels
from shardwright_operator.planner.inventory.claims import GPU_WORKER_HOST_BYTES, Amounts, Claims, amounts
from shardwright_operator.planner.inventory.eligibility import as_text, check_eligible
from shardwright_operator.planner.inventory.gpu_labels import UnusableError

_BYTES_PER_CORE_SECOND = 5e9
_ASSUMED_CORES = 4  # of a node that does not say
_MOST_USEFUL_CORES = 8


@dataclass(frozen=True)
class DevicePool:
    """The free units of one kind of device on one node. CPU memory is one unit, which shards can divide."""

    node: str
    resource: str
    units: int
    budget: int  # of each unit
    speed: float = 20e9  # an estimate, in bytes of weights a second
    location: tuple[str, str] = ("", "")  # region and zone
    max_workers: int = MAX_SHARDS
    spare: bool = False  # a GPU node's own memory, only for shards that outnumber the devices
    schedulable: int | None = None  # the memory request that the scheduler would still accept
    host_budget: int | None = None  # each GPU's share of the node's own memory, for a worker that finds no GPU
    gpu_missing: bool = False  # its workers find none, and compute on the CPU

    @property
    def is_gpu(self) -> bool:
        return self.resource != CPU and not self.gpu_missing

    def is_short(self, gpu: GpuFinding, headroom_percent: int) -> bool:
        """Tells whether a worker found less memory than this pool promises.

        A driver always takes some of a card. That is what the first half of the headroom is for.
        """
        slack = headroom_percent if gpu.found else 0  # in half percent
        return gpu.memory_bytes is not None and gpu.memory_bytes * 200 < self.budget * (200 - slack)


@dataclass(frozen=True)
class Inventory:
    """The device pools that one InferenceCluster may use, and the nodes that it may not."""

    pools: tuple[DevicePool, ...]
    excluded: tuple[Exclusion, ...] = ()

    def pool(self, node: str, resource: str) -> DevicePool | None:
        return next((pool for pool in self.pools if (pool.node, pool.resource) == (node, resource)), None)

    def without(self, reasons: Mapping[str, str]) -> "Inventory":
        """Returns the inventory with these nodes left out too, for these reasons."""
        gone = {pool.node for pool in self.pools} & reasons.keys()
        if not gone:
            return self
        more = (Exclusion(node=node, reason=reasons[node]) for node in sorted(gone))
        return Inventory(tuple(pool for pool in self.pools if pool.node not in gone), (*self.excluded, *more))

    def corrected(self, findings: list[GpuFinding], headroom_percent: int) -> "Inventory":
        """Returns the inventory with no more memory than workers found.

        A pod may get any unit of a pool, so the smallest counts.
        """
        pools: list[DevicePool] = []
        nodes = {finding.node for finding in findings}
        host_ram_taken = Counter[str]()  # by workers that find no GPU
        for pool in self.pools:  # a node's spare memory comes after its GPUs
            if pool.node not in nodes:
                pools.append(pool)
                continue
            of_pool = [each for each in findings if (each.node, each.resource) == (pool.node, pool.resource)]
            if pool.spare:
                budget = pool.budget - host_ram_taken[pool.node]
            else:
                short = [finding.memory_bytes or 0 for finding in of_pool if pool.is_short(finding, headroom_percent)]
                budget = min(short, default=pool.budget)
            found = [finding.found for finding in of_pool]
            if not all(found):
                host_ram_taken[pool.node] += budget * pool.units
            if budget > 0 or not pool.spare:
                pools.append(replace(pool, budget=budget, gpu_missing=bool(found) and not any(found)))
        return self if tuple(pools) == self.pools else Inventory(tuple(pools), self.excluded)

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
                for pool in node_pools:
                    if not pool.spare:
                        pools.append(pool)
                    elif pool.budget > extra:
                        pools.append(replace(pool, budget=pool.budget - extra))
            elif workers := free // host_bytes:
                for pool in sorted(gpu_pools, key=lambda pool: -pool.budget):
                    if units := min(pool.units, workers):
                        pools.append(replace(pool, units=units, max_workers=units))
                        workers -= units
            else:
                asked = f"a GPU worker of this model asks {format_bytes(host_bytes)}"
                excluded.append(Exclusion(node=node, reason=f"has {format_bytes(free)} of memory free, and {asked}"))
        return Inventory(tuple(pools), tuple(excluded))

    def why_excluded(self, node: str) -> str | None:
        return next((item.reason for item in self.excluded if item.node == node), None)


def read_inventory(
    nodes: Iterable[Json], claims: Mapping[str, Claims], spec: Spec, architectures: Collection[str] = ()
) -> Inventory:
    """Builds the inventory from Node objects, less what others have claimed on them.

    `architectures` are those that the workers' image runs on, such as amd64. If there are none, any will do.
    """
    pools: list[DevicePool] = []
    excluded = []
    by_name = {str(node["metadata"]["name"]): node for node in nodes}
    for name, node in sorted(by_name.items()):
        try:
            node_labels = {key: as_text(value) for key, value in (node["metadata"].get("labels") or {}).items()}
            check_eligible(node, node_labels, spec, architectures)
            pools += _read_pools(name, node.get("status") or {}, node_labels, claims.get(name, Claims()), spec)
        except UnusableError as error:
            excluded.append(Exclusion(node=name, reason=str(error)))
        except (AttributeError, KeyError, TypeError):  # only in a file written by hand
            excluded.append(Exclusion(node=name, reason="its labels, spec or status are not shaped like a Node's"))
    return Inventory(tuple(pools), tuple(excluded))


def _read_pools(name: str, status: Json, node_labels: dict[str, str], claims: Claims, spec: Spec) -> list[DevicePool]:
    stated = status.get("allocatable") or status.get("capacity")
    offered = amounts(stated) if stated else Counter(gpu_labels.offered_by_labels(node_labels))
    free = {resource: count - claims.total[resource] for resource, count in offered.items()}
    workers = _worker_limit(free, spec)
    location = (
        node_labels.get("topology.kubernetes.io/region", ""),
        node_labels.get("topology.kubernetes.io/zone", ""),
    )
    installed = offered + amounts(status.get("capacity"))
    has_gpu = gpu_labels.mention_gpu(node_labels) or bool(gpu_labels.gpu_resources(installed))

    def cpu_pool(budget: int, max_workers: int, spare: bool = False) -> DevicePool:
        cores = offered["cpu"] / 1000 or _ASSUMED_CORES
        speed = _BYTES_PER_CORE_SECOND * min(max(cores, 1), _MOST_USEFUL_CORES)
        return DevicePool(name, CPU, 1, budget, speed, location, max_workers, spare, free.get(CPU))

    if not (has_gpu and spec.use_gpu):
        labelled = (
            None if has_gpu else gpu_labels.memory_override(node_labels)
        )  # on a GPU node the label describes the GPU
        return [cpu_pool(_cpu_budget(labelled, offered, claims), workers)]

    if CPU in free:
        workers = min(workers, free[CPU] // GPU_WORKER_HOST_BYTES)
        if workers < 1:
            raise UnusableError(
                f"lacks the {format_bytes(GPU_WORKER_HOST_BYTES)} of free memory that a GPU worker asks"
            )
    pools, reasons = [], []
    for resource in gpu_labels.gpu_resources(offered):
        try:
            gpu = gpu_labels.read_gpu(resource, node_labels, offered)
        except UnusableError as error:
            reasons.append(str(error))
            continue
        units = min(free[resource], workers)
        if units < 1:
            reasons.append(f"other pods hold all of its {resource} ({offered[resource]})")
            continue
        workers -= units
        budget = gpu.memory // gpu.replicas
        pools.append(DevicePool(name, resource, units, budget, gpu_speed(gpu.memory), location, max_workers=units))
    if not pools:
        plugin = "has a GPU, but none is allocatable; check its device plugin, or set spec.useGpu to false"
        raise UnusableError(reasons[0] if reasons else plugin)
    gpus = sum(pool.units for pool in pools)
    if CPU in free:
        pools = [replace(pool, host_budget=free[CPU] // gpus) for pool in pools]
    spare_bytes = free.get(CPU, 0) - GPU_WORKER_HOST_BYTES * gpus
    if spare_bytes > 0 and workers:
        pools.append(cpu_pool(spare_bytes, workers, spare=True))
    return pools


def gpu_speed(memory: int) -> float:
    """Labels give no speed, but a card's bandwidth roughly follows its memory."""
    return max(25e9 * memory / GIB, 100e9)


def _worker_limit(free: Mapping[str, int], spec: Spec) -> int:
    """Returns how many workers a node's free pods and CPUs allow."""
    limit = min(free.get("pods", MAX_SHARDS), MAX_SHARDS)
    if limit < 1:
        raise UnusableError("runs as many pods as it may")
    millicores = amounts({"cpu": spec.pods.cpu})["cpu"]
    if millicores and "cpu" in free:
        if millicores > free["cpu"]:
            raise UnusableError(f"has {max(free['cpu'], 0) / 1000:g} CPUs free, and spec.pods.cpu is {spec.pods.cpu}")
        return min(limit, free["cpu"] // millicores)
    return limit


def _cpu_budget(labelled: int | None, offered: Amounts, claims: Claims) -> int:
    """Returns a CPU node's free memory. Its memory label, if it has one, is the most for all shards together."""
    if labelled is None and CPU not in offered:
        raise UnusableError(f"its memory is unknown; label the node {labels.MEMORY}, such as 24Gi")
    budget = max(labelled or 0, offered[CPU]) - claims.total[CPU]
    if labelled is not None:
        budget = min(budget, labelled - claims.shard_memory)
    if budget <= 0:
        raise UnusableError("other pods hold all of its memory")
    return budget
