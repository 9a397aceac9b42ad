"""The parts of tools/gpu-check that need neither a compiler nor a GPU."""

import io
import json
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from types import SimpleNamespace

import gguf
import pytest

from benchmarks.gpu_check import build, compare, cuda, gather, servers
from benchmarks.gpu_check.memory import CardMeter
from benchmarks.gpu_check.models import list_tensors, write_model
from benchmarks.gpu_check.report import Report
from benchmarks.gpu_check.rows import SIDES, context_for, make_rows
from benchmarks.gpu_check.shapes import SHAPES
from benchmarks.gpu_check.workspace import ROOT, CheckError, Workspace
from shardwright_cli.commands.bench import WORDS, Exchange
from shardwright_gateway.tokenizer.gguf.vocabulary import tokenizer_from_gguf
from tests.support import engine


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    write_model(file := tmp_path_factory.mktemp("random") / "model.gguf", SHAPES["small-moe"])
    return file


@pytest.fixture(scope="module")
def reader(model):
    return gguf.GGUFReader(model)


@pytest.mark.parametrize(("name", "gigabytes"), [("qwen3-4b", 2.5), ("qwen3-8b", 5.03), ("qwen3-30b-a3b", 18.56)])
def test_a_model_is_as_large_as_the_published_one(name, gigabytes):
    assert sum(tensor.size for tensor in list_tensors(SHAPES[name])) / 1e9 == pytest.approx(gigabytes, abs=0.015)


def test_random_blocks_hold_weights_of_the_intended_size_around_zero(reader):
    for stored, tensor in zip(reader.tensors, list_tensors(SHAPES["small-moe"]), strict=True):
        if len(tensor.shape) > 1:
            weights = gguf.dequantize(stored.data, stored.tensor_type)
            assert weights.std() == pytest.approx(tensor.std, rel=0.05)
            assert abs(weights.mean()) < 5 * tensor.std / weights.size**0.5


def test_what_comes_next_depends_on_the_token(model):
    logits = engine.logits(model, list(range(500, 564)))
    assert 1.5 < logits.std() < 2.5
    assert len(set(logits.argmax(axis=1))) > 55


def test_each_word_of_a_prompt_is_one_token_and_each_token_is_text(reader):
    tokenizer = tokenizer_from_gguf("model", {name: field.contents() for name, field in reader.fields.items()})
    assert all(len(tokenizer.encode(f"{word} {word}").ids) == 2 for word in WORDS.split())
    texts = tokenizer.decode_batch([[token] for token in range(tokenizer.get_vocab_size())], skip_special_tokens=False)
    assert all(text and text.isascii() for text in texts)


def test_the_source_keeps_its_layout_and_loses_what_is_not_built(tmp_path):
    kept = [f"package/vendor/llama.cpp/{name}" for name in ("CMakeLists.txt", "ggml/src/ggml.c", "tools/rpc/rpc.cpp")]
    with tarfile.open(tmp_path / "whole", "w:gz") as archive:
        for name in [*kept, "package/CMakeLists.txt", *(f"package/vendor/llama.cpp/{n}" for n in (".git", "models/a"))]:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
    gather.trim_source(tmp_path / "whole", tmp_path / "trimmed")
    with tarfile.open(tmp_path / "trimmed") as archive:
        assert archive.getnames() == kept


def test_binaries_that_were_packed_elsewhere_take_the_place_of_a_build(tmp_path):
    workspace, elsewhere = Workspace(tmp_path / "gathered", tmp_path / "work"), tmp_path / "elsewhere"
    elsewhere.mkdir()
    with pytest.raises(CheckError, match="has no llama-server"):
        build.pack(workspace, elsewhere)
    for name in ("llama-server", "ggml-rpc-server", "libggml-base.so.1", "libggml-rpc.so", "libggml-cpu.so", "other"):
        (elsewhere / name).touch()
    (elsewhere / "libggml-base.so").symlink_to("libggml-base.so.1")
    build.pack(workspace, elsewhere)
    build.build(workspace)
    assert (workspace.binaries / "libggml-base.so").is_symlink()
    assert not (workspace.binaries / "other").exists()
    assert build.built_device(workspace, "cpu") == "cpu"
    with pytest.raises(CheckError, match="no GPU back end"):
        build.built_device(workspace)


