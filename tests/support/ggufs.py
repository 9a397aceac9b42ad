"""Writing GGUF files with the gguf package, laid out as llama.cpp's converter does. benchmarks.formats runs that."""

import json
import re

import gguf
import numpy as np
import safetensors.torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from shardwright.model.storage import WEIGHT_TYPES
from shardwright_worker import ggml
from tests.support import deepseek_v4, glm5_next, qwen4_exp

FULL, SLIDING = "full_attention", "sliding_attention"
_NAMES = {"mistral": "llama", "mixtral": "llama", "ministral3": "mistral3", "gemma4_unified": "gemma4"}
_NAMES |= {"gpt_oss": "gpt-oss", "minimax_m2": "minimax-m2"}
_NAMES |= {"deepseek_v3": "deepseek2", "glm4_moe_lite": "deepseek2"}
_LATENT = ("deepseek2", "mistral4")
_RECURRENT = ("qwen35", "qwen35moe", "qwen3next")


def write(path, architecture, keys, tensors, parts=1):
    """A key that starts with a dot is the architecture's. A tensor is an array, or packed bytes and their type."""
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=-(-len(tensors) // parts) if parts > 1 else 0)
    for key, value in keys.items():
        full_key = architecture + key if key.startswith(".") else key
        if isinstance(value, np.ndarray):
            writer.add_key_value(full_key, value.tolist(), gguf.GGUFValueType.ARRAY, gguf.GGUFValueType.UINT64)
        elif value is not None:
            writer.add_key_value(full_key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor.astype(np.float32), "F32")
        writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(path)[0]


def convert(folder, path, kind_of=lambda name: "F32", parts=1, keys=None):
    """Write a GGUF of a checkpoint that transformers saved. `kind_of` gives each matrix's type."""
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    plain = config.model_type.removesuffix("_text")
    architecture = _NAMES.get(plain, plain.replace("_", ""))
    raw = json.loads((folder / "config.json").read_text())
    raw = raw.get("text_config", raw)
    if plain == "nemotron_h":
        architecture, own_keys, tensors = _nemotron_h(folder, config)
    elif plain == "deepseek_v4":
        architecture, (own_keys, tensors) = "deepseek4", deepseek_v4.gguf_contents(folder, config)
    elif plain == "glm5_next":
        architecture, own_keys, tensors = "glm5-next", glm5_next.keys(config), dict(glm5_next.tensors(folder, config))
    elif plain == "qwen4_exp":
        raw["layer_types"] = [kind.replace("indexed", "full") for kind in raw["layer_types"]]
        as_qwen35 = _keys("qwen35moe", raw, config), dict(_tensors(folder, "qwen35moe", raw))
        own_keys, tensors = qwen4_exp.gguf_contents(folder, config, *as_qwen35)
    else:
        own_keys = _keys(architecture, raw, config)
        tensors = dict(_tensors(folder, architecture, raw)) | _rope_tensors(config, raw)
    for name, values in tensors.items():
        if not isinstance(values, tuple) and values.ndim > 1 and (kind := kind_of(name)) != "F32":
            tensors[name] = gguf.quantize(values, gguf.GGMLQuantizationType[kind]), kind
    return write(path, architecture, own_keys | (keys or {}), tensors, parts)


def _nemotron_h(folder, config):
    """Return the architecture, the keys and the tensors. Its layers differ in kind, and it has no RoPE."""
    kinds, has_experts = config.layer_types, "moe" in config.layer_types
    widths = {"mlp": config.intermediate_size, "moe": config.moe_intermediate_size}
    keys = {
        ".block_count": len(kinds),
        ".context_length": config.max_position_embeddings,
        ".embedding_length": config.hidden_size,
        ".feed_forward_length": [widths.get(kind, 0) for kind in kinds],
        ".attention.head_count": config.num_attention_heads,
        ".attention.head_count_kv": [config.num_key_value_heads * (kind == FULL) for kind in kinds],
        ".attention.key_length": config.head_dim,
        ".attention.layer_norm_epsilon": config.layer_norm_epsilon,
        ".rope.dimension_count": config.hidden_size // config.num_attention_heads,
        ".ssm.conv_kernel": config.conv_kernel,
        ".ssm.state_size": config.ssm_state_size,
        ".ssm.group_count": config.n_groups,
        ".ssm.time_step_rank": config.mamba_num_heads,
        ".ssm.inner_size": config.mamba_num_heads * config.mamba_head_dim,
    }
    if has_experts:
        keys |= {
            ".expert_count": config.n_routed_experts,
            ".expert_used_count": config.num_experts_per_tok,
            ".expert_feed_forward_length": config.moe_intermediate_size,
            ".expert_shared_feed_forward_length": config.moe_shared_expert_intermediate_size,
            ".expert_weights_norm": config.norm_topk_prob,
            ".expert_weights_scale": config.routed_scaling_factor,
            ".moe_latent_size": config.moe_latent_size,
        }
    architecture = "nemotron_h_moe" if has_experts else "nemotron_h"
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], len(kinds)), {}
    own_names = {"up_proj": "ffn_up_exps.weight", "down_proj": "ffn_down_exps.weight", "dt_bias": "ssm_dt.bias"}
    own_names["e_score_correction_bias"] = "exp_probs_b.bias"
    for name, tensor in transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict().items():
        values, parts = tensor.numpy().squeeze(), name.split(".")
        if "mixer.norm" in name:
            values = values.reshape(config.n_groups, -1)
        if parts[-1] in own_names:
            name = f"blk.{parts[2]}.{own_names[parts[-1]]}"
        else:
            name = names.get_name(name.replace("model.", "backbone."), (".weight", ".bias"))
        tensors[name] = -np.exp(values) if parts[-1] == "A_log" else values
    return architecture, keys, tensors


