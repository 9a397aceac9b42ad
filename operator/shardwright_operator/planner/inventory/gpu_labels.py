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
_PRODUCT_LABELS = [f"{NVIDIA}.product", f"{AMD}.product-name"]
# Chips whose GPU has no memory of its own: DGX Spark, Jetson and Strix Halo.
_SHARED_MEMORY_PRODUCTS = re.compile(r"GB10(?![0-9])|Tegra|Orin|Thor|80[456]0S|Strix.Halo", re.IGNORECASE)
_LARGE_GPU_BYTES = 64 * GIB


class UnusableError(Exception):
    """A node cannot be used. The message is the reason that a plan gives for leaving it out."""


@dataclass(frozen=True)
class LabelledGpu:
    """One kind of GPU on a node, as its labels describe it."""

    memory: int  # of one card or MIG slice
    replicas: int = 1  # how many units of the resource are taken to share that memory
    # With more units than labelled cards and no label for sharing, the cards are unlike or this many share each.
    possible_replicas: int = 1
    is_overridden: bool = False  # the user has stated its memory


def gpu_resources(offered: Amounts, node_labels: dict[str, str]) -> list[str]:
    named = node_labels.get(labels.GPU_RESOURCE, "").replace("_", "/", 1)  # a label's value cannot hold a slash
    found = sorted(name for name, count in offered.items() if count and (name == named or _RESOURCE.fullmatch(name)))
    if named and named not in found:
        raise UnusableError(
            f"its label {labels.GPU_RESOURCE} names {named[:63]!r}, which it does not offer; check its device plugin, "
            "and write the resource with _ in place of /"
        )
    return found


def advice_on_unknown_gpu(offered: Amounts) -> str:
    """Says how to use a resource that looks like a GPU, if the node offers one."""
    for name, count in sorted(offered.items()):
        if count and "/" in name and re.search("gpu|render|/dri", name, re.IGNORECASE):
            value = name.replace("/", "_")
            return f"if its {name} is a GPU, label the node {labels.GPU_RESOURCE}={value} and {labels.MEMORY}"
    return ""


def shares_host_memory(node_labels: dict[str, str], gpu_bytes: int, node_bytes: int) -> bool:
    """Tells whether a GPU's memory is the node's RAM. No vendor labels that, so a worker has the last word."""
    if (stated := node_labels.get(labels.SHARED_MEMORY)) is not None:
        if stated not in ("true", "false"):
            raise UnusableError(f"its label {labels.SHARED_MEMORY}={stated[:63]!r} is neither true nor false")
        return stated == "true"
    if any(_SHARED_MEMORY_PRODUCTS.search(node_labels.get(label, "")) for label in _PRODUCT_LABELS):
        return True
    # A small card often has as much memory as its machine by chance, and a very large one hardly ever.
    return gpu_bytes > _LARGE_GPU_BYTES and 0.9 * node_bytes <= gpu_bytes <= 1.02 * node_bytes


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
    is_overridden = labels.MEMORY in node_labels
    if offered[f"{resource}.shared"]:  # the shared cards have their own name, so these are whole
        return LabelledGpu(memory, is_overridden=is_overridden)
    cards = _number(node_labels, count_labels)
    implied = math.ceil(Fraction(offered[resource], cards)) if cards else 1
    stated = _number(node_labels, replica_labels) or 1
    if stated > 1 or "/mig-" in base:
        return LabelledGpu(memory, max(stated, implied), is_overridden=is_overridden)
    # GPU Feature Discovery counts only the cards of one product, and says that they are not shared.
    is_unshared = node_labels.get(f"{NVIDIA}.sharing-strategy") == "none"
    return LabelledGpu(memory, 1 if is_unshared else implied, implied, is_overridden)


def _memory(node_labels: dict[str, str], names: list[str]) -> int | None:
    if names and names == _MEMORY_LABELS[AMD]:
        size, unit = _number(node_labels, names, suffix="G"), GIB
    else:
        size, unit = _number(node_labels, names), MIB
    if size is None:
        return None
    label = next(name for name in names if name in node_labels)
    if size == 0:
        raise UnusableError(f"its label {label} is 0, as for an invalid MIG setup")
    if unit == MIB and size >= 16 * MIB:  # which would be 16 TiB
        raise UnusableError(
            f"its label {label}={size} seems to count bytes, and must count MiB; correct it, or label the node "
            f"{labels.MEMORY}={size // MIB}Mi"
        )
    return min(size * unit, MAX_DEVICE_BYTES)


def _number(node_labels: dict[str, str], names: list[str], suffix: str = "") -> int | None:
    """Parses the first of these labels that the node has."""
    for name in names:
        if name in node_labels:
            value = node_labels[name]
            if not re.fullmatch(f"[0-9]{{1,15}}{suffix}", value):
                raise UnusableError(
                    f"its label {name}={value[:63]!r} is not a whole number of up to 15 digits, such as 16{suffix}"
                )
            return int(value.removesuffix(suffix))
    return None
