"""What the chart's policy lets a spec ask for."""

import json

import pytest

from shardwright.api.manifest import parse_spec
from shardwright.errors import ShardwrightError
from shardwright_operator.kube.specs.restrictions import VARIABLE, NotAllowedError, Restrictions


def check(source="hf://org/model", model=None, spec=None, **policy):
    spec = parse_spec({"model": {"source": source, **(model or {})}, **(spec or {})})
    Restrictions.read({VARIABLE: json.dumps(policy)}).check(spec)


def env(name, **origin):
    return {"pods": {"env": [{"name": name, **({"valueFrom": origin} if origin else {"value": "x"})}]}}


SOURCES = ["hf://org", "hf://other/one", "https://models.example/approved/", "pvc://"]


@pytest.mark.parametrize(
    "source",
    [
        "hf://org/a",
        "hf://other/one",
        "hf://other/one/q4.gguf",
        "hf://other/one:Q4_K_M",
        "https://huggingface.co/other/one/blob/main/q4.gguf",
        "https://hf.co/org/a:Q4_K_M",
        "https://models.example/approved/m?sig=../",
        "pvc://c/m",
    ],
)
def test_a_source_under_a_prefix_is_allowed(source):
    check(source, sources=SOURCES)


@pytest.mark.parametrize(
    "source",
    [
        "hf://org-evil/a",
        "hf://other/one2",
        "hf://other/one2:Q4_K_M",
        "hf://org/..:Q4_K_M",
        "https://huggingface.co/other/one2/blob/main/q4.gguf",
        "https://huggingface.co/org/a/blob/main/%2e%2e/%2e%2e/%2e%2e/%2e%2e/evil/b/resolve/main/q4.gguf",
        "https://huggingface.co/org/a/blob/%2e%2e/q4.gguf",
        "https://huggingface.co.evil.example/org/a/blob/main/q4.gguf",
        "https://models.example.evil/approved/m",
        "https://models.example/approved-not/m",
        "https://models.example/approved/%2e%2e/m",
        "https://models.example/approved/%252e%252e%2fm",
        "https://models.example/approved/..?sig=secret",
        "https://models.example/approved/..\\m",
        "https://evil.example/?https://models.example/approved/secret",
    ],
)
def test_any_other_source_is_refused_without_its_query(source):
    with pytest.raises(NotAllowedError, match=r"spec\.model\.source: .* policy\.sources, which is .*hf://org") as error:
        check(source, sources=SOURCES)
    assert "secret" not in str(error.value)


def test_a_draft_s_source_is_held_to_the_same_prefixes():
    check(model={"draft": {"source": "hf://org/small"}}, sources=SOURCES)
    with pytest.raises(NotAllowedError, match=r"spec\.model\.draft\.source: .* policy\.sources") as error:
        check(model={"draft": {"source": "https://other.example/m?secret"}}, sources=SOURCES)
    assert "secret" not in str(error.value)


@pytest.mark.parametrize("prefix", ["hf://org/a/approved", "hf://org/a:Q8_0"])
def test_a_tag_is_not_allowed_by_a_prefix_that_covers_only_a_part_of_its_repository(prefix):
    check("hf://org/a:Q8_0", sources=["hf://org/a:Q8_0"])
    with pytest.raises(NotAllowedError):
        check("hf://org/a:Q4_K_M", sources=[prefix])


@pytest.mark.parametrize("name", ["HF_ENDPOINT", "https_proxy", "SSL_CERT_FILE"])
def test_a_restricted_source_cannot_be_redirected(name):
    check(spec=env(name))
    with pytest.raises(NotAllowedError, match=name):
        check(spec=env(name), sources=SOURCES)
    check(spec=env(name), sources=SOURCES, env=[name])


APPARMOR = "container.apparmor.security.beta.kubernetes.io/worker"
LINKS = "other-worker-links-0123abcd"


@pytest.mark.parametrize(
    ("value", "name", "spec"),
    [
        *(("env", name, env(name)) for name in ("LD_PRELOAD", "PYTHONPATH", "PATH", "NVIDIA_VISIBLE_DEVICES")),
        ("secrets", LINKS, env("HF_TOKEN", secretKeyRef={"name": LINKS, "key": "tls.key"})),
        ("priorityClasses", "system-node-critical", {"pods": {"priorityClassName": "system-node-critical"}}),
        ("annotations", APPARMOR, {"pods": {"annotations": {APPARMOR: "unconfined"}}}),
    ],
)
def test_what_is_dangerous_must_be_named(value, name, spec):
    with pytest.raises(NotAllowedError, match=f'{name} is not allowed.*policy.{value}, where "\\*" does not cover it'):
        check(spec=spec)
    check(spec=spec, **{value: ["*", name]})


