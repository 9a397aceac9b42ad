"""GPUs here are only a label and a resource: workers hold them, find no device, and compute on the CPU."""

import json

from shardwright.quantity import parse_quantity
from tests.support import models
from tests.support.clients import eventually
from tests.support.local import shardwright
from tests.support.manifests import manifest, save

SOURCE = f"hf://{models.SMOLLM}"
FULL_ONLY = {"minimum": "Full"}


def small_model(name="test", **spec):
    return manifest(SOURCE, name, {"maxSeqLen": 1024}, **spec)


def hog(lab, node, limits):
    return lab.restricted_pod("hog", {"limits": limits}, nodeName=node)


def test_p3_a_time_sliced_gpu_counts_once_and_p6_a_held_one_not_at_all(lab, tmp_path):
    sliced, held, _ = lab.workers
    lab.set_memory("1Mi", "1Mi", "1Mi")
    lab.set_gpu(sliced, 4200, units=4, replicas=4)
    lab.set_gpu(held, 8192)
    lab.apply(hog(lab, held, {"nvidia.com/gpu": 1}))
    lab.kubectl("wait", "--for=condition=Ready", "pod/hog")

    model = small_model(quantization=FULL_ONLY)
    done = shardwright("plan", save(tmp_path / "m.yaml", model), "-o", "json", env={"KUBECONFIG": lab.kubeconfig})
    *on_gpu, on_cpu = json.loads(done.stdout)["pipelines"][0]["shards"]
    assert [(shard["node"], shard["budgetBytes"]) for shard in on_gpu] == [(sliced, 1050 * 2**20)] * 4
    assert (on_cpu["node"], on_cpu["resource"]) == (sliced, "memory")

    lab.set_gpu(sliced, 4400, units=4, replicas=4)
    # Once the workers have found no GPU, one shard would be faster than four that share the node's cores.
    lab.apply(small_model(quantization=FULL_ONLY, placement={"shardCount": 4}))
    shards = lab.await_settled()
    assert [(shard["node"], shard["budgetBytes"]) for shard in shards] == [(sliced, 1100 * 2**20)] * 4
    assert all(pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"} for pod in lab.pods())
    assert [pod["status"]["phase"] for pod in lab.pods()] == ["Running"] * len(shards)
    reasons = {item["node"]: item["reason"] for item in lab.status()["plan"]["excluded"]}
    assert "other pods hold all of its nvidia.com/gpu" in reasons[held]
    assert any("finds no GPU" in event for event in lab.events())
    assert "runtime class" in lab.condition("Degraded")["message"]


def test_of_two_that_want_the_same_memory_one_waits_and_then_starts(cluster):
    cluster.set_memory("300Mi", "300Mi", "1Mi")
    cluster.apply(small_model("a", quantization=FULL_ONLY), small_model("b", quantization=FULL_ONLY))
    first = eventually(lambda: next((name for name in "ab" if cluster.condition("Ready", name)), None), 120, 0.5)
    second = "ab".replace(first, "")
    assert "does not fit" in cluster.await_condition("Stalled", second)["message"]
    assert {pod["metadata"]["labels"]["shardwright.dev/cluster"] for pod in cluster.pods()} == {first}

    cluster.kubectl("delete", "ic", first)
    cluster.await_settled(second)


def test_a_worker_gives_up_a_request_that_keeps_new_ones_off_its_node(lab):
    node = lab.workers[0]
    lab.set_memory("1Gi", "1Mi", "1Mi")
    lab.apply(lab.guarded_model(placement={"shardCount": 1}, model={"maxSeqLen": 8192}))
    (shard,) = lab.await_settled()
    free = parse_quantity(lab.get("node", node)["status"]["allocatable"]["memory"]) - shard["memoryBytes"]
    lab.apply(hog(lab, node, {"memory": str(free - 100 * 2**20)}))
    lab.kubectl("wait", "--for=condition=Ready", "pod/hog")
    lab.patch("test", {"placement": {"shardCount": 2}, "model": {"maxSeqLen": 512}})
    assert len(lab.await_settled()) == 2
