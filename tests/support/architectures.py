"""A small random model of each architecture, as transformers builds, saves and runs it."""

import copy
import json
import shutil
from dataclasses import dataclass, field

import numpy as np
import safetensors.torch
import torch
import transformers

from tests.support import deepseek_v4, indexers
from tests.support.accuracy import assert_near

VOCABULARY = 320
IDS = (
    np.random.default_rng(0).integers(3, VOCABULARY, 200).tolist()
)  # beyond a step, and once around a sliding-window cache
# Heads, widths and counts of experts are the smallest that CUDA's own kernels take.
SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 128,
    "head_dim": 64,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
FULL, SLIDING = "full_attention", "sliding_attention"
PLAIN = {"rope_type": "default", "rope_theta": 500.0}
LINEAR = PLAIN | {"rope_type": "linear", "factor": 4.0}
YARN = PLAIN | {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG = PLAIN | {"rope_type": "longrope", "partial_rotary_factor": 0.75}
LONG |= {"short_factor": np.linspace(1, 2.5, 24).tolist(), "long_factor": np.linspace(1, 8, 24).tolist()}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64}
RECURRENT = {"linear_key_head_dim": 32, "linear_value_head_dim": 32, "full_attention_interval": 2}
RECURRENT |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
GEMMA3 = {"sliding_window": 24, "num_hidden_layers": 6, "query_pre_attn_scalar": 64}
GEMMA4 = {"global_head_dim": 128, "sliding_window": 24, "final_logit_softcapping": 4.0}
PHI = {"hidden_size": 256}  # its heads are always a share of that
NO_WINDOW, ONE_MORE = {"sliding_window": 512}, {"sliding_window": 25}
MINISTRAL3 = YARN | {"llama_4_scaling_beta": 0.3, "mscale": 1.0, "mscale_all_dim": 1.0}
MROPE = PLAIN | {"mrope_section": [12, 10, 10], "mrope_interleaved": True}
LOCAL_EXPERTS = {"num_local_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 96}
GRANITE = {"embedding_multiplier": 3.0, "attention_multiplier": 0.1, "residual_multiplier": 0.5, "logits_scaling": 4.0}
MAMBA = {"mamba_num_heads": 4, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 128, "chunk_size": 16}
NEMOTRON3 = MAMBA | {"hybrid_override_pattern": "MEM*E", "n_routed_experts": 8, "num_experts_per_tok": 3}
NEMOTRON3 |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 128, "routed_scaling_factor": 1.5}
NO_SCALING = {"rope_parameters": PLAIN}
LATENT = {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 96, "kv_lora_rank": 128}
LATENT |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32, "first_k_dense_replace": 1}
LATENT |= {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "norm_topk_prob": True}
EXPERT_GROUPS = {"n_routed_experts": 12, "n_group": 4, "topk_group": 2}
DEEPSEEK_YARN = YARN | {"mscale": 0.7, "mscale_all_dim": 0.7}
MISTRAL4 = MINISTRAL3 | {"llama_4_scaling_beta": 0.1, "factor": 16.0, "original_max_position_embeddings": 32}
DEEPSEEK_V4 = {"head_dim": 128, "num_key_value_heads": 1, "qk_rope_head_dim": 32, "q_lora_rank": 160, "o_groups": 2}
DEEPSEEK_V4 |= {"o_lora_rank": 96, "sliding_window": 24, "compress_ratios": [0, 4, 128, 4], "num_hash_layers": 1}
DEEPSEEK_V4 |= {"index_n_heads": 32, "index_topk": 12, "n_routed_experts": 8, "num_experts_per_tok": 3}
DEEPSEEK_V4 |= {"moe_intermediate_size": 128, "swiglu_limit": 1.5, "rope_theta": 100.0, "compress_rope_theta": 500.0}
KIMI_DELTA = {"num_heads": 8, "head_dim": 32, "short_conv_kernel_size": 4, "gate_lower_bound": -0.5}
GLM5 = LATENT | {"qk_rope_head_dim": 0, "mla_use_nope": True, "linear_attn_config": KIMI_DELTA, "swiglu_limit": 1.5}
GLM5 |= {"layer_types": ["linear_attention", FULL] * 2, "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"]}
GLM5 |= {"index_n_heads": 32, "index_topk": 48, "index_kpool": 4, "routed_scaling_factor": 1.25}
QWEN4 = RECURRENT | EXPERTS | {"shared_expert_intermediate_size": 64, "output_gate_type": "sigmoid", "hc_lowrank": 32}
QWEN4 |= {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 128, "indexer_compress_ratio": 4}
QWEN4 |= {"indexer_budget": 48, "ple_layer_ids": [1], "ple_embed_dim": 128, "heads_per_ngram": 2}
QWEN4 |= {"ngram_vocab_size_base": 300, "split_ngram_parts": 4, "eos_token_id": IDS[20]}
QWEN4 |= {"rope_parameters": PLAIN | {"partial_rotary_factor": 0.25, "mrope_section": [3, 3, 2]}}


