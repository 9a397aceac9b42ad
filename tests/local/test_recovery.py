"""Faults that leave too few nodes for the plan, with real processes. test_features.py has those of one worker."""

import openai
import pytest

from tests.support import models
from tests.support.clients import Stream, counted_text, eventually
from tests.support.local import serve
from tests.support.manifests import manifest, node


def three_shards(**spec):
    return manifest(models.download(), model={"maxSeqLen": 2048}, placement={"shardCount": 3}, **spec)


def nodes(memory, names="abc"):
    return [node(name, memory) for name in names]


@pytest.mark.slow
def test_a_lost_node_lowers_precision_in_the_same_processes_until_it_returns():
    with serve(three_shards(), nodes("260Mi")) as served:
        before = {shard["node"]: shard["pid"] for shard in served.shards()}
        (stream,) = served.start_counting()
        served.set_nodes(*nodes("260Mi", "ac"))
        eventually(lambda: len(served.shards()) == 2)
        assert stream.goes_on()
        assert {shard["node"]: shard["pid"] for shard in served.shards()} == {name: before[name] for name in "ac"}
        assert served.http.post("/v1/completions", json={"prompt": "a"}).headers["X-Shardwright-Precision"] == "Int8"
        assert "WeightsLowered" in served.log()

        served.set_nodes(*nodes("260Mi"))
        eventually(lambda: [shard["weights"] for shard in served.shards()] == ["Full"] * 3)
        assert served.count(8) == counted_text(8)


@pytest.mark.slow
def test_r2_with_no_plan_requests_wait_and_then_fail_clearly():
    tolerance = {"holdSeconds": 1, "failureThreshold": 4}
    spec = three_shards(quantization={"minimum": "Full"}, faultTolerance=tolerance)
    with serve(spec, nodes("260Mi")) as served:
        (stream,) = served.start_counting()
        name = served.shards()[1]["worker"]
        served.keep_killing(name, until=lambda: not stream.is_alive() and "DoesNotFit" in served.log())
        assert isinstance(stream.error, openai.APIError)
        assert "no plan could serve this request for 1 s" in str(stream.error)
        assert served.http.get("/health").status_code == 503
        late = Stream(served, 4)
        served.keep_killing(name, until=lambda: not late.is_alive())
        assert late.error.status_code == 503
        assert int(late.error.response.headers["Retry-After"]) >= 1
        assert "DoesNotFit" in served.log()

        eventually(lambda: served.http.get("/health").status_code == 200)
        assert served.count(8) == counted_text(8)
