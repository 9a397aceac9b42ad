import json
import os
import pty
import shutil
import signal
import socket
import subprocess

import psutil
import pytest
import yaml

from tests.support import models, tiny
from tests.support.clients import eventually
from tests.support.local import COMMAND, serve, shardwright
from tests.support.manifests import EXAMPLE, ROOT, gpu_node, manifest, node, pod, save


def test_a_prompt_prints_the_plan_and_an_answer(hub):
    done = shardwright("run", EXAMPLE, "--prompt", "What is the capital of France?", env={"HF_ENDPOINT": hub.url})
    assert (done.returncode, done.stderr) == (0, "")
    assert "3 shards" in done.stdout
    assert "Paris" in done.stdout.splitlines()[-1]


def test_a_terminal_shows_progress(hub):
    ours, theirs = pty.openpty()
    env = os.environ | {"HF_ENDPOINT": hub.url, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(
        [COMMAND, "run", EXAMPLE, "--prompt", "Hi"], stdout=theirs, stderr=theirs, env=env
    ) as process:
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert "layers 0-" in shown.decode()
    assert "━" in shown.decode()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_running(number, tmp_path):
    with serve(manifest(tiny.write(tmp_path), placement={"shardCount": 2})) as served:
        children = psutil.Process(served.process.pid).children(recursive=True)
        assert len(children) == 4  # with the gateway's own, for its template
        served.process.send_signal(number)
        served.process.wait(10)
        eventually(lambda: not any(map(is_running, children)), 10)
        assert "Traceback" not in served.log()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture(scope="module")
def other_architecture(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt2")
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}))
    return folder


@pytest.mark.parametrize("verb", ["run", "plan"])
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"placement": {"shardCont": 3}}, "spec.placement.shardCont: unknown field; did you mean shardCount?"),
        ({"model": None}, "spec.model is required"),
        ({"model": {"source": "hf://nobody/nothing"}}, "hf://nobody/nothing was not found"),
        ({"model": {"source": "pvc://claim/model"}}, "only in a cluster"),
        ("architecture", "unsupported architecture: GPT2LMHeadModel"),
        ({"shards": [{"layerStart": 0, "layerEnd": 15}] * 2}, "must not overlap"),
        ({"quantization": {"minimum": "Full"}}, "but 1 node offers 450.0 MiB after 10% headroom"),
    ],
)
def test_a_refusal_names_its_cause_without_a_traceback(tmp_path, hub, other_architecture, verb, change, cause):
    body = manifest(f"hf://{models.SMOLLM}")
    body["spec"] |= {"model": {"source": f"file://{other_architecture}"}} if change == "architecture" else change
    nodes = save(tmp_path / "nodes.yaml", node("a", "500Mi"))
    more = ["--port", "0"] * (verb == "run")
    done = shardwright(verb, save(tmp_path / "m.yaml", body), "--nodes", nodes, *more, env={"HF_ENDPOINT": hub.url})
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert cause in done.stderr
    assert len(done.stderr.splitlines()) == 1


def test_no_replicas_are_nothing_to_run(tmp_path):
    done = shardwright("run", save(tmp_path / "m.yaml", manifest(tmp_path, replicas=0)))
    assert (done.returncode, "spec.replicas is 0" in done.stderr) == (1, True)


def test_a_model_that_starts_asleep_is_read_before_it_is_offered(tmp_path, other_architecture):
    body = manifest(other_architecture, replicas=0, idleSeconds=60, gateways=2)
    done = shardwright("run", save(tmp_path / "m.yaml", body), "--port", 0, timeout=60)
    assert (done.returncode, done.stdout) == (1, "")
    assert "unsupported architecture: GPT2LMHeadModel" in done.stderr


def test_a_port_in_use():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = shardwright("run", EXAMPLE, "--port", taken.getsockname()[1])
    assert (done.returncode, "choose another with --port" in done.stderr) == (1, True)


def test_plan_without_a_cluster_says_what_to_do(tmp_path):
    done = shardwright("plan", EXAMPLE, env={"KUBECONFIG": str(tmp_path / "none")})
    assert (done.returncode, "--nodes" in done.stderr, "Traceback" in done.stderr) == (1, True, False)


def test_the_70b_example_fits_its_four_unequal_gpus(tmp_path):
    body = yaml.safe_load((ROOT / "examples" / "llama-70b.yaml").read_text())
    body["spec"]["model"]["source"] = (
        f"file://{models.write_checkpoint(tmp_path / 'm', models.LLAMA_70B, 30, sparse=True)}"
    )
    done = shardwright(
        "plan", save(tmp_path / "m.yaml", body), "--nodes", ROOT / "examples/nodes/four-gpus.yaml", "-o", "json"
    )
    shutil.rmtree(tmp_path / "m")
    shards = json.loads(done.stdout)["pipelines"][0]["shards"]
    assert len({shard["budgetBytes"] for shard in shards}) == 4
    assert shards[-1]["layerEnd"] == 80
    assert all(shard["memoryBytes"] <= 0.9 * shard["budgetBytes"] for shard in shards)


def test_plan_shows_bars_and_reasons_and_reads_node_files_as_people_save_them(tmp_path):
    model = save(tmp_path / "m.yaml", manifest(models.download()))
    items = [gpu_node("a", 1500), gpu_node("b", 1400), gpu_node("held", 9000), node("[red]c", unschedulable=True)]
    items.append(pod("held", {"nvidia.com/gpu": "1"}))
    table = shardwright("plan", model, "--nodes", save(tmp_path / "nodes.yaml", *items)).stdout
    assert table.count("█░") == 2
    assert "[red]c: cordoned" in table
    assert "held: other pods hold" in table
    windows = json.dumps({"kind": "List", "items": items}, indent=1).replace("\n", "\r\n")
    assert shardwright("plan", model, "--nodes", "-", input="\ufeff" + windows).stdout == table