@dataclass(frozen=True)
class Case:
    """One architecture, with the settings that turn its features on."""

    model_type: str
    settings: dict
    features: list = field(default_factory=list)  # changes to the config, each of which takes one out
    outer: str | None = None  # the model type that nests it, beside a vision model
    dtype: torch.dtype = torch.float32
    in_gguf: bool = True  # whether a GGUF can say all of it
    zeroed: tuple = ()  # endings of the names of tensors that no setting turns off, but zeros do
    tensor_parallel: bool = True
    is_sparse: bool = False  # its attention has one back end on every device
    is_variant: bool = False  # another case has the same layers, so only the reading of its checkpoint is new


CASES = {
    "llama-2": Case("llama", {"num_key_value_heads": 4, "rope_parameters": LINEAR}, [NO_SCALING]),
    "llama-3": Case("llama", {"rope_parameters": LLAMA3, "tie_word_embeddings": True}, [NO_SCALING]),
    "llama-yarn": Case(
        "llama",
        {"rope_parameters": YARN, "attention_bias": True, "mlp_bias": True},
        [NO_SCALING, {"rope_parameters": YARN | {"attention_factor": 1}}, {"rope_parameters": YARN | {"truncate": 0}}],
        dtype=torch.float16,
    ),
    "mistral": Case("mistral", {"sliding_window": None}, [{"rms_norm_eps": 0.1}], outer="mistral3"),
    "mistral-window": Case("mistral", {"sliding_window": 24}, [NO_WINDOW, ONE_MORE], in_gguf=False),
    "ministral": Case(
        "ministral",
        {"sliding_window": 24, "layer_types": [FULL, SLIDING] * 2},
        [{"layer_types": None}],
        in_gguf=False,
    ),
    "ministral-3": Case(
        "ministral3",
        {"rope_parameters": MINISTRAL3},
        [{"rope_parameters": MINISTRAL3 | {key: 0}} for key in ("llama_4_scaling_beta", "mscale_all_dim")],
        outer="mistral3",
    ),
    "mixtral": Case("mixtral", LOCAL_EXPERTS, [{"num_experts_per_tok": 2}]),
    "granite": Case("granite", GRANITE | PHI, [{key: 1} for key in GRANITE]),
    "qwen2": Case("qwen2", {"rope_parameters": YARN}, [NO_SCALING]),
    "qwen2-window": Case(
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 2},
        [{"use_sliding_window": False}],
        in_gguf=False,
    ),
    "qwen3": Case("qwen3", {"tie_word_embeddings": True}, [NO_SCALING]),
    "qwen3-moe": Case("qwen3_moe", EXPERTS | {"norm_topk_prob": True}, [{"norm_topk_prob": False}]),
    "qwen3-moe-mixed": Case("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}, [{"norm_topk_prob": True}], in_gguf=False),
    "qwen3-vl": Case(
        "qwen3_vl_text", {"rope_parameters": MROPE}, [{"rms_norm_eps": 0.1}], outer="qwen3_vl", is_variant=True
    ),
    "qwen3-vl-moe": Case(
        "qwen3_vl_moe_text",
        EXPERTS | {"moe_intermediate_size": 96, "rope_parameters": MROPE},
        [{"num_experts_per_tok": 2}],
        outer="qwen3_vl_moe",
        is_variant=True,
    ),
    "gemma-3": Case(
        "gemma3_text",
        GEMMA3 | {"rope_parameters": {FULL: LINEAR, SLIDING: PLAIN | {"rope_theta": 100.0}}},
        [ONE_MORE, {"rope_parameters": {FULL: PLAIN, SLIDING: PLAIN | {"rope_theta": 100.0}}}],
        outer="gemma3",
    ),
    "gemma-3-scaled": Case(
        "gemma3_text",
        GEMMA3 | {"query_pre_attn_scalar": 32, "final_logit_softcapping": 4.0},
        [{"query_pre_attn_scalar": 64}, {"final_logit_softcapping": None}],
        in_gguf=False,
    ),
    "phi-3": Case("phi3", PHI | {"sliding_window": 24}, [NO_WINDOW]),
    "phi-3-long": Case("phi3", PHI | {"rope_parameters": LONG, "original_max_position_embeddings": 64}, [NO_SCALING]),
    "gpt-oss": Case(
        "gpt_oss",
        {"num_local_experts": 8, "num_experts_per_tok": 3, "sliding_window": 24}
        | {"rope_parameters": YARN | {"truncate": False}},
        [ONE_MORE, NO_SCALING, {"swiglu_limit": 1}, {"num_experts_per_tok": 2}],
    ),
    "qwen3.5": Case("qwen3_5_text", RECURRENT, [NO_SCALING], outer="qwen3_5"),
    "qwen3.5-moe": Case(
        "qwen3_5_moe_text", RECURRENT | EXPERTS | {"shared_expert_intermediate_size": 64}, [{"num_experts_per_tok": 2}]
    ),
    "qwen3-next": Case(
        "qwen3_next", RECURRENT | EXPERTS | {"shared_expert_intermediate_size": 64}, [{"norm_topk_prob": False}]
    ),
    "qwen3.8-flash-next": Case(
        "qwen4_exp_text",
        QWEN4,
        [{"indexer_budget": 52}, {"eos_token_id": 2}, {"output_gate_type": "silu"}, {"norm_topk_prob": False}],
        outer="qwen4_exp",
        zeroed=("ple.conv1d.weight", "ple.norm_key.weight", "k_layernorm.weight", "block_inject_weight.weight"),
        tensor_parallel=False,
        is_sparse=True,
    ),
    "glm-4.5": Case(
        "glm4_moe",
        {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 64, "n_shared_experts": 2}
        | {"routed_scaling_factor": 1.5, "attention_bias": True, "use_qk_norm": True},
        [{"routed_scaling_factor": 1}, {"norm_topk_prob": False}, {"rope_parameters": {"partial_rotary_factor": 1}}],
        zeroed=("e_score_correction_bias",),
    ),
    "deepseek-v3": Case(
        "deepseek_v3",
        LATENT | EXPERT_GROUPS | {"routed_scaling_factor": 1.25, "rope_parameters": DEEPSEEK_YARN},
        [{"topk_group": 4}, {"rope_interleave": False}, {"rope_parameters": YARN | {"attention_factor": 1}}],
        zeroed=("e_score_correction_bias",),
        tensor_parallel=False,
    ),
    "glm-4.7-flash": Case(
        "glm4_moe_lite",
        LATENT | {"q_lora_rank": None, "v_head_dim": 64},
        [{"routed_scaling_factor": 1}],
        tensor_parallel=False,
        is_variant=True,
    ),
    "mistral-small-4": Case(
        "mistral4",
        LATENT | {"head_dim": 128, "qk_nope_head_dim": 64, "rope_parameters": MISTRAL4},
        [{"rope_parameters": MISTRAL4 | {"llama_4_scaling_beta": 0}}, {"norm_topk_prob": False}],
        outer="mistral3",
        tensor_parallel=False,
    ),
    "deepseek-v4": Case(
        "deepseek_v4",
        DEEPSEEK_V4 | {"rope_parameters": YARN},
        [{"index_topk": 13}, ONE_MORE, {"swiglu_limit": 10}, {"hc_sinkhorn_iters": 1}, {"routed_scaling_factor": 1}],
        zeroed=("layers.2.attn.compressor.wkv.weight", "attn.compressor.ape", "attn_sink", "gate.bias"),
        tensor_parallel=False,
        is_sparse=True,
    ),
    "glm-5.3-flash": Case(
        "glm5_next_text",
        GLM5,
        [{"index_topk": 52}, {"swiglu_limit": 10}, {"linear_attn_config": KIMI_DELTA | {"gate_lower_bound": -1}}],
        outer="glm5_next",
        zeroed=("compress_ape", "compress_gate", "k_norm.bias", "f_b_proj.weight", "g_b_proj.weight", "A_log"),
        tensor_parallel=False,
        is_sparse=True,
    ),
    "minimax-m2": Case(
        "minimax_m2",
        LOCAL_EXPERTS | {"rotary_dim": 32, "scoring_func": "sigmoid"},
        [{"rotary_dim": 64, "partial_rotary_factor": None, "rope_parameters": None}],
        zeroed=("e_score_correction_bias",),
        tensor_parallel=False,
    ),
    "nemotron-h": Case(
        "nemotron_h",
        MAMBA | {"hybrid_override_pattern": "M-M*--"},
        [{"layer_norm_epsilon": 0.01}],
        zeroed=("mixer.D", "conv1d.bias", "dt_bias", "A_log", "k_proj.weight"),
    ),
    "nemotron-3-nano": Case(
        "nemotron_h", NEMOTRON3, [{"routed_scaling_factor": 1}], zeroed=("e_score_correction_bias",), is_variant=True
    ),
    "nemotron-3-super": Case("nemotron_h", NEMOTRON3 | {"moe_latent_size": 32}, [{"norm_topk_prob": False}]),
    "gemma-4-unified": Case(
        "gemma4_unified_text",
        GEMMA4 | {"layer_types": [SLIDING, FULL] * 2, "attention_k_eq_v": True, "num_global_key_value_heads": 1},
        [ONE_MORE],
        outer="gemma4_unified",
        is_variant=True,
    ),
    "gemma-4-moe": Case(
        "gemma4_text",
        GEMMA4
        | {"layer_types": [SLIDING, FULL] * 2, "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
        | {"num_global_key_value_heads": 1, "enable_moe_block": True, "num_experts": 8, "top_k_experts": 3}
        | {"moe_intermediate_size": 64},
        [ONE_MORE, {"top_k_experts": 2}, {"rope_parameters": {FULL: {"rope_theta": 1e6}}}],
        outer="gemma4",
    ),
    "gemma-4-shared": Case(
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 6, "layer_types": [SLIDING, FULL] * 3, "num_kv_shared_layers": 2}
        | {"use_double_wide_mlp": True, "hidden_size_per_layer_input": 32, "vocab_size_per_layer_input": VOCABULARY},
        [ONE_MORE, {"final_logit_softcapping": None}],
    ),
}
DISTINCT_CASES = [name for name, case in CASES.items() if not case.is_variant]
_VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "out_hidden_size": 64}
_OUTER = {
    "mistral3": {"vision_config": _VISION | {"model_type": "pixtral", "head_dim": 16}, "tie_word_embeddings": False},
    "gemma3": {"vision_config": _VISION | {"image_size": 32}},
    "qwen3_5": {"vision_config": _QWEN_VISION},
    "qwen4_exp": {"vision_config": _QWEN_VISION},
    "qwen3_vl": {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_moe": {"vision_config": _QWEN_VISION | {"deepstack_visual_indexes": [0]}},
    "glm5_next": {"vision_config": _QWEN_VISION | {"num_heads": 2, "projection_intermediate_size": 32}},
    "gemma4": {},
    "gemma4_unified": {},
}


def build(case):
    text = transformers.AutoConfig.for_model(case.model_type, **copy.deepcopy(SMALL | case.settings))
    if case.outer:
        config = transformers.AutoConfig.for_model(case.outer, text_config=text, **copy.deepcopy(_OUTER[case.outer]))
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(text)
    # As built, norms and biases change nothing and attention is flat, so that a wrong one would not show.
    generator = torch.Generator().manual_seed(0)
    for name, tensor in model.state_dict().items():
        noise = torch.randn(tensor.shape, generator=generator)
        if not tensor.is_floating_point():
            continue
        if "conv1d" in name and tensor.ndim > 1:
            tensor.copy_(noise * 0.4)
        elif name.endswith(("position_bias", "compress_ape")):
            tensor.copy_(noise)
        elif tensor.ndim > 1:
            is_wide = "o_proj" in name or "_b_proj" in name or case.model_type in ("phi3", "granite")
            tensor.copy_(noise * (0.075 if is_wide else 0.15))
        elif "norm" in name or "scal" in name:
            # Gemma 4 leaves it to these norms to scale attention's scores.
            small = case.model_type.startswith("gemma4") and name.endswith("q_norm.weight")
            tensor.copy_((tensor + 0.15 * noise) * (0.15 if small else 1))
        elif name.endswith("e_score_correction_bias"):  # beside scores between 0 and 1
            tensor.copy_(noise * 0.1)
        elif name.endswith("A_log"):
            tensor.copy_(noise * 0.5 - 2)
        else:
            tensor.copy_(noise * 0.5)
        tensor.copy_(tensor.to(case.dtype))
    part_near_ties(model.eval(), case)
    return model


def part_near_ties(model, case):
    """Nudge the routers until every choice of experts for IDS is clear. Rounding would tip a close one either way."""
    used = case.settings.get("num_experts_per_tok") or case.settings.get("top_k_experts")

    def nudge(router, inputs):
        x = inputs[0].flatten(0, -2)
        if used == len(router.weight) or hasattr(router, "tid2eid"):
            return
        # A sigmoid router has its bias itself, or is passed it.
        selection_bias = inputs[1] if len(inputs) > 1 else getattr(router, "e_score_correction_bias", None)
        for _ in range(500):
            logits = torch.nn.functional.linear(x, router.weight, getattr(router, "bias", None))
            scores = (
                logits
                if selection_bias is None
                else getattr(router, "score_fn", torch.sigmoid)(logits) + selection_bias
            )
            values, experts = _closest_choice(router, scores, used)
            margin = 0.08 * logits.std()
            close = values[:, -2] - values[:, -1] < 0.08 * scores.std()
            if not close.any():
                return
            push = 0.4 * margin * x[close] / x[close].square().sum(-1, keepdim=True)
            router.weight.index_add_(0, experts[close, -2], push).index_add_(0, experts[close, -1], -push)
        raise AssertionError("a router still has near ties")

    endings = ("mlp.gate", "mixer.gate", "mlp.router", "router.proj")
    routers = [it for name, it in model.named_modules() if name.endswith(endings)]
    hooks = [router.register_forward_pre_hook(nudge) for router in routers]
    if case.model_type == "deepseek_v4":
        hooks += deepseek_v4.prepare(model, IDS)
    if case.model_type in ("glm5_next_text", "qwen4_exp_text"):
        hooks += indexers.hook_indexers(model)
    if hooks:
        with torch.no_grad():
            model(input_ids=torch.tensor([IDS]), use_cache=False)
    for hook in hooks:
        hook.remove()


def _closest_choice(router, scores, used):
    """Return the scores and the experts, of which the last two are on either side of each token's closest choice."""
    groups = getattr(router, "num_group", 1)
    if groups == 1:
        return scores.topk(used + 1)
    by_group = scores.unflatten(1, (groups, -1))
    best_two, members = by_group.topk(2)
    group_scores, best = best_two.sum(-1).topk(router.topk_group + 1)
    leaders = (members[..., 0].gather(1, best) + best * by_group.shape[-1])[:, -2:]
    penalties = torch.full(by_group.shape[:2], -torch.inf).scatter(1, best[:, :-1], 0.0)
    values, experts = (each[:, -2:] for each in (by_group + penalties[..., None]).flatten(1).topk(used + 1))
    groups_are_closer = group_scores[:, -2:].diff() > values.diff()
    return group_scores[:, -2:].where(groups_are_closer, values), leaders.where(groups_are_closer, experts)


def save(case, folder):
    """Save a case in several files, and return its logits for IDS, in float32."""
    model = build(case)
    with torch.no_grad():
        expected = model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0].numpy()
    model.to(case.dtype).save_pretrained(folder, max_shard_size="300KB")
    return expected