@pytest.mark.skipif(sys.platform != "linux", reason="CUDA is for Linux")
def test_cublas_is_found_among_pythons_packages(tmp_path, monkeypatch):
    (packaged := tmp_path / "nvidia/cu99/lib").mkdir(parents=True)
    cublas, back_end = packaged / "libcublas.so.99", tmp_path / "libggml-cuda.so"
    link = ["cc", "-shared", "-Wl,--no-as-needed", "-x", "c", "/dev/null", "-x", "none", "-o"]
    subprocess.run([*link, cublas, f"-Wl,-soname,{cublas.name}"], check=True)
    subprocess.run([*link, back_end, cublas, "-Wl,-rpath,$ORIGIN"], check=True)
    monkeypatch.syspath_prepend(tmp_path)
    cuda.link_missing_libraries(tmp_path)
    assert (tmp_path / cublas.name).resolve() == cublas


def test_sides_that_do_not_fit_together_are_loaded_in_pairs_or_alone():
    assert compare.group_sides(SIDES, 4) == [list(SIDES)]
    assert compare.group_sides(SIDES, 3) == [["ours-1", "llama"], ["ours-2", "rpc"]]
    assert compare.group_sides(["rpc", "ours-2"], 0) == [["ours-2"], ["rpc"]]
    assert context_for(make_rows(["many", "deep"], 4096, 32_000)) == 32_768


class StandIn:
    """A server that takes a GiB of the card, and gives `speed` tokens a second."""

    pids = ()

    def __init__(self, speed, miscounts=None, hangs_from=None):
        self._speed, self._miscounts, self._hangs_from, self._hangs = speed, miscounts, hangs_from, False

    def exchanges(self, seconds, requests, prompt_tokens, max_tokens, **_):
        self._hangs |= requests == self._hangs_from
        if self._hangs:
            raise TimeoutError
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": max_tokens - (requests == self._miscounts)}
        times = [(token + 1) / self._speed for token in range(max_tokens)]
        return [Exchange(0, times, " ".join(map(str, range(max_tokens))), usage)] * requests

    def describe(self):
        return {"runsOn": "a stand-in"}

    def step_totals(self, kind):
        return []

    clear_cache = verify = staticmethod(lambda: None)


def test_a_failure_costs_only_its_own_cell_or_server(tmp_path, monkeypatch):
    stand_ins, card = {"ours-1": StandIn(90, miscounts=8), "llama": StandIn(100), "rpc": StandIn(50, hangs_from=8)}, []

    @contextmanager
    def serve(side, setup, log):
        if side not in stand_ins:
            raise RuntimeError("it did not start")
        card.append(2**30)
        yield stand_ins[side]

    monkeypatch.setattr(servers, "serve", serve)
    report = Report(tmp_path / "report", tmp_path)
    results = report.new_comparison("model", rounds=3, memoryMethod="", changes="")
    comparison = compare.Comparison("model", SimpleNamespace(timeout=9), CardMeter(lambda: sum(card)), report, results)
    assert comparison.run(list(SIDES), make_rows(["one", "eight", "many"], 0, 0), rounds=3) == 3

    text = report.markdown.read_text()
    assert "| One request, tokens/s | 90.0 | 100.0 | **0.90** |  | 50.0 |  |" in text
    assert "| 8 requests, tokens/s in all | FAILED | 800.0 |  |  | FAILED |  |" in text
    assert "| 32 requests, tokens/s in all | 2,880 | 3,200 | **0.90** |  |  |  |" in text
    assert "| Peak memory, GiB | 1.00 | 1.00 | **1.00** |  | 1.00 |  |" in text
    assert all(cause in text for cause in ("it did not start", "the server counted", "more than 9 s"))
    assert json.loads((tmp_path / "report.json").read_text())["comparisons"]["model"] == results


def test_a_stage_that_cannot_run_says_so_in_the_report(tmp_path):
    command = [sys.executable, "-S", ROOT / "tools/gpu-check", "build", "--gathered", tmp_path, "--work", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (1, "")
    assert "llama.cpp.tar.xz is missing; run the stage gather" in (tmp_path / "report.md").read_text()
