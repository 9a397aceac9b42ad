"""Driving a real cluster with kubectl, helm and, for faults, kubelab."""

import copy
import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from huggingface_hub import snapshot_download

from tests.support import models
from tests.support.clients import COUNTING, Client, Stream, counted_text, eventually
from tests.support.manifests import ROOT, manifest

MEMORY = "shardwright.dev/memory"
LAB_HOST = "10.77.0.1"  # where a kubelab's pods reach what `kubelab inside` runs
KUBELAB = str(ROOT / "tools" / "kubelab" / "kubelab")
GPT2 = "openai-community/gpt2"  # an architecture that is not supported
HEADER_BYTES = 500_000  # more than three workers read of SmolLM2 beside its weights
OPERATORS = "app.kubernetes.io/component=operator"
OPERATOR = "system:serviceaccount:shardwright:shardwright-operator"
ROUTERS = "app.kubernetes.io/component=router"
ROUTER = "system:serviceaccount:shardwright:shardwright-router"
TAINT = "shardwright.dev/e2e"
NOTICES = {"Degraded", "CacheLimited"}  # conditions that a settled model may have


def run(*command, stdin=None, check=True, env=None):
    done = subprocess.run(list(map(str, command)), input=stdin, capture_output=True, text=True, env=env, timeout=400)
    assert not (check and done.returncode), f"{' '.join(map(str, command))}: {done.stdout}{done.stderr}"
    return done


@contextmanager
def eight_streams(client):
    """They are open when the fault comes, and must all go on with nothing lost or repeated."""
    streams = client.start_counting(streams=8)
    yield
    assert all(stream.is_alive() for stream in streams)
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(Stream.goes_on, streams))


def uids(pods):
    return {pod["metadata"]["uid"] for pod in pods}


def images(pods):
    return {pod["spec"]["containers"][0]["image"] for pod in pods}


def nodes_of(shards):
    return {shard["node"] for shard in shards}


