"""The stage `models`: GGUF files with random weights, in published shapes and with Q4_K_M's mix of types.

Random codes under fixed scales are valid blocks, so nothing has to be quantized, and a file is written as fast as the
disk takes it.
"""

import functools
import math
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import gguf
import numpy as np

from benchmarks.gpu_check.shapes import HEAD_DIM, SHAPES
from benchmarks.gpu_check.vocabulary import CHAT_TEMPLATE, SPECIAL_TOKENS, make_vocabulary
from benchmarks.gpu_check.workspace import CheckError
from shardwright.quantity import format_bytes

F32, Q4_K, Q6_K = (gguf.GGMLQuantizationType[name] for name in ("F32", "Q4_K", "Q6_K"))
# A prime, so that when a tensor goes round the pool its rows begin at other blocks, and no two are the same.
_POOL_BLOCKS = 262_147
_LOGITS_STD = 2  # the likeliest 20 tokens then have similar probabilities, and sampled text does not repeat itself
_CONTEXT_LENGTH = 40_960


@dataclass(frozen=True)
class Tensor:
    """One tensor of a random model, with the standard deviation of its weights."""

    name: str
    shape: tuple[int, ...]
    type: gguf.GGMLQuantizationType
    std: float

    @property
    def size(self):
        block_weights, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // block_weights * block_bytes


def model_file(workspace, name):
    return workspace.models / f"{name}.gguf"


def draft_file(workspace, name):
    return model_file(workspace, f"{name}-draft") if SHAPES[name].draft else None


def write_models(workspace, names):
    workspace.models.mkdir(parents=True, exist_ok=True)
    shapes = {model_file(workspace, name): SHAPES[name] for name in names}
    shapes |= {draft_file(workspace, name): SHAPES[name].draft for name in names if SHAPES[name].draft}
    missing = {file: shape for file, shape in shapes.items() if not file.exists()}
    needed = sum(tensor.size for shape in missing.values() for tensor in list_tensors(shape))
    if needed > (free := shutil.disk_usage(workspace.models).free):
        raise CheckError(
            f"the models take {format_bytes(needed)}, but {workspace.models} has {format_bytes(free)} free; "
            "name another folder with --work, or fewer models with --models"
        )
    with ThreadPoolExecutor() as threads:
        list(threads.map(write_model, missing, missing.values()))
    return ", ".join(f"{name} ({format_bytes(model_file(workspace, name).stat().st_size)})" for name in names)


def write_model(file, shape):
    tensors, partial = list_tensors(shape), file.with_suffix(".partial")
    _write_header(partial, shape, tensors)
    writes, offset = [], partial.stat().st_size
    for tensor in tensors:
        offset += -offset % gguf.GGUF_DEFAULT_ALIGNMENT
        # Seeded by its name, so that a draft has the embedding and the LM head of its model.
        for piece in _contents(tensor, np.random.default_rng(list(tensor.name.encode()))):
            writes.append((piece, offset))
            offset += piece.nbytes
    with partial.open("r+b") as output, ThreadPoolExecutor(4) as threads:
        output.truncate(offset)
        written = sum(threads.map(lambda write: os.pwrite(output.fileno(), *write), writes))
    if written != sum(tensor.size for tensor in tensors):
        raise CheckError(f"{partial} was cut short; free some room on its disk")
    partial.replace(file)


def bytes_per_token(shape):
    """Return the size of the weights that decoding reads for one token."""
    tensors = [each for each in list_tensors(shape) if shape.tied_embeddings or each.name != "token_embd.weight"]
    return sum(
        each.size * shape.experts_used // shape.experts if "_exps" in each.name else each.size for each in tensors
    )


