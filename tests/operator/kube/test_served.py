"""Pods of the last spec that served, whatever the newest spec and the chart say."""

import json
import time
from copy import deepcopy

import pytest

from shardwright.api import labels
from shardwright.api.caches import PreparingWorker
from shardwright.errors import SpecError
from shardwright_operator.kube.specs.recipes import Recipe
from shardwright_operator.kube.specs.restrictions import NotAllowedError, Restrictions
from tests.operator.kube.harness import Harness, ago
from tests.support.manifests import ROOT

READY = {"conditions": [{"type": "Ready", "status": "True"}], "podIP": "10.0.0.1"}


def nodes(inventory):
    return "".join(pool.node for pool in inventory.pools)


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        ({"model": {"source": "pvc://mistyped/m"}}, "VolumeUnusable"),
        ({"model": {"source": "file:///m"}}, "InvalidSpec"),
        ({"model": {"source": "hf://owner/model", "draft": {"source": "file:///m"}}}, "InvalidSpec"),
        ({"pods": {"env": [{"name": "LD_PRELOAD", "value": "x"}]}}, "NotAllowed"),
    ],
)
def test_k1_a_refused_edit_leaves_the_served_spec_to_heal_from_even_with_other_chart_values(edit, reason):
    model = Harness(pods={"labels": {"team": "a"}})
    model.serve("a")
    before, gateway = model.observe(), deepcopy(model.template("gateway"))
    model.edit(**edit)
    model.restart("two", hub_endpoint="https://mirror.example")
    snapshot = model.observe()
    assert (snapshot.refusal.reason, snapshot.generation) == (reason, 2)
    assert (snapshot.spec, snapshot.pods, snapshot.pods_digest) == (before.spec, before.pods, before.pods_digest)
    spare = model.plan("b")
    assert model.container(spare)["image"] == "one"
    assert model.container(spare)["env"] == before.pods["template"]["spec"]["containers"][0]["env"]
    assert model.template("gateway") == gateway


def test_a_refused_spec_that_never_served_only_stalls():
    model = Harness("file:///m")
    with pytest.raises(SpecError):
        model.observe()
    assert model.status.holds("Stalled")


def test_each_worker_is_built_from_its_own_recipe_and_a_running_one_is_restored_but_never_changed():
    model = Harness(settings={"gpu_images": {"cuda": "cuda-one"}})
    old = model.serve("a")
    template = deepcopy(model.template(old))
    model.restart("two", gpu_images={"cuda": "cuda-two"})
    model.container(old)["image"] = "edited"
    digests = {"one": model.status.served.pods_digest, "two": model.observe().pods_digest}
    place = {"node": "b", "resource": "nvidia.com/gpu"}
    model.reconcile(
        preparing=[PreparingWorker(worker=name, pods_digest=each, **place) for name, each in digests.items()]
    )
    assert model.template(old) == template
    assert [model.container(name)["image"] for name in digests] == ["cuda-one", "cuda-two"]


@pytest.mark.parametrize("is_signed_elsewhere", [False, True])
def test_a_recipe_that_this_operator_did_not_sign_for_this_model_makes_no_pod(is_signed_elsewhere):
    model = Harness()
    running = model.serve("a")
    template, served = deepcopy(model.template(running)), model.cluster["status"]["served"]
    if is_signed_elsewhere:
        other = Harness(settings={"image": "forged"})
        other.api.objects["secrets"] = model.api.objects["secrets"]
        served["pods"] = other.observe().pods
    else:
        served["pods"]["template"]["spec"]["containers"][0]["image"] = "forged"
    served["podsDigest"] = Recipe.model_validate(served["pods"]).digest
    model.reconcile()
    assert model.template(running) == template
    assert model.container(model.plan("b", served["podsDigest"]))["image"] == "one"


