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
_CREATION_GRACE_SECONDS = 5
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")


def by_member(owner: Owner, pods: Iterable[Json]) -> dict[str, Json]:
    """Return each worker's newest pod that is not terminating, and each gateway's that is not lost, by member."""
    found = {}
    gateways = []
    own = (pod for pod in pods if _belongs_to(owner, pod) and not _is_lost_gateway(pod))
    for pod in sorted(own, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"])):
        metadata = pod["metadata"]
        pod_labels = metadata["labels"]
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


def lost_but_not_deleted(owner: Owner, pods: Iterable[Json]) -> list[Json]:
    """Return the gateways that were marked as lost by an operator that did not live to delete them."""
    marked = (pod for pod in pods if _is_lost_gateway(pod) and "deletionTimestamp" not in pod["metadata"])
    return [pod for pod in marked if _belongs_to(owner, pod)]


def _belongs_to(owner: Owner, pod: Json) -> bool:
    """The uid tells its pods from those of an earlier InferenceCluster of the same name."""
    containers = pod["spec"]["containers"]
    return pod["metadata"]["namespace"] == owner.namespace and any(
        owner.uid in each.get("args", []) for each in containers
    )


def _is_lost_gateway(pod: Json) -> bool:
    return bool(pod["metadata"]["labels"].get(labels.COMPONENT) == labels.LOST_GATEWAY)


def seconds_since(timestamp: str) -> float:
    return (datetime.now(UTC) - datetime.fromisoformat(timestamp)).total_seconds()


def seconds_on_node(pod: Json) -> float:
    """Return for how long a kubelet has known of the pod."""
    started = pod["status"].get("startTime")
    return seconds_since(started) if started else 0


def has_started(pod: Json) -> bool:
    """Say whether the pod's volumes were ever mounted, which comes before it gets an address or a container."""
    containers = pod["status"].get("containerStatuses", [])
    return "podIP" in pod["status"] or any(each.get("containerID") or each.get("lastState") for each in containers)


def is_slow_to_start(pod: Json) -> bool:
    """Say whether the kubelet is held up by something that the pod's status does not show, such as a volume."""
    is_waiting = not has_started(pod) and "deletionTimestamp" not in pod["metadata"]
    return is_waiting and seconds_on_node(pod) > _CREATION_GRACE_SECONDS


def _condition(pod: Json, kind: str) -> Json:
    return next((item for item in pod["status"].get("conditions", []) if item["type"] == kind), {})


def is_routable(pod: Json) -> bool:
    """Say whether a Service sends requests to the pod."""
    return _condition(pod, "Ready").get("status") == "True" and "deletionTimestamp" not in pod["metadata"]


def is_unschedulable(pod: Json) -> bool:
    return _condition(pod, "PodScheduled").get("status") == "False"


def stays_unschedulable(pod: Json) -> bool:
    """Say whether the pod has been unschedulable for longer than a terminating pod takes to free its memory."""
    return is_unschedulable(pod) and seconds_since(pod["metadata"]["creationTimestamp"]) > _SCHEDULING_GRACE_SECONDS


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
