"""What `shardwright plan` takes in place of a manifest and of a cluster, and what it refuses."""

import json
import re

import numpy as np
import pytest
import yaml

from shardwright.api.plan import ModelRef, Plan
from shardwright.errors import ModelError
from shardwright.quantity import GIB, MIB
from shardwright_cli.flags import OPERATOR_LABELS
from shardwright_cli.machines import read_machines
from shardwright_gateway.model import load_model
from shardwright_operator.planner.inventory.gpu_labels import NVIDIA
from tests.support import ggufs, models, tiny
from tests.support.api_server import ApiServer
from tests.support.hub import Hub, write_certificate
from tests.support.manifests import gpu_node, manifest, node, pod, save

GGUF_TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "gpt-2",
    "tokenizer.ggml.tokens": [*map(chr, range(64, 127)), "ab"],
    "tokenizer.ggml.token_type": [1] * 64,
    "tokenizer.ggml.merges": ["a b"],
    "tokenizer.chat_template": tiny.TEMPLATE,
}


def write_gguf(path, **changes):
    keys = ggufs.LLAMA_KEYS | GGUF_TOKENIZER | {f"tokenizer.{key}": value for key, value in changes.items()}
    return ggufs.write(path, "llama", keys, ggufs.llama_tensors(lambda rows: np.zeros((rows, 256))))


def shards_of(done):
    assert done.code == 0, done.err
    return json.loads(done.out)["pipelines"][0]["shards"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.write(tmp_path_factory.mktemp("tiny"))


def test_a_source_or_a_path_is_planned_as_a_manifest_that_names_only_it(command, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(folder.parent)
    expected = command("plan", save(tmp_path / "m.yaml", manifest(folder)), "--gpus", "24,12", "-o", "json")
    assert [shard["budgetBytes"] for shard in shards_of(expected)] in ([24 * GIB], [12 * GIB])
    for given in (f"file://{folder}", folder, folder.name, f"{folder.name}/../{folder.name}/"):
        assert command("plan", given, "--gpus", "24,12", "-o", "json") == expected


def test_a_gguf_may_be_a_link_to_a_file_with_no_suffix(command, tmp_path):
    (tmp_path / "m.gguf").symlink_to(write_gguf(tmp_path / "written.gguf").rename(tmp_path / "blob"))
    assert len(shards_of(command("plan", tmp_path / "m.gguf", "--gpus", "8", "-o", "json"))) == 1


def test_a_model_on_the_hub_may_be_named_as_for_ollama_or_llama_cpp(command, tmp_path):
    for tag in ("Q4_K_M", "Q8_0"):
        write_gguf(tmp_path / f"m-{tag}.gguf")
    with Hub({"owner/m-GGUF": tmp_path}) as hub:
        env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "unused"}
        for given in ("owner/m-GGUF:Q8_0", "hf.co/owner/m-GGUF:Q8_0"):
            assert len(shards_of(command("plan", given, "--gpus", "8", "-o", "json", env=env))) == 1
        assert {file for file, *_ in hub.sent} == {"m-Q8_0.gguf"}
        done = command("plan", "hf://owner/m-GGUF", "--gpus", "8", env=env)
    assert done.code == 1
    assert "The files are m-Q4_K_M.gguf, m-Q8_0.gguf" in " ".join(done.err.split())


@pytest.mark.parametrize("scheme", ["hf", "https"])
def test_no_weights_are_fetched(command, large, tmp_path, scheme):
    certificate = write_certificate(tmp_path) if scheme == "https" else None
    with Hub({"owner/large": large}, certificate=certificate) as hub:
        env = {"SSL_CERT_FILE": str(certificate)} if certificate else {"HF_ENDPOINT": hub.url, "HF_TOKEN": "unused"}
        source = f"{hub.url}/owner/large" if certificate else "hf://owner/large"
        assert shards_of(command("plan", source, "--gpus", "4x80", "-o", "json", env=env))[-1]["layerEnd"] == 80
    assert hub.fetched("tokenizer.json")
    assert hub.bytes_sent < 2 * MIB


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("owner/repo", "there is no file or folder owner/repo; give a manifest, a .gguf file"),
        ("missing.gguf", "has no missing.gguf"),
        ("m/model.safetensors", "only a part of a model; name its folder, m"),
        ("s3://bucket/model", "source must be hf://owner/repo"),
        ("pvc://claim/model", "only in a cluster"),
    ],
)
def test_what_is_no_model_is_refused(command, tmp_path, monkeypatch, given, cause):
    monkeypatch.chdir(tmp_path)
    done = command("plan", given, "--gpus", "24")
    assert (done.code, done.out) == (1, "")
    assert cause in done.err


