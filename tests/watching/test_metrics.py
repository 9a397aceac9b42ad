"""Metrics and logs of real processes, and what the chart offers for watching them."""

import asyncio
import copy
import json
import re
import shutil
import socket
import subprocess
import threading
from concurrent.futures import Future
from contextlib import suppress

import httpx2
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer, decoders, pre_tokenizers
from tokenizers.models import BPE

from shardwright.control import CONTROL_PORT
from shardwright_operator.kube.api import CLUSTERS
from shardwright_operator.kube.metrics import METRICS_PORT, export
from shardwright_operator.kube.supervisor import Supervisor
from shardwright_operator.kube.templates import Owner, Settings, gateway_template, worker_template
from tests.support.clients import eventually
from tests.support.local import serve
from tests.support.manifests import ROOT, manifest, node
from tests.support.models import write_checkpoint
from tests.support.planning import make_spec

CHART = ROOT / "helm" / "shardwright"
ALL_ON = [f"monitoring.{part}.enabled=true" for part in ("podMonitors", "rules", "dashboard")]
PACKAGES = {
    "promtool": "Debian's promtool (in Debian 12 it is part of prometheus), or a release of Prometheus",
    "helm": "conda-forge's kubernetes-helm, or a release of Helm",
}
SECRET = "swordfish"
MODEL = 'namespace="ai",model="m"'


def tool(name, *arguments, stdin=None, check=True):
    if not shutil.which(name):
        pytest.fail(f"{name} is not on PATH; install {PACKAGES[name]}", pytrace=False)
    done = subprocess.run([name, *map(str, arguments)], input=stdin, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def render(*values):
    flags = [flag for value in values for flag in ("--set", value)]
    text = tool("helm", "template", "sw", CHART, "--namespace", "ops", "--set", "crd.install=false", *flags).stdout
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text) if item}


def samples(text, name=None):
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return [sample for sample in found if name is None or sample.name == f"shardwright_{name}"]


@pytest.fixture(scope="module")
def chart():
    return render(*ALL_ON)


@pytest.fixture(scope="module")
def rules(chart):
    return chart["PrometheusRule", "sw-alerts"]["spec"]


