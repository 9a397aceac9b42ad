"""Headers and configs that leave a setting out, or are in Ollama's layout. Each is read rightly, or refused."""

import dataclasses
from contextlib import closing

import numpy as np
import pytest
import transformers

from shardwright.api.plan import ModelRef
from shardwright.errors import UnsupportedModelError
from shardwright.model.architectures import ARCHITECTURES
from shardwright.model.checkpoint import open_checkpoint
from shardwright.model.formats import gguf_omissions, ollama
from shardwright.model.formats.gguf import GgufHeader
from shardwright.model.registry import from_config, from_gguf
from shardwright.model.storage import StoredTensor
from shardwright.sources import open_source
from shardwright_gateway.chat.template import ChatTemplate
from tests.support import architectures, ggufs
from tests.support.architectures import FULL, IDS, SLIDING, assert_matches
from tests.support.engine import describe, logits

GEMMA_3_27B = {
    "block_count": 62,
    "context_length": 131072,
    "embedding_length": 5376,
    "feed_forward_length": 21504,
    "attention.head_count": 32,
    "attention.head_count_kv": 16,
    "attention.key_length": 128,
    "attention.sliding_window": 1024,
    "vision.block_count": 27,
}
SMALL = {key.removeprefix("."): value for key, value in ggufs.LLAMA_KEYS.items()}
# A wrong value of these calls for other tensors than the files have, which is refused.
CHECKED_BY_TENSORS = {"num_key_value_heads", "vocab_size", "intermediate_size", "tie_word_embeddings"}
ONLY_FOR_IMAGES = {"use_bidirectional_attention"}


def header(architecture, keys, vocab_size=64):
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    embedding = StoredTensor("token_embd.weight", "m.gguf", "F32", (vocab_size, keys["embedding_length"]), 0, 0)
    return GgufHeader(metadata | {"general.architecture": architecture}, {embedding.name: embedding})


def blueprint(*arguments):
    with closing(open_source(ModelRef(source="file:///"))) as source:
        return from_gguf(source, ollama.translated(source.name, header(*arguments)))[1]


@pytest.mark.parametrize("context", [131072, 8192])
def test_ollamas_gemma_3_27b_gets_the_rope_factor_of_8_that_its_header_leaves_out(context):
    config = {"model_type": "gemma3_text", "vocab_size": 64, "max_position_embeddings": context}
    config |= {"num_hidden_layers": 62, "hidden_size": 5376, "intermediate_size": 21504, "sliding_window": 1024}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128, "query_pre_attn_scalar": 168}
    _, expected = from_config("m", config | {"rope_scaling": {"rope_type": "linear", "factor": 8}})
    found = blueprint("gemma3", GEMMA_3_27B | {"context_length": context})
    assert found == expected
    assert [set(layer.mixer.rope.frequency_factors) for layer in found.layers[4:6]] == [{1}, {8}]


def test_a_scaling_that_is_stated_is_believed():
    found = blueprint("gemma3", GEMMA_3_27B | {"rope.scaling.type": "none"})
    assert set(found.layers[5].mixer.rope.frequency_factors) == {1}


def test_a_gemma_3_in_ollamas_layout_gives_the_logits_of_transformers(tmp_path, monkeypatch):
    ropes = {FULL: {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6}, SLIDING: {"rope_theta": 100.0}}
    case = architectures.Case("gemma3_text", architectures.GEMMA3 | {"rope_parameters": ropes})
    expected = architectures.save(case, tmp_path)
    lacking = ("rope.scaling.type", "rope.scaling.factor", "rope.freq_base", "rope.freq_base_swa")
    keys = {f".{key}": None for key in (*lacking, "attention.layer_norm_rms_epsilon")}
    file = ggufs.convert(tmp_path, tmp_path / "m.gguf", keys=keys | {".rope.local.freq_base": 100.0})
    with pytest.raises(AssertionError):
        assert_matches(expected, logits(file, IDS))
    monkeypatch.setattr(gguf_omissions, "_SCALED_GEMMA_3_SIZES", [(6, 64)])
    assert_matches(expected, logits(file, IDS))

    with closing(open_source(ModelRef(source=f"file://{file}"))) as source:
        template = ChatTemplate(open_checkpoint(source).settings["tokenizer.chat_template"], {"bos_token": "<bos>"})
    turns = [("system", "Be brief."), ("user", "Hi "), ("assistant", "Hello"), ("user", "Bye")]
    assert template.render([{"role": role, "content": text} for role, text in turns]) == (
        "<bos><start_of_turn>user\nBe brief.\n\nHi<end_of_turn>\n<start_of_turn>model\nHello<end_of_turn>\n"
        "<start_of_turn>user\nBye<end_of_turn>\n<start_of_turn>model\n"
    )


def test_ollamas_gemma_3_1b_is_not_scaled_and_loses_the_cap_that_it_wrongly_states():
    keys = SMALL | {"block_count": 26, "attention.sliding_window": 512, "final_logit_softcapping": 30.0}
    found = blueprint("gemma3", keys | {"rope.global.freq_base": 2e6, "rope.local.freq_base": 2e4})
    assert found.logit_softcap is None
    assert [(it.mixer.rope.theta, *set(it.mixer.rope.frequency_factors)) for it in found.layers[4:6]] == [
        (2e4, 1),
        (2e6, 1),
    ]


