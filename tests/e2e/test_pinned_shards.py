"""Shards that the spec pins to nodes: the planner may move their layers, but cannot route around a node."""

import pytest

from tests.support.clients import counted_text, eventually


def an_edited_spec_moves_layers_mid_answer_without_restarting_a_pod(cluster):
    def by_hand(*cuts):
        spans = zip(cluster.workers, (0, *cuts), (*cuts, 30), strict=True)
        return [{"name": f"s{i}", "node": n, "layerStart": a, "layerEnd": b} for i, (n, a, b) in enumerate(spans)]

    cluster.apply(cluster.guarded_model(shards=by_hand(10, 20), pods={"cpu": "10m", "labels": {"team": "a"}}))
    cluster.await_settled()
    before = {pod["metadata"]["uid"] for pod in cluster.pods()}
    with cluster.client() as client:
        (stream,) = client.start_counting()
        cluster.patch("test", {"shards": by_hand(5, 25)})
        eventually(lambda: client.status()["plan"]["epoch"] == 2)
        assert stream.goes_on()
        assert client.resumed() == 1
    shards = cluster.await_settled()

    assert [(shard["layerStart"], shard["layerEnd"]) for shard in shards] == [(0, 5), (5, 25), (25, 30)]
    assert {pod["metadata"]["uid"] for pod in cluster.pods()} == before
    assert all(pod["status"]["containerStatuses"][0]["restartCount"] == 0 for pod in cluster.pods())
    assert all(pod["spec"]["containers"][0]["resources"]["requests"]["cpu"] == "10m" for pod in cluster.pods())
    assert all(pod["metadata"]["labels"]["team"] == "a" for pod in cluster.pods())


def a_lossy_link_that_must_stay_is_requantized_and_restored(lab):
    def links_are(precision):
        return lambda shards: [shard["link"] for shard in shards] == [precision, precision, "Full"]

    lab.lab("loss", lab.workers[1], 10)
    lab.await_settled(check=links_are("Int8"))
    eventually(
        lambda: all(shard["deliveryRatio"] == pytest.approx(0.9, abs=0.03) for shard in lab.shards()[:2]), every=1
    )
    assert any(f"link to {lab.workers[2]} now Int8" in event for event in lab.events())
    assert lab.condition("Degraded")["reason"] == "LinksLowered"
    with lab.client() as client:
        assert client.count(12) == counted_text(12)
        assert (
            'shardwright_link_delivery_ratio{from="s1",precision="Int8",replica="0",to="s2"} 0.'
            in client.http.get("/metrics").text
        )

    lab.lab("heal", lab.workers[1])
    lab.await_settled(check=links_are("Full"))
    assert not lab.condition("Degraded")


def test_pinned_shards_follow_an_edit_and_lower_a_lossy_link(cluster, request):
    an_edited_spec_moves_layers_mid_answer_without_restarting_a_pod(cluster)
    # On a cluster whose cables cannot be made lossy, only the rest is skipped.
    a_lossy_link_that_must_stay_is_requantized_and_restored(request.getfixturevalue("lab"))
