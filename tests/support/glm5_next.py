"""The contents of a GGUF of GLM-5.3-Flash, which the gguf package does not know yet."""

import re

import numpy as np
import safetensors.numpy

# Each is applied in turn, from the published names to GGUF's.
_TO_GGUF = {
    r"^(model\.|language_model\.)+": "",
    "^layers": "blk",
    "^embed_tokens": "token_embd",
    "^lm_head": "output",
    "^norm": "output_norm",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    r"self_attn\.": "",
    r"indexer\.index_kpool_compress": "indexer_compressor",
    "wq_b": "attn_q_b",
    "wk": "attn_k",
    "weights_proj": "proj",
    "kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "(q|kv)_a_layernorm": r"attn_\1_a_norm",
    r"\b(q_a|q_b|k_b|v_b|q|k|v)_proj": r"attn_\1",
    r"\bo_proj": "attn_output",
    "([qkv])_conv1d": r"ssm_conv1d_\1",
    "([fg]_[ab])_proj": r"ssm_\1",
    r"\bb_proj": "ssm_beta",
    "o_norm": "ssm_norm",
    "dt_bias": "ssm_dt.bias",
    r"mlp\.gate\.e_score_correction_bias": "exp_probs_b.bias",
    r"mlp\.gate\.": "ffn_gate_inp.",
    r"mlp\.shared_experts\.(\w+)_proj": r"ffn_\1_shexp",
    r"mlp\.experts\.0\.(\w+)_proj": r"ffn_\1_exps",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"(?<!\.weight)(?<!\.bias)$": ".weight",
    r"A_log\.weight": "ssm_a",
}


def keys(config):
    settings = {
        "block_count": "num_hidden_layers",
        "context_length": "max_position_embeddings",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.layer_norm_rms_epsilon": "rms_norm_eps",
        "attention.q_lora_rank": "q_lora_rank",
        "attention.kv_lora_rank": "kv_lora_rank",
        "attention.key_length": "kv_lora_rank",
        "attention.key_length_mla": "qk_nope_head_dim",
        "attention.value_length_mla": "v_head_dim",
        "attention.indexer.head_count": "index_n_heads",
        "attention.indexer.key_length": "index_head_dim",
        "attention.indexer.top_k": "index_topk",
        "attention.indexer.kpool": "index_kpool",
        "rope.dimension_count": "qk_rope_head_dim",
        "ssm.conv_kernel": "linear_conv_kernel_dim",
        "kda.head_dim": "linear_head_dim",
        "kda.gate_lower_bound": "linear_lower_bound",
        "hyper_connection.count": "hc_mult",
        "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
        "hyper_connection.epsilon": "hc_eps",
        "leading_dense_block_count": "first_k_dense_replace",
        "expert_count": "n_routed_experts",
        "expert_used_count": "num_experts_per_tok",
        "expert_feed_forward_length": "moe_intermediate_size",
        "expert_shared_count": "n_shared_experts",
        "expert_weights_scale": "routed_scaling_factor",
        "expert_weights_norm": "norm_topk_prob",
    }
    return {f".{key}": getattr(config, name) for key, name in settings.items()} | {
        ".attention.head_count_kv": [int(kind != "linear_attention") for kind in config.layer_types],
        ".swiglu_clamp_exp": [config.swiglu_limit] * config.num_hidden_layers,
    }


def tensors(folder, config):
    found = {}
    for file in sorted(folder.glob("*.safetensors")):
        found |= safetensors.numpy.load_file(file)
    for name, values in found.items():
        if re.search(r"visual|experts\.[1-9]", name):
            continue
        if "experts.0." in name:
            names = (name.replace("experts.0.", f"experts.{index}.") for index in range(config.n_routed_experts))
            values = np.stack([found[each] for each in names])
        if "kv_b_proj" in name:
            heads = values.reshape(config.num_attention_heads, -1, values.shape[1])
            of_keys, of_values = np.split(heads, [config.qk_nope_head_dim], axis=1)
            yield _renamed(name.replace("kv_b", "k_b")), of_keys.swapaxes(1, 2)
            yield _renamed(name.replace("kv_b", "v_b")), of_values
        else:
            yield _renamed(name), -np.exp(values) if "A_log" in name else values


def _renamed(name):
    for pattern, replacement in _TO_GGUF.items():
        name = re.sub(pattern, replacement, name)
    return name
