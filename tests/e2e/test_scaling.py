"""Replicas and gateways come and go under load."""

from tests.support.clients import counted_text, eventually

AUTOSCALER = {
    "apiVersion": "autoscaling/v2",
    "kind": "HorizontalPodAutoscaler",
    "metadata": {"name": "test"},
    "spec": {
        "scaleTargetRef": {"apiVersion": "shardwright.dev/v1alpha1", "kind": "InferenceCluster", "name": "test"},
        "minReplicas": 2,
        "maxReplicas": 2,
    },
}


def settled(lab, replicas):
    def is_there():
        lab.await_settled()
        status = lab.status()
        return status["replicas"] == status["readyReplicas"] == replicas and status

    return eventually(is_there, 120, 0.5)


def test_no_request_fails_through_scaling_an_update_a_lost_gateway_and_a_power_cut(lab):
    lab.apply(lab.guarded_model(placement={"shardCount": 1}, gateways=2))
    first = settled(lab, 1)["plan"]["model"]["commit"]
    with lab.load(clients=2) as load:
        lab.apply(AUTOSCALER)
        status = settled(lab, 2)
        lab.kubectl("delete", "hpa", "test")
        scale = lab.get("ic", "test", "--subresource=scale")
        assert (scale["spec"]["replicas"], scale["status"]["replicas"]) == (2, 2)
        assert len({pod["spec"]["nodeName"] for pod in lab.get("pods", "-l", status["selector"])["items"]}) == 2

        lab.kubectl("delete", "pod", lab.pods("gateway")[0]["metadata"]["name"], "--wait=false")
        assert load.goes_on(), load

        with lab.client() as client:
            (stream,) = client.start_counting()
            lab.patch("test", {"model": {"revision": "other"}})
            eventually(lambda: client.status()["plan"]["model"]["commit"] != first)
            assert stream.goes_on()
            assert client.resumed() == 0  # an answer ends on the model that it began on
        plan = settled(lab, 2)["plan"]
        assert first not in {pipeline.get("terms", plan)["model"]["commit"] for pipeline in plan["pipelines"]}

        lost = lab.shards()[0]["node"]
        lab.lab("stop", lost)
        lab.await_settled(check=lambda shards: shards[0]["node"] != lost)
        settled(lab, 2)
        assert load.goes_on(), load

        lab.kubectl("scale", "ic", "test", "--replicas=1")
        settled(lab, 1)
        assert load.goes_on(), load
    assert not load.failures, load


def test_a_request_wakes_a_tensor_group_and_zero_replicas_leave_no_worker(cluster):
    spec = {"replicas": 0, "idleSeconds": 3, "parallelism": {"mode": "Tensor"}}
    cluster.apply(cluster.guarded_model(placement={"shardCount": 2}, **spec))
    assert (cluster.await_condition("Ready")["reason"], cluster.pods()) == ("Asleep", [])
    with cluster.client() as client:
        (stream,) = client.start_counting()
        assert [shard["rank"] for shard in client.shards()] == [0, 1]
        cluster.patch("test", {"idleSeconds": 0})
        eventually(lambda: "drainingSince" in client.status()["plan"]["pipelines"][0])
        assert stream.goes_on()
        eventually(lambda: not cluster.pods())
        assert client.http.get("/health").status_code == 503

        cluster.patch("test", {"idleSeconds": 3})
        assert client.count(8) == counted_text(8)
        eventually(lambda: cluster.status().get("asleep") and not cluster.pods())
