"""What a small random DeepSeek V4 needs beyond other architectures, and its files as they are published."""

import json
import re

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers

_RATIOS = {"sliding_attention": 0, "compressed_sparse_attention": 4, "heavily_compressed_attention": 128}
_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
_FP8_MATRICES = r"\.(wq_a|wq_b|wo_a|wo_b|attn\.wkv|shared_experts\.w\d)\.weight"
# Each is applied in turn, from transformers' names to DeepSeek's, and from those to GGUF's.
_TO_PUBLISHED = {
    r"^model\.": "",
    "embed_tokens": "embed",
    "lm_head": "head",
    r"hc_head\.hc_": "hc_head_",
    r"(attn|ffn)_hc\.": r"hc_\1_",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn": "attn",
    "mlp": "ffn",
    r"compressor\.indexer\.(scorer\.)?(?=q_b|weights)": "indexer.",
    r"compressor\.indexer": "indexer.compressor",
    r"compressor\.kv_norm": "compressor.norm",
    "position_bias": "ape",
    "sinks": "attn_sink",
    "q_a_norm": "q_norm",
    "e_score_correction_bias": "bias",
    r"experts\.gate_proj": "experts.w1",
    r"experts\.down_proj\.": "experts.w2.",
    r"experts\.up_proj": "experts.w3",
    r"\.(q_a|q_b|o_a|o_b|kv|gate)_proj": r".w\1",
}
_TO_GGUF = {
    "^layers": "blk",
    "^embed": "token_embd",
    "^head": "output",
    "^norm": "output_norm",
    "^hc_head": "output_hc",
    r"attn\.indexer\.weights_proj": "indexer.proj",
    r"attn\.indexer\.wq_b": "indexer.attn_q_b",
    r"(attn\.)?(attn|indexer)\.compressor\.w?": r"\2_compressor_",
    r"attn\.q_norm": "attn_q_a_norm",
    r"attn\.kv_norm": "attn_kv_a_norm",
    r"attn\.attn_sink": "attn_sinks",
    r"attn\.wo": "attn_output",
    r"attn\.w": "attn_",
    r"ffn\.gate\.bias": "exp_probs_b.bias",
    r"ffn\.gate\.tid2eid": "ffn_gate_tid2eid",
    r"ffn\.gate": "ffn_gate_inp",
    r"ffn\.shared_experts\.(w\d)": r"ffn_\1_shexp",
    r"ffn\.experts\.(w\d)": r"ffn_\1_exps",
    "w1": "gate",
    "w2": "down",
    "w3": "up",
    r"(?<!\.weight)(?<!\.bias)$": ".weight",
}


def prepare(model, ids):
    """Give each token distinct experts in the hashed layers, and have the indexers part their near ties for `ids`.

    Returns the hooks that do so in the next forward pass.
    """
    generator, config = torch.Generator().manual_seed(0), model.config
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):
            order = torch.rand(len(table), config.n_routed_experts, generator=generator).argsort()
            table.copy_(order[:, : table.shape[1]])

    def nudge(scorer, inputs):
        queries, keys, x = (each[0] for each in inputs)
        by_head = (queries @ keys.T).relu()
        is_hidden = torch.arange(len(keys)) >= (torch.arange(len(ids))[:, None] + 1) // 4
        for _ in range(500):
            scores = (scorer.weights_proj(x)[..., None] * by_head).sum(1)
            values, entries = scores.masked_fill(is_hidden, -torch.inf).topk(config.index_topk + 1)
            margin = 0.05 * scores.std()
            (close,) = (values[:, -2] - values[:, -1] < margin).nonzero(as_tuple=True)
            if not len(close):
                return
            apart = by_head[close, :, entries[close, -2]] - by_head[close, :, entries[close, -1]]
            sizes = apart.square().sum(-1, keepdim=True) * x[close].square().sum(-1, keepdim=True)
            scorer.weights_proj.weight += (0.8 * margin * apart / sizes).T @ x[close]
        raise AssertionError("an indexer still has near ties")

    return [module.register_forward_pre_hook(nudge) for name, module in model.named_modules() if name[-6:] == "scorer"]


def _renamed(name, rules):
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def _tensors(model):
    """Yield views of the model's tensors under DeepSeek's names, but with each layer's experts still stacked."""
    for name, tensor in model.state_dict().items():
        name = _renamed(name, _TO_PUBLISHED)
        if name.endswith("gate_up_proj"):
            for matrix, half in zip(("w1", "w3"), tensor.chunk(2, dim=1), strict=True):
                yield name.replace("gate_up_proj", f"{matrix}.weight"), half
        else:
            yield name.replace("down_proj", "w2.weight"), tensor


def _as_e8m0(exponents):
    return (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)


def _round_to_mxfp4(matrix):
    """Round a matrix in place, and return its packed codes and its scales."""
    blocks = matrix.unflatten(1, (-1, 32))
    exponents = (blocks.abs().amax(-1, keepdim=True) / 6).log2().ceil()
    codes = ((blocks / 2**exponents).abs()[..., None] - _E2M1).abs().argmin(-1)
    signed = (codes + 8 * (blocks < 0)).flatten(1).to(torch.uint8)
    blocks.copy_(blocks.sign() * _E2M1[codes] * 2**exponents)
    return (signed[:, ::2] | signed[:, 1::2] << 4).view(torch.int8), _as_e8m0(exponents[..., 0])


