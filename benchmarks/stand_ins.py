"""What a bare API server lacks: Nodes and Pods of a real cluster's size, and members that answer the operator.

A member here holds no model. It has a Pod object, an address on loopback and its InferenceCluster's certificate, takes
assignments, and reports every epoch as loaded and every link as clean.
"""

import asyncio
import hashlib
from base64 import b64decode
from datetime import UTC, datetime
from itertools import count

from aiohttp import web

from shardwright.api import labels
from shardwright.protocol.control import (
    GATEWAY,
    OPERATOR_PORT,
    Assignment,
    GatewayReport,
    LinkReport,
    WorkerReport,
    identity,
)
from shardwright.quantity import GIB
from shardwright.runtime.tls import Credentials
from shardwright_operator.kube.cache.lists import MANAGED_SELECTOR
from shardwright_operator.kube.client.api import OWNED, PODS, SECRETS
from tests.support.manifests import gpu_node
from tests.support.planning import profile

MODEL = profile([GIB * 13 // 8] * 80, 2 * GIB, 2 * GIB, 4096)  # the size of a 70B Llama
CONDITIONS = ("MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable", "Ready")


def _hash(*parts):
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def beating(node):
    now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    node["status"]["conditions"] = [
        {"type": kind, "status": str(kind == "Ready"), "lastHeartbeatTime": now, "message": f"the kubelet's {kind}"}
        for kind in CONDITIONS
    ]
    return node


def node(number):
    """With the labels of Node Feature Discovery, and the 50 images that a kubelet reports at most."""
    name, repository = f"node-{number:03}.compute.internal", "registry.example/platform/service"
    tags = {f"feature.node.kubernetes.io/cpu-cpuid.FEATURE{i}": "true" for i in range(70)}
    tags |= {"kubernetes.io/hostname": name, "topology.kubernetes.io/zone": "abc"[number % 3]}
    body = gpu_node(name, (24, 48, 80, 48)[number % 4] * 1024, labels=tags, memory="256Gi")
    body["metadata"]["annotations"] = {f"node.example/note-{i}": _hash(number, i) for i in range(8)}
    body["status"]["capacity"] = body["status"]["allocatable"]
    body["status"]["images"] = [
        {"names": [f"{repository}-{i}@sha256:{_hash(i)}", f"{repository}-{i}:v1.{i}"], "sizeBytes": 10**8}
        for i in range(50)
    ]
    return beating(body)


def bystander(number, node_name):
    """Someone else's pod."""
    app = f"app-{number % 400}"
    containers = [
        {
            "name": name,
            "image": f"registry.example/{app}/{name}:v1",
            "env": [{"name": f"SETTING_{i}", "value": _hash(number, i)[:24]} for i in range(12)],
            "resources": {"requests": {"cpu": f"{10 + number % 40}m", "memory": f"{64 + number % 400}Mi"}},
            "readinessProbe": {"httpGet": {"path": "/ready", "port": 8080}},
        }
        for name in ("main", "proxy")
    ]
    metadata = {"name": f"{app}-{number}", "namespace": "default", "labels": {"app": app}}
    return {"metadata": metadata, "spec": {"nodeName": node_name, "containers": containers}}


class Member:
    def __init__(self, uid, name):
        self._identity, self._name, self._assignment, self._digest = identity(uid, name), name, None, None

    async def answer(self, request):
        if request.method == "PUT":
            self._assignment = Assignment.model_validate_json(await request.read())
            self._digest = self._assignment.digest()
        return web.json_response(self._report().beyond(request.query["known"]).to_json())

    def _report(self):
        told, clean = self._assignment, LinkReport(sent=2000, received=2000, silent_seconds=0.1)
        plans, peers = (told.plans, told.addresses.keys() - {self._name}) if told else ([], [])
        common = {"identity": self._identity, "assignment": self._digest, "links": dict.fromkeys(peers, clean)}
        if self._name != GATEWAY:
            ready = [plan.epoch for plan in plans if plan.shard(self._name)]
            return WorkerReport(**common, ready=ready, device="GPU", on_gpu=True)
        epochs = [plan.epoch for plan in plans[-1:]]
        model = {"model": told.model.model_copy(update={"commit": "c0ffee"}), "profile": MODEL} if told else {}
        model |= {"profile_digest": "the only one"} if told else {}
        return GatewayReport(**common, **model, connected=epochs, in_use=epochs, serving=max(epochs, default=None))


async def run_pods(api, folder, gateway_node):
    """In place of the controllers, the scheduler and the kubelets: a running pod for each Deployment."""
    running, numbers = {}, count()
    try:
        while True:
            wanted = {
                item["metadata"]["uid"]: item
                for item in await api.list(OWNED["Deployment"], label_selector=MANAGED_SELECTOR)
            }
            for uid in wanted.keys() - running.keys():
                running[uid] = await _start(api, wanted[uid], next(numbers), folder, gateway_node)
            for uid in running.keys() - wanted.keys():
                pod, server = running.pop(uid)
                await server.cleanup()
                await api.replace_status(PODS, pod | {"status": {"phase": "Succeeded"}})
            await asyncio.sleep(1)
    finally:
        await asyncio.gather(*(server.cleanup() for _, server in running.values()))


async def _start(api, deployment, number, folder, gateway_node):
    template, namespace = deployment["spec"]["template"], deployment["metadata"]["namespace"]
    spec, host = template["spec"], f"127.1.{number // 250}.{number % 250 + 1}"
    name = template["metadata"]["labels"].get(labels.WORKER, GATEWAY)
    spec["nodeName"] = gateway_node
    if name != GATEWAY:
        (term,) = spec["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"][
            "nodeSelectorTerms"
        ]
        spec["nodeName"] = term["matchFields"][0]["values"][0]
    (secret,) = (volume["secret"]["secretName"] for volume in spec["volumes"] if "secret" in volume)
    (mount := folder / host).mkdir()
    for file, content in (await api.get(SECRETS, namespace, secret))["data"].items():
        (mount / file).write_bytes(b64decode(content))
    member = Member(deployment["metadata"]["ownerReferences"][0]["uid"], name)
    server = web.ServerRunner(web.Server(member.answer, access_log=None), shutdown_timeout=0.1)
    await server.setup()
    await web.TCPSite(server, host, OPERATOR_PORT, ssl_context=Credentials(mount).context(server=True)).start()
    metadata = template["metadata"] | {"name": f"{deployment['metadata']['name']}-{number}", "namespace": namespace}
    pod = await api.create(PODS, {"metadata": metadata, "spec": spec})
    pod["status"] |= {"phase": "Running", "podIP": host, "conditions": [{"type": "Ready", "status": "True"}]}
    return await api.replace_status(PODS, pod), server
