import re

import pytest

from tests.support.clients import counted_text, eventually


def test_a_lossy_node_is_routed_around_and_comes_back(lab):
    lab.apply(lab.guarded_model())
    lossy = lab.await_settled()[1]["node"]
    lab.lab("loss", lossy, 10)
    lab.await_settled(check=lambda shards: lossy not in [shard["node"] for shard in shards])
    said = re.search(rf"NodeLossy: {lossy}: it delivers (\S+) ", "\n".join(lab.events()))
    assert 0.85 <= float(said[1]) <= 0.95  # a first estimate, which falls on either side of 0.9
    assert not any(event.startswith("ShardFailed") for event in lab.events())

    lab.lab("heal", lossy)
    lab.await_settled(check=lambda shards: lossy in [shard["node"] for shard in shards])


def test_a_lossy_link_that_must_stay_is_requantized_and_restored(lab):
    lab.apply(lab.guarded_model(shards=[{"node": node} for node in lab.workers]))
    lab.await_settled()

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
            'shardwright_link_delivery_ratio{from="node2",precision="Int8",replica="0",to="node3"} 0.'
            in client.http.get("/metrics").text
        )

    lab.lab("heal", lab.workers[1])
    lab.await_settled(check=links_are("Full"))
    assert not lab.condition("Degraded")
