"""A signed URL's query in a cluster: in a Secret, or written in the spec and kept out of status."""

import json

from shardwright.api.plan import ModelRef
from shardwright.api.status import InspectedDraft
from shardwright.protocol.control import SOURCE_QUERY_FILE_VARIABLE
from tests.operator.kube.harness import Harness

URL = "https://models.example/m.gguf"


def test_every_pod_reads_the_query_from_a_file_that_the_kubelet_renews():
    harness = Harness(URL, model={"querySecretRef": {"name": "signed", "key": "q"}})
    for member in (harness.serve(), "gateway"):
        container = harness.container(member)
        (volume,) = [each for each in harness.template(member)["spec"]["volumes"] if "signed" in json.dumps(each)]
        (mount,) = [each for each in container["volumeMounts"] if each["name"] == volume["name"]]
        (item,) = volume["secret"]["items"]
        assert (item["key"], "subPath" in mount) == ("q", False)
        assert {"name": SOURCE_QUERY_FILE_VARIABLE, "value": f"{mount['mountPath']}/{item['path']}"} in container["env"]


def serving(source):
    harness, model = Harness(source), ModelRef(source=source)
    harness.serve()
    status = harness.observe().status
    served, plan = (each.model_copy(update={"model": model}) for each in (harness.status.served, status.plan))
    harness.reconcile(model=model, served=served, plan=plan)
    return harness


def sources(status):
    return {status.model.source, status.plan.model.source, status.served.model.source} | {
        status.served.spec["model"]["source"]
    }


def test_a_query_in_the_spec_is_not_in_status_and_a_new_operator_still_heals_with_it():
    harness = serving(f"{URL}?signature=hush")
    harness.edit(model={"source": "https://models.example/mistyped?signature=other"})
    harness.reconcile()
    harness.restart()
    assert sources(harness.reconcile().status) == {f"{URL}?signature=hush"}
    assert "signature=" not in json.dumps([harness.cluster["status"], harness.api.all("events")])


def test_a_query_that_an_earlier_release_left_in_status_is_taken_out():
    harness = serving(f"{URL}?signature=hush")
    before = harness.observe().status
    harness.cluster["status"] = before.to_json()
    harness.restart()
    harness.reconcile()
    assert "hush" not in json.dumps(harness.cluster["status"])
    assert harness.observe().status == before


def test_a_draft_s_query_is_kept_out_of_status_too():
    harness, source = serving(URL), "https://models.example/small.gguf?signature=hush"
    harness.edit(model={"source": URL, "draft": {"source": source}})
    served = harness.observe().status.served
    draft = InspectedDraft(model=ModelRef(source=source), target_digest="")
    spec = served.spec | {"model": served.spec["model"] | {"draft": {"source": source}}}
    harness.reconcile(draft=draft, served=served.model_copy(update={"spec": spec, "draft": draft}))
    assert json.dumps(harness.cluster["status"]).count("small.gguf?hidden-") == 3
    assert "hush" not in json.dumps(harness.cluster["status"])
    harness.restart()
    assert harness.observe().status.draft == draft
