"""The check that a worker's pod could be scheduled on a node: its selector, readiness, cordons and taints."""

from collections.abc import Collection

from shardwright.api.spec import Spec, Toleration
from shardwright.records import Json
from shardwright_operator.planner.inventory.gpu_labels import UnusableError

_DRAIN_TAINTS = ("node.kubernetes.io/unschedulable", "ToBeDeletedByClusterAutoscaler", "karpenter.sh/disrupted")


def as_text(value: object) -> str:
    """YAML reads unquoted label values as numbers and booleans."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def check_eligible(node: Json, node_labels: dict[str, str], spec: Spec, architectures: Collection[str]) -> None:
    """Raises UnusableError if the spec's workers may not run on the node."""
    for key, value in sorted(spec.placement.node_selector.items()):
        if node_labels.get(key) != value:
            raise UnusableError(f"does not match nodeSelector {key}={value}")
    if node_labels.get("kubernetes.io/os", "linux") != "linux":
        raise UnusableError("does not run Linux")
    architecture = node_labels.get("kubernetes.io/arch")
    if architecture and architectures and architecture not in architectures:
        raise UnusableError(
            f"is {architecture[:63]}, and the image runs only on {' and '.join(sorted(architectures))}; "
            "see the chart's image.architectures"
        )
    for condition in (node.get("status") or {}).get("conditions") or []:
        if condition["type"] == "Ready" and as_text(condition["status"]).lower() != "true":
            raise UnusableError("not ready")
    node_spec = node.get("spec") or {}
    taints = node_spec.get("taints") or []
    if node_spec.get("unschedulable"):
        raise UnusableError("cordoned")
    if node["metadata"].get("deletionTimestamp") or any(taint["key"] in _DRAIN_TAINTS for taint in taints):
        raise UnusableError("being drained")
    for taint in taints:
        if taint["effect"] == "PreferNoSchedule":
            continue
        if not any(_tolerates(toleration, taint) for toleration in spec.placement.tolerations):
            raise UnusableError(f"has the taint {taint['key']}:{taint['effect']}; see spec.placement.tolerations")


def _tolerates(toleration: Toleration, taint: Json) -> bool:
    if toleration.effect not in ("", taint["effect"]):
        return False
    if toleration.operator == "Exists":
        return toleration.key in ("", taint["key"])
    return (toleration.key, toleration.value) == (taint["key"], as_text(taint.get("value", "")))