def test_what_the_policy_no_longer_allows_is_not_served_again_under_an_innocent_spec_or_its_own():
    model = Harness(pods={"env": [{"name": "ONCE_ALLOWED", "value": "1"}]})
    model.serve("a")
    model.restart(policy=Restrictions(env=()))
    with pytest.raises(NotAllowedError):
        model.observe()
    model.edit(pods={})
    assert model.observe().status.served is None
    served = model.cluster["status"]["served"]
    served["spec"]["pods"] = {}
    assert "ONCE_ALLOWED" not in json.dumps(model.template(model.plan("b", served["podsDigest"])))


def test_a_served_model_that_is_not_its_spec_s_is_forgotten():
    model = Harness()
    model.serve("a")
    model.cluster["status"]["served"]["model"]["source"] = "hf://not/allowed"
    assert model.observe().status.served is None


def test_a_host_folder_that_the_chart_no_longer_names_is_given_to_no_new_pod():
    model = Harness(settings={"cache_volume": {"hostPath": {"path": "/old"}}})
    running = model.serve("a")
    model.restart(cache_volume={"hostPath": {"path": "/new"}})
    model.reconcile()
    assert model.cache(running) == {"hostPath": {"path": "/old"}}
    assert model.cache(model.plan("b", model.status.served.pods_digest)) == {"emptyDir": {}}


def test_the_served_spec_keeps_its_own_nodes_and_its_own_volume():
    model = Harness()
    model.serve("a")
    assert model.observe().served_inventory is None
    model.edit(placement={"nodeSelector": {"name": "b"}})
    snapshot = model.observe()
    assert (nodes(snapshot.inventory), nodes(snapshot.served_inventory)) == ("b", "abc")

    model.add_pod("gateway", "a", "old", **READY)
    claim = {"metadata": {"name": "m", "labels": {}}, "spec": {"accessModes": ["ReadWriteOnce"]}}
    model.api.add("persistentvolumeclaims", claim)
    model.edit(placement={}, model={"source": "pvc://m/model"})
    assert nodes(model.reconcile().inventory) == ""  # the old gateway's node says nothing of this volume
    model.add_pod("gateway", "c", "new")
    snapshot = model.observe()
    assert (nodes(snapshot.inventory), nodes(snapshot.served_inventory)) == ("c", "abc")
    assert model.api.all("deployments")["test-gateway"]["spec"]["strategy"]["rollingUpdate"]["maxUnavailable"] == 0


def test_a_preparing_worker_that_finds_its_node_full_requests_nothing_from_then_on():
    model = Harness()
    worker = PreparingWorker(worker="p", node="a", resource="memory", pods_digest=model.observe().pods_digest)
    model.reconcile(preparing=[worker])
    model.add_pod("p", "a", conditions=[{"type": "PodScheduled", "status": "False"}])
    model.reconcile()
    assert model.container("p")["resources"]["requests"]["cpu"] == "50m"
    model.api.all("pods")["p"]["metadata"]["creationTimestamp"] = ago(10)
    model.reconcile()
    model.add_pod("p", "a", **READY)
    model.reconcile()
    assert model.container("p")["resources"]["requests"] == {"memory": "0", "cpu": "0"}


def test_a_stored_recipe_still_gives_the_pods_that_it_gave():
    stored = json.loads((ROOT / "tests/stored/recipe-1.json").read_text())
    recipe = Recipe.model_validate(stored["pods"])
    cache = {"persistentVolumeClaim": {"claimName": "weights"}}
    assert recipe.digest == stored["podsDigest"]
    assert recipe.worker("w", "a", "nvidia.com/gpu", 2**30, cache) == stored["worker"]
    assert recipe.preparing_worker("p", "a", "nvidia.com/gpu", cache) == stored["preparingWorker"]