@pytest.mark.parametrize(
    ("architecture", "keys", "replacement"),
    [
        ("gptoss", {".block_count": 24}, "ggml-org/gpt-oss-20b-GGUF"),
        ("gemma4", {".block_count": 35, "tokenizer.ggml.model": "llama"}, "ggml-org/gemma-4-E2B-it-GGUF"),
        ("qwen35", {".block_count": 64, ".ssm.v_head_reordered": False}, "unsloth/Qwen3.5-27B-GGUF"),
        ("mistral3", {".vision.block_count": 24}, "owner/repo-GGUF:Q4_K_M"),
    ],
)
def test_ollamas_other_layouts_are_refused_with_what_to_use_in_their_place(tmp_path, architecture, keys, replacement):
    file = ggufs.write(tmp_path / "m.gguf", architecture, keys, {"token_embd.weight": np.zeros((4, 4))})
    with pytest.raises(UnsupportedModelError, match=f"Ollama's own layout.* such as hf://{replacement}$"):
        describe(file)


@pytest.mark.parametrize(
    ("architecture", "keys", "vocab_size", "lacking"),
    [
        ("llama", {"attention.layer_norm_rms_epsilon": None}, 64, "layer_norm_rms_epsilon"),
        ("llama", {}, 128256, "llama.rope.freq_base"),
        ("llama", {"rope.freq_base": 5e5, "context_length": 131072}, 128256, "rope_freqs.weight"),
        ("llama", {"rope.scaling.type": "linear"}, 64, "rope.scaling.factor"),
        ("qwen2", {}, 64, "qwen2.rope.freq_base"),
        ("phi3", {"context_length": 131072}, 64, "rope_factors_long.weight"),
        ("gemma3", GEMMA_3_27B | {"block_count": 50}, 64, "rope.scaling.factor"),
        ("gemma3", GEMMA_3_27B | {"attention.sliding_window": None}, 64, "sliding_window"),
        ("gemma4", {"rope.freq_base": 1e6}, 64, "rope_freqs.weight"),
        ("gpt-oss", {"rope.freq_base": 15e4, "rope.scaling.factor": 32.0}, 64, "rope.scaling.type"),
        ("qwen35", {"rope.freq_base": 1e7}, 64, "rope.dimension_count"),
    ],
)
def test_a_header_that_lacks_what_is_not_known_for_certain_is_refused(architecture, keys, vocab_size, lacking):
    with pytest.raises(UnsupportedModelError, match=f"lacks .*{lacking}, without which .* a current llama.cpp"):
        blueprint(architecture, SMALL | keys, vocab_size)


def test_the_first_files_of_deepseek_v3_get_its_groups_of_experts():
    keys = SMALL | {"block_count": 61, "embedding_length": 7168, "rope.freq_base": 1e4, "rope.dimension_count": 64}
    keys |= {"attention.kv_lora_rank": 512, "attention.key_length_mla": 192, "attention.value_length_mla": 128}
    keys |= {"expert_count": 256, "expert_used_count": 8, "expert_feed_forward_length": 2048, "expert_gating_func": 2}
    experts = blueprint("deepseek2", keys, 129280).layers[-1].feed_forward
    assert (experts.groups, experts.groups_per_token) == (8, 4)


def test_the_first_files_of_llama_and_phi_3_get_what_their_models_had():
    assert blueprint("llama", SMALL, 32000).layers[0].mixer.rope.theta == 10000
    assert blueprint("phi3", SMALL | {"context_length": 4096}, 32064).layers[0].mixer.window == 2047


@pytest.mark.parametrize(
    ("keys", "window"),
    [({}, 4096), ({"rope.freq_base": 1e4}, 4096), ({"rope.freq_base": 1e6}, None), ({"context_length": 65536}, None)],
)
def test_only_the_first_mistral_gets_the_window_that_no_header_states(keys, window):
    sizes = {"block_count": 32, "context_length": 32768, "embedding_length": 4096, "feed_forward_length": 14336}
    sizes |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    mixers = [layer.mixer for layer in blueprint("llama", SMALL | sizes | keys, 32000).layers]
    assert {(mixer.window, mixer.rope.interleaved) for mixer in mixers} == {(window, True)}


@pytest.mark.parametrize("architecture", ARCHITECTURES, ids=lambda it: it.title)
def test_what_a_config_leaves_out_has_the_default_of_transformers(architecture):
    fields, harmless = architecture.model_fields.items(), CHECKED_BY_TENSORS | ONLY_FOR_IMAGES
    ours = {name: it.default for name, it in fields if not it.is_required() and name not in harmless}
    for model_type in architecture.model_types:
        theirs = {it.name: it.default for it in dataclasses.fields(transformers.CONFIG_MAPPING[model_type])}
        theirs["head_dim"] = theirs.get("head_dim") or None  # GLM-5.3 has 0 there, since none of its heads uses it
        both = [name for name in ours if theirs.get(name) not in (None, dataclasses.MISSING)]
        assert {name: ours[name] for name in both} == {name: theirs[name] for name in both}
