import json
from contextlib import closing

import numpy as np
import pytest

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.checkpoint import open_checkpoint
from shardwright.model.sources import open_source
from shardwright.plan import ModelRef
from shardwright.spec import Precision
from shardwright_worker import ggml
from shardwright_worker.threads import Threads
from shardwright_worker.weights import Weights
from tests.support.engine import logits
from tests.support.hub import Hub, commit_of
from tests.support.models import TINY, write_checkpoint


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "a model")


@pytest.fixture
def hub(folder, monkeypatch):
    with Hub({"owner/tiny": folder}) as running:
        monkeypatch.setenv("HF_ENDPOINT", running.url)
        monkeypatch.delenv("HF_TOKEN", raising=False)
        yield running


def describe(source):
    with closing(open_source(ModelRef(source=source))) as opened:
        return open_checkpoint(opened).profile()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, UnsupportedModelError, "GPT2LMHeadModel"),
        ({"rope_scaling": {"type": "yarn", "factor": 4}}, UnsupportedModelError, "rope_type to 'yarn'"),
        ({"attention_bias": True}, UnsupportedModelError, "attention_bias"),
        ({"hidden_act": "gelu"}, UnsupportedModelError, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedModelError, "already quantized"),
        ({"num_hidden_layers": 5}, ModelError, "lacks the tensor model.layers.4"),
        ({"intermediate_size": 128}, ModelError, r"has the shape \(96, 64\)"),
        ({"num_key_value_heads": 3}, ModelError, "multiple of"),
        ({"hidden_size": None}, ModelError, "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_run_rightly_is_refused_by_name(folder, change, error, message):
    (folder / "config.json").write_text(json.dumps(TINY | change))
    with pytest.raises(error, match=message):
        describe(f"file://{folder}")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version https://example.com/spec\n", "Git LFS pointer"),
        (lambda data: b"\xff" * 8 + data[8:], "not a safetensors file"),
        (lambda data: data[:8] + b"[" + data[9:], "header cannot be read"),
        (lambda data: data.replace(b"[0, 32768]", b"[2, 32768]"), "does not match its shape"),
        (lambda data: data.replace(b'"BF16"', b'"I8"  ', 1), "stored as I8"),
    ],
)
def test_damaged_weights_are_refused_from_their_header(folder, damage, message):
    file = folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=message):
        describe(f"file://{folder}")


def test_missing_things(folder):
    with pytest.raises(ModelError, match="is not a folder"):
        describe(f"file://{folder}/elsewhere")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match="only safetensors"):
        describe(f"file://{folder}")
    (folder / "config.json").unlink()
    with pytest.raises(ModelError, match="no model was found"):
        describe(f"file://{folder}")


def test_a_config_saved_on_windows_and_weights_in_parts_change_nothing(folder, tmp_path):
    other = write_checkpoint(tmp_path / "parts", files=3)
    (other / "config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(TINY, indent=1).replace("\n", "\r\n").encode())
    assert describe(f"file://{other}") == describe(f"file://{folder}")


def test_a_matrix_whose_rows_do_not_fill_blocks_stays_as_stored(tmp_path):
    folder = write_checkpoint(tmp_path, TINY | {"intermediate_size": 100, "vocab_size": 251})
    assert np.isfinite(logits(folder, list(range(20)), (2,), "Int4")).all()


def test_a_revision_is_resolved_once(hub):
    with closing(open_source(ModelRef(source="hf://owner/tiny", revision="v1"))) as source:
        open_checkpoint(source)
    assert source.commit == commit_of("v1")
    assert [revision for revision, _ in hub.requests] == ["v1"] + [source.commit] * (len(hub.requests) - 1)


def test_a_gated_model_names_the_field_for_its_token(hub, monkeypatch):
    hub.token = "secret"
    with pytest.raises(ModelError, match="tokenSecretRef"):
        describe("hf://owner/tiny")
    monkeypatch.setenv("HF_TOKEN", "secret\n")
    assert len(describe("hf://owner/tiny").layers) == 4


@pytest.mark.parametrize(("cuts", "honours_range"), [(0, True), (3, True), (0, False)])
def test_a_range_arrives_whole_through_cuts_and_without_range_support(hub, folder, cuts, honours_range):
    hub.cuts, hub.honours_range = cuts, honours_range
    with closing(open_source(ModelRef(source="hf://owner/tiny"))) as source:
        fetched = b"".join(source.stream("model.safetensors", 1000, 250_000))
    assert fetched == (folder / "model.safetensors").read_bytes()[1000:250_000]
    assert hub.cuts == 0


def test_a_worker_fetches_only_the_layers_that_it_lacks(hub):
    with closing(open_source(ModelRef(source="hf://owner/tiny"))) as source:
        weights, fetched = Weights(open_checkpoint(source), ggml.Device(False, Threads())), []
        for layers in (range(1, 2), range(1, 3)):
            weights.load(weights.keys(layers, Precision.FULL), lambda done, total: fetched.append(total))
        weights.keep_only(set())
    one_layer = 2 * (64 * (64 + 32 + 32 + 64 + 3 * 96) + 2 * 64)
    assert set(fetched) == {one_layer}
    assert hub.bytes_sent < 2 * one_layer + 10_000