def _expert_count(raw):
    return raw.get("num_local_experts") or raw.get("num_experts") or raw.get("n_routed_experts")


def _keys(architecture, raw, config):
    ropes, kinds = config.rope_parameters, raw.get("layer_types", [])
    rope, head_dim = ropes.get(FULL, ropes), raw.get("head_dim") or raw["hidden_size"] // raw["num_attention_heads"]
    scaled = rope["rope_type"] in ("linear", "yarn")
    keys = {
        ".block_count": raw["num_hidden_layers"],
        ".context_length": raw["max_position_embeddings"],
        ".embedding_length": raw["hidden_size"],
        ".feed_forward_length": raw.get("intermediate_size"),
        ".attention.head_count": raw["num_attention_heads"],
        ".attention.head_count_kv": raw["num_key_value_heads"],
        ".attention.key_length": raw.get("head_dim"),
        ".attention.layer_norm_rms_epsilon": raw["rms_norm_eps"],
        ".attention.sliding_window": raw.get("sliding_window"),
        ".final_logit_softcapping": raw.get("final_logit_softcapping"),
        ".expert_count": _expert_count(raw),
        ".expert_used_count": raw.get("num_experts_per_tok") or raw.get("top_k_experts"),
        ".expert_feed_forward_length": raw.get("moe_intermediate_size"),
        ".expert_shared_feed_forward_length": raw.get("shared_expert_intermediate_size"),
        ".rope.freq_base": float(rope["rope_theta"]),
        ".rope.freq_base_swa": ropes.get(SLIDING, {}).get("rope_theta"),
        ".rope.dimension_count": int(head_dim * rope.get("partial_rotary_factor", 1)),
        ".rope.scaling.type": rope["rope_type"] if scaled else None,
        ".rope.scaling.factor": rope["factor"] if scaled else None,
        ".rope.scaling.original_context_length": rope.get("original_max_position_embeddings"),
        ".rope.scaling.yarn_log_multiplier": rope.get("mscale_all_dim"),
        ".attention.temperature_scale": rope.get("llama_4_scaling_beta"),
        ".attention.scale": raw.get("attention_multiplier"),
        ".embedding_scale": raw.get("embedding_multiplier"),
        ".residual_scale": raw.get("residual_multiplier"),
        ".logit_scale": raw.get("logits_scaling"),
        ".n_deepstack_layers": 1 if architecture.startswith("qwen3vl") else None,
        ".expert_gating_func": 2 if architecture in ("glm4moe", "minimax-m2") else None,
    }
    if architecture in _LATENT:
        mscale = rope.get("mscale_all_dim")
        keys |= {
            ".attention.head_count_kv": 1,
            ".attention.q_lora_rank": raw["q_lora_rank"],
            ".attention.kv_lora_rank": raw["kv_lora_rank"],
            ".attention.key_length": raw["kv_lora_rank"] + raw["qk_rope_head_dim"],
            ".attention.key_length_mla": raw["qk_nope_head_dim"] + raw["qk_rope_head_dim"],
            ".attention.value_length_mla": raw["v_head_dim"],
            ".attention.temperature_scale": None,
            ".rope.dimension_count": raw["qk_rope_head_dim"],
            ".rope.scaling.yarn_log_multiplier": mscale and 0.1 * mscale,
        }
    if architecture in ("glm4moe", *_LATENT):
        keys |= {
            ".leading_dense_block_count": raw["first_k_dense_replace"],
            ".expert_shared_count": raw["n_shared_experts"],
            ".expert_weights_scale": raw["routed_scaling_factor"],
            ".expert_weights_norm": raw["norm_topk_prob"],
            ".expert_group_count": raw["n_group"],
            ".expert_group_used_count": raw["topk_group"],
        }
    if architecture in ("gpt-oss", "minimax-m2"):
        keys[".expert_feed_forward_length"] = raw["intermediate_size"]
    if architecture in _RECURRENT:
        keys |= {
            ".full_attention_interval": kinds.index(FULL) + 1,
            ".ssm.conv_kernel": raw["linear_conv_kernel_dim"],
            ".ssm.state_size": raw["linear_key_head_dim"],
            ".ssm.group_count": raw["linear_num_key_heads"],
            ".ssm.time_step_rank": raw["linear_num_value_heads"],
            ".ssm.inner_size": raw["linear_num_value_heads"] * raw["linear_value_head_dim"],
        }
    if architecture == "gemma4":
        layers = [config.per_layer_config[index] for index in range(len(kinds))]
        first_shared = len(kinds) - raw["num_kv_shared_layers"]
        doubled = [raw["use_double_wide_mlp"] and index >= first_shared for index in range(len(kinds))]
        keys |= {
            ".feed_forward_length": [raw["intermediate_size"] * (2 if wide else 1) for wide in doubled],
            ".attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
            ".attention.key_length": layers[-1].head_dim,
            ".attention.key_length_swa": head_dim,
            ".attention.sliding_window_pattern": [kind == SLIDING for kind in kinds],
            ".attention.shared_kv_layers": raw["num_kv_shared_layers"],
            ".embedding_length_per_layer_input": raw.get("hidden_size_per_layer_input", 0),
            ".rope.dimension_count": layers[-1].head_dim,
        }
    return keys