@pytest.fixture(scope="module")
def dashboard(chart):
    return json.loads(chart["ConfigMap", "sw-dashboard"]["data"]["shardwright.json"])


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """Two shards of a tiny model, whose chat template repeats the user's text in an error."""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"))
    tokenizer = Tokenizer(BPE({byte: at for at, byte in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "chat_template.jinja").write_text("{{ raise_exception(messages[0].content) }}")
    model = manifest(folder, shards=[{"name": name, "node": name} for name in "ab"])
    env = {"SHARDWRIGHT_LOG_FORMAT": "json", "SHARDWRIGHT_LOG_LEVEL": "debug"}
    with serve(model, [node("a"), node("b")], env) as running:
        running.complete("Once upon a time", max_tokens=8)
        yield running


@pytest.fixture(scope="module")
def members(served):
    """What each one's control port exposes, once the links are measured."""

    def scrape(process):
        sockets = process.net_connections()
        others = {s.laddr.port for s in sockets if s.type == socket.SOCK_DGRAM} | {httpx2.URL(served.url).port}
        (port,) = {s.laddr.port for s in sockets if s.status == "LISTEN"} - others
        return served.http.get(f"http://127.0.0.1:{port}/metrics").raise_for_status().text

    eventually(lambda: all("deliveryRatio" in shard for shard in served.shards()))
    processes = {shard["name"]: psutil.Process(shard["pid"]) for shard in served.shards()}
    (processes["gateway"],) = (child for child in served.children() if "shardwright_gateway" in child.cmdline())
    return {name: scrape(process) for name, process in processes.items()}


class Operator:
    """The real supervisor, loops and exporter, on an API server that has only InferenceClusters."""

    def __init__(self, *names):
        self.clusters = {name: manifest("pvc://missing/model", name) for name in names}
        for name, item in self.clusters.items():
            item["metadata"] |= {"namespace": "ai", "uid": name, "generation": 1}
        self._port, self._stop = Future(), threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=(self._run(),), daemon=True)

    async def list(self, kind, **selectors):
        return copy.deepcopy([*self.clusters.values()]) if kind == CLUSTERS else []

    async def get(self, kind, namespace, name):
        return None

    async def create(self, kind, body):
        return body

    async def replace_status(self, kind, body):
        self.clusters[body["metadata"]["name"]] = body
        self._supervisor.notice(body, False)

    def delete(self, name):
        self._loop.call_soon_threadsafe(lambda: self._supervisor.notice(self.clusters.pop(name), True))

    def scrape(self):
        return httpx2.get(f"http://127.0.0.1:{self._port.result(10)}/metrics", trust_env=False).raise_for_status().text

    async def _run(self):
        self._loop, self._supervisor = asyncio.get_running_loop(), Supervisor(self, Settings("image"))
        supervising = asyncio.create_task(self._supervisor.run())
        async with export(self._supervisor, "127.0.0.1", 0) as port:
            self._port.set_result(port)
            await asyncio.to_thread(self._stop.wait)
        supervising.cancel()
        with suppress(asyncio.CancelledError):
            await supervising

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stop.set()
        self._thread.join()


@pytest.fixture(scope="module")
def exposed(members):
    with Operator("m") as operator:
        eventually(lambda: samples(operator.scrape(), "condition"))
        return members | {"operator": operator.scrape()}


@pytest.mark.parametrize("name", ["gateway", "a", "b", "operator"])
def test_promtool_accepts_the_metrics(exposed, name):
    assert "shardwright_" in exposed[name]
    tool("promtool", "check", "metrics", stdin=exposed[name])


def test_the_gateway_has_the_same_series_on_both_ports(served, members):
    def series(text):
        return [(sample.name, sample.labels) for sample in samples(text)]

    assert series(served.http.get("/metrics").text) == series(members["gateway"])


def test_every_shard_times_its_steps_and_every_link_is_measured(members):
    for shard in "ab":
        counts = {sample.labels["kind"]: sample.value for sample in samples(members[shard], "step_seconds_count")}
        assert counts["prompt"] >= 1
        assert counts["stream"] >= 1
    trips = [sample for text in members.values() for sample in samples(text, "link_round_trip_seconds")]
    assert [(s.labels["from"], s.labels["to"]) for s in trips] == [("a", "b"), ("b", "gateway"), ("gateway", "a")]
    assert all(sample.value > 0 for sample in trips)
    ratios = samples(members["gateway"], "link_delivery_ratio")
    assert [(s.labels["from"], s.labels["to"]) for s in ratios] == [("a", "b"), ("b", "gateway")]


def test_the_operator_shows_conditions_until_their_model_is_deleted():
    def stalled():
        found = [sample.labels for sample in samples(operator.scrape(), "condition")]
        return {(c["model"], c["reason"]) for c in found if (c["condition"], c["status"]) == ("Stalled", "True")}

    with Operator("first", "second") as operator:
        eventually(lambda: stalled() == {("first", "VolumeUnusable"), ("second", "VolumeUnusable")}, 10)
        operator.delete("first")
        eventually(lambda: "first" not in {sample.labels.get("model") for sample in samples(operator.scrape())}, 10)
        assert stalled() == {("second", "VolumeUnusable")}


def queries(dashboard):
    found = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        found += re.findall(r"^label_values\((.+), \w+\)$", variable["query"])
    return [query.replace("$__rate_interval", "2m") for query in found]


def test_every_metric_and_label_that_is_asked_for_is_exposed(chart, exposed, rules, dashboard):
    labels = {}
    for name, text in exposed.items():
        monitor = {"operator": "operator", "gateway": "gateways"}.get(name, "workers")
        (endpoint,) = chart["PodMonitor", f"sw-{monitor}"]["spec"]["podMetricsEndpoints"]
        added = {"namespace", *(rule["targetLabel"] for rule in endpoint.get("relabelings", []))}
        labels |= {sample.name: added | sample.labels.keys() for sample in samples(text)}
    for query in queries(dashboard) + [rule["expr"] for group in rules["groups"] for rule in group["rules"]]:
        selectors = re.findall(r"(shardwright_\w+)(\{.*?\})?", query)
        grouped = {label for group in re.findall(r"\b(?:by|on) \((.*?)\)", query) for label in group.split(", ")}
        assert selectors, query
        for metric, matchers in selectors:
            assert metric in labels, query
            assert grouped | set(re.findall(r"(\w+)[=!]", matchers)) <= labels[metric], query


def test_the_manual_has_every_metric_and_alert(exposed, rules):
    page = (ROOT / "docs" / "operating.md").read_text()
    metrics = {name for text in exposed.values() for name in re.findall(r"^# TYPE (shardwright_\w+)", text, re.M)}
    assert set(re.findall(r"`(shardwright_\w+)", page)) == metrics
    assert set(re.findall(r"`(Shardwright\w+)`", page)) == {rule["alert"] for rule in rules["groups"][0]["rules"]}


def test_promtool_accepts_the_rules_and_the_dashboards_queries(rules, dashboard, tmp_path):
    panels = [{"record": f"panel:{at}", "expr": query} for at, query in enumerate(queries(dashboard))]
    (tmp_path / "alerts.json").write_text(json.dumps(rules))
    (tmp_path / "panels.json").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": panels}]}))
    assert tool("promtool", "check", "rules", *tmp_path.iterdir()).stdout.count("SUCCESS") == 2


def condition(kind, status, reason="Some"):
    return f'condition{{{MODEL},condition="{kind}",status="{status}",reason="{reason}"}}'


# Series with a value for each minute, and the alerts that fire at minute 20.
STORIES = {
    "all is well": ({f"epoch{{{MODEL}}}": "1x20", condition("Ready", "True"): "1x20"}, []),
    "an outage": ({f"epoch{{{MODEL}}}": "1x15 0x5"}, ["ModelDown"]),
    "a short pause": ({f"epoch{{{MODEL}}}": "1x18 0 0"}, []),
    "a long first load, whose reason changes": (
        {
            f"epoch{{{MODEL}}}": "0x20",
            condition("Ready", "False", "ReadingModel"): "1x9 stale",
            condition("Ready", "False", "LoadingShards"): "_x10 1x10",
        },
        ["ModelNotReady"],
    ),
    "a refused spec": (
        {condition("Stalled", "True"): "1x20", f"turns_failed_total{{{MODEL}}}": "0+12x20"},
        ["ModelStalled"],
    ),
    "turns fail": ({f"turns_failed_total{{{MODEL}}}": "0+12x20"}, ["OperatorFailing"]),
    "a full queue": (
        {
            f"requests_running{{{MODEL}}}": "8x20",
            f"requests_waiting{{{MODEL}}}": "256x20",
            f'responses_total{{{MODEL},code="200"}}': "0+90x20",
            f'responses_total{{{MODEL},code="429"}}': "0+10x20",
        },
        ["QueueLong", "RequestsFailing"],
    ),
    "clients' own mistakes": ({f'responses_total{{{MODEL},code="400"}}': "0+10x20"}, []),
    "streams break": ({f'answers_total{{{MODEL},outcome="error"}}': "0+10x20"}, ["RequestsFailing"]),
    "a bad cable": ({f'link_delivery_ratio{{{MODEL},from="a",to="b"}}': "0.9x20"}, ["LinkLossy"]),
    "a node comes and goes": ({f'plan_changes_total{{{MODEL},cause="failure"}}': "0+1x20"}, ["PlanFlapping"]),
    "many edits": ({f'plan_changes_total{{{MODEL},cause="spec"}}': "0+1x20"}, []),
    "the operator is gone": ({"models": "1x5 stale"}, ["OperatorDown"]),
}


def test_alerts_fire_when_they_should_and_only_then(rules, tmp_path):
    tests = [
        {
            "name": name,
            "interval": "1m",
            "input_series": [
                {"series": f"shardwright_{key}", "values": values}
                for key, values in ({"models": "1x20"} | series).items()
            ],
            "promql_expr_test": [
                {
                    "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
                    "eval_time": "20m",
                    "exp_samples": [{"labels": f'{{alertname="Shardwright{alert}"}}', "value": 1} for alert in firing],
                }
            ],
        }
        for name, (series, firing) in STORIES.items()
    ]
    (tmp_path / "alerts.json").write_text(json.dumps(rules))
    (tmp_path / "tests.json").write_text(json.dumps({"rule_files": ["alerts.json"], "tests": tests}))
    assert "SUCCESS" in tool("promtool", "test", "rules", tmp_path / "tests.json").stdout


def test_each_pod_monitor_finds_its_own_pods_and_their_port(chart):
    owner = Owner("m", "ai", "uid", make_spec(), Settings("image"))
    pods = {
        "operator": (chart["Deployment", "sw-operator"]["spec"]["template"], METRICS_PORT),
        "gateways": (gateway_template(owner), CONTROL_PORT),
        "workers": (worker_template(owner, "w", "a", "memory", 1), CONTROL_PORT),
    }
    for name, (pod, port) in pods.items():
        monitor = chart["PodMonitor", f"sw-{name}"]["spec"]
        wanted, (endpoint,) = monitor["selector"]["matchLabels"].items(), monitor["podMetricsEndpoints"]
        assert [key for key, (other, _) in pods.items() if wanted <= other["metadata"]["labels"].items()] == [name]
        assert {"name": endpoint["port"], "containerPort": port} in pod["spec"]["containers"][0]["ports"]
        if name == "operator":
            assert endpoint["honorLabels"]
            continue
        assert monitor["namespaceSelector"] == {"any": True}
        known = {f"label_{re.sub(r'[^a-z]', '_', key)}": value for key, value in pod["metadata"]["labels"].items()}
        known = {f"__meta_kubernetes_pod_{key}": value for key, value in (known | {"node_name": "a"}).items()}
        added = {rule["targetLabel"]: known[rule["sourceLabels"][0]] for rule in endpoint["relabelings"]}
        assert added == {"model": "m", "node": "a"} | ({"worker": "w"} if name == "workers" else {})


def test_monitoring_is_off_by_default_and_in_values_of_an_older_release():
    plain = render()
    assert {kind for kind, _ in plain} == {"Deployment", "ServiceAccount", "ClusterRole", "ClusterRoleBinding"}
    assert render("monitoring=null", "logs=null") == plain


def test_monitoring_has_the_labels_that_select_it(chart):
    assert chart["ConfigMap", "sw-dashboard"]["metadata"]["labels"]["grafana_dashboard"] == "1"
    labelled = [f"monitoring.{part}.labels.release=stack" for part in ("podMonitors", "rules", "dashboard")]
    objects = render(*ALL_ON, *labelled, "monitoring.dashboard.namespace=grafana", "monitoring.podMonitors.interval=5s")
    places = {
        name: item["metadata"]["namespace"]
        for (_, name), item in objects.items()
        if item["metadata"]["labels"].get("release") == "stack"
    }
    assert places == {f"sw-{name}": "ops" for name in ("operator", "gateways", "workers", "alerts")} | {
        "sw-dashboard": "grafana"
    }
    assert objects["PodMonitor", "sw-workers"]["spec"]["podMetricsEndpoints"][0]["interval"] == "5s"


@pytest.mark.parametrize("value", ["logs.format=xml", "monitoring.podMonitor.enabled=true"])
def test_a_wrong_value_is_refused(value):
    assert "schema" in tool("helm", "template", CHART, "--set", value, check=False).stderr


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], {}),
        (
            ["logs.format=json", "logs.level=debug"],
            {"SHARDWRIGHT_LOG_FORMAT": "json", "SHARDWRIGHT_LOG_LEVEL": "debug"},
        ),
    ],
)
def test_log_values_reach_the_pods_and_the_defaults_change_none(values, expected, monkeypatch):
    for variable in render(*values)["Deployment", "sw-operator"]["spec"]["template"]["spec"]["containers"][0]["env"]:
        monkeypatch.setenv(variable["name"], variable["value"])
    owner = Owner("m", "ai", "uid", make_spec(), Settings.from_environment())
    for pod in (gateway_template(owner), worker_template(owner, "w", "a", "memory", 1)):
        variables = pod["spec"]["containers"][0]["env"]
        assert {item["name"]: item["value"] for item in variables if "_LOG_" in item["name"]} == expected


