"""`shardwright run` and `plan`. For how `run` stops on a signal, see the callers of `assert_stops_cleanly`."""

import json
import os
import pty
import shutil
import socket
import subprocess

import pytest
import yaml

from tests.support import models, tiny
from tests.support.hub import Hub
from tests.support.local import COMMAND, shardwright
from tests.support.manifests import EXAMPLE, ROOT, gpu_node, manifest, node, pod, save


def test_a_prompt_prints_the_plan_and_an_answer(hub):
    done = shardwright("run", EXAMPLE, "--prompt", "What is the capital of France?", env={"HF_ENDPOINT": hub.url})
    assert (done.returncode, done.stderr) == (0, "")
    assert "3 shards" in done.stdout
    assert "Paris" in done.stdout.splitlines()[-1]


def test_a_terminal_shows_progress(tmp_path):
    model = save(tmp_path / "m.yaml", manifest("hf://owner/tiny", model={"maxSeqLen": 16}))
    ours, theirs = pty.openpty()
    with Hub({"owner/tiny": tiny.write(tmp_path / "tiny")}) as hub:
        env = os.environ | {"HF_ENDPOINT": hub.url, "TERM": "xterm", "COLUMNS": "100"}
        process = subprocess.Popen([COMMAND, "run", model, "--prompt", "Hi"], stdout=theirs, stderr=theirs, env=env)
        os.close(theirs)
        shown = b""
        with open(ours, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.wait() == 0
    assert "layers 0-" in shown.decode()
    assert "━" in shown.decode()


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
def test_a_refusal_names_its_cause_without_a_traceback(command, tmp_path, hub, other_architecture, verb, change, cause):
    body = manifest(f"hf://{models.SMOLLM}")
    body["spec"] |= {"model": {"source": f"file://{other_architecture}"}} if change == "architecture" else change
    nodes = save(tmp_path / "nodes.yaml", node("a", "500Mi"))
    more = ["--port", "0"] if verb == "run" else []
    done = command(verb, save(tmp_path / "m.yaml", body), "--nodes", nodes, *more, env={"HF_ENDPOINT": hub.url})
    assert done.code == 1
    assert done.err.startswith("error: ")
    assert cause in done.err
    assert len(done.err.splitlines()) == 1


@pytest.mark.parametrize("verb", ["run", "plan"])
def test_a_refusal_is_all_that_a_process_of_its_own_prints(tmp_path, verb):
    model = save(tmp_path / "m.yaml", manifest(tmp_path, placement={"shardCont": 3}))
    done = shardwright(verb, model, "--nodes", save(tmp_path / "nodes.yaml", node("a")))
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert line.startswith("error: ")
    assert "did you mean shardCount?" in line


def test_no_replicas_are_nothing_to_run(command, tmp_path):
    done = command("run", save(tmp_path / "m.yaml", manifest(tmp_path, replicas=0)))
    assert (done.code, "spec.replicas is 0" in done.err) == (1, True)


def test_a_model_that_starts_asleep_is_read_before_it_is_offered(command, tmp_path, other_architecture):
    body = manifest(other_architecture, replicas=0, idleSeconds=60, gateways=2)
    done = command("run", save(tmp_path / "m.yaml", body), "--port", 0)
    assert (done.code, done.out) == (1, "")
    assert "unsupported architecture: GPT2LMHeadModel" in done.err


def test_a_port_in_use(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = command("run", EXAMPLE, "--port", taken.getsockname()[1])
    assert (done.code, "choose another with --port" in done.err) == (1, True)


@pytest.mark.parametrize("model", [EXAMPLE, "hf://owner/repo"])
def test_plan_without_a_cluster_says_what_to_do(command, tmp_path, model):
    done = command("plan", model, env={"KUBECONFIG": str(tmp_path / "none")})
    assert (done.code, "--gpus" in done.err, "--nodes" in done.err, "Traceback" in done.err) == (1, True, True, False)


def test_run_acts_out_nodes_of_any_architecture(tmp_path):
    nodes = [node(name, labels={"kubernetes.io/arch": name}) for name in ("amd64", "arm64")]
    body = manifest(tiny.write(tmp_path / "m"), model={"maxSeqLen": 16}, shards=[{"node": "amd64"}, {"node": "arm64"}])
    done = shardwright(
        "run", save(tmp_path / "m.yaml", body), "--nodes", save(tmp_path / "n.yaml", *nodes), "--prompt", "A"
    )
    assert (done.returncode, "2 shards" in done.stdout) == (0, True)


def test_the_70b_example_fits_its_four_unequal_gpus(command, tmp_path):
    body = yaml.safe_load((ROOT / "examples" / "llama-70b.yaml").read_text())
    folder = tiny.write_tokenizer(models.write_checkpoint(tmp_path / "m", models.LLAMA_70B, 30, sparse=True))
    body["spec"]["model"]["source"] = f"file://{folder}"
    done = command(
        "plan", save(tmp_path / "m.yaml", body), "--nodes", ROOT / "examples/nodes/four-gpus.yaml", "-o", "json"
    )
    shutil.rmtree(tmp_path / "m")
    shards = json.loads(done.out)["pipelines"][0]["shards"]
    assert len({shard["budgetBytes"] for shard in shards}) == 4
    assert shards[-1]["layerEnd"] == 80
    assert all(shard["memoryBytes"] <= 0.9 * shard["budgetBytes"] for shard in shards)


def test_plan_shows_bars_and_reasons_and_reads_node_files_as_people_save_them(command, tmp_path):
    model = save(tmp_path / "m.yaml", manifest(models.download()))
    items = [gpu_node("a", 1500), gpu_node("b", 1400), gpu_node("held", 9000), node("[red]c", unschedulable=True)]
    items.append(pod("held", {"nvidia.com/gpu": "1"}))
    table = command("plan", model, "--nodes", save(tmp_path / "nodes.yaml", *items)).out
    assert table.count("█░") == 2
    assert "[red]c: cordoned" in table
    assert "held: other pods hold" in table
    windows = json.dumps({"kind": "List", "items": items}, indent=1).replace("\n", "\r\n")
    assert shardwright("plan", model, "--nodes", "-", input="\ufeff" + windows).stdout == table
