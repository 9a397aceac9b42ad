import json

from tests.support import models
from tests.support.bad_specs import BAD_SPECS, GOOD_SOURCES
from tests.support.clients import eventually
from tests.support.manifests import ROOT, manifest

SOURCE = f"hf://{models.SMOLLM}"


def test_the_api_server_refuses_what_local_mode_refuses_and_takes_every_example(cluster):
    def refusal(body):
        done = cluster.try_kubectl("apply", "--dry-run=server", "-f", "-", stdin=json.dumps(body))
        assert done.returncode, f"accepted: {body}"
        return done.stderr

    for spec, cause in BAD_SPECS:
        assert cause in refusal(manifest(SOURCE) | {"spec": spec})
    assert "metadata.name must be" in refusal(manifest(SOURCE, name="1st.model"))
    good = {"apiVersion": "v1", "kind": "List", "items": [manifest(source) for source in GOOD_SOURCES]}
    cluster.kubectl("apply", "--dry-run=server", "-f", "-", stdin=json.dumps(good))
    for example in (ROOT / "examples").glob("*.yaml"):
        cluster.kubectl("apply", "--dry-run=server", "-f", example)


def test_what_only_the_operator_can_see_ends_in_a_condition(cluster):
    taken = {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "taken"}, "spec": {"ports": [{"port": 80}]}}
    cluster.apply(
        taken, manifest("hf://shardwright/no-such-model"), manifest("file:///m", "file"), manifest(SOURCE, "taken")
    )
    cluster.apply(manifest(SOURCE, "preload", pods={"env": [{"name": "LD_PRELOAD", "value": "/tmp/x.so"}]}))
    assert "LD_PRELOAD is not allowed" in cluster.await_condition("Stalled", "preload")["message"]
    assert not cluster.get("deployments", "-l", "shardwright.dev/cluster=preload")["items"]
    assert "shardwright/no-such-model was not found" in cluster.await_condition("Stalled")["message"]
    assert "file:// is for shardwright run" in cluster.await_condition("Stalled", "file")["message"]
    assert "the Service taken belongs to something else" in cluster.await_condition("Stalled", "taken")["message"]
    assert "ownerReferences" not in cluster.get("service", "taken")["metadata"]

    cluster.patch("test", {"model": {"source": "hf://openai-community/gpt2"}})
    assert "GPT2LMHeadModel" in cluster.await_condition("Stalled")["message"]

    cluster.patch("test", {"model": {"source": SOURCE}, "shards": [{"layerStart": 0, "layerEnd": 32}]})
    assert "the model has 30 layers" in cluster.await_condition("Stalled")["message"]

    cluster.set_memory("120Mi", "120Mi", "120Mi")
    cluster.patch("test", {"shards": None})
    stalled = cluster.await_condition("Stalled")
    assert stalled["reason"] == "DoesNotFit"
    assert "short" in stalled["message"]
    assert not cluster.pods()
    eventually(lambda: any(event.startswith("DoesNotFit") for event in cluster.events()), 10)
