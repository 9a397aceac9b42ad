"""The GGUF of a small random Qwen3.8-Flash-Next, which the gguf package does not know."""

import re

import numpy as np
import safetensors.torch

# Each is applied in turn to the names that Qwen3.5 does not have.
_TO_GGUF = {
    r"^model\.layers": "blk",
    r"^model\.hyper_connection_mixer\.": "output_hc_",
    r"attn_hyper_connection\.": "hc_attn_",
    r"mlp_hyper_connection\.": "hc_ffn_",
    "_hc_norm": "_norm",
    "output_norm": "output_hc_norm",
    "input_mix_weight_": "",
    "block_inject_weight": "inject",
    r"self_attn\.indexer\.(.)_layernorm": r"indexer.\1_norm",
    r"ple\.(key|value)_proj": r"ple_\1",
    r"ple\.": "ple_",
}
_HASH_KEYS = {
    "layer_multipliers": ".ple.layer_multipliers",
    "ngram_heads_vocab_sizes": ".ple.head_vocab_sizes",
    "ngram_heads_offsets": ".ple.head_offsets",
}


def gguf_contents(folder, config, keys, tensors):
    """Complete the keys and the tensors that it would have as a Qwen3.5-MoE."""
    keys = keys | {
        ".hyper_connection.count": config.hc_count,
        ".hyper_connection.low_rank": config.hc_lowrank,
        ".attention.indexer.head_count": config.indexer_n_heads,
        ".attention.indexer.key_length": config.indexer_head_dim,
        ".attention.indexer.top_k": config.indexer_budget,
        ".attention.compress_ratios": [config.indexer_compress_ratio * ("ind" in kind) for kind in config.layer_types],
        ".ple.layers": [number - 1 for number in config.ple_layer_ids],
        ".ple.ngram_size": config.ngram_size,
        ".ple.heads_per_ngram": config.heads_per_ngram,
        ".ple.conv_kernel": config.ple_conv_kernel_size,
        ".ple.eos_token_id": config.eos_token_id,
    }
    for file in folder.glob("*.safetensors"):
        for name, tensor in safetensors.torch.load_file(file).items():
            if key := _HASH_KEYS.get(name.rpartition(".")[2]):
                keys[key] = tensor.numpy()
    parts = sorted((int(found[1]), name) for name in tensors if (found := re.search(r"shard_(\d+)", name)))
    table = np.concatenate([tensors[name] for _, name in parts])
    keys[".embedding_length_per_layer_input"] = table.shape[1]
    renamed = {"per_layer_token_embd.weight": table}
    for name, values in tensors.items():
        for pattern, replacement in _TO_GGUF.items():
            name = re.sub(pattern, replacement, name)
        if "index_qk_proj" in name:
            halves = zip("qk", np.split(values, [-config.indexer_head_dim]), strict=True)
            renamed |= {f"blk.{name.split('.')[1]}.indexer.{half}_proj.weight": rows for half, rows in halves}
        elif "ple_embedding" not in name:
            renamed[name] = values + 1 if "ple_norm" in name else values.squeeze()
    return keys, renamed
