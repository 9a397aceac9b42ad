"""The pods of workers and gateways."""

import os
from dataclasses import dataclass

from shardwright import labels
from shardwright.control import API_PORT, CONTROL_PORT, DRAIN_SECONDS, GATEWAY, LINK_PORT, VOLUME_PATH
from shardwright.plan import CPU
from shardwright.planning.claims import GPU_WORKER_HOST_BYTES
from shardwright.records import Json, digest
from shardwright.spec import Spec
from shardwright_operator.kube.api import FIELD_MANAGER

ASSIGNMENT_FILE = "assignment.json"
_USER = 65532
_GATEWAY_PATIENCE_SECONDS = 10  # on a node that is gone, in place of Kubernetes' 300


@dataclass(frozen=True)
class Settings:
    """From the chart."""

    image: str
    pull_policy: str = "IfNotPresent"
    pull_secrets: tuple[str, ...] = ()
    hub_endpoint: str = ""

    @classmethod
    def from_environment(cls) -> "Settings":
        secrets = tuple(filter(None, os.environ.get("SHARDWRIGHT_PULL_SECRETS", "").split(",")))
        policy = os.environ.get("SHARDWRIGHT_PULL_POLICY", cls.pull_policy)
        return cls(os.environ["SHARDWRIGHT_IMAGE"], policy, secrets, os.environ.get("HF_ENDPOINT", ""))


@dataclass(frozen=True)
class Owner:
    """An InferenceCluster, as what is built for it needs to know it."""

    name: str
    namespace: str
    uid: str
    spec: Spec
    settings: Settings

    def labels(self, component: str) -> dict[str, str]:
        return {labels.MANAGED_BY: FIELD_MANAGER, labels.CLUSTER: self.name, labels.COMPONENT: component}

    def derived_name(self, suffix: str) -> str:
        """Within the 63 characters of a Service's name."""
        name = f"{self.name}-{suffix}"
        return name if len(name) <= 63 else f"{self.name[: 56 - len(suffix)]}-{digest(self.name)[:5]}-{suffix}"

    @property
    def pods_digest(self) -> str:
        return digest(worker_template(self, "", "", CPU, 0))


def worker_template(owner: Owner, worker: str, node: str, resource: str, memory: int) -> Json:
    """Nothing here depends on its layers, so a new range never restarts it."""
    pods = owner.spec.pods
    resources: Json = {"requests": {CPU: str(memory)}}
    if resource != CPU:
        resources = {"requests": {CPU: str(GPU_WORKER_HOST_BYTES), resource: "1"}, "limits": {resource: "1"}}
    if pods.cpu is not None:
        resources["requests"]["cpu"] = str(pods.cpu)
    on_node = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}
    template = _template(owner, "worker", worker, resources, {"name": "links", "containerPort": LINK_PORT})
    template["metadata"]["labels"][labels.WORKER] = worker
    template["spec"] |= {
        "affinity": {
            "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [on_node]}}
        },
        "tolerations": [
            item.model_dump(by_alias=True, exclude_defaults=True) for item in owner.spec.placement.tolerations
        ],
        "hostname": worker,
        "subdomain": owner.derived_name("workers"),
        "terminationGracePeriodSeconds": 1,
    }
    if pods.runtime_class_name:
        template["spec"]["runtimeClassName"] = pods.runtime_class_name
    return template


def gateway_template(owner: Owner) -> Json:
    resources = {"requests": {CPU: "256Mi", "cpu": "50m"}}
    template = _template(owner, GATEWAY, GATEWAY, resources, {"name": "api", "containerPort": API_PORT})
    gone = {"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": _GATEWAY_PATIENCE_SECONDS}
    template["spec"] |= {
        "tolerations": [{"key": f"node.kubernetes.io/{state}", **gone} for state in ("not-ready", "unreachable")],
        "terminationGracePeriodSeconds": DRAIN_SECONDS + 10,
    }
    return template


def _template(owner: Owner, component: str, member: str, resources: Json, port: Json) -> Json:
    spec, settings = owner.spec, owner.settings
    volumes: dict[str, tuple[str, Json]] = {
        "scratch": ("/tmp", {"emptyDir": {}}),
        "assignment": ("/etc/shardwright", {"configMap": {"name": owner.derived_name("plan"), "optional": True}}),
    }
    if claim := spec.model.claim:
        volumes["model"] = (VOLUME_PATH, {"persistentVolumeClaim": {"claimName": claim, "readOnly": True}})
    alive = {"httpGet": {"path": "/health", "port": "control"}, "timeoutSeconds": 5}
    saved = [f"{volumes[name][0]}/{ASSIGNMENT_FILE}" for name in ("scratch", "assignment")]
    container = {
        "name": component,
        "image": settings.image,
        "imagePullPolicy": settings.pull_policy,
        "command": ["python", "-m", f"shardwright_{component}"],
        "args": ["--cluster", owner.uid, "--name", member, "--saved", *saved],
        "env": _environment(owner),
        "ports": [port, {"name": "control", "containerPort": CONTROL_PORT}],
        "resources": resources,
        "volumeMounts": [
            {"name": name, "mountPath": path, "readOnly": name != "scratch"} for name, (path, _) in volumes.items()
        ],
        # Neither probe waits for the model: a gateway holds requests meanwhile, and a slow download is no fault.
        "startupProbe": alive | {"periodSeconds": 1, "failureThreshold": 120},
        "livenessProbe": alive | {"periodSeconds": 10, "failureThreshold": 6},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
    }
    secrets = dict.fromkeys([*settings.pull_secrets, *(secret.name for secret in spec.pods.image_pull_secrets)])
    pod = {
        "containers": [container],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        "imagePullSecrets": [{"name": name} for name in secrets],
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {"runAsNonRoot": True, "runAsUser": _USER, "seccompProfile": {"type": "RuntimeDefault"}},
    }
    if spec.pods.priority_class_name:
        pod["priorityClassName"] = spec.pods.priority_class_name
    theirs = {key: value for key, value in spec.pods.labels.items() if key != labels.WORKER}
    return {"metadata": {"labels": theirs | owner.labels(component), "annotations": spec.pods.annotations}, "spec": pod}


def _environment(owner: Owner) -> list[Json]:
    variables: list[Json] = []
    if owner.settings.hub_endpoint:
        variables.append({"name": "HF_ENDPOINT", "value": owner.settings.hub_endpoint})
    if secret := owner.spec.model.token_secret_ref:
        variables.append({"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": secret.to_json()}})
    variables += [variable.to_json() for variable in owner.spec.pods.env]
    return list({variable["name"]: variable for variable in variables}.values())
