"""Turning Node objects into what a plan may use, with a reason for each node that it may not."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import groupby

from shardwright.api import labels
from shardwright.api.plan import CPU, Exclusion
from shardwright.api.spec import MAX_SHARDS, Spec, Toleration
from shardwright.api.status import GpuFinding
from shardwright.quantity import GIB, format_bytes
from shardwright.records import Json
from shardwright_operator.planner.inventory import gpu_labels
from shardwright_operator.planner.inventory.claims import GPU_WORKER_HOST_BYTES, Amounts, Claims, amounts
from shardwright_operator.planner.inventory.gpu_labels import UnusableError

_DRAINS = ("node.kubernetes.io/unschedulable", "ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")


@dataclass(frozen=True)
class DevicePool:
    """The free units of one kind of device on one node. CPU memory is one unit, which shards can divide."""

    node: str
    resource: str
    units: int
    budget: int  # of each unit
    speed: float = 20e9  # an estimate, in bytes of weights a second
    place: tuple[str, str] = ("", "")  # region and zone
    max_workers: int = MAX_SHARDS
    spare: bool = False  # a GPU node's own memory, only for shards that outnumber the devices
    schedulable: int | None = None  # the memory request that the scheduler would still accept
    host_budget: int | None = None  # each GPU's share of the node's own memory, for a worker that finds no GPU
    gpu_missing: bool = False  # its workers find none, and compute on the CPU

    @property
    def is_gpu(self) -> bool:
        return self.resource != CPU and not self.gpu_missing

    def is_short(self, gpu: GpuFinding, headroom_percent: int) -> bool:
        """A driver always takes some of a card. That is what the first half of the headroom is for."""
        slack = headroom_percent if gpu.found else 0
        return gpu.memory_bytes is not None and gpu.memory_bytes * 200 < self.budget * (200 - slack)


@dataclass(frozen=True)
class Inventory:
    pools: tuple[DevicePool, ...]
    excluded: tuple[Exclusion, ...] = ()

    def pool(self, node: str, resource: str) -> DevicePool | None:
        return next((pool for pool in self.pools if (pool.node, pool.resource) == (node, resource)), None)

    def without(self, reasons: Mapping[str, str]) -> "Inventory":
        """With these nodes left out too."""
        gone = {pool.node for pool in self.pools} & reasons.keys()
        if not gone:
            return self
        more = (Exclusion(node=node, reason=reasons[node]) for node in sorted(gone))
        return Inventory(tuple(pool for pool in self.pools if pool.node not in gone), (*self.excluded, *more))

    def corrected(self, found: list[GpuFinding], headroom_percent: int) -> "Inventory":
        """With no more memory than workers found. A pod may get any unit of a pool, so the smallest counts."""
        pools: list[DevicePool] = []
        borrowed, nodes = Counter[str](), {gpu.node for gpu in found}
        for pool in self.pools:  # a node's spare memory comes after its GPUs
            if pool.node not in nodes:
                pools.append(pool)
                continue
            here = [gpu for gpu in found if (gpu.node, gpu.resource) == (pool.node, pool.resource)]
            short = [gpu.memory_bytes or 0 for gpu in here if pool.is_short(gpu, headroom_percent)]
            budget = pool.budget - borrowed[pool.node] if pool.spare else min(short, default=pool.budget)
            if not all(gpu.found for gpu in here):
                borrowed[pool.node] += budget * pool.units
            if budget > 0 or not pool.spare:
                pools.append(replace(pool, budget=budget, gpu_missing=bool(here) and not any(g.found for g in here)))
        return self if tuple(pools) == self.pools else Inventory(tuple(pools), self.excluded)

    def with_gpu_workers_of(self, host_bytes: int) -> "Inventory":
        """With only the GPUs whose workers can each have this much host RAM, and the spare memory that they leave."""
        pools: list[DevicePool] = []
        excluded = list(self.excluded)
        for node, group in groupby(self.pools, lambda pool: pool.node):
            here = list(group)
            gpu_pools = [pool for pool in here if pool.host_budget is not None]
            units = sum(pool.units for pool in gpu_pools)
            free = sum((pool.host_budget or 0) * pool.units for pool in gpu_pools)
            if units * host_bytes <= free:
                more = units * (host_bytes - GPU_WORKER_HOST_BYTES)  # reading the node set the rest aside
                here = [replace(pool, budget=pool.budget - more) if pool.spare else pool for pool in here]
                pools += [pool for pool in here if pool.budget > 0 or not pool.spare]
            elif workers := free // host_bytes:
                for pool in sorted(gpu_pools, key=lambda pool: -pool.budget):
                    if taken := min(pool.units, workers):
                        pools.append(replace(pool, units=taken, max_workers=taken))
                        workers -= taken
            else:
                asked = f"a GPU worker of this model asks {format_bytes(host_bytes)}"
                excluded.append(Exclusion(node=node, reason=f"has {format_bytes(free)} of memory free, and {asked}"))
        return Inventory(tuple(pools), tuple(excluded))

    def why_not(self, node: str) -> str | None:
        return next((item.reason for item in self.excluded if item.node == node), None)


def read_fleet(nodes: Iterable[Json], claims: Mapping[str, Claims], spec: Spec) -> Inventory:
    pools: list[DevicePool] = []
    excluded = []
    for name, node in sorted({str(node["metadata"]["name"]): node for node in nodes}.items()):
        try:
            tags = {key: _text(value) for key, value in (node["metadata"].get("labels") or {}).items()}
            _check_admits(node, tags, spec)
            pools += _read_pools(name, node.get("status") or {}, tags, claims.get(name, Claims()), spec)
        except UnusableError as error:
            excluded.append(Exclusion(node=name, reason=str(error)))
        except (AttributeError, KeyError, TypeError):  # only in a file written by hand
            excluded.append(Exclusion(node=name, reason="its labels, spec or status are not shaped like a Node's"))
    return Inventory(tuple(pools), tuple(excluded))


def _text(value: object) -> str:
    """YAML reads unquoted label values as numbers and booleans."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _check_admits(node: Json, tags: dict[str, str], spec: Spec) -> None:
    for key, value in sorted(spec.placement.node_selector.items()):
        if tags.get(key) != value:
            raise UnusableError(f"does not match nodeSelector {key}={value}")
    if tags.get("kubernetes.io/os", "linux") != "linux":
        raise UnusableError("does not run Linux")
    for condition in (node.get("status") or {}).get("conditions") or []:
        if condition["type"] == "Ready" and _text(condition["status"]).lower() != "true":
            raise UnusableError("not ready")
    settings = node.get("spec") or {}
    taints = settings.get("taints") or []
    if settings.get("unschedulable"):
        raise UnusableError("cordoned")
    if node["metadata"].get("deletionTimestamp") or any(taint["key"] in _DRAINS for taint in taints):
        raise UnusableError("being drained")
    for taint in taints:
        if taint["effect"] != "PreferNoSchedule" and not any(_tolerates(t, taint) for t in spec.placement.tolerations):
            raise UnusableError(f"has the taint {taint['key']}:{taint['effect']}; see spec.placement.tolerations")


