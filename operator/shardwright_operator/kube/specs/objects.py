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
MEMBER_SECRET = "shardwright.dev/member"
KEYS_SECRET = "shardwright.dev/keys"


def all_but_workers(owner: Owner, assignment: Assignment) -> list[Json]:
    """Build every object but the Secrets and the workers' Deployments, in the order in which to apply them."""
    peers = owner.settings.network_peers
    policies = [network_policy(owner, peers)] if peers else []
    return [
        *policies,
        service(owner),
        headless_service(owner),
        assignment_config_map(owner, assignment),
        worker_disruption_budget(owner),
        gateway_disruption_budget(owner),
        gateway_deployment(owner),
    ]


def cluster_reference(name: str, uid: str) -> Json:
    return {"apiVersion": API_VERSION, "kind": KIND, "name": name, "uid": uid}


def _object(owner: Owner, kind: str, name: str, object_labels: dict[str, str], **body: Json) -> Json:
    owners = [cluster_reference(owner.name, owner.uid) | {"controller": True}]
    metadata = {"name": name, "namespace": owner.namespace, "labels": object_labels, "ownerReferences": owners}
    return {"apiVersion": OWNED[kind].api_version, "kind": kind, "metadata": metadata, **body}


def service(owner: Owner) -> Json:
    """Build the Service through which clients reach the gateways."""
    ports = [{"name": "api", "port": API_PORT, "targetPort": "api", "appProtocol": "http"}]
    object_labels = owner.labels(GATEWAY)
    return _object(owner, "Service", owner.name, object_labels, spec={"selector": object_labels, "ports": ports})


def headless_service(owner: Owner) -> Json:
    """Build the headless Service that gives each worker a name in DNS."""
    object_labels = owner.labels("worker")
    spec = {"selector": object_labels, "clusterIP": "None", "publishNotReadyAddresses": True}
    return _object(owner, "Service", owner.derived_name("workers"), object_labels, spec=spec)


def assignment_config_map(owner: Owner, assignment: Assignment) -> Json:
    """Build the ConfigMap with the assignment that a new pod starts from, with or without an operator."""
    plans = [plan.bare().model_copy(update={"excluded": []}) for plan in assignment.plans]
    saved = assignment.model_copy(update={"plans": plans})
    # Conditions change all through a load, and would be stale by the time that a pod read them.
    text = saved.model_dump_json(by_alias=True, exclude_none=True, exclude={"standing": {"conditions", "excluded"}})
    return _object(owner, "ConfigMap", owner.derived_name("plan"), owner.labels("plan"), data={ASSIGNMENT_FILE: text})


def member_secret(cluster: Json, role: str, files: dict[str, str]) -> Json:
    """Build the Secret with one role's certificate and key.

    It needs only the InferenceCluster's metadata, since pods need renewals even while the spec is refused.
    """
    metadata = {
        "name": secret_name(cluster["name"], cluster["uid"], role),
        "namespace": cluster["namespace"],
        "labels": {labels.MANAGED_BY: FIELD_MANAGER, labels.CLUSTER: cluster["name"], labels.COMPONENT: role},
        "ownerReferences": [cluster_reference(cluster["name"], cluster["uid"]) | {"controller": True}],
    }
    data = {name: b64encode(text.encode()).decode() for name, text in files.items()}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": MEMBER_SECRET, "data": data}


def keys_secret(namespace: str, name: str, data: dict[str, str]) -> Json:
    """Build the operator's own Secret. Nothing owns it, so it outlasts the chart, as models do."""
    metadata = {"name": name, "namespace": namespace, "labels": {labels.MANAGED_BY: FIELD_MANAGER}}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "type": KEYS_SECRET, "data": data}


def network_policy(owner: Owner, peers: dict[str, list[Json]]) -> Json:
    """Build the NetworkPolicy for the members' ingress. An empty list of peers means anyone."""

    def rule(sources: list[Json], port: int, *protocols: str) -> Json:
        ports = [{"port": port, "protocol": protocol} for protocol in ("TCP", *protocols)]
        return {"ports": ports, "from": sources} if sources else {"ports": ports}

    members = {"matchLabels": {labels.MANAGED_BY: FIELD_MANAGER, labels.CLUSTER: owner.name}}
    rules = [
        rule(peers.get("api", []), API_PORT),
        rule(peers.get("metrics", []), CONTROL_PORT),
        rule([{"podSelector": members}], LINK_PORT, "UDP"),
        rule(peers["operator"], OPERATOR_PORT),
    ]
    spec = {"podSelector": members, "policyTypes": ["Ingress"], "ingress": rules}
    return _object(owner, "NetworkPolicy", owner.derived_name("members"), owner.labels("members"), spec=spec)


def worker_disruption_budget(owner: Owner) -> Json:
    """Build the budget that makes a drain wait until the shard has moved and its Deployment is gone."""
    object_labels = owner.labels("worker")
    spec = {
        "selector": {"matchLabels": object_labels},
        "maxUnavailable": 0,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return _object(owner, "PodDisruptionBudget", owner.derived_name("workers"), object_labels, spec=spec)


def gateway_disruption_budget(owner: Owner) -> Json:
    """Build the budget that lets a drain take one gateway at a time."""
    object_labels = owner.labels(GATEWAY)
    spec = {
        "selector": {"matchLabels": object_labels},
        "maxUnavailable": 1,
        "unhealthyPodEvictionPolicy": "AlwaysAllow",
    }
    return _object(owner, "PodDisruptionBudget", owner.derived_name(GATEWAY), object_labels, spec=spec)


def gateway_deployment(owner: Owner) -> Json:
    selector = owner.labels(GATEWAY)
    # A second pod, on another node, would wait for ever for a volume that the first one holds.
    surge = 0 if owner.one_node else 1
    return _deployment(owner, GATEWAY, selector, selector, gateway_template(owner), surge, owner.spec.gateways)


def worker_deployment(owner: Owner, worker: str, shard: Shard | None, template: Json) -> Json:
    """Build a worker's Deployment. A worker with no shard stands by on a quarantined node."""
    selector = owner.labels("worker") | {labels.WORKER: worker}
    object_labels = dict(selector)
    if shard:
        object_labels |= {
            labels.SHARD: shard.name,
            labels.PRECISION: shard.weights,
            labels.LAYER_START: str(shard.layer_start),
            labels.LAYER_END: str(shard.layer_end),
        }
    # With a surge a new pod would wait for ever for the old one's GPU; with Recreate, for a pod on a dead node.
    return _deployment(owner, worker, object_labels, selector, template, surge=0)


def deployment_name(owner: Owner, member: str) -> str:
    return f"{owner.name}-{member}"


def _deployment(
    owner: Owner, member: str, object_labels: Json, selector: Json, template: Json, surge: int, replicas: int = 1
) -> Json:
    spec = {
        "replicas": replicas,
        "revisionHistoryLimit": 0,
        "selector": {"matchLabels": selector},
        "strategy": {"type": "RollingUpdate", "rollingUpdate": {"maxSurge": surge, "maxUnavailable": 1 - surge}},
        "template": template,
    }
    return _object(owner, "Deployment", deployment_name(owner, member), object_labels, spec=spec)
