"""The objects that an InferenceCluster owns, as plain manifests."""

from shardwright import labels
from shardwright.control import API_PORT, GATEWAY, Assignment
from shardwright.plan import Shard
from shardwright.records import Json
from shardwright.spec import API_VERSION, KIND
from shardwright_operator.certificates import issue
from shardwright_operator.kube.api import OWNED, SECRETS
from shardwright_operator.kube.templates import ASSIGNMENT_FILE, Owner, gateway_template


def reference(name: str, uid: str) -> Json:
    return {"apiVersion": API_VERSION, "kind": KIND, "name": name, "uid": uid}


def _object(owner: Owner, kind: str, name: str, tags: dict[str, str], **body: Json) -> Json:
    owners = [reference(owner.name, owner.uid) | {"controller": True}]
    metadata = {"name": name, "namespace": owner.namespace, "labels": tags, "ownerReferences": owners}
    return {"apiVersion": OWNED.get(kind, SECRETS).api_version, "kind": kind, "metadata": metadata, **body}


def service(owner: Owner) -> Json:
    ports = [{"name": "api", "port": API_PORT, "targetPort": "api", "appProtocol": "http"}]
    tags = owner.labels(GATEWAY)
    return _object(owner, "Service", owner.name, tags, spec={"selector": tags, "ports": ports})


def worker_names(owner: Owner) -> Json:
    """Gives each worker a name in DNS."""
    tags = owner.labels("worker")
    spec = {"selector": tags, "clusterIP": "None", "publishNotReadyAddresses": True}
    return _object(owner, "Service", owner.derived_name("workers"), tags, spec=spec)


def saved_assignment(owner: Owner, assignment: Assignment) -> Json:
    """What a new pod starts from, with or without an operator."""
    plans = [plan.bare().model_copy(update={"excluded": []}) for plan in assignment.plans]
    lasting = assignment.model_copy(update={"plans": plans})
    # Conditions change with each beat of a load, and would be stale by the time that a pod read them.
    text = lasting.model_dump_json(by_alias=True, exclude_none=True, exclude={"standing": {"conditions", "excluded"}})
    return _object(owner, "ConfigMap", owner.derived_name("plan"), owner.labels("plan"), data={ASSIGNMENT_FILE: text})


def links_secret(owner: Owner) -> Json:
    """With new keys each time."""
    secret = _object(owner, "Secret", owner.links_secret, owner.labels("links"), stringData=issue(owner.uid))
    return secret | {"type": "kubernetes.io/tls"}


def disruption_budget(owner: Owner) -> Json:
    """Makes a drain wait until the shard has moved and its Deployment is gone."""
    tags = owner.labels("worker")
    spec = {"selector": {"matchLabels": tags}, "maxUnavailable": 0, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return _object(owner, "PodDisruptionBudget", owner.derived_name("workers"), tags, spec=spec)


def gateway_budget(owner: Owner) -> Json:
    """A drain takes one gateway at a time."""
    tags = owner.labels(GATEWAY)
    spec = {"selector": {"matchLabels": tags}, "maxUnavailable": 1, "unhealthyPodEvictionPolicy": "AlwaysAllow"}
    return _object(owner, "PodDisruptionBudget", owner.derived_name(GATEWAY), tags, spec=spec)


def gateway_deployment(owner: Owner) -> Json:
    tags = owner.labels(GATEWAY)
    # A second pod, on another node, would wait for ever for a volume that the first one holds.
    return _deployment(
        owner, GATEWAY, tags, tags, gateway_template(owner), int(not owner.one_node), owner.spec.gateways
    )


def worker_deployment(owner: Owner, worker: str, shard: Shard | None, template: Json) -> Json:
    """A worker with no shard stands by on a node that was left out."""
    selector = owner.labels("worker") | {labels.WORKER: worker}
    tags = dict(selector)
    if shard:
        tags[labels.SHARD], tags[labels.PRECISION] = shard.name, shard.weights
        tags[labels.LAYER_START], tags[labels.LAYER_END] = str(shard.layer_start), str(shard.layer_end)
    # With a surge a new pod would wait for ever for the old one's GPU; with Recreate, for a pod on a dead node.
    return _deployment(owner, worker, tags, selector, template, surge=0)


def deployment_name(owner: Owner, member: str) -> str:
    return f"{owner.name}-{member}"


def _deployment(
    owner: Owner, member: str, tags: Json, selector: Json, template: Json, surge: int, replicas: int = 1
) -> Json:
    spec = {
        "replicas": replicas,
        "revisionHistoryLimit": 0,
        "selector": {"matchLabels": selector},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": 1 - surge}},
        "template": template,
    }
    return _object(owner, "Deployment", deployment_name(owner, member), tags, spec=spec)
