"""Reading a node's GPUs from the labels of each vendor and cloud. The resources that it offers have the last word."""

import re
from dataclasses import dataclass

from shardwright.api import labels
from shardwright.quantity import GIB, MIB, parse_quantity
from shardwright_operator.planner.inventory.claims import Amounts

NVIDIA, AMD = "nvidia.com/gpu", "amd.com/gpu"
MAX_DEVICE_BYTES = 2**50
_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-[^/]+?)(\.shared)?|amd\.com/gpu|gpu\.intel\.com/(i915|xe)")
_CLOUDS = ("karpenter.k8s.aws/instance-gpu", "eks.amazonaws.com/instance-gpu")
_MEMORY_LABELS = {NVIDIA: [f"{NVIDIA}.memory", *(f"{cloud}-memory" for cloud in _CLOUDS)], AMD: [f"{AMD}.vram"]}
_COUNT_LABELS = [f"{NVIDIA}.count", *(f"{cloud}-count" for cloud in _CLOUDS)]
_REPLICA_LABELS = [f"{NVIDIA}.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu"]
_OTHER_SIGNS = ["cloud.google.com/gke-accelerator", "kubernetes.azure.com/accelerator", f"{NVIDIA}.product"]


class UnusableError(Exception):
    """Its text is the reason that a node is left out."""


@dataclass(frozen=True)
class LabelledGpu:
    memory: int  # of one card or MIG slice
    replicas: int  # how many units of the resource share that memory


def gpu_resources(offered: Amounts) -> list[str]:
    return sorted(name for name, count in offered.items() if count and _RESOURCE.fullmatch(name))


def back_end(resource: str) -> str:
    """The part of ggml that drives this kind of GPU."""
    return "cuda" if resource.startswith("nvidia.com/") else "vulkan"


def claims_gpu(tags: dict[str, str]) -> bool:
    signs = [*_MEMORY_LABELS[NVIDIA], *_MEMORY_LABELS[AMD], *_OTHER_SIGNS]
    return tags.get(f"{NVIDIA}.present") == "true" or any(sign in tags for sign in signs)


def offered_by_labels(tags: dict[str, str]) -> dict[str, int]:
    """For a node written by hand, with no status to say what it offers."""
    if not claims_gpu(tags):
        return {}
    resource = AMD if _MEMORY_LABELS[AMD][0] in tags else NVIDIA
    return {resource: (_number(tags, _COUNT_LABELS) or 1) * (_number(tags, _REPLICA_LABELS) or 1)}


def override(tags: dict[str, str]) -> int | None:
    if labels.MEMORY not in tags:
        return None
    try:
        size = int(parse_quantity(tags[labels.MEMORY]))
    except ValueError:
        size = 0
    if not MIB <= size <= MAX_DEVICE_BYTES:
        raise UnusableError(f"its label {labels.MEMORY}={tags[labels.MEMORY][:63]!r} is not a size such as 24Gi")
    return size


def read_gpu(resource: str, tags: dict[str, str], offered: Amounts) -> LabelledGpu:
    base = resource.removesuffix(".shared")
    if "/mig-" in base:
        memory = _memory(tags, [f"{base}.memory"]) or override(tags)
        counts, replica_labels = [f"{base}.count"], [f"{base}.replicas"]
    else:
        memory = override(tags) or _memory(tags, _MEMORY_LABELS.get(base, []))
        counts, replica_labels = (_COUNT_LABELS, _REPLICA_LABELS) if base == NVIDIA else ([], [])
    if not memory:
        raise UnusableError(f"the memory of its {resource} is unknown; label the node {labels.MEMORY}, such as 24Gi")
    if offered[f"{resource}.shared"]:  # the shared cards have their own name, so these are whole
        return LabelledGpu(memory, 1)
    # More units than cards means sharing, whether or not a label says so.
    cards = _number(tags, counts)
    implied = -(-offered[resource] // cards) if cards else 1
    return LabelledGpu(memory, max(_number(tags, replica_labels) or 1, implied))


def _memory(tags: dict[str, str], names: list[str]) -> int | None:
    if names and names == _MEMORY_LABELS[AMD]:
        size, unit = _number(tags, names, suffix="G"), GIB
    else:
        size, unit = _number(tags, names), MIB
    if size == 0:
        raise UnusableError(
            f"its label {next(name for name in names if name in tags)} is 0, as for an invalid MIG setup"
        )
    return size and min(size * unit, MAX_DEVICE_BYTES)


def _number(tags: dict[str, str], names: list[str], suffix: str = "") -> int | None:
    """The first of these labels that the node has."""
    for name in names:
        if name in tags:
            if not re.fullmatch(f"[0-9]{{1,9}}{suffix}", tags[name]):
                raise UnusableError(f"its label {name}={tags[name][:63]!r} is not a whole number such as 16{suffix}")
            return int(tags[name].removesuffix(suffix))
    return None
