import json
from contextlib import closing, suppress
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from shardwright.api.plan import ModelRef
from shardwright.api.spec import Precision
from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.architectures import ARCHITECTURES
from shardwright.model.checkpoint import open_checkpoint
from shardwright.model.registry import from_config
from shardwright.model.rope import RopeSettings
from shardwright.model.storage import weights_of
from shardwright.sources import open_source
from shardwright_worker import ggml
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.loading.weights import Weights
from tests.support import architectures
from tests.support.accuracy import FULL_ERRORS
from tests.support.architectures import CASES, LINEAR, LONG
from tests.support.engine import describe, logits
from tests.support.hub import Hub
from tests.support.models import TINY, write_checkpoint

PHI_CODE = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path / "a model")


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, UnsupportedModelError, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, UnsupportedModelError, "SequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, UnsupportedModelError, "its own code"),
        ({"rope_scaling": {"type": "axial", "factor": 4}}, UnsupportedModelError, "rope_type to 'axial'"),
        ({"rope_scaling": {"llama_4_scaling_beta": 0.1}}, UnsupportedModelError, "llama_4_scaling_beta"),
        ({"partial_rotary_factor": 0.5}, UnsupportedModelError, "partial_rotary_factor"),
        ({"layer_types": ["chunked_attention"] * 4}, UnsupportedModelError, "chunked_attention"),
        ({"per_layer_config": {"1": {"skip": ["mlp"]}}}, UnsupportedModelError, "per_layer_config"),
        ({"is_causal": False}, UnsupportedModelError, "is_causal"),
        ({"num_hidden_layers": 513}, ModelError, "512"),
        ({"attention_bias": True}, ModelError, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
        ({"hidden_act": "gelu"}, UnsupportedModelError, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedModelError, "awq.*use a GGUF"),
        ({"num_hidden_layers": 5}, ModelError, "lacks the tensor model.layers.4"),
        ({"intermediate_size": 128}, ModelError, r"has the shape \(96, 64\)"),
        ({"num_key_value_heads": 3}, ModelError, "multiple of"),
        ({"hidden_size": None}, ModelError, "hidden_size"),
    ],
)
def test_a_config_that_cannot_be_run_rightly_is_refused_by_name(folder, change, error, message):
    (folder / "config.json").write_text(json.dumps(TINY | change))
    with pytest.raises(error, match=message):
        describe(folder)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: b"version https://example.com/spec\n", "Git LFS pointer"),
        (lambda data: b"\xff" * 8 + data[8:], "not a safetensors file"),
        (lambda data: data[:8] + b"[" + data[9:], "header cannot be read"),
        (lambda data: data.replace(b"[0, 32768]", b"[2, 32768]"), "does not match its shape"),
        (lambda data: data.replace(b"[0, 32768]", b"[0, 32770]"), "overlap"),
        (lambda data: data.replace(b'"BF16"', b'"I8"  ', 1), "stored as I8"),
    ],
)
def test_damaged_weights_are_refused_from_their_header(folder, damage, message):
    file = folder / "model.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ModelError, match=message):
        describe(folder)


def test_a_tensor_that_would_be_ignored_is_refused(saved, tmp_path):
    biased, _ = saved("llama-yarn")
    with pytest.raises(UnsupportedModelError, match=r"has the tensor model\.layers\..*bias"):
        describe(architectures.reconfigured(biased, tmp_path / "not", {"mlp_bias": False}))


def test_missing_things(folder):
    with pytest.raises(ModelError, match="is not a folder"):
        describe(folder / "elsewhere")
    (folder / "model.safetensors").unlink()
    with pytest.raises(ModelError, match=r"has no model\.safetensors"):
        describe(folder)
    (folder / "pytorch_model.bin").write_bytes(b"PK")
    with pytest.raises(UnsupportedModelError, match=r"pickled.*use its safetensors"):
        describe(folder)
    (folder / "config.json").unlink()
    with pytest.raises(ModelError, match="no model was found"):
        describe(folder)


def test_a_config_saved_on_windows_and_weights_in_parts_change_nothing(folder, tmp_path):
    other = write_checkpoint(tmp_path / "parts", files=3)
    (other / "config.json").write_bytes(b"\xef\xbb\xbf" + json.dumps(TINY, indent=1).replace("\n", "\r\n").encode())
    assert describe(other) == describe(folder)


def test_a_matrix_whose_rows_do_not_fill_blocks_stays_as_stored(tmp_path):
    folder = write_checkpoint(tmp_path, TINY | {"intermediate_size": 100, "vocab_size": 251})
    assert np.isfinite(logits(folder, list(range(20)), (2,), "Int4")).all()


def test_int4_takes_the_best_type_that_a_shape_allows_and_spares_what_is_sensitive(tmp_path):
    case = CASES["qwen3-moe"]
    architectures.save(replace(case, settings=case.settings | {"hidden_size": 256}), tmp_path)
    with closing(open_source(ModelRef(source=f"file://{tmp_path}"))) as source:
        checkpoint = open_checkpoint(source)
    part = checkpoint.layers[0] | checkpoint.lm_head
    held = {name: group[0].held_as(Precision.INT4).name for name, group in part.items() if group}
    assert (held["experts_gate_up"], held["experts_down"]) == ("Q4_K", "IQ4_NL")  # rows of 256, and of 32
    assert (held["lm_head"], held["router"], held["norm"]) == ("Q8_0", "F32", "F32")