@pytest.mark.parametrize(
    ("gpus", "ram", "expected"),
    [
        ("24,12", None, [([24], 64), ([12], 64)]),
        ("24GB, 11.5 GiB,8192Mi", "128", [([24], 128), ([11.5], 128), ([8], 128)]),
        ("2x24+12,none", "32,1Ti", [([24, 24, 12], 32), ([], 1024)]),
        (None, "64,32", [([], 64), ([], 32)]),
    ],
)
def test_machines_are_read_from_the_flags(gpus, ram, expected):
    assert [([card / GIB for card in each.cards], each.ram / GIB) for each in read_machines(gpus, ram)] == expected


def test_the_machines_are_shown_and_cards_of_one_machine_share_a_node(command, folder, tmp_path):
    model = save(tmp_path / "m.yaml", manifest(folder, placement={"shardCount": 3, "nodeSelector": {"a": "b"}}))
    shards = shards_of(command("plan", model, "--gpus", "2x24,12", "-o", "json"))
    placed = sorted((shard["node"], shard["budgetBytes"] / GIB) for shard in shards)
    assert placed == [("machine1", 24), ("machine1", 24), ("machine2", 12)]
    table = command("plan", model, "--gpus", "2x24,12").out
    assert "the default of 64 GiB of RAM" in table
    assert "machine1: cards of 24.0 GiB + 24.0 GiB, 64.0 GiB of RAM" in table
    assert "default" not in command("plan", model, "--gpus", "2x24,12", "--ram", "32").out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        *((["--gpus", bad], "is not a size in GiB; write 24,12") for bad in ("", "24,", "-1", "nan", "0x24", "24 12")),
        (["--gpus", "0"], "for a machine with no card, write none"),
        (["--gpus", "24564"], "for MiB write 24564Mi"),
        (["--gpus", "65x1"], "up to 64 cards"),
        (["--gpus", "24", "--ram", "lots"], "--ram: 'lots' is not a size"),
        (["--gpus", "24,12", "--ram", "1,2,3"], "it has 3 sizes, but --gpus has 2"),
        (["--gpus", "24", "--nodes", "nodes.yaml"], "cannot go with --nodes"),
        (["--ram", "24", "--context", "far"], "cannot go with --context"),
        (["--arch", "x86"], "'x86' is not one of amd64, arm64"),
    ],
)
def test_a_wrong_flag_says_what_to_write(command, folder, flags, cause):
    done = command("plan", folder, *flags)
    assert (done.code, done.out) == (2, "")
    assert cause in done.err


def with_file(name, text):
    def write(folder):
        file = tiny.write(folder) / name
        if text is None:
            file.unlink()
        else:
            file.write_text(text)
        return folder

    return write


