"""The reading of an InferenceCluster's pods: where each member is, and what keeps it from running."""

from collections.abc import Iterable
from datetime import UTC, datetime

from shardwright.api import labels
from shardwright.protocol.control import GATEWAY, OPERATOR_PORT, OTHER_GATEWAY, Address, Problem, is_gateway
from shardwright.records import Json
from shardwright.runtime import logs
from shardwright_operator.kube.specs.templates import Owner
from shardwright_operator.platform import Instance

_SCHEDULING_GRACE_SECONDS = 5
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")


def by_member(owner: Owner, pods: Iterable[Json]) -> dict[str, Json]:
    """Return each worker's newest pod that is not terminating, and every gateway's pod, by member name."""
    found = {}
    gateways = []
    for pod in sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"])):
        metadata = pod["metadata"]
        pod_labels = metadata["labels"]
        # The uid tells its pods from those of an earlier InferenceCluster of the same name.
        is_ours = any(owner.uid in container.get("args", []) for container in pod["spec"]["containers"])
        if metadata["namespace"] != owner.namespace or not is_ours:
            continue
        if labels.WORKER not in pod_labels:
            gateways.append(pod)
        elif "deletionTimestamp" not in metadata:
            found[pod_labels[labels.WORKER]] = pod
    gateways.sort(key=lambda pod: "deletionTimestamp" not in pod["metadata"])  # the terminating ones first
    if gateways:
        # The oldest that serves is in charge, so that adding one changes nothing. If none serves, the newest.
        found[GATEWAY] = next(filter(is_routable, gateways), gateways[-1])
        gateways.remove(found[GATEWAY])
    return found | {OTHER_GATEWAY + pod["metadata"]["name"]: pod for pod in gateways}


def _condition(pod: Json, kind: str) -> Json:
    return next((item for item in pod["status"].get("conditions", []) if item["type"] == kind), {})


def is_routable(pod: Json) -> bool:
    """Say whether a Service sends requests to the pod."""
    return _condition(pod, "Ready").get("status") == "True" and "deletionTimestamp" not in pod["metadata"]


def is_unschedulable(pod: Json) -> bool:
    return _condition(pod, "PodScheduled").get("status") == "False"


def stays_unschedulable(pod: Json) -> bool:
    """Say whether the pod has been unschedulable for longer than a terminating pod takes to free its memory."""
    age = datetime.now(UTC) - datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
    return is_unschedulable(pod) and age.total_seconds() > _SCHEDULING_GRACE_SECONDS


def instance(owner: Owner, member: str, pod: Json | None, deployment: Json | None) -> Instance:
    """Describe a member from its pod or, if it has none, from its Deployment."""
    dns_name = None if is_gateway(member) else f"{member}.{owner.derived_name('workers')}"
    if pod is None:
        address = Address(host=None, name=dns_name)
        return Instance(None, address, OPERATOR_PORT, trouble=_replica_failure(deployment or {}), routable=False)
    containers = pod["status"].get("containerStatuses", [])
    container: Json = next((item for item in containers if item["name"] in ("worker", GATEWAY)), {})
    restarts = container.get("restartCount", 0)
    state = container.get("state", {})
    if "terminated" in state or state.get("waiting", {}).get("reason") == "CrashLoopBackOff":
        restarts += 1  # Kubernetes counts a crash only once it has started the container again
    return Instance(
        node=pod["spec"].get("nodeName"),
        address=Address(host=pod["status"].get("podIP"), name=dns_name),
        operator_port=OPERATOR_PORT,
        restarts=restarts,
        trouble=None if "deletionTimestamp" in pod["metadata"] else _problem(pod, container),
        routable=is_routable(pod),
    )


def _replica_failure(deployment: Json) -> Problem | None:
    for condition in deployment.get("status", {}).get("conditions", []):
        if condition["type"] == "ReplicaFailure":
            return Problem(reason="PodRefused", message=condition["message"])
    return None


def _problem(pod: Json, container: Json) -> Problem | None:
    if is_unschedulable(pod):
        return Problem(reason="Unschedulable", message=_condition(pod, "PodScheduled").get("message", ""))
    waiting = container.get("state", {}).get("waiting", {})
    if "reason" in waiting and waiting["reason"] not in _ORDINARY_WAITS:
        return Problem(reason=waiting["reason"], message=waiting.get("message", waiting["reason"]))
    ended = container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated")
    if ended:
        last_words = logs.last_line(ended.get("message", ""))[-300:]
        return Problem(
            reason="Crashing", message=f"{ended.get('reason')} with exit code {ended['exitCode']} {last_words}"
        )
    return None