def test_json_logs_have_a_line_for_each_request_and_nothing_that_it_held(served):
    def ask(name, path, **options):
        headers = {"X-Request-Id": name, "Authorization": f"Bearer {SECRET}"}
        response = served.http.post(f"{path}?key={SECRET}", headers=headers, **options)
        assert response.headers["X-Request-Id"] == name
        return response

    def lines():
        return [json.loads(line) for line in served.log().splitlines() if line.startswith("{")]

    for path in ("/health", "/status", "/metrics"):
        served.http.get(path, headers={"X-Request-Id": "poll"})
    body = {"prompt": SECRET, "max_tokens": 24, "temperature": 0}
    answer = ask("whole", "/v1/completions", json=body).json()["choices"][0]["text"]
    ask("stream", "/v1/completions", json=body | {"stream": True})
    ask("broken", "/v1/completions", content=f'{{"prompt": "{SECRET}')
    refusal = ask("refused", "/v1/chat/completions", json={"messages": [{"role": "user", "content": SECRET}]})
    assert SECRET in refusal.text
    ask("lost", f"/v1/{SECRET}")
    made = served.http.get("/v1/models", headers={"X-Request-Id": f"not sane {SECRET}"}).headers["X-Request-Id"]
    eventually(lambda: made in served.log())

    noted = [(line["request_id"], line["route"], line["status"]) for line in lines() if "route" in line]
    assert noted[-6:] == [
        ("whole", "/v1/completions", 200),
        ("stream", "/v1/completions", 200),
        ("broken", "/v1/completions", 400),
        ("refused", "/v1/chat/completions", 400),
        ("lost", "unknown", 404),
        (made, "/v1/models", 200),
    ]
    assert "poll" not in [line.get("request_id") for line in lines()]
    assert all(line.keys() >= {"time", "level", "logger", "message"} for line in lines())
    assert sum(line["message"].startswith("loaded layers") for line in lines()) == 2
    assert not [text for text in (SECRET, answer, json.dumps(answer)[1:-1]) if text in served.log()]
