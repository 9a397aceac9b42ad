"""The chart's values for monitoring and logs."""

import re

import pytest

from shardwright.control import CONTROL_PORT
from shardwright_operator.kube.metrics import METRICS_PORT
from shardwright_operator.kube.templates import Owner, Settings, gateway_template, worker_template
from tests.support.planning import make_spec
from tests.watching.chart import ALL_ON, CHART, render, tool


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
    assert not {kind for kind, _ in plain} & {"PodMonitor", "PrometheusRule", "ConfigMap"}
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