class LabHub:
    def __init__(self, process):
        self._process, self.url = process, process.stdout.readline().strip()
        # The cache is to work however full this machine's disk is.
        self.env = [{"name": "HF_ENDPOINT", "value": self.url}, {"name": "SHARDWRIGHT_CACHE_RESERVE", "value": "0"}]

    def set(self, **attributes):
        """Sets attributes of the Hub, such as `outage`, and returns its counts."""
        print(json.dumps(attributes), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def bytes_sent(self):
        return self.set()["all"]

    def tensor_bytes(self):
        return self.set()["tensors"]


@contextmanager
def lab_hub(token=""):
    """A lab has no route out, so its pods get the model from here."""
    served = {models.SMOLLM: models.download(), GPT2: snapshot_download(GPT2, allow_patterns="config.json")}
    command = [KUBELAB, "inside", sys.executable, "-m", "tests.support.lab_hub", LAB_HOST, token]
    command += [f"{name}={path}" for name, path in served.items()]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield LabHub(process)


class Load(threading.Thread):
    """What the clients of `Cluster.load` have seen so far. A wrong text is a failure too."""

    def __init__(self, lines, expected):
        super().__init__(daemon=True)
        self._lines, self._expected = lines, expected
        self.successes, self.failures = 0, []
        self.longest_pause = 0.0  # that any client waited for a stream's next piece, or for a whole answer
        self._newest = 0.0  # when the latest success began
        self.start()

    def run(self):
        for outcome in map(json.loads, self._lines):
            self.longest_pause = max(self.longest_pause, outcome["pause"])
            if "error" in outcome or outcome["text"] != self._expected:
                self.failures.append(outcome)
            else:
                self.successes, self._newest = self.successes + 1, max(self._newest, outcome["began"])

    def goes_on(self, seconds=120):
        """Whether none has failed, once a request that began after this call is answered."""
        now = time.time()
        eventually(lambda: self.failures or self._newest > now, seconds)
        return not self.failures

    def __repr__(self):
        return f"{self.successes} answers, longest pause {self.longest_pause:.1f} s, failures: {self.failures[:5]}"


class Cluster:
    """`workers` are three nodes that tests label, taint and break. Others are kept free of shards."""

    def __init__(self, kubeconfig, image, api):
        self._api = api
        self.hub_url = os.environ.get("E2E_HF_ENDPOINT", "")
        self.kubeconfig, self.image, self.namespace = str(kubeconfig), image, "default"
        nodes = self.get("nodes")["items"]
        self.is_lab = self.kubectl("config", "current-context").strip() == "kubelab"
        untainted = [n for n in nodes if all(t["key"] == TAINT for t in n["spec"].get("taints", []))]
        names = [node["metadata"]["name"] for node in untainted]
        assert len(names) >= 3, "these tests need three nodes without taints"
        self.workers, self.others = names[:3], names[3:]

    def try_kubectl(self, *arguments, stdin=None, check=False):
        return run(
            "kubectl", "--kubeconfig", self.kubeconfig, "-n", self.namespace, *arguments, stdin=stdin, check=check
        )

    def kubectl(self, *arguments, stdin=None):
        return self.try_kubectl(*arguments, stdin=stdin, check=True).stdout

    def helm(self, *arguments):
        return run("helm", "--kubeconfig", self.kubeconfig, "--namespace", "shardwright", *arguments).stdout

    def lab(self, *arguments):
        return run(KUBELAB, *arguments).stdout

    def get(self, *arguments):
        return json.loads(self.kubectl("get", *arguments, "-o", "json"))

    def apply(self, *objects):
        self.kubectl("apply", "-f", "-", stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}))

    def patch(self, name, spec):
        self.kubectl("patch", "ic", name, "--type", "merge", "-p", json.dumps({"spec": spec}))

    def install(self, *more):
        """In a namespace that admits only restricted pods. Also puts back the values that a test has set."""
        self.restricted_namespace("shardwright")
        repository, _, tag = self.image.rpartition(":")
        values = [f"image.repository={repository}", f"image.tag={tag}", f"hfEndpoint={self.hub_url}"]
        values += [rf"nodeSelector.kubernetes\.io/hostname={node}" for node in self.others[:1]]
        values += ["policy.env={*,PYTHONPATH}"]  # through which workers get their stand-in GPUs
        # Where NetworkPolicies are enforced, metrics are read from the API server's address.
        values += ["networkPolicy.metricsFrom[0].ipBlock.cidr=0.0.0.0/0"]
        flags = [flag for value in values for flag in ("--set-string", value)] + ["--reset-values", "--timeout", "2m"]
        flags += [flag for value in more for flag in ("--set", value)]
        self.helm("upgrade", "--install", "shardwright", ROOT / "helm/shardwright", "--wait", *flags)

    def restricted_namespace(self, name):
        tags = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.apply({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": tags}})

    @contextmanager
    def new_namespace(self):
        """This cluster as seen from a new namespace, which admits only restricted pods."""
        view = copy.copy(self)
        view.namespace = f"e2e-{uuid.uuid4().hex[:8]}"
        view.restricted_namespace(view.namespace)
        try:
            yield view
        finally:
            view.kubectl("delete", "ic,deployments,pods", "--all", "--wait=false")
            view.try_kubectl("delete", "pods", "--all", "--grace-period=1", "--wait=false")
            # They end within a second, but a kubelet takes five to say so.
            view.try_kubectl("delete", "pods", "--all", "--force", "--wait=false")
            view.kubectl("delete", "namespace", view.namespace, "--ignore-not-found", "--wait=false")

    def restricted_pod(self, name, resources=None, **spec):
        """The manifest of a pod that only sleeps."""
        container = {"name": name, "image": self.image, "command": ["sleep", "600"], "resources": resources or {}}
        container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
        spec |= {"containers": [container], "securityContext": security, "terminationGracePeriodSeconds": 1}
        return {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}

    def may(self, who, *questions):
        """Those of the questions, such as "get secrets -A", to which `kubectl auth can-i` says yes."""

        def ask(question):
            answer = self.try_kubectl("auth", "can-i", f"--as={who}", *question.split())
            assert answer.stdout.startswith(("yes", "no")), answer.stderr
            assert "doesn't have a resource type" not in answer.stderr
            return answer.stdout.startswith("yes")

        with ThreadPoolExecutor(4) as pool:
            return [question for question, yes in zip(questions, pool.map(ask, questions), strict=True) if yes]

    def helm_set(self, *values, flags=()):
        flags = [*flags, *(flag for value in values for flag in ("--set", value))]
        self.helm("upgrade", "shardwright", ROOT / "helm/shardwright", "--reuse-values", "--wait", *flags)

    def claim(self, name, mode, folder=None):
        """With a folder, on a volume of its own. A lab's nodes see this machine's files."""
        volume, size = f"{self.namespace}-{name}", {"storage": "1Gi"}
        spec = {"accessModes": [mode], "storageClassName": volume}
        if folder:
            body = spec | {"capacity": size, "hostPath": {"path": str(folder)}}
            self.apply({"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": volume}, "spec": body})
        body = spec | {"resources": {"requests": size}}
        self.apply({"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": name}, "spec": body})

    def operator(self, *arguments):
        return self.kubectl("-n", "shardwright", *arguments)

    def operators(self):
        return self._pods("shardwright", OPERATORS)

    def routers(self):
        return self._pods("shardwright", ROUTERS)

    def _pods(self, namespace, selector):
        found = self._api.read(f"/api/v1/namespaces/{namespace}/pods", labelSelector=selector)["items"]
        return [pod for pod in found if "deletionTimestamp" not in pod["metadata"]]

    def operator_metrics(self, pod):
        path = f"/api/v1/namespaces/shardwright/pods/{pod['metadata']['name']}:8081/proxy/metrics"
        return self.kubectl("get", "--raw", path)

    def leader(self):
        """The operator's pod that holds the Lease."""

        def holder():
            name = self.operator("get", "lease/shardwright-operator", "-o", "jsonpath={.spec.holderIdentity}")
            return next((pod for pod in self.operators() if pod["metadata"]["name"] == name), None)

        return eventually(holder, every=0.5)

    def pod_metric(self, pod, name):
        """The value, or None if the pod does not answer."""
        path = f"/api/v1/namespaces/{pod['metadata']['namespace']}/pods/{pod['metadata']['name']}:8001/proxy/metrics"
        found = re.search(rf"^{re.escape(name)} (.+)", self._api.text_if_any(path), re.M)
        return found and float(found[1])

    def set_memory(self, *sizes):
        wanted = dict(zip(self.workers + self.others, [*sizes, *["1Mi"] * len(self.others)], strict=True))
        for size in dict.fromkeys(wanted.values()):
            self.kubectl("label", "--overwrite", "node", *(n for n in wanted if wanted[n] == size), f"{MEMORY}={size}")

    def set_gpu(self, node, mib, units=1, **labels):
        tags = {"memory": mib, "count": 1, **labels}
        self.kubectl(
            "label", "--overwrite", "node", node, f"{MEMORY}-", *(f"nvidia.com/gpu.{k}={v}" for k, v in tags.items())
        )
        self._offer_gpus(node, str(units))
        eventually(lambda: self.get("node", node)["status"]["allocatable"].get("nvidia.com/gpu") == str(units))

    def _offer_gpus(self, node, units):
        status = {kind: {"nvidia.com/gpu": units} for kind in ("capacity", "allocatable")}
        self.kubectl(
            "patch", "node", node, "--subresource=status", "--type=merge", "-p", json.dumps({"status": status})
        )

    def mend(self):
        def are_ready():
            conditions = (
                each for node in self._api.read("/api/v1/nodes")["items"] for each in node["status"]["conditions"]
            )
            return all(each["status"] == "True" for each in conditions if each["type"] == "Ready")

        def mend_node(node):
            self.lab("start", node)
            self.lab("heal", node)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(mend_node, self.workers + self.others))
        eventually(are_ready, 120)

    def reset_nodes(self):
        for item in self.get("nodes", *self.workers, *self.others)["items"]:
            node = item["metadata"]["name"]
            if added := [key for key in item["metadata"]["labels"] if key.startswith("nvidia.com/gpu.")]:
                self.kubectl("label", "node", node, *(f"{key}-" for key in added))
                self._offer_gpus(node, None)
            if item["spec"].get("unschedulable"):
                self.kubectl("uncordon", node)
            if any(taint["key"] == TAINT for taint in item["spec"].get("taints", [])):
                self.kubectl("taint", "node", node, f"{TAINT}-")

    def guarded_model(self, name="test", placement=None, model=None, **spec):
        """A manifest whose gateway cannot land on the nodes that a test is going to break."""
        if self.others:
            self.kubectl("taint", "--overwrite", "node", *self.workers, f"{TAINT}:NoSchedule")
        placement = {"shardCount": 3, "tolerations": [{"key": TAINT, "operator": "Exists"}], **(placement or {})}
        return manifest(
            f"hf://{models.SMOLLM}", name, {"maxSeqLen": 2048, **(model or {})}, placement=placement, **spec
        )

    def model(self, name="test"):
        return self._api.read(f"/apis/shardwright.dev/v1alpha1/namespaces/{self.namespace}/inferenceclusters/{name}")

    def status(self, name="test"):
        return self.model(name)["status"]

    def shards(self, name="test"):
        return self.status(name).get("plan", {"pipelines": [{"shards": []}]})["pipelines"][0]["shards"]

    def condition(self, kind, name="test"):
        """The condition if it is true of the current spec, else None."""
        item = self.model(name)
        current = (
            c for c in item["status"].get("conditions", []) if c["observedGeneration"] == item["metadata"]["generation"]
        )
        return next((c for c in current if c["type"] == kind and c["status"] == "True"), None)

    def await_condition(self, kind, name="test", seconds=120):
        return eventually(lambda: self.condition(kind, name), seconds, 0.5)

    def await_settled(self, name="test", check=lambda shards: True, seconds=120):
        def settled():
            item = self.model(name)
            status = item["status"]
            holding = {c["type"] for c in status.get("conditions", []) if c["status"] == "True"} - NOTICES
            if status["observedGeneration"] == item["metadata"]["generation"] and holding == {"Ready"}:
                shards = status["plan"]["pipelines"][0]["shards"]
                return check(shards) and shards
            return None

        return eventually(settled, seconds, 0.5)

    def events(self, name="test"):
        found = self.get(
            "events", "--field-selector", f"involvedObject.kind=InferenceCluster,involvedObject.name={name}"
        )
        return [f"{event['reason']}: {event['message']}" for event in found["items"]]

    def await_standby(self, name="test"):
        """Returns the shards, once the nodes have fetched what they would need if one of them were lost."""

        def is_done():
            shards, status = self.await_settled(name), self.status(name)
            return status.get("standby", {}).get("done") and "preparing" not in status and shards

        return eventually(is_done, 120, 0.5)

    def pods(self, component="worker", name=None):
        selector = f"app.kubernetes.io/component={component}" + (f",shardwright.dev/cluster={name}" if name else "")
        return self._pods(self.namespace, selector)

    def ready_gateways(self, name="test"):
        pods = self.pods("gateway", name)
        return [pod for pod in pods if any(each["ready"] for each in pod["status"].get("containerStatuses", []))]

    def pod_of(self, shard):
        return next(
            pod for pod in self.pods() if pod["metadata"]["labels"]["shardwright.dev/worker"] == shard["worker"]
        )

    def signal(self, shard, number):
        assert self.kill(self.pod_of(shard), number), f"{shard['worker']} is not running"

    def kill(self, pod, number):
        """Signal a pod's process, from outside its container. Returns whether there was one."""
        done = run(KUBELAB, "signal", pod["spec"]["nodeName"], pod["metadata"]["uid"], int(number), check=False)
        return not done.returncode

    @contextmanager
    def forwarded(self, *target):
        """The URL of a port-forward to the API's port."""
        command = ["kubectl", "--kubeconfig", self.kubeconfig, "-n", self.namespace, "port-forward", *target, ":8000"]
        with tempfile.NamedTemporaryFile("r") as log, open(log.name, "w") as output:
            process = subprocess.Popen(command, stdout=output, stderr=output)
            try:
                address = eventually(lambda: re.search(r"127\.0\.0\.1:\d+", Path(log.name).read_text()))
                yield f"http://{address[0]}"
            finally:
                process.kill()
                process.wait()

    @contextmanager
    def client(self, name="test"):
        with self.forwarded(f"svc/{name}") as url:
            yield Client(url)

    def await_routes(self, node, name="test"):
        """Waits until the Service leads from a lab's node to exactly the ready gateways.

        A node's kube-proxy follows the pods' readiness a second or more behind.
        """

        def is_in_step():
            rules = self.lab("on", node, "nft", "list", "table", "ip", "kube-proxy")
            routed = re.findall(rf"chain endpoint-\w+-{self.namespace}/{name}/[^}}]*dnat to ([\d.]+):", rules)
            return routed and set(routed) == {pod["status"]["podIP"] for pod in self.ready_gateways(name)}

        eventually(is_in_step, every=0.2)

    @contextmanager
    def load(self, name="test", clients=3, tokens=12):
        """Steady requests through the Service, from a lab's node that tests do not break.

        It starts once one is answered, and at the end waits for those under way. A port-forward would not do: it
        sticks to one pod, and goes through the API server.
        """
        self.await_routes(self.others[0], name)
        address = f"{self.get('service', name)['spec']['clusterIP']}:8000"
        command = [KUBELAB, "on", self.others[0], sys.executable, "-m", "tests.support.lab_load", address]
        command += [str(clients), COUNTING, str(tokens)]
        with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
            load = Load(process.stdout, counted_text(tokens))
            try:
                assert load.goes_on(), load
                yield load
            finally:
                process.stdin.close()
                load.join()
                print(load)
        assert not process.returncode

    def describe(self):
        """For a failed test's output."""
        parts = [
            self.try_kubectl("get", "pods,persistentvolumeclaims", "-o", "wide"),
            self.try_kubectl("get", "ic", "-o", "jsonpath={..status}"),
        ]
        parts += [self.try_kubectl("-n", "shardwright", "logs", "-l", OPERATORS, "--tail=40", "--prefix")]
        parts += [self.try_kubectl("-n", "shardwright", "logs", "-l", ROUTERS, "--tail=15", "--prefix")]
        parts += [self.try_kubectl("logs", "-l", "shardwright.dev/cluster", "--tail=15", "--prefix", "--ignore-errors")]
        return "\n".join(part.stdout for part in parts)