def test_a_status_from_before_the_served_spec_is_read_whole_and_its_workers_are_left_as_they_are():
    stored = json.loads((ROOT / "tests/stored/status-1-gpu-nodes.json").read_text())
    model = Harness()
    model.cluster["status"] = stored
    owned = {"labels": {}, "ownerReferences": [{"uid": model.cluster["metadata"]["uid"]}]}
    template = {"spec": {"containers": [{"image": "released"}]}}
    for worker in model.status.workers:
        model.api.add("deployments", {"metadata": {"name": f"test-{worker}", **owned}, "spec": {"template": template}})
    read = model.reconcile().status.to_json()
    read["plan"]["pipelines"][0]["replica"] = 0  # a default, which the API server fills in
    assert read == stored
    assert [model.template(worker) for worker in model.status.workers] == [template] * 3


def test_a_model_that_waits_for_an_upgrade_keeps_its_gateways_unless_its_owner_changes_them():
    model = Harness()
    model.serve("a")
    ahead = deepcopy(model.cluster)
    ahead["metadata"] |= {"name": "ahead", "uid": "ahead"}
    model.api.add("inferenceclusters", ahead)
    model.restart("two")
    assert model.reconcile().upgrade_waits_for == "default/ahead"
    assert model.container("gateway")["image"] == "one"
    model.edit(apiKeySecretRef={"name": "keys"})
    model.reconcile()
    assert "keys" in {volume["name"] for volume in model.template("gateway")["spec"]["volumes"]}


def test_the_time_when_an_upgrade_began_outlives_the_operator(monkeypatch):
    model = Harness()
    model.serve("a")
    ahead = deepcopy(model.cluster)
    ahead["metadata"] |= {"name": "ahead", "uid": "ahead"}
    stalled = {"type": "Stalled", "status": "True", "reason": "ErrImagePull", "lastTransitionTime": ago(-5)}
    ahead["status"]["conditions"] = [stalled]
    model.api.add("inferenceclusters", ahead)
    model.restart("two")
    model.reconcile()
    clock = [time.time() + 3600]
    monkeypatch.setattr(time, "time", lambda: clock[0])
    model.restart("two")
    assert model.reconcile().upgrade_waits_for == "default/ahead"
    model.restart("three")  # for which that model was broken beforehand
    model.reconcile()
    clock[0] += 60
    assert model.reconcile().upgrade_waits_for is None


def test_k10_a_lost_gateway_leaves_its_service_and_keeps_its_replacement_off_its_node():
    model = Harness(gateways=2)
    model.serve("a")
    template = deepcopy(model.template("gateway"))
    for name, node in (("first", "b"), ("second", "c")):
        model.add_pod("gateway", node, name, **READY)
    model.reconcile(lost_gateways=["gateway"])
    lost, kept = (model.api.all("pods")[name]["metadata"] for name in ("first", "second"))
    selector = model.api.all("services")["test"]["spec"]["selector"].items()
    (term,) = template["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
    repels = term["labelSelector"]["matchLabels"].items()
    assert [selector <= pod["labels"].items() for pod in (lost, kept)] == [False, True]
    assert [repels <= pod["labels"].items() for pod in (lost, kept)] == [True, False]
    assert ["deletionTimestamp" in pod for pod in (lost, kept)] == [True, False]
    assert model.template("gateway") == template
    assert [each.node for name, each in model.observe().instances.items() if name.startswith("gateway")] == ["c"]

    kept["labels"][labels.COMPONENT] = labels.LOST_GATEWAY  # by an operator that was killed before it could delete
    model.reconcile()
    assert "deletionTimestamp" in kept


def test_a_pod_that_cannot_mount_a_volume_has_the_kubelet_s_cause_until_it_gets_further(monkeypatch):
    monkeypatch.setattr("shardwright_operator.kube.cache.events._MAX_AGE_SECONDS", 0)
    model = Harness()
    worker = model.serve("a")
    pod = model.add_pod(worker, "a", startTime=ago(10))
    model.warn(pod, "FailedMount", "/mistyped is not a directory", seconds_ago=5)
    assert model.observe().instances[worker].trouble.message == "/mistyped is not a directory"
    model.warn(pod, "Pulling", "Pulling image", "Normal")
    assert model.observe().instances[worker].trouble is None
