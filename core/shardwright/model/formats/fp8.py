"""FP8 safetensors: which schemes are read, and which scale goes with which values.

Every scheme stores E4M3 values beside the factors that they are multiplied by. Activations and the KV cache are never
quantized to FP8 here, so their scales are of no use.
"""

import math
import re
from typing import Any

from shardwright.errors import UnsupportedModelError
from shardwright.model.storage import BF16, E8M0, F16, F32, ScaleGrid, StoredTensor
from shardwright.records import Json

BlockSize = tuple[int, int]  # rows and columns

SCALE_TYPES = {"F32": F32, "F16": F16, "BF16": BF16, "F8_E8M0": E8M0, "U8": E8M0}
# The ends of the names of tensors that only matter to arithmetic in FP8.
UNUSED_SCALES = (
    "activation_scale",
    "input_scale",
    "input_scale_ub",
    "output_scale",
    ".qscale_act",
    ".kv_scale",
    ".k_scale",
    ".v_scale",
    ".q_scale",
    ".prob_scale",
)
_MODELOPT_ALGORITHMS = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def scheme_of(config: Json) -> Any:
    """Return the quantization_config of a config.json, which a multimodal model may have at either level."""
    text_config = config.get("text_config")
    inner = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    return config.get("quantization_config") or inner


def is_fp8(scheme: Json) -> bool:
    """Say whether a quantization_config stands for FP8 weights with scales, and for nothing else."""
    match scheme.get("quant_method"):
        case "fp8" | "fbgemm_fp8":
            return True
        case "modelopt":
            return scheme.get("quant_algo") in _MODELOPT_ALGORITHMS
        case "compressed-tensors":
            # A transform rotates the weights, and must then be undone on the activations.
            return scheme.get("format") == "float-quantized" and not scheme.get("transform_config")
    return False


def block_sizes(scheme: object) -> list[BlockSize]:
    """Return the sizes of block that a quantization_config states."""
    if not isinstance(scheme, dict):
        return []
    stated = [scheme.get("weight_block_size")]
    groups = scheme.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) else ():
        match group:
            case {"weights": {"block_structure": size}}:
                stated.append(size)
    pairs = (size for size in stated if isinstance(size, list) and len(size) == 2)
    return [(size[0], size[1]) for size in pairs if all(isinstance(side, int) and side > 0 for side in size)]


def scale_names(weight: str) -> list[str]:
    """Return the names that a weight's scales may have. In spite of one of them, all are factors and not divisors."""
    module = weight.removesuffix(".weight")
    whole = re.sub(r"\.shard_\d+$", "", module)  # the parts of a lookup table share one scale
    names = [f"{weight}_scale_inv", f"{weight}_scale", f"{module}.scale", f"{module}.qscale_weight"]
    return names if whole == module else [*names, f"{whole}.weight_scale"]


def scale_grid(source_name: str, weight: StoredTensor, scales: StoredTensor, stated: list[BlockSize]) -> ScaleGrid:
    """Work out from their shapes whether there is a scale for each matrix, row, column or block.

    The size of a block is never guessed from the shapes, since the last one of a row or a column may be cut short.
    """
    *experts, rows, columns = weight.shape
    blocks = [*stated, (rows, columns), (1, columns), (rows, 1)]
    for block_rows, block_columns in blocks:
        grid = (*experts, math.ceil(rows / block_rows), math.ceil(columns / block_columns))
        # Axes of length 1 are often left off at the end, and a scalar may be given one.
        if _without_last_ones(grid) == _without_last_ones(scales.shape):
            block = (min(block_rows, rows), min(block_columns, columns))
            return ScaleGrid(scales, SCALE_TYPES[scales.dtype], weight.start, (rows, columns), block)
    raise UnsupportedModelError(
        f"{scales.name} of {source_name} has the shape {scales.shape}, which for a weight of {weight.shape} is no "
        "scale for each matrix, row or block of weight_block_size; use the unquantized model, or a GGUF of it"
    )


def _without_last_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    while shape[-1:] == (1,):
        shape = shape[:-1]
    return shape
