"""Who may name a Secret or a ConfigMap in a spec, by the chart's admission policies on a real API server."""

import json

import pytest

from shardwright.api.spec import Spec
from tests.support.bad_specs import BAD_SPECS, GOOD_DRAFTS
from tests.support.control_plane import wait_until
from tests.support.manifests import ROOT, manifest

SOURCE = "https://models.example/m"
OPERATOR = "system:serviceaccount:ops:sw-operator"
SOME = [f"open-{index}" for index in range(25)]  # the Secrets and ConfigMaps that the user "some" may get
TOKEN = {"tokenSecretRef": {"name": "private"}}


def variables(kind, names):
    sources = [{kind: {"name": name, "key": "k"}} for name in names]
    return [{"name": f"{kind}{index}", "valueFrom": source} for index, source in enumerate(sources)]


def model(name="test", namespace="default", extra=None, **spec):
    body = manifest(SOURCE, **spec)
    body["spec"]["model"] |= extra or {}
    return body | {"metadata": {"name": name, "namespace": namespace}}


def naming(name):
    """A manifest for each field that can name an object."""
    return {
        "tokenSecretRef": model(extra={"tokenSecretRef": {"name": name}}),
        "querySecretRef": model(extra={"querySecretRef": {"name": name}}),
        "apiKeySecretRef": model(apiKeySecretRef={"name": name}),
        "imagePullSecrets": model(pods={"imagePullSecrets": [{"name": name}]}),
        "secretKeyRef": model(pods={"env": [{"name": "A", "value": "a"}, *variables("secretKeyRef", [name])]}),
        "configMapKeyRef": model(pods={"env": variables("configMapKeyRef", [name])}),
    }


def grant(user, *rules):
    common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": user}}
    models = {"apiGroups": ["shardwright.dev"], "resources": ["*"], "verbs": ["*"]}
    binding = {
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": user},
        "subjects": [{"kind": "User", "name": user}],
    }
    return [
        common | {"kind": "ClusterRole", "rules": [models, *rules]},
        common | binding | {"kind": "ClusterRoleBinding"},
    ]


@pytest.fixture(scope="module")
def server(api_server):
    read = {"apiGroups": [""], "resources": ["secrets", "configmaps"], "verbs": ["get"]}
    deploy = {"apiGroups": ["apps"], "resources": ["deployments"], "verbs": ["create"]}
    api_server.create(
        *grant("author"), *grant("some", read | {"resourceNames": SOME}), *grant("all", read), *grant("other", deploy)
    )
    api_server.create(model("first"))
    forged = {"status": {"model": {"source": SOURCE}}}
    wait_until(lambda: "you may not get" in refusal(api_server, model(extra=TOKEN)), "the policy for specs")
    wait_until(lambda: "in status" in patch_refusal(api_server, "first", forged, part="status"), "that for status")
    return api_server


def refusal(server, body, user="author"):
    return server.try_kubectl("create", "--dry-run=server", "-f", "-", body=body, user=user).stderr


def patch_refusal(server, name, patch, user="author", part=""):
    command = ("patch", f"ic/{name}", "--type=merge", f"--subresource={part}", "--dry-run=server")
    return server.try_kubectl(*command, "-p", json.dumps(patch), user=user).stderr


def test_these_tests_cover_every_field_that_names_an_object():
    definitions = Spec.model_json_schema(by_alias=True)
    sections = [definitions, *definitions["$defs"].values()]
    fields = [(name, json.dumps(field)) for each in sections for name, field in each.get("properties", {}).items()]
    assert {name for name, text in fields if 'Ref"' in text or '/Reference"' in text} == naming("a").keys()


@pytest.mark.parametrize("field", naming("private"))
def test_an_author_may_name_only_what_they_may_read(server, field):
    kind = "configmaps" if field == "configMapKeyRef" else "secrets"
    for user in ("author", "some"):
        assert f"you may not get {kind}/private" in refusal(server, naming("private")[field], user)
    assert f"{kind}/private" in patch_refusal(server, "first", {"spec": naming("private")[field]["spec"]})
    assert not refusal(server, naming("private")[field], "all")
    assert not refusal(server, naming(SOME[0])[field], "some")


def test_a_spec_that_names_nothing_needs_no_further_right(server):
    assert not refusal(server, model())
    assert not patch_refusal(server, "first", {"spec": {"model": {"source": "hf://a/b"}}})