def _round_to_fp8(matrix):
    """Round a matrix in place, and return its values and a scale for each block. Neighbouring scales differ."""
    rows, columns = (torch.arange(size) // 128 for size in matrix.shape)
    exponents = -8.0 + (torch.arange(rows[-1] + 1)[:, None] + torch.arange(columns[-1] + 1)) % 3
    scales = 2 ** exponents[rows][:, columns]
    values = (matrix / scales).to(torch.float8_e4m3fn)
    matrix.copy_(values.float() * scales)
    return values, _as_e8m0(exponents)


def quantize(model):
    """Round the model as DeepSeek does, with MXFP4 experts and FP8 matrices. Returns those, with their scales."""
    stored = {}
    for name, tensor in _tensors(model):
        if ".experts." in name:
            for index, matrix in enumerate(tensor):
                own = name.replace("experts.", f"experts.{index}.")
                stored[own], stored[own.replace("weight", "scale")] = _round_to_mxfp4(matrix)
        elif re.search(_FP8_MATRICES, name):
            stored[name], stored[name.replace("weight", "scale")] = _round_to_fp8(tensor)
    return stored


def round_to_q8_0(model):
    """Round the FP8 matrices again, as llama.cpp's converter and our workers do."""
    kind = gguf.GGMLQuantizationType.Q8_0
    for name, tensor in _tensors(model):
        if re.search(_FP8_MATRICES, name):
            tensor.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(tensor.numpy(), kind), kind)))


def publish(model, quantized, folder):
    """Save the model with DeepSeek's names, types and config, and with a tensor for multi-token prediction."""
    tensors = {name: tensor.clone() for name, tensor in _tensors(model) if ".experts." not in name}
    tensors |= quantized | {"mtp.0.enorm.weight": torch.ones(model.config.hidden_size)}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = model.config.to_dict()
    rope = config.pop("rope_parameters")["compress"]
    config |= {
        "architectures": ["DeepseekV4ForCausalLM"],
        "compress_ratios": [*map(_RATIOS.get, config.pop("layer_types")), 0],
        "num_hash_layers": config.pop("mlp_layer_types").count("hash_moe"),
        "qk_rope_head_dim": int(config.pop("partial_rotary_factor") * config["head_dim"]),
        "rope_scaling": {"type": "yarn"} | {key: rope[key] for key in ("factor", "original_max_position_embeddings")},
        "expert_dtype": "fp4",
        "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    }
    del config["compress_rates"]
    (folder / "config.json").write_text(json.dumps(config))


def gguf_contents(folder, config):
    """Return the keys and the tensors of a GGUF of a checkpoint that transformers saved."""
    rope, layers = config.rope_parameters["compress"], config.num_hidden_layers
    keys = {
        ".block_count": layers,
        ".nextn_predict_layers": 1,  # as some files say, which have no such layer
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".embedding_length_out": config.hidden_size * config.hc_mult,
        ".attention.head_count": config.num_attention_heads,
        ".attention.head_count_kv": 1,
        ".attention.key_length": config.head_dim,
        ".attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        ".attention.q_lora_rank": config.q_lora_rank,
        ".attention.sliding_window": config.sliding_window,
        ".attention.output_group_count": config.o_groups,
        ".attention.output_lora_rank": config.o_lora_rank,
        ".attention.compress_ratios": [*map(_RATIOS.get, config.layer_types), 0],
        ".attention.compress_rope_freq_base": float(rope["rope_theta"]),
        ".attention.indexer.head_count": config.index_n_heads,
        ".attention.indexer.key_length": config.index_head_dim,
        ".attention.indexer.top_k": config.index_topk,
        ".rope.freq_base": float(config.rope_parameters["main"]["rope_theta"]),
        ".rope.dimension_count": config.qk_rope_head_dim,
        ".rope.scaling.type": "yarn",
        ".rope.scaling.factor": rope["factor"],
        ".rope.scaling.original_context_length": rope["original_max_position_embeddings"],
        ".expert_count": config.n_routed_experts,
        ".expert_used_count": config.num_experts_per_tok,
        ".expert_feed_forward_length": config.moe_intermediate_size,
        ".expert_shared_count": 1,
        ".expert_gating_func": 4,
        ".expert_weights_norm": True,
        ".expert_weights_scale": config.routed_scaling_factor,
        ".swiglu_clamp_exp": [config.swiglu_limit] * layers,
        ".hash_layer_count": config.mlp_layer_types.count("hash_moe"),
        ".hyper_connection.count": config.hc_mult,
        ".hyper_connection.sinkhorn_iterations": config.hc_sinkhorn_iters,
        ".hyper_connection.epsilon": config.hc_eps,
    }
    tensors = {}
    for name, tensor in _tensors(transformers.AutoModelForCausalLM.from_pretrained(folder)):
        values = tensor.numpy()
        tensors[_renamed(name, _TO_GGUF)] = values if tensor.is_floating_point() else (values.astype(np.int32), "I32")
    return keys, tensors
