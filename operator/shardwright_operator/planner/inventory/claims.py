"""What other pods and other InferenceClusters already hold on each node."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from shardwright.api import labels
from shardwright.api.plan import CPU
from shardwright.api.status import Status
from shardwright.quantity import MIB, parse_quantity
from shardwright.records import Json

GPU_WORKER_HOST_BYTES: int = 512 * MIB  # the process and its GPU's libraries, with no model
Amounts = Counter[str]  # by resource; CPUs in thousandths


@dataclass
class Claims:
    total: Amounts = field(default_factory=Counter)
    shard_memory: int = 0  # the part of it that CPU shards hold


def amounts(resources: Json | None) -> Amounts:
    found: Amounts = Counter()
    for name, quantity in (resources or {}).items():
        with suppress(ValueError):
            found[name] = int(parse_quantity(quantity) * (1000 if name == "cpu" else 1))
    return found


def pod_requests(spec: Json) -> Amounts:
    """As the scheduler counts them: sidecars add up with the containers, other init containers do not."""

    def requested(holder: Json) -> Amounts:
        resources = holder.get("resources") or {}
        return amounts((resources.get("limits") or {}) | (resources.get("requests") or {}))

    running: Amounts = Counter()
    starting: Amounts = Counter()
    for container in spec.get("initContainers") or []:
        if container.get("restartPolicy") == "Always":
            running += requested(container)
        else:
            starting |= running + requested(container)
    for container in spec.get("containers") or []:
        running += requested(container)
    return (running | starting | requested(spec)) + amounts(spec.get("overhead")) + Counter(pods=1)


def read_claims(pods: Iterable[Json], clusters: Iterable[Json], own: tuple[str, str]) -> dict[str, Claims]:
    """Claims by node, without those of the workers of `own` (a namespace and a name).

    A plan claims its memory before its pods exist; a worker that has both counts once, by the larger.
    """
    held: dict[tuple[str, str, str, str], Amounts] = defaultdict(Counter)
    claims: dict[str, Claims] = defaultdict(Claims)
    for cluster in clusters:
        owner = (cluster["metadata"].get("namespace", "default"), cluster["metadata"]["name"])
        if owner == own:
            continue
        with suppress(ValidationError):
            status = Status.model_validate(cluster.get("status", {}))
            for shard in (shard for plan in status.plans for shard in plan.shards):
                key = (shard.node, *owner, shard.worker)
                if shard.resource == CPU:
                    memory = shard.memory_bytes - (shard.shared_bytes or 0)
                    held[key][CPU] += memory  # two epochs may both be loaded
                    claims[shard.node].shard_memory += memory
                else:
                    on_cpu = (gpu := status.gpu(shard.worker)) is not None and not gpu.found
                    memory = max(shard.host_memory_bytes or GPU_WORKER_HOST_BYTES, shard.memory_bytes * on_cpu)
                    held[key] |= Counter({shard.resource: 1, CPU: memory})
                held[key]["pods"] = 1
    for pod in pods:
        node, metadata = pod.get("spec", {}).get("nodeName"), pod.get("metadata", {})
        if not node or pod.get("status", {}).get("phase") in ("Succeeded", "Failed"):
            continue
        tags = metadata.get("labels") or {}
        owner = (metadata.get("namespace", "default"), tags.get(labels.CLUSTER, ""))
        if labels.WORKER not in tags:
            claims[node].total += pod_requests(pod["spec"])
        elif owner != own:
            held[node, *owner, tags[labels.WORKER]] |= pod_requests(pod["spec"])
    for (node, *_), requests in held.items():
        claims[node].total += requests
    return dict(claims)
