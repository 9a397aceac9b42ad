"""Reading an InferenceCluster's pods: where each member is, and what keeps it from running."""

from collections.abc import Iterable
from datetime import UTC, datetime

from shardwright.api import labels
from shardwright.protocol.control import GATEWAY, OPERATOR_PORT, OTHER_GATEWAY, Address, Problem, is_gateway
from shardwright.records import Json
from shardwright.runtime import logs
from shardwright_operator.kube.specs.templates import Owner
from shardwright_operator.platform import Instance

_PATIENCE_SECONDS = 5
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")


def by_member(owner: Owner, pods: Iterable[Json]) -> dict[str, Json]:
    """Each worker's newest pod that is not ending, and every gateway's."""
    found, gateways = {}, []
    for pod in sorted(pods, key=lambda pod: (pod["metadata"]["creationTimestamp"], pod["metadata"]["name"])):
        metadata = pod["metadata"]
        tags = metadata["labels"]
        # The uid tells its pods from those of an earlier InferenceCluster of the same name.
        is_ours = any(owner.uid in container.get("args", []) for container in pod["spec"]["containers"])
        if metadata["namespace"] != owner.namespace or not is_ours:
            continue
        if labels.WORKER not in tags:
            gateways.append(pod)
        elif "deletionTimestamp" not in metadata:
            found[tags[labels.WORKER]] = pod
    gateways.sort(key=lambda pod: "deletionTimestamp" not in pod["metadata"])
    if gateways:
        # The oldest that serves is in charge, so that adding one changes nothing. If none serves, the newest.
        found[GATEWAY] = next(filter(is_routable, gateways), gateways[-1])
        gateways.remove(found[GATEWAY])
    return found | {OTHER_GATEWAY + pod["metadata"]["name"]: pod for pod in gateways}


def _condition(pod: Json, kind: str) -> Json:
    return next((item for item in pod["status"].get("conditions", []) if item["type"] == kind), {})


def is_routable(pod: Json) -> bool:
    return _condition(pod, "Ready").get("status") == "True" and "deletionTimestamp" not in pod["metadata"]


def is_unschedulable(pod: Json) -> bool:
    return _condition(pod, "PodScheduled").get("status") == "False"


def waits_for_room(pod: Json) -> bool:
    """For longer than a pod that is ending takes to give its room back."""
    age = datetime.now(UTC) - datetime.fromisoformat(pod["metadata"]["creationTimestamp"])
    return is_unschedulable(pod) and age.total_seconds() > _PATIENCE_SECONDS


def instance(owner: Owner, member: str, pod: Json | None, deployment: Json | None) -> Instance:
    name = None if is_gateway(member) else f"{member}.{owner.derived_name('workers')}"
    if pod is None:
        conditions = (deployment or {}).get("status", {}).get("conditions", [])
        refusals = (
            Problem(reason="PodRefused", message=c["message"]) for c in conditions if c["type"] == "ReplicaFailure"
        )
        return Instance(
            None, Address(host=None, name=name), OPERATOR_PORT, trouble=next(refusals, None), routable=False
        )
    containers = pod["status"].get("containerStatuses", [])
    container: Json = next((item for item in containers if item["name"] in ("worker", GATEWAY)), {})
    # Kubernetes counts a crash only once it has started the container again.
    state = container.get("state", {})
    is_down = "terminated" in state or state.get("waiting", {}).get("reason") == "CrashLoopBackOff"
    return Instance(
        node=pod["spec"].get("nodeName"),
        address=Address(host=pod["status"].get("podIP"), name=name),
        operator_port=OPERATOR_PORT,
        restarts=container.get("restartCount", 0) + is_down,
        trouble=None if "deletionTimestamp" in pod["metadata"] else _trouble(pod, container),
        routable=is_routable(pod),
    )


def _trouble(pod: Json, container: Json) -> Problem | None:
    if is_unschedulable(pod):
        return Problem(reason="Unschedulable", message=_condition(pod, "PodScheduled").get("message", ""))
    waiting = container.get("state", {}).get("waiting", {})
    if waiting.get("reason", _ORDINARY_WAITS[0]) not in _ORDINARY_WAITS:
        return Problem(reason=waiting["reason"], message=waiting.get("message", waiting["reason"]))
    if ended := container.get("state", {}).get("terminated") or container.get("lastState", {}).get("terminated"):
        last_words = logs.last_words(ended.get("message", ""))[-300:]
        return Problem(
            reason="Crashing", message=f"{ended.get('reason')} with exit code {ended['exitCode']} {last_words}"
        )
    return None