PANICS = json.dumps({"normalizer": {"type": "Precompiled", "precompiled_charsmap": None}})


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (with_file("tokenizer.json", None), "has no tokenizer.json"),
        (with_file("tokenizer.json", "{"), "tokenizer.json of .* cannot be read"),
        (with_file("tokenizer.json", PANICS), "tokenizer.json of .* cannot be read"),
        (with_file("tokenizer_config.json", "[]"), "is not a JSON object"),
        (with_file("generation_config.json", "{"), "is not valid JSON"),
        (with_file("chat_template.jinja", "{% for m in messages %}"), "chat template has an error on line 1"),
        (lambda folder: write_gguf(folder / "m.gguf", **{"ggml.model": None}), "no tokenizer.ggml.model"),
        (lambda folder: write_gguf(folder / "m.gguf", **{"ggml.pre": "new"}), "unsupported pre-tokenizer 'new'"),
        (lambda folder: write_gguf(folder / "m.gguf", **{"ggml.eos_token_id": 64}), "there are 64 tokens"),
        (lambda folder: write_gguf(folder / "m.gguf", chat_template="{{ messages"), "chat template has an error"),
    ],
)
def test_h6_what_the_gateway_refuses_is_refused_in_its_words(command, tmp_path, write, cause):
    path = write(tmp_path)
    with pytest.raises(ModelError, match=cause) as refusal:
        load_model(ModelRef(source=f"file://{path}"))
    done = command("plan", path, "--gpus", "24")
    assert (done.code, done.out) == (1, "")
    assert done.err.endswith(f"error: {refusal.value}\n")


@pytest.mark.parametrize(
    ("template", "warning"),
    [
        (tiny.TEMPLATE, ""),
        (None, "refuse a chat: this model has no chat template"),
        ("{{ messages }}{{ raise_exception('no') }}", "refuse a chat: the model's chat template refuses"),
        ("{{ tools }}{{ messages }}", "refuse a chat with tools: this model's way of calling tools"),
    ],
)
def test_requests_that_the_gateway_would_refuse_are_a_warning(command, tmp_path, template, warning):
    done = command("plan", tiny.write(tmp_path, template), "--gpus", "24")
    assert (done.code, bool(done.err)) == (0, bool(warning))
    assert warning in done.err


def operator_pod(node_name, architectures="", ready=True):
    made = pod(node_name, {}, conditions=[{"type": "Ready", "status": str(ready)}])
    made["metadata"]["labels"] = OPERATOR_LABELS
    made["spec"]["containers"][0]["env"] = [{"name": "SHARDWRIGHT_ARCHITECTURES", "value": architectures}]
    return made


@pytest.mark.parametrize("is_live", [True, False])
@pytest.mark.parametrize(
    ("names", "pods", "flags", "left_out"),
    [
        (["amd64", "arm64"], [], [], ["arm64"]),
        (["arm64"], [], [], []),
        (["amd64", "arm64"], [operator_pod("arm64"), operator_pod("amd64", ready=False)], [], ["amd64"]),
        (["amd64", "arm64"], [operator_pod("amd64", "amd64,arm64")], [], []),
        (["amd64", "arm64"], [operator_pod("amd64")], ["--arch", "arm64"], ["amd64"]),
    ],
)
def test_d6_nodes_that_the_image_cannot_run_on_are_left_out(
    command, folder, tmp_path, is_live, names, pods, flags, left_out
):
    nodes = [node(name, labels={"kubernetes.io/arch": name}) for name in names]
    with ApiServer() as api:
        api.nodes, api.pods = nodes, pods
        config = {
            "current-context": "here",
            "clusters": [{"name": "up", "cluster": {"server": api.url}}],
            "users": [{"name": "me", "user": {"token": "unused"}}],
            "contexts": [{"name": "here", "context": {"cluster": "up", "user": "me"}}],
        }
        where = ["--kubeconfig", save(tmp_path / "kubeconfig", config)]
        if not is_live:
            where = ["--nodes", save(tmp_path / "nodes.yaml", *nodes, *pods)]
        done = command("plan", folder, *where, *flags)
    assert done.code == 0, done.err
    assert re.findall(r"(\w+): is \w+, and the image runs only on", done.out) == left_out


def test_unlike_cards_in_one_machine_each_have_their_own_memory(command, folder, tmp_path):
    model = save(tmp_path / "m.yaml", manifest(folder, placement={"shardCount": 2}))
    shards = shards_of(command("plan", model, "--gpus", "12+24", "-o", "json"))
    assert sorted((shard["resource"], shard["budgetBytes"] / GIB) for shard in shards) == [(NVIDIA, 12), (NVIDIA, 24)]