def test_the_longest_spec_is_checked_within_the_cost_limit(server):
    def full(names):
        return model(
            pods={"env": variables("secretKeyRef", (names * 128)[:127]) + variables("configMapKeyRef", SOME[:1])}
        )

    assert not refusal(server, full(SOME[:23]), "some")
    assert "secrets/private" in refusal(server, full([*SOME[:22], "private"]), "some")
    assert "more than 24" in refusal(server, full(SOME[:24]), "some")
    assert not refusal(server, full([f"{'s' * 240}{index}" for index in range(127)]), "all")
    server.create(full(SOME[:23]) | {"metadata": {"name": "full"}})
    serve(server, "full")
    assert not patch_refusal(server, "full", {"spec": {"maxConcurrency": 2}}, "some")


def serve(server, name):
    served = {"generation": 1, "spec": server.get(f"ic/{name}")["spec"], "model": {"source": SOURCE}, "profile": ""}
    patch = json.dumps([{"op": "add", "path": "/status", "value": {"served": served}}])
    server.kubectl("patch", f"ic/{name}", "--type=json", "--subresource=status", "-p", patch)


def test_a_token_does_not_follow_someone_else_s_edit(server):
    server.create(model("edited", extra=TOKEN))
    elsewhere = {"source": "https://elsewhere.example/m"}
    for spec in (
        {"model": elsewhere},
        {"model": elsewhere | {"tokenSecretRef": None}},
        {"pods": {"env": [{"name": "HF_ENDPOINT", "value": "https://elsewhere.example"}]}},
    ):
        assert "secrets/private" in patch_refusal(server, "edited", {"spec": spec})
        assert not patch_refusal(server, "edited", {"spec": spec}, "all")
    serve(server, "edited")
    server.kubectl("patch", "ic/edited", "--type=merge", "-p", '{"spec": {"model": {"tokenSecretRef": null}}}')
    assert "secrets/private" in patch_refusal(server, "edited", {"spec": {"model": elsewhere}})
    serve(server, "edited")
    assert not patch_refusal(server, "edited", {"spec": {"model": elsewhere}})


def test_running_a_model_needs_no_right_to_its_secrets(server):
    server.create(model("run", extra=TOKEN))
    serve(server, "run")
    assert not patch_refusal(server, "run", {"spec": {"replicas": 2, "gateways": 2, "idleSeconds": 60}})
    assert not patch_refusal(server, "run", {"status": {"observedGeneration": 1}}, part="status")
    for command in (
        ("scale", "ic/run", "--replicas=0"),
        ("label", "ic/run", "team=a"),
        ("patch", "ic/run", "--type=merge", "-p", '{"metadata": {"finalizers": ["example.com/a"]}}'),
        ("delete", "ic/run", "--wait=false"),
        ("patch", "ic/run", "--type=merge", "-p", '{"metadata": {"finalizers": null}}'),
    ):
        server.kubectl(*command, user="author")
    assert "NotFound" in server.try_kubectl("get", "ic/run").stderr


def test_status_is_no_way_around_the_check(server):
    served = {"generation": 1, "spec": model(extra=TOKEN)["spec"], "model": {"source": SOURCE}, "profile": ""}
    patch = {"status": {"served": served}}
    assert "in status" in patch_refusal(server, "first", patch, "some", "status")
    assert not patch_refusal(server, "first", patch, "all", "status")
    assert not patch_refusal(server, "first", patch, "other", "status")
    path = "/apis/shardwright.dev/v1alpha1/namespaces/default/inferenceclusters/first/status?dryRun=All"
    server.kubectl("replace", "--raw", path, "-f", "-", body=server.get("ic/first") | patch, user=OPERATOR)


def test_a_release_checks_only_its_own_namespaces(server):
    assert not refusal(server, model(namespace="ops", extra=TOKEN))


def test_an_administrator_can_apply_every_example(server):
    examples = [path for path in (ROOT / "examples").rglob("*.yaml") if "\nkind: InferenceCluster" in path.read_text()]
    assert len(examples) >= 4
    for path in examples:
        server.kubectl("apply", "--dry-run=server", "-f", path)


def test_the_api_server_holds_a_draft_to_the_same_rules_as_the_command(api_server):
    def create(spec):
        return api_server.try_kubectl("create", "--dry-run=server", "-f", "-", body=model("drafted") | {"spec": spec})

    for spec in GOOD_DRAFTS:
        assert create(spec).returncode == 0
    for spec, cause in BAD_SPECS:
        if "draft" in spec.get("model", {}):
            assert cause in create(spec).stderr