def _rope_tensors(config, raw):
    rope = config.rope_parameters.get(FULL, config.rope_parameters)
    if rope["rope_type"] == "longrope":
        return {f"rope_factors_{length}.weight": np.array(rope[f"{length}_factor"]) for length in ("long", "short")}
    if rope["rope_type"] not in ("llama3", "proportional"):
        return {}
    speeds = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=FULL if "layer_types" in raw else None)[0]
    plain = rope["rope_theta"] ** -(np.arange(len(speeds)) / len(speeds))
    return {"rope_freqs.weight": plain / np.maximum(speeds.numpy(), 1e-30)}


def _tensors(folder, architecture, raw):
    (number,) = (number for number, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, found = gguf.get_tensor_name_map(number, raw["num_hidden_layers"]), {}
    for file in sorted(folder.glob("*.safetensors")):
        for name, tensor in safetensors.torch.load_file(file).items():
            if not re.search("vis(ion|ual)|multi_modal", name):
                found[re.sub(r"^(model\.|language_model\.)+(?!lm_head)", "model.", name)] = tensor.float().numpy()
    for name, values in found.items():
        name = name.removeprefix("language_model.")
        if re.search(r"experts\.[1-9]", name):
            continue
        if "experts.0." in name:
            count = _expert_count(raw)
            values = np.stack([found[name.replace("experts.0.", f"experts.{index}.")] for index in range(count)])
            name = name.replace("experts.0.", "experts.")
        for part, adjusted in _adjusted(architecture, raw, name, values):
            yield names.get_name(part, (".weight", ".bias")) or part, adjusted


def _adjusted(architecture, raw, name, values):
    layer = f"blk.{name.split('.')[2]}" if ".layers." in name else ""
    if architecture in ("llama", "mistral3", "granite") and re.search("[qk]_proj", name):
        heads = raw["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
        values = values.reshape(heads, 2, -1, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
    if architecture in ("gemma3", *_RECURRENT) and name.endswith("norm.weight") and "linear" not in name:
        values = values + 1
    if "kv_b_proj" in name:
        heads = values.reshape(raw["num_attention_heads"], -1, values.shape[1])
        of_keys, of_values = np.split(heads, [raw["qk_nope_head_dim"]], axis=1)
        return [(f"{layer}.attn_k_b.weight", of_keys.swapaxes(1, 2)), (f"{layer}.attn_v_b.weight", of_values)]
    if "in_proj_qkvz" in name:
        size, groups = raw["linear_key_head_dim"], values.reshape(raw["linear_num_key_heads"], -1, values.shape[1])
        parts = np.split(groups, [size, 2 * size, size + groups.shape[1] // 2], axis=1)
        *qkv, gate = (part.reshape(-1, values.shape[1]) for part in parts)
        return [(f"{layer}.attn_qkv.weight", np.concatenate(qkv)), (f"{layer}.attn_gate.weight", gate)]
    if architecture == "qwen3vlmoe" and "experts" in name:
        halves = {"down": values} if "down" in name else dict(zip(("gate", "up"), np.split(values, 2, 1), strict=True))
        return [(f"{layer}.ffn_{half}_exps.weight", rows) for half, rows in halves.items()]
    if name.endswith("e_score_correction_bias"):
        name = f"{layer}.exp_probs_b.bias"
    if "linear_attn" in name:
        values = values.squeeze() if architecture == "qwen3next" else _tiled(raw, name, values.squeeze())
        name, values = name.replace("dt_bias", "dt_proj.bias"), -np.exp(values) if "A_log" in name else values
    if architecture == "gpt-oss" and "experts" in name:
        suffix, values = (".bias", values) if name.endswith("_bias") else (".weight", values.swapaxes(1, 2))
        halves = {"down": values} if "down" in name else {"gate": values[:, ::2], "up": values[:, 1::2]}
        return [(f"{layer}.ffn_{half}_exps{suffix}", rows) for half, rows in halves.items()]
    for ending, own in {"router.scale": "ffn_gate_inp.scale", "per_expert_scale": "ffn_down_exps.scale"}.items():
        name = f"{layer}.{own}" if name.endswith(ending) else name
    if name.endswith(("sinks", "layer_scalar", "_proj")):
        name += ".weight"
    return [(name, values)]


def _tiled(raw, name, values):
    """Reorder value heads to cycle through the key heads."""
    if "norm" in name:
        return values
    keys = raw["linear_num_key_heads"]
    rows = values.T if "out_proj" in name else values
    skipped = 2 * keys * raw["linear_key_head_dim"] if "qkv" in name or "conv1d" in name else 0
    heads = rows[skipped:].reshape(keys, raw["linear_num_value_heads"] // keys, -1, *rows.shape[1:])
    rows = np.concatenate([rows[:skipped], heads.swapaxes(0, 1).reshape(-1, *rows.shape[1:])])
    return rows.T if "out_proj" in name else rows


LLAMA_KEYS = {
    ".block_count": 1,
    ".context_length": 512,
    ".embedding_length": 256,
    ".feed_forward_length": 256,
    ".attention.head_count": 4,
    ".attention.layer_norm_rms_epsilon": 1e-5,
}


def llama_tensors(matrix):
    """Return the tensors of one layer and 64 tokens. `matrix` makes one with that many rows of 256."""
    layer = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
    norms = {f"{name}_norm.weight": np.ones(256) for name in ("output", "blk.0.attn", "blk.0.ffn")}
    return {"token_embd.weight": matrix(64)} | norms | {f"blk.0.{name}.weight": matrix(256) for name in layer}


def random_llama(folder, kind):
    """Write a file whose matrices all have this type, and one with the same values in F32."""
    random, theirs, ours = np.random.default_rng(0), gguf.GGMLQuantizationType[kind], WEIGHT_TYPES[kind]

    def unpack(data):
        if kind == "Q1_0":  # the package cannot
            return ggml.dequantize(data, ours).reshape(len(data), -1)
        with np.errstate(all="ignore"):
            return gguf.dequantize(data, theirs)

    if ours.block_values == 1:
        blocks = gguf.quantize(random.normal(0, 0.05, (4096, 1)).astype(np.float32), theirs).view(np.uint8)
    else:
        # Few types have a packer in Python, and some need a calibration. Any bytes are a block, if its scale is sane.
        blocks = random.integers(0, 256, (8192, ours.block_bytes), np.uint8)
        if kind == "NVFP4":
            blocks[:, :4] &= 15
        largest = np.abs(unpack(blocks)).max(axis=1)
        blocks = blocks[(largest > 0.01) & (largest < 0.3)]

    def matrix(rows):
        return random.choice(blocks, rows * 256 // ours.block_values).reshape(rows, -1), kind

    packed = llama_tensors(matrix)
    plain = {name: unpack(item[0]) if isinstance(item, tuple) else item for name, item in packed.items()}
    return [
        write(folder / f"{name}.gguf", "llama", LLAMA_KEYS, it) for name, it in (("packed", packed), ("f32", plain))
    ]
