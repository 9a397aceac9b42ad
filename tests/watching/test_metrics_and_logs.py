"""The metrics and logs of real processes. The metrics are held against what the dashboard, alerts and manual name."""

import asyncio
import copy
import json
import re
import threading
from concurrent.futures import Future
from contextlib import suppress

import httpx2
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from shardwright_operator.kube.client.api import CLUSTERS
from shardwright_operator.kube.manager import Manager
from shardwright_operator.kube.metrics import serve_metrics
from shardwright_operator.kube.specs.templates import ChartSettings
from tests.support.clients import eventually
from tests.support.local import Member
from tests.support.manifests import ROOT, manifest
from tests.watching.chart import queries, tool

SECRET = "swordfish"


def samples(text, name=None):
    found = [sample for family in text_string_to_metric_families(text) for sample in family.samples]
    return [sample for sample in found if name is None or sample.name == f"shardwright_{name}"]


def scrape(served, process):
    port = Member(process.pid).control_port
    return served.http.get(f"http://127.0.0.1:{port}/metrics").raise_for_status().text


@pytest.fixture(scope="module")
def members(served):
    """What each one's control port exposes, once the links are measured."""

    eventually(lambda: all("deliveryRatio" in shard for shard in served.shards()))
    processes = {shard["name"]: psutil.Process(shard["pid"]) for shard in served.shards()}
    processes["gateway"] = served.gateway
    return {name: scrape(served, process) for name, process in processes.items()}


class Operator:
    """The real manager, reconcilers and exporter, on an API server that has only InferenceClusters."""

    namespace = "shardwright"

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

    replace = create

    async def replace_status(self, kind, body):
        self.clusters[body["metadata"]["name"]] = body
        self._manager.on_watch_event(body, False)

    def delete(self, name):
        self._loop.call_soon_threadsafe(lambda: self._manager.on_watch_event(self.clusters.pop(name), True))

    def scrape(self):
        return httpx2.get(f"http://127.0.0.1:{self._port.result(60)}/metrics", trust_env=False).raise_for_status().text

    async def _run(self):
        self._loop, self._manager = asyncio.get_running_loop(), Manager(self, ChartSettings("image"))
        managing = asyncio.create_task(self._manager.run())
        async with serve_metrics(self._manager, "127.0.0.1", 0) as port:
            self._port.set_result(port)
            await asyncio.to_thread(self._stop.wait)
        managing.cancel()
        with suppress(asyncio.CancelledError):
            await managing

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


@pytest.mark.usefixtures("members")  # once the links are measured, no series is added between the two scrapes
def test_the_gateway_has_the_same_series_on_both_ports(served):
    def series(text):
        return [(sample.name, sample.labels) for sample in samples(text)]

    assert series(served.http.get("/metrics").text) == series(scrape(served, served.gateway))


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
        eventually(lambda: stalled() == {("first", "VolumeUnusable"), ("second", "VolumeUnusable")})
        operator.delete("first")
        eventually(lambda: "first" not in {sample.labels.get("model") for sample in samples(operator.scrape())})
        assert stalled() == {("second", "VolumeUnusable")}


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


def test_json_logs_have_a_line_for_each_request_and_nothing_that_it_held(served):
    def ask(name, path, **options):
        headers = {"X-Request-Id": name, "Authorization": f"Bearer {SECRET}"}
        response = served.http.post(f"{path}?key={SECRET}", headers=headers, **options)
        assert response.headers["X-Request-Id"] == name
        eventually(lambda: f'"request_id": "{name}"' in served.log())  # it is written after the last byte is sent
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
