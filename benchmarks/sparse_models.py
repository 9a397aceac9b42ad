"""Models with published headers, a made-up vocabulary, and holes for weights. They are good only for planning."""

import json
import math
import re

import gguf
import numpy as np
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

from tests.support import tiny

_BYTES = {"BF16": 2, "I64": 8}  # of a value, where that is more than one
_SAVED_DIFFERENTLY = ("deepseek_v4", "glm5_next_text", "qwen4_exp_text")  # from how transformers holds them
_VOCABULARY = {
    "tokens": ["<unk>", "<s>", "</s>", "a", "b", "ab"],
    "token_type": [2, 3, 3, 1, 1, 1],
    "scores": [0.0] * 6,
    "merges": ["a b"],
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def write_gguf(header, path, kind=None):
    """Write a header's `keys` and `tensors`. With `kind`, all tensors of a type Q… get that type instead."""
    keys = {key: value for key, value in header["keys"].items() if not re.fullmatch(r"tokenizer\..*_token_id", key)}
    keys |= {f"tokenizer.ggml.{key}": value for key, value in _VOCABULARY.items()}
    keys["tokenizer.chat_template"] = tiny.TEMPLATE  # a log that prints a header cuts its template short
    writer = gguf.GGUFWriter(path, keys.pop("general.architecture"))
    for key, value in keys.items():
        is_wide = isinstance(value, list) and any(isinstance(item, int) and item >= 2**31 for item in value)
        item_type = gguf.GGUFValueType.UINT64 if is_wide else None
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value), item_type)
    rope_factors = {}  # by offset; these are the only values that are read with the headers
    end = 0
    for name, shape, stored in header["tensors"]:
        ggml_type = gguf.GGMLQuantizationType[kind if kind and stored.startswith("Q") else stored]
        block_values, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
        size = math.prod(shape) // block_values * block_bytes
        writer.add_tensor_info(name, shape, np.dtype(np.float32), size, ggml_type)
        if name.startswith("rope_"):
            rope_factors[end] = np.ones(shape, "<f4").tobytes()
        end += writer.ggml_pad(size, writer.data_alignment)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    start = writer.ggml_pad(path.stat().st_size, writer.data_alignment)
    with path.open("r+b") as file:
        file.truncate(start + end)
        for offset, values in rope_factors.items():
            file.seek(start + offset)
            file.write(values)
    return path


def write_safetensors(config, folder, has_tensors=True):
    """Write the tensors that transformers has for this config.json, in BF16 but for what it has in MXFP4 or FP8."""
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    header, known, end = {}, {}, 0
    for name, dtype, shape, *values in _tensors(config, folder) if has_tensors else ():
        start, end = end, end + math.prod(shape) * _BYTES.get(dtype, 1)
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}
        if values:
            known[start] = np.array(values[0], "<i8").tobytes()
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        start = file.tell()
        file.truncate(start + end)
        for offset, data in known.items():
            file.seek(start + offset)
            file.write(data)
    return tiny.write_tokenizer(folder)


def _integer_tensors(model, tensors):
    """Those of the hash of n-grams come with values, since they are read as settings."""
    for name, tensor in tensors.items():
        if tensor.is_floating_point():
            continue
        owner, _, key = name.rpartition(".")
        values = []
        if owner.endswith("ple_embedding"):
            module = model.get_submodule(owner)
            lists = {"ngram_heads_vocab_sizes": module.head_vocab_sizes, "ngram_heads_offsets": module.head_offsets}
            values = [lists.get(key, [1] * len(tensor))]
        yield f"model.{name}", "I64", list(tensor.shape), *values


def _tensors(config, folder):
    text_config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    if isinstance(text_config, dict):  # some configs give the whole model the type of its text
        text_config = transformers.AutoConfig.for_model(**text_config)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(text_config)
    tensors = model.state_dict()
    if text_config.model_type in _SAVED_DIFFERENTLY:
        tensors = revert_weight_conversion(model, tensors)
    shapes = {f"model.{name}": list(tensor.shape) for name, tensor in tensors.items() if tensor.is_floating_point()}
    yield from _integer_tensors(model, tensors)
    if not config.get("tie_word_embeddings", getattr(text_config, "tie_word_embeddings", False)):
        shapes["lm_head.weight"] = list(model.get_input_embeddings().weight.shape)
    quantization = config.get("quantization_config", {})
    method = quantization.get("quant_method")
    for name, shape in shapes.items():
        if method == "mxfp4" and len(shape) == 3:
            experts, columns, rows = shape
            yield f"{name}_blocks", "U8", [experts, rows, columns // 32, 16]
            yield f"{name}_scales", "U8", [experts, rows, columns // 32]
        elif config.get("expert_dtype") == "fp4" and ".experts." in name:
            yield name, "I8", [shape[0], shape[1] // 2]
            yield name.replace(".weight", ".scale"), "F8_E8M0", [shape[0], shape[1] // 32]
        elif method == "fp8" and re.search(r"_proj|\.w[123]\.", name) and len(shape) > 1:
            block = quantization.get("weight_block_size")
            scales = [*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])] if block else []
            yield name, "F8_E4M3", shape
            yield f"{name}_scale_inv", "BF16", scales
        else:
            yield name, "BF16", shape
