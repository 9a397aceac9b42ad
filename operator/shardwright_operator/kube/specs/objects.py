"""The objects that an InferenceCluster owns, as plain manifests."""

from base64 import b64encode

from shardwright.api import labels
from shardwright.api.plan import Shard
from shardwright.api.spec import API_VERSION, KIND
from shardwright.protocol.control import API_PORT, CONTROL_PORT, GATEWAY, LINK_PORT, OPERATOR_PORT, Assignment
from shardwright.records import Json
from shardwright_operator.kube.client.api import FIELD_MANAGER, OWNED
from shardwright_operator.kube.specs.templates import ASSIGNMENT_FILE, Owner, gateway_template, secret_name

# The chart's admission policy lets the operator write no other types.
MEMBER_SECRET, KEYS_SECRET = "shardwright.dev/member", "shardwright.dev/keys"


def reference(name: str, uid: str) -> Json:
    return {"apiVersion": API_VERSION, "kind": KIND, "name": name, "uid": uid}


def _object(owner: Owner, kind: str, name: str, tags: dict[str, str], **body: Json) -> Json:
    owners = [reference(owner.name, owner.uid) | {"controller": True}]
    metadata = {"name": name, "namespace": owner.namespace, "labels": tags, "ownerReferences": owners}
    return {"apiVersion": OWNED[kind].api_version, "kind": kind, "metadata": metadata, **body}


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


def member_secret(cluster: Json, role: str, files: dict[str, str]) -> Json:
    """From the InferenceCluster's metadata alone, since its pods need renewals even while its spec is refused."""
    metadata = {
        "name": secret_name(cluster["name"], cluster["uid"], role),
        "namespace": cluster["namespace"],
        "labels": {labels.MANAGED_BY: FIELD_MANAGER, labels.CLUSTER: cluster["name"], labels.COMPONENT: role},
        "ownerReferences": [reference(cluster["name"], cluster["uid"]) | {"controller": True}],
    }
    data = {name: b64encode(text.encode()).decode() for name, text in files.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": MEMBER_SECRET, "data": data}


def keys_secret(namespace: str, name: str, data: dict[str, str]) -> Json:
    """The operator's own. Nothing owns it, so it outlasts the chart, as models do."""
    metadata = {"name": name, "namespace": namespace, "labels": {labels.MANAGED_BY: FIELD_MANAGER}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": KEYS_SECRET, "data": data}


def network_policy(owner: Owner, peers: dict[str, list[Json]]) -> Json:
    """For what comes in. An empty list of peers means anyone."""

    def rule(sources: list[Json], port: int, *protocols: str) -> Json:
        ports = [{"port": port, "protocol": protocol} for protocol in ("TCP", *protocols)]
        return {"ports": ports} | ({"from": sources} if sources else {})

    members = {"matchLabels": {labels.MANAGED_BY: FIELD_MANAGER, labels.CLUSTER: owner.name}}
    rules = [
        rule(peers.get("api", []), API_PORT),
        rule(peers.get("metrics", []), CONTROL_PORT),
        rule([{"podSelector": members}], LINK_PORT, "UDP"),
        rule(peers["operator"], OPERATOR_PORT),
    ]
    spec = {"podSelector": members, "policyTypes": ["Ingress"], "ingress": rules}
    return _object(owner, "NetworkPolicy", owner.derived_name("members"), owner.labels("members"), spec=spec)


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