def save_as_deepseek_does(case, folder, as_held=False):
    """Save a case of DeepSeek V4 in MXFP4 and FP8, and return the logits for IDS of those values in float32.

    With `as_held`, the logits are of the Q8_0 that the FP8 becomes in a GGUF or on a worker.
    """
    model = build(case)
    quantized = deepseek_v4.quantize(model)
    if as_held:
        deepseek_v4.round_to_q8_0(model)
    part_near_ties(model, case)
    deepseek_v4.publish(model, quantized, folder)
    with torch.no_grad():
        return model(input_ids=torch.tensor([IDS]), use_cache=False).logits[0].numpy()


def reconfigured(folder, other, changes):
    """Return a folder with the same weights under a changed config."""
    other.mkdir()
    for file in folder.glob("model*"):
        (other / file.name).symlink_to(file)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (other / "config.json").write_text(json.dumps(config))
    return other


def with_tensors_changed(folder, other, endings, change):
    """Return a folder with the same config, in which `change` was applied to the tensors whose names end so."""
    shutil.copytree(folder, other)
    for file in folder.glob("*.safetensors"):
        tensors = safetensors.torch.load_file(file)
        changed = {name: change(tensor) for name, tensor in tensors.items() if name.endswith(endings)}
        safetensors.torch.save_file(tensors | changed, other / file.name)
    return other


def with_experts_transposed(folder, other):
    """Return a checkpoint of Qwen3-VL-MoE as Qwen publishes it, which is not as transformers saves it."""
    endings = ("experts.gate_up_proj", "experts.down_proj")
    return with_tensors_changed(folder, other, endings, lambda tensor: tensor.mT.contiguous())


def errors(expected, found):
    """Return for each position the size of the difference as a share of that of the logits."""
    return np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)


def assert_matches(expected, found, measured=(np.inf, np.inf)):
    """Check that logits match as nearly as an F16 KV cache allows. `measured` is the median and the largest error."""
    wrong = errors(expected, found)
    assert_near("median error", np.median(wrong), measured[0], at_most=0.005)
    assert_near("largest error", wrong.max(), measured[1], at_most=0.03)
