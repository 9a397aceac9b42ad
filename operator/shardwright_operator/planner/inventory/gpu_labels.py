"""A node's GPUs, as each vendor's and cloud's labels describe them. The resources it offers have the last word."""

import math
import re
from dataclasses import dataclass
from fractions import Fraction

from shardwright.api import labels
from shardwright.quantity import GIB, MIB, parse_quantity
from shardwright_operator.planner.inventory.claims import Amounts

NVIDIA = "nvidia.com/gpu"
AMD = "amd.com/gpu"
MAX_DEVICE_BYTES = 2**50
_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-[^/]+?)(\.shared)?|amd\.com/gpu|gpu\.intel\.com/(i915|xe)")
_CLOUDS = ("karpenter.k8s.aws/instance-gpu", "eks.amazonaws.com/instance-gpu")
_MEMORY_LABELS = {NVIDIA: [f"{NVIDIA}.memory", *(f"{cloud}-memory" for cloud in _CLOUDS)], AMD: [f"{AMD}.vram"]}
_COUNT_LABELS = [f"{NVIDIA}.count", *(f"{cloud}-count" for cloud in _CLOUDS)]
_REPLICA_LABELS = [f"{NVIDIA}.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu"]
_OTHER_SIGNS = ["cloud.google.com/gke-accelerator", "kubernetes.azure.com/accelerator", f"{NVIDIA}.product"]


class UnusableError(Exception):
    """A node cannot be used. The message is the reason that a plan gives for leaving it out."""


@dataclass(frozen=True)
class LabelledGpu:
    """One kind of GPU on a node, as its labels describe it."""

    memory: int  # of one card or MIG slice
    replicas: int  # how many units of the resource share that memory


def gpu_resources(offered: Amounts) -> list[str]:
    return sorted(name for name, count in offered.items() if count and _RESOURCE.fullmatch(name))


def back_end(resource: str) -> str:
    """Returns the ggml back end that drives this kind of GPU."""
    return "cuda" if resource.startswith("nvidia.com/") else "vulkan"


def mention_gpu(node_labels: dict[str, str]) -> bool:
    signs = [*_MEMORY_LABELS[NVIDIA], *_MEMORY_LABELS[AMD], *_OTHER_SIGNS]
    return node_labels.get(f"{NVIDIA}.present") == "true" or any(sign in node_labels for sign in signs)


def offered_by_labels(node_labels: dict[str, str]) -> dict[str, int]:
    """Returns the GPU resources of a node that was written by hand, with no status to say what it offers."""
    if not mention_gpu(node_labels):
        return {}
    resource = AMD if _MEMORY_LABELS[AMD][0] in node_labels else NVIDIA
    cards = _number(node_labels, _COUNT_LABELS) or 1
    return {resource: cards * (_number(node_labels, _REPLICA_LABELS) or 1)}


def memory_override(node_labels: dict[str, str]) -> int | None:
    """Returns the size in Shardwright's own memory label, if the node has it."""
    if labels.MEMORY not in node_labels:
        return None
    value = node_labels[labels.MEMORY]
    try:
        size = int(parse_quantity(value))
    except ValueError:
        size = 0
    if not MIB <= size <= MAX_DEVICE_BYTES:
        raise UnusableError(f"its label {labels.MEMORY}={value[:63]!r} is not a size such as 24Gi")
    return size


def read_gpu(resource: str, node_labels: dict[str, str], offered: Amounts) -> LabelledGpu:
    base = resource.removesuffix(".shared")
    if "/mig-" in base:
        memory = _memory(node_labels, [f"{base}.memory"]) or memory_override(node_labels)
        count_labels = [f"{base}.count"]
        replica_labels = [f"{base}.replicas"]
    else:
        memory = memory_override(node_labels) or _memory(node_labels, _MEMORY_LABELS.get(base, []))
        count_labels = _COUNT_LABELS if base == NVIDIA else []
        replica_labels = _REPLICA_LABELS if base == NVIDIA else []
    if not memory:
        raise UnusableError(f"the memory of its {resource} is unknown; label the node {labels.MEMORY}, such as 24Gi")
    if offered[f"{resource}.shared"]:  # the shared cards have their own name, so these are whole
        return LabelledGpu(memory, 1)
    # More units than cards means sharing, whether or not a label says so.
    cards = _number(node_labels, count_labels)
    implied = math.ceil(Fraction(offered[resource], cards)) if cards else 1
    return LabelledGpu(memory, max(_number(node_labels, replica_labels) or 1, implied))


def _memory(node_labels: dict[str, str], names: list[str]) -> int | None:
    if names and names == _MEMORY_LABELS[AMD]:
        size, unit = _number(node_labels, names, suffix="G"), GIB
    else:
        size, unit = _number(node_labels, names), MIB
    if size is None:
        return None
    if size == 0:
        label = next(name for name in names if name in node_labels)
        raise UnusableError(f"its label {label} is 0, as for an invalid MIG setup")
    return min(size * unit, MAX_DEVICE_BYTES)


def _number(node_labels: dict[str, str], names: list[str], suffix: str = "") -> int | None:
    """Parses the first of these labels that the node has."""
    for name in names:
        if name in node_labels:
            value = node_labels[name]
            if not re.fullmatch(f"[0-9]{{1,9}}{suffix}", value):
                raise UnusableError(f"its label {name}={value[:63]!r} is not a whole number such as 16{suffix}")
            return int(value.removesuffix(suffix))
    return None