def list_tensors(shape):
    """Return a model's tensors, scaled so that a token's embedding stays a large part of the residual stream.

    Otherwise attention makes all tokens alike, the text loops, and the routers send every token to the same experts.
    """
    hidden_size, queries, keys = shape.hidden_size, shape.heads * HEAD_DIM, shape.kv_heads * HEAD_DIM
    residual_gain = shape.layer_gain * shape.layers**-0.5

    def matrix(name, rows, columns, type=Q4_K, gain=1.0, copies=()):
        return Tensor(f"{name}.weight", (*copies, rows, columns), type, gain * columns**-0.5)

    def norm(name, length, std=1.0):
        return Tensor(f"{name}.weight", (length,), F32, std)

    tensors = [
        Tensor("token_embd.weight", (shape.vocabulary, hidden_size), Q6_K if shape.tied_embeddings else Q4_K, 1.0)
    ]
    for layer in range(shape.layers):
        block, sensitive = f"blk.{layer}", Q6_K if _has_more_bits(layer, shape.layers) else Q4_K
        experts, copies = ("_exps", (shape.experts,)) if shape.experts else ("", ())
        tensors += [
            norm(f"{block}.attn_norm", hidden_size),
            norm(f"{block}.attn_q_norm", HEAD_DIM),
            norm(f"{block}.attn_k_norm", HEAD_DIM),
            matrix(f"{block}.attn_q", queries, hidden_size),
            matrix(f"{block}.attn_k", keys, hidden_size),
            matrix(f"{block}.attn_v", keys, hidden_size, sensitive),
            matrix(f"{block}.attn_output", hidden_size, queries, gain=residual_gain),
            norm(f"{block}.ffn_norm", hidden_size),
            matrix(f"{block}.ffn_gate{experts}", shape.intermediate_size, hidden_size, copies=copies),
            matrix(f"{block}.ffn_up{experts}", shape.intermediate_size, hidden_size, copies=copies),
            matrix(
                f"{block}.ffn_down{experts}", hidden_size, shape.intermediate_size, sensitive, residual_gain, copies
            ),
        ]
        if shape.experts:
            tensors.append(matrix(f"{block}.ffn_gate_inp", shape.experts, hidden_size, F32))
    if shape.tied_embeddings:
        return [*tensors, norm("output_norm", hidden_size, _LOGITS_STD * hidden_size**-0.5)]
    return [
        *tensors,
        norm("output_norm", hidden_size),
        matrix("output", shape.vocabulary, hidden_size, Q6_K, _LOGITS_STD),
    ]


def _has_more_bits(layer, layers):
    """Q4_K_M keeps V and the down projection at Q6_K in the outer eighths of the layers, and in every third between."""
    return layer < layers // 8 or layer >= 7 * layers // 8 or (layer - layers // 8) % 3 == 2


def _contents(tensor, random):
    """Yield the tensor's bytes, as arrays to be written one after the other."""
    if len(tensor.shape) == 1:
        # Of either sign: with tied embeddings, a norm of ones would make each token predict itself.
        yield random.choice(np.array([-tensor.std, tensor.std], np.float32), tensor.shape)
    elif tensor.type == F32:
        yield random.normal(0, tensor.std, tensor.shape).astype(np.float32)
    else:
        pool = _block_pool(tensor.type, tensor.std)
        left, start = tensor.size // pool.shape[1], random.integers(len(pool))
        while left:
            piece = pool[start : start + left]
            yield piece
            left, start = left - len(piece), 0


@functools.cache
def _block_pool(type, std):
    """Return blocks of random codes whose weights have a mean of zero and this standard deviation."""
    random, block_bytes = np.random.default_rng([type, int(std * 1e9)]), gguf.GGML_QUANT_SIZES[type][1]
    words = random.integers(2**64, size=_POOL_BLOCKS * block_bytes // 8 + 1, dtype=np.uint64)
    blocks = words.view(np.uint8)[: _POOL_BLOCKS * block_bytes].reshape(_POOL_BLOCKS, block_bytes)
    if type == Q4_K:
        # A weight is d * scale * code - dmin * minimum. With scales of 2 and minimums of 15: d * (2 * code - 15).
        d = std / np.std(2 * np.arange(16) - 15)
        blocks[:, :4] = np.array([d, d], np.float16).view(np.uint8)
        blocks[:, 4:16] = [2] * 4 + [15] * 4 + [15 << 4 | 2] * 4
    else:
        # A weight is d * scale * (code - 32), whose mean is zero only if the scales have either sign.
        blocks[:, 192:208] = np.where(blocks[:, 192:208] & 1, np.int8(1), np.int8(-1)).view(np.uint8)
        blocks[:, 208:] = np.array([std / np.std(np.arange(64))], np.float16).view(np.uint8)
    return blocks


def _write_header(file, shape, tensors):
    writer = gguf.GGUFWriter(file, "qwen3moe" if shape.experts else "qwen3")
    writer.add_name(file.stem)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(shape.layers)
    writer.add_context_length(_CONTEXT_LENGTH)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size * (shape.experts_used or 1))
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(HEAD_DIM)
    writer.add_value_length(HEAD_DIM)
    writer.add_rope_freq_base(1e6)
    writer.add_layer_norm_rms_eps(1e-6)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
        writer.add_expert_feed_forward_length(shape.intermediate_size)
    _add_tokenizer(writer, shape.vocabulary)
    for tensor in tensors:
        writer.add_tensor_info(tensor.name, tensor.shape, np.dtype(np.float32), tensor.size, tensor.type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()


def _add_tokenizer(writer, size):
    tokens, merges = make_vocabulary(size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in SPECIAL_TOKENS else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges(merges)
    writer.add_bos_token_id(tokens.index("<|endoftext|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    writer.add_chat_template(CHAT_TEMPLATE)
