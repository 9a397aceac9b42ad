"""Rendering the chart, and running helm and promtool."""

import re
import shutil
import subprocess

import pytest
import yaml

from tests.support.manifests import ROOT

CHART = ROOT / "helm" / "shardwright"
ALL_ON = [f"monitoring.{part}.enabled=true" for part in ("podMonitors", "rules", "dashboard")]
PACKAGES = {
    "promtool": "Debian's promtool (in Debian 12 it is part of prometheus), or a release of Prometheus",
    "helm": "conda-forge's kubernetes-helm, or a release of Helm",
}


def tool(name, *arguments, stdin=None, check=True):
    if not shutil.which(name):
        pytest.fail(f"{name} is not on PATH; install {PACKAGES[name]}", pytrace=False)
    done = subprocess.run([name, *map(str, arguments)], input=stdin, capture_output=True, text=True)
    assert not (check and done.returncode), done.stdout + done.stderr
    return done


def render(*values, chart=CHART):
    flags = [flag for value in values for flag in ("--set", value)]
    text = tool("helm", "template", "sw", chart, "--namespace", "ops", "--set", "crd.install=false", *flags).stdout
    return {(item["kind"], item["metadata"]["name"]): item for item in yaml.safe_load_all(text) if item}


def queries(dashboard):
    found = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for variable in dashboard["templating"]["list"]:
        found += re.findall(r"^label_values\((.+), \w+\)$", variable["query"])
    return [query.replace("$__rate_interval", "2m") for query in found]