def test_a_worker_fetches_only_the_layers_that_it_lacks(folder, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", "off")
    with Hub({"owner/tiny": folder}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        with closing(open_source(ModelRef(source="hf://owner/tiny"))) as source:
            weights, fetched = Weights(open_checkpoint(source), ggml.Device(False, Threads())), []
            for layers in (range(1, 2), range(1, 3)):
                weights.load(weights.keys(layers, Precision.FULL), lambda done, total: fetched.append(total))
            weights.keep_only(set())
    one_layer = 2 * (64 * (64 + 32 + 32 + 64 + 3 * 96) + 2 * 64)
    assert set(fetched) == {one_layer}
    assert hub.bytes_sent < 2 * one_layer + 10_000


def test_an_unsupported_model_is_refused_from_its_config_alone(folder, monkeypatch):
    (folder / "config.json").write_text(json.dumps(TINY | {"hidden_act": "relu"}))
    with Hub({"owner/refused": folder}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        with pytest.raises(UnsupportedModelError):
            describe("hf://owner/refused")
    assert hub.bytes_sent < 1000


@pytest.mark.parametrize(
    ("name", "older"),
    [
        ("llama-2", {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}}),
        ("gemma-3", {"rope_theta": 500, "rope_local_base_freq": 100, "rope_scaling": LINEAR, "layer_types": None}),
        ("phi-3-long", {"rope_scaling": LONG | {"rope_type": None, "type": "su"}, "auto_map": PHI_CODE}),
        ("qwen3.5", {"layer_types": None, "full_attention_interval": 2, "rope_theta": 10000}),
    ],
)
def test_a_config_as_transformers_4_wrote_it_means_the_same(saved, tmp_path, name, older):
    new, expected = saved(name)
    folder = architectures.reconfigured(new, tmp_path / "old", older | {"rope_parameters": None})
    architectures.assert_matches(expected, logits(folder, architectures.IDS), FULL_ERRORS[name])


def test_gemma_4_may_give_its_full_layers_sizes_by_name(saved, tmp_path):
    new, _ = saved("gemma-4-moe")
    older = {"per_layer_config": None, "global_head_dim": 128, "num_global_key_value_heads": 1}
    assert describe(architectures.reconfigured(new, tmp_path / "old", older)) == describe(new)


NAMES = sorted({name for architecture in ARCHITECTURES for name in architecture.model_fields})
NAMES += ["rope_parameters", "rope_scaling", "rope_theta", "text_config", "architectures", "auto_map", "model_type"]
INNER = [*RopeSettings.model_fields, "full_attention", "sliding_attention", "1", "head_dim", "type"]
SCALARS = st.none() | st.booleans() | st.integers(-2, 70) | st.integers() | st.floats()
SCALARS |= st.sampled_from(["", "yarn", "longrope", "llama3", "full_attention", "sliding_attention"])
VALUES = st.recursive(
    SCALARS, lambda it: st.lists(it, max_size=4) | st.dictionaries(st.sampled_from(INNER), it, max_size=3)
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(st.sampled_from(list(CASES.values())), st.dictionaries(st.sampled_from(NAMES), VALUES, min_size=1, max_size=3))
def test_any_config_gives_a_sound_blueprint_or_a_clear_error(case, changes):
    config = architectures.SMALL | {"model_type": case.model_type} | case.settings | changes
    try:
        _, blueprint = from_config("model", config)
    except ModelError:
        return
    assert blueprint.can_cut(0)
    assert blueprint.working_values > 0


@settings(
    max_examples=200, deadline=None, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.data())
def test_any_safetensors_header_opens_within_its_file_or_is_refused(folder, data):
    file = folder / "model.safetensors"
    whole = file.read_bytes()
    header_end = 8 + int.from_bytes(whole[:8], "little")
    at = data.draw(st.integers(0, header_end))
    other = data.draw(st.binary(min_size=1, max_size=2) | st.text("0123456789-[]", min_size=1).map(str.encode))
    file.write_bytes(whole[:at] + other + whole[at + len(other) :])
    weights = []
    try:
        with closing(open_source(ModelRef(source=f"file://{folder}"))) as source, suppress(ModelError):
            checkpoint = open_checkpoint(source)
            weights = weights_of(checkpoint.embedding, *checkpoint.layers, checkpoint.lm_head)
    finally:
        file.write_bytes(whole)
    for weight in weights:
        for piece in weight.pieces:
            assert piece.stored.start + piece.kind.size(piece.values) == piece.stored.end <= len(whole)


def test_nemotron_s_limit_on_time_steps_is_refused_only_if_one_could_reach_it():
    config = TINY | {"architectures": ["NemotronHForCausalLM"], "model_type": "nemotron_h"}
    config |= {"hybrid_override_pattern": "M*"}
    for longest in (float("inf"), {"__float__": "Infinity"}, 1e308):
        assert len(from_config("model", config | {"time_step_limit": [0.0, longest]})[1].layers) == 2
    with pytest.raises(UnsupportedModelError, match="time_step_limit"):
        from_config("model", config | {"time_step_limit": [0.0, 100.0]})
