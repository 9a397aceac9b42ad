"""Checkpoints to test with: the real ones, small random ones, and large ones that are only headers."""

import functools
import json
import math
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download

from shardwright.model.storage import FLOAT_TYPES

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM_360 = "HuggingFaceTB/SmolLM2-360M-Instruct"
TINY = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA_70B = TINY | {
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
    "rope_theta": 500000.0,
    "rope_scaling": {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 8192},
}


@functools.cache
def download(repository=SMOLLM):
    return Path(snapshot_download(repository, allow_patterns=["*config.json", "*token*.json", "model.safetensors"]))


def _llama_shapes(config):
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    layer = {"input_layernorm": [width], "post_attention_layernorm": [width]}
    layer |= {f"self_attn.{name}_proj": [keys if name in "kv" else width, width] for name in "qkvo"}
    layer |= {"mlp.gate_proj": [inner, width], "mlp.up_proj": [inner, width], "mlp.down_proj": [width, inner]}
    shapes = {"model.embed_tokens": [config["vocab_size"], width]}
    shapes |= {f"model.layers.{i}.{name}": layer[name] for i in range(config["num_hidden_layers"]) for name in layer}
    shapes |= {"model.norm": [width], "lm_head": [config["vocab_size"], width]}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_checkpoint(folder, config=TINY, files=1, sparse=False):
    """In BF16. A sparse one has real headers and takes no room on disk."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = _llama_shapes(config)
    weight_map, random = {}, np.random.default_rng(0)
    for number, names in enumerate(np.array_split(list(shapes), files), start=1):
        file = "model.safetensors" if files == 1 else f"model-{number:05}-of-{files:05}.safetensors"
        header, end = {}, 0
        for name in sorted(map(str, names)):
            start, end = end, end + FLOAT_TYPES["BF16"].size(math.prod(shapes[name]))
            header[name] = {"dtype": "BF16", "shape": shapes[name], "data_offsets": [start, end]}
            weight_map[name] = file
        text = json.dumps(header).encode()
        with (folder / file).open("wb") as handle:
            handle.write(len(text).to_bytes(8, "little") + text)
            if sparse:
                handle.truncate(handle.tell() + end)
            else:
                values = random.normal(0, 0.3, end // 2).astype(np.float32)
                handle.write((values.view(np.uint32) >> 16).astype("<u2").tobytes())
    if files > 1:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return folder