def _tolerates(toleration: Toleration, taint: Json) -> bool:
    if toleration.effect not in ("", taint["effect"]):
        return False
    if toleration.operator == "Exists":
        return toleration.key in ("", taint["key"])
    return (toleration.key, toleration.value) == (taint["key"], _text(taint.get("value", "")))


def _read_pools(name: str, status: Json, tags: dict[str, str], claims: Claims, spec: Spec) -> list[DevicePool]:
    stated = status.get("allocatable") or status.get("capacity")
    offered = amounts(stated) if stated else Counter(gpu_labels.offered_by_labels(tags))
    free = {resource: count - claims.total[resource] for resource, count in offered.items()}
    workers = _worker_limit(free, spec)
    place = (tags.get("topology.kubernetes.io/region", ""), tags.get("topology.kubernetes.io/zone", ""))
    has_gpu = gpu_labels.claims_gpu(tags) or bool(gpu_labels.gpu_resources(offered + amounts(status.get("capacity"))))

    def cpu_pool(budget: int, max_workers: int, spare: bool = False) -> DevicePool:
        speed = 5e9 * min(max(offered["cpu"] / 1000 or 4, 1), 8)
        return DevicePool(name, CPU, 1, budget, speed, place, max_workers, spare, free.get(CPU))

    if not (has_gpu and spec.use_gpu):
        # On a GPU node the label describes the GPU.
        return [cpu_pool(_cpu_budget(None if has_gpu else gpu_labels.override(tags), offered, claims), workers)]

    if CPU in free:
        workers = min(workers, free[CPU] // GPU_WORKER_HOST_BYTES)
        if workers < 1:
            raise UnusableError(
                f"lacks the {format_bytes(GPU_WORKER_HOST_BYTES)} of free memory that a GPU worker asks"
            )
    pools, reasons = [], []
    for resource in gpu_labels.gpu_resources(offered):
        try:
            gpu = gpu_labels.read_gpu(resource, tags, offered)
        except UnusableError as error:
            reasons.append(str(error))
            continue
        if (units := min(free[resource], workers)) < 1:
            reasons.append(f"other pods hold all of its {resource} ({offered[resource]})")
            continue
        workers -= units
        pools.append(DevicePool(name, resource, units, gpu.memory // gpu.replicas, gpu_speed(gpu.memory), place, units))
    if not pools:
        plugin = "has a GPU, but none is allocatable; check its device plugin, or set spec.useGpu to false"
        raise UnusableError(reasons[0] if reasons else plugin)
    if CPU in free:
        pools = [replace(pool, host_budget=free[CPU] // sum(pool.units for pool in pools)) for pool in pools]
    left = free.get(CPU, 0) - GPU_WORKER_HOST_BYTES * sum(pool.units for pool in pools)
    return [*pools, cpu_pool(left, workers, spare=True)] if left > 0 and workers else pools


def gpu_speed(memory: int) -> float:
    """Labels give no speed, but a card's bandwidth roughly follows its memory."""
    return max(25e9 * memory / GIB, 100e9)


def _worker_limit(free: Mapping[str, int], spec: Spec) -> int:
    limit = min(free.get("pods", MAX_SHARDS), MAX_SHARDS)
    if limit < 1:
        raise UnusableError("runs as many pods as it may")
    if (wanted := amounts({"cpu": spec.pods.cpu})["cpu"]) and "cpu" in free:
        if wanted > free["cpu"]:
            raise UnusableError(f"has {max(free['cpu'], 0) / 1000:g} CPUs free, and spec.pods.cpu is {spec.pods.cpu}")
        return min(limit, free["cpu"] // wanted)
    return limit


def _cpu_budget(label: int | None, offered: Amounts, claims: Claims) -> int:
    if label is None and CPU not in offered:
        raise UnusableError(f"its memory is unknown; label the node {labels.MEMORY}, such as 24Gi")
    budget = max(label or 0, offered[CPU]) - claims.total[CPU]
    if label is not None:
        budget = min(budget, label - claims.shard_memory)
    if budget <= 0:
        raise UnusableError("other pods hold all of its memory")
    return budget