@pytest.fixture
def large(tmp_path):
    """It has 131.4 GiB of weights."""
    yield tiny.write_tokenizer(models.write_checkpoint(tmp_path / "large", models.LLAMA_70B, sparse=True))
    (tmp_path / "large" / "model.safetensors").unlink()


def test_the_estimates_and_what_gave_way_are_in_the_table_and_beside_the_plan(command, large):
    document = json.loads(command("plan", large, "--gpus", "24,24", "-o", "json").out)
    assert yaml.safe_load(command("plan", large, "--gpus", "24,24", "-o", "yaml").out) == document
    (estimate,) = document.pop("estimates")
    assert Plan.model_validate(document).to_json() == document
    assert (estimate["replica"], estimate["measured"]) == (0, False)
    assert estimate["fetchBytes"].keys() == {"machine1", "machine2"}
    assert sum(estimate["fetchBytes"].values()) == pytest.approx((large / "model.safetensors").stat().st_size, rel=1e-3)

    table = command("plan", large, "--gpus", "24,24").out
    speeds = [float(figure) for figure in re.findall(r"about ([\d.]+) tokens/s", table.partition("Estimates:")[2])]
    kinds = ("decode", "throughput", "prompt")
    assert speeds == pytest.approx([estimate[f"{kind}TokensPerSecond"] for kind in kinds], rel=0.05)
    assert "1000 Mbit/s on the slowest, assumed" in table
    assert "131.4 GiB, which takes about 3.1 h at 100 Mbit/s" in table
    assert {"Context", "Weights"} <= {concession["kind"] for concession in document["concessions"]}
    assert all(f"{each['message']}; {each['remedy']}" in table for each in document["concessions"])


def test_a_running_model_keeps_the_context_that_it_has_served_and_fetches_nothing(command, large, tmp_path):
    body = manifest(large)

    def plan_on(*objects):
        done = command("plan", save(tmp_path / "m.yaml", body), "--nodes", save(tmp_path / "n", *objects), "-o", "json")
        return json.loads(done.out)

    nodes = [gpu_node(name, 80 * 1024) for name in "abc"]
    serving = plan_on(*nodes)
    for shard in serving["pipelines"][0]["shards"]:
        shard["device"] = "CUDA0"
    running = body | {"status": {"plan": serving}}
    assert not any(plan_on(*nodes, running)["estimates"][0]["fetchBytes"].values())
    assert plan_on(*nodes[:2])["maxSeqLen"] < serving["maxSeqLen"] == plan_on(*nodes[:2], running)["maxSeqLen"]


def with_draft(folder, tmp_path, draft):
    return save(tmp_path / "drafted.yaml", manifest(folder, model={"draft": {"source": f"file://{draft}"}}))


def test_a_draft_may_differ_in_its_added_tokens(command, folder, tmp_path):
    draft = tiny.write(tmp_path / "draft", added=["<think>"], layers=1)
    path = with_draft(folder, tmp_path, draft)
    planned = Plan.model_validate_json(command("plan", path, "--gpus", "8", "-o", "json").out).draft
    assert (planned.model.source, planned.layers, planned.weights) == (f"file://{draft}", 1, "Int8")
    assert "machine1 drafts with" in command("plan", path, "--gpus", "8").out


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("other.gguf", ["another vocabulary", "such as 0, which is '@' in the draft and '!' in", "the same family"]),
        ("missing", ["spec.model.draft.source"]),
    ],
)
def test_a_draft_that_cannot_be_used_is_refused_with_its_cause(command, folder, tmp_path, name, words):
    write_gguf(tmp_path / "other.gguf")
    done = command("plan", with_draft(folder, tmp_path, tmp_path / name), "--gpus", "8")
    assert done.code == 1
    assert [each for each in words if each not in " ".join(done.err.split())] == []
