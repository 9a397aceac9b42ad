"""GPUs here are only a label and a resource: workers hold them, find no device, and compute on the CPU."""

from tests.support import models
from tests.support.clients import counted_text, eventually
from tests.support.manifests import manifest

SOURCE = f"hf://{models.SMOLLM}"
FULL_ONLY = {"minimum": "Full"}


def small_model(name="test", **spec):
    return manifest(SOURCE, name, {"maxSeqLen": 1024}, **spec)


def test_p3_a_time_sliced_gpu_counts_once_and_p6_a_held_one_not_at_all(lab):
    sliced, held, _ = lab.workers
    lab.set_memory("1Mi", "1Mi", "1Mi")
    lab.set_gpu(sliced, 600, units=4, replicas=4)
    lab.set_gpu(held, 8192)
    container = {
        "name": "hog",
        "image": lab.image,
        "command": ["sleep", "600"],
        "resources": {"limits": {"nvidia.com/gpu": 1}},
    }
    container["securityContext"] = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    security = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    hog = {"containers": [container], "securityContext": security, "nodeSelector": {"kubernetes.io/hostname": held}}
    lab.apply({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "hog"}, "spec": hog})
    lab.kubectl("wait", "--for=condition=Ready", "pod/hog")

    lab.apply(small_model(quantization=FULL_ONLY))
    assert "1 node offers 540.0 MiB" in lab.await_condition("Stalled")["message"]
    assert not lab.pods()

    lab.set_gpu(sliced, 900, units=4, replicas=4)
    shards = lab.await_settled()
    assert {(shard["node"], shard["budgetBytes"]) for shard in shards} == {(sliced, 225 * 2**20)}
    assert all(pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "1"} for pod in lab.pods())
    assert [pod["status"]["phase"] for pod in lab.pods()] == ["Running"] * len(shards)
    reasons = {item["node"]: item["reason"] for item in lab.status()["plan"]["excluded"]}
    assert "other pods hold all of its nvidia.com/gpu" in reasons[held]
    assert any("finds no GPU" in event for event in lab.events())


def test_of_two_that_want_the_same_memory_one_waits_and_then_starts(cluster):
    cluster.set_memory("300Mi", "300Mi", "1Mi")
    cluster.apply(small_model("a", quantization=FULL_ONLY), small_model("b", quantization=FULL_ONLY))
    first = eventually(lambda: next((name for name in "ab" if cluster.condition("Ready", name)), None), 120, 0.5)
    second = "ab".replace(first, "")
    assert "does not fit" in cluster.await_condition("Stalled", second)["message"]
    assert {pod["metadata"]["labels"]["shardwright.dev/cluster"] for pod in cluster.pods()} == {first}

    cluster.kubectl("delete", "ic", first)
    cluster.await_settled(second)


def test_r1_a_new_image_rolls_out_though_the_old_pods_hold_the_only_gpus(lab):
    for node in lab.workers:
        lab.set_gpu(node, 512)
    lab.apply(small_model(placement={"shardCount": 3}))
    lab.await_settled()
    image, old = lab.image, {pod["metadata"]["uid"] for pod in lab.pods()}
    newer = f"{image}-newer"
    lab.lab("tag", image, newer)
    try:
        with lab.client() as client:
            (stream,) = client.start_counting(700)
            lab.helm_set(f"image.tag={newer.rpartition(':')[2]}")
            eventually(lambda: {pod["spec"]["containers"][0]["image"] for pod in lab.pods()} == {newer}, every=0.5)
            assert stream.is_alive()
            assert stream.text() == counted_text(700)
        lab.await_settled()
        assert len(lab.pods()) == 3
        assert not old & {pod["metadata"]["uid"] for pod in lab.pods()}
    finally:
        lab.kubectl("delete", "ic", "test")
        lab.helm_set(f"image.tag={image.rpartition(':')[2]}")
