"""Random models whose few layers have published models' heads, states and routers, around a narrow residual stream."""

import copy

import torch
import transformers

from tests.support import tiny

_COMMON = {"vocab_size": 2048, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2}
_COMMON |= {"max_position_embeddings": 65536, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_ATTENTION = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
_LATENT = {"model_type": "deepseek_v3", "q_lora_rank": 256, "kv_lora_rank": 512, "qk_rope_head_dim": 64}
_LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128, "num_hidden_layers": 2, "first_k_dense_replace": 2}
_MAMBA = {"model_type": "nemotron_h", "mamba_num_heads": 128, "mamba_head_dim": 64, "ssm_state_size": 128}
_ROUTED = {"hidden_size": 1024, "moe_intermediate_size": 32, "num_experts_per_tok": 8, "first_k_dense_replace": 0}
_LATENT_EXPERTS = {"n_routed_experts": 512, "num_experts_per_tok": 22, "moe_latent_size": 512}
_LATENT_EXPERTS |= {"moe_intermediate_size": 64, "moe_shared_expert_intermediate_size": 512}
_FEW_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_QWEN4 = {"model_type": "qwen4_exp_text", "num_hidden_layers": 4, "full_attention_interval": 2, "head_dim": 256}
_QWEN4 |= {"num_attention_heads": 4, "num_key_value_heads": 2, "indexer_n_heads": 4, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_head_dim": 128, "indexer_compress_ratio": 4, "indexer_budget": 2048, "hc_lowrank": 64}
_QWEN4 |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "num_experts": 8, "num_experts_per_tok": 2}
_QWEN4 |= {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "ple_layer_ids": [1]}
_QWEN4 |= {"ple_embed_dim": 512, "ngram_vocab_size_base": 100_000, "split_ngram_parts": 4}
_QWEN4 |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}}
_GLM5 = _LATENT | _FEW_EXPERTS | {"model_type": "glm5_next_text", "num_hidden_layers": 4, "qk_rope_head_dim": 0}
_GLM5 |= {"num_attention_heads": 4, "num_key_value_heads": 4, "index_n_heads": 32, "index_topk": 2048, "index_kpool": 4}
_GLM5 |= {"layer_types": ["linear_attention", "full_attention"] * 2, "mlp_layer_types": ["dense", "sparse"] * 2}
_KIMI_DELTA = {"head_dim": 128, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
_DEEPSEEK_V4 = _FEW_EXPERTS | {"model_type": "deepseek_v4", "num_hidden_layers": 4, "compress_ratios": [4, 128] * 2}
_DEEPSEEK_V4 |= {"q_lora_rank": 128, "o_lora_rank": 128, "o_groups": 2, "num_hash_layers": 1}
_SMALLEST_VISION = {"hidden_size": 32, "intermediate_size": 32, "depth": 1, "out_hidden_size": 64, "num_heads": 2}
_SMALLEST_VISION |= {"projection_intermediate_size": 32}
_FLASH_STREAMS = {"hidden_size": 2048, "ngram_vocab_size_base": 1000}

LONG_LATENT = _LATENT | {"num_attention_heads": 2, "num_key_value_heads": 2}
# Each has its settings and its context.
MODELS = {
    "Mamba-2": (_MAMBA | _ATTENTION | {"hybrid_override_pattern": "M-M-M*M-", "num_hidden_layers": 8}, 1024),
    "Latent attention, 128 heads": (_LATENT | {"num_attention_heads": 128, "num_key_value_heads": 128}, 512),
    "Latent attention, 2 heads": (LONG_LATENT, 16384),
    "Sigmoid router, 256 experts in groups": (
        LONG_LATENT | _ROUTED | {"n_routed_experts": 256, "n_group": 8, "topk_group": 4},
        1024,
    ),
    "Latent experts, 22 of 512": (
        {"model_type": "nemotron_h", "hybrid_override_pattern": "*E*E", "num_hidden_layers": 4}
        | _ATTENTION
        | _LATENT_EXPERTS,
        1024,
    ),
    "Qwen3.8-Flash-Next, 4 heads and a lookup table": (_QWEN4, 8192),
    "Qwen3.8-Flash-Next, 24 heads and wide streams": (_QWEN4 | _FLASH_STREAMS | {"num_attention_heads": 24}, 1024),
    "GLM-5.3-Flash, 4 heads": (_GLM5 | {"linear_attn_config": _KIMI_DELTA | {"num_heads": 4}}, 8192),
    "GLM-5.3-Flash, 64 heads": (
        _GLM5
        | {"num_attention_heads": 64, "num_key_value_heads": 64, "linear_attn_config": _KIMI_DELTA | {"num_heads": 64}},
        512,
    ),
    "DeepSeek V4, 4 heads": (_DEEPSEEK_V4 | {"num_attention_heads": 4}, 8192),
    "DeepSeek V4, 64 heads and wide streams": (_DEEPSEEK_V4 | {"num_attention_heads": 64, "hidden_size": 4096}, 512),
}


def write(folder, settings):
    config = transformers.AutoConfig.for_model(**copy.deepcopy(_COMMON | settings))
    model_class = transformers.AutoModelForCausalLM
    if config.model_type == "glm5_next_text":  # it has no class without the vision model
        config = transformers.AutoConfig.for_model("glm5_next", text_config=config, vision_config=_SMALLEST_VISION)
        model_class = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    transformers.utils.logging.disable_progress_bar()
    model_class.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return tiny.write_tokenizer(folder)