@pytest.mark.parametrize(
    ("value", "asked"),
    [
        ("env", {"spec": env("team-a")}),
        ("secrets", {"model": {"tokenSecretRef": {"name": "team-a"}}}),
        ("secrets", {"spec": {"apiKeySecretRef": {"name": "team-a"}}}),
        ("secrets", {"spec": {"pods": {"imagePullSecrets": [{"name": "team-a"}]}}}),
        ("secrets", {"spec": env("X", secretKeyRef={"name": "team-a", "key": "k"})}),
        ("configMaps", {"spec": env("X", configMapKeyRef={"name": "team-a", "key": "k"})}),
        ("runtimeClasses", {"spec": {"pods": {"runtimeClassName": "team-a"}}}),
        ("priorityClasses", {"spec": {"pods": {"priorityClassName": "team-a"}}}),
        ("tolerations", {"spec": {"placement": {"tolerations": [{"key": "team-a"}]}}}),
        ("labels", {"spec": {"pods": {"labels": {"team-a": "x"}}}}),
        ("annotations", {"spec": {"pods": {"annotations": {"team-a": "x"}}}}),
    ],
)
def test_each_list_holds_its_field(value, asked):
    check(**asked)
    check(**asked, **{value: ["team-*"]})
    for allowed in ([], ["team-b"]):
        with pytest.raises(NotAllowedError, match=f"team-a is not allowed.*policy.{value}"):
            check(**asked, **{value: allowed})


def test_tolerating_every_taint_needs_every_key():
    with pytest.raises(NotAllowedError, match="tolerations"):
        check(spec={"placement": {"tolerations": [{"operator": "Exists"}]}}, tolerations=["nvidia.com/*"])


def test_a_misspelt_policy_is_not_taken_for_none():
    with pytest.raises(ShardwrightError, match=r"source.*correct the chart's policy"):
        check(sourcez=[])


@pytest.mark.parametrize(
    ("spec", "policy_key"),
    [
        ({"apiKeySecretRef": {"name": "team-a"}}, "secrets"),
        ({"model": {"source": "https://a.example/m", "querySecretRef": {"name": "team-a"}}}, "secrets"),
        (env("A", configMapKeyRef={"name": "team-a", "key": "k"}), "configMaps"),
    ],
)
def test_where_authors_are_not_checked_only_what_the_policy_names_may_be_named(spec, policy_key):
    check(spec=spec)
    with pytest.raises(NotAllowedError, match=rf"team-a is not allowed.*no admission policy.*policy\.{policy_key}"):
        check(spec=spec, uncheckedAuthors=True)
    check(spec=spec, uncheckedAuthors=True, **{policy_key: ["*", "team-*"]})


def test_a_spec_cannot_send_a_file_of_its_choice_as_a_query():
    with pytest.raises(NotAllowedError, match=r"policy\.env"):
        check(spec=env("SHARDWRIGHT_SOURCE_QUERY_FILE"))


def test_the_policy_can_forbid_a_way_out_of_the_cluster():
    exposed = {"service": {"type": "LoadBalancer", "annotations": {"metallb.io/address-pool": "a"}}}
    check(spec=exposed)
    check(serviceTypes=[], serviceTypesWithoutKeys=[], serviceAnnotations=[])
    check(spec=exposed | {"apiKeySecretRef": {"name": "keys"}}, serviceTypesWithoutKeys=[])
    for policy_key in ("serviceTypes", "serviceTypesWithoutKeys", "serviceAnnotations"):
        with pytest.raises(NotAllowedError, match=rf"policy\.{policy_key},"):
            check(spec=exposed, **{policy_key: ["NodePort"]})


@pytest.mark.parametrize(
    "key",
    ["service.beta.kubernetes.io/oci-load-balancer-tls-secret", "tailscale.com/expose", "getambassador.io/config"],
)
def test_an_annotation_that_reaches_beyond_the_service_must_be_allowed_by_name(key):
    spec = {"service": {"annotations": {key: "a"}}}
    with pytest.raises(NotAllowedError, match="does not cover it"):
        check(spec=spec)
    check(spec=spec, serviceAnnotations=[key])
