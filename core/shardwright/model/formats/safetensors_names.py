"""How transformers names and lays out the tensors that GGUF's names ask for."""

import itertools
import math
import re

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.blueprint import Blueprint
from shardwright.model.formats import fp8
from shardwright.model.formats.catalog import StoredShape, TensorCatalog
from shardwright.model.layers.base import SafetensorsNames
from shardwright.model.settings import ModelSettings
from shardwright.model.storage import E8M0, FLOAT_TYPES, FP8, MXFP4, ScaleGrid, StoredTensor, Transform, WeightPiece

_OUTSIDE_LAYERS: SafetensorsNames = {
    "token_embd": ("embed_tokens", "embeddings", "embed"),
    "output_norm": ("norm", "norm_f"),
    "per_layer_token_embd": ("embed_tokens_per_layer",),
    "per_layer_model_proj": ("per_layer_model_projection",),
    "per_layer_proj_norm": ("per_layer_projection_norm",),
}
# Each kind of mixer and of feed-forward block adds its own.
_IN_ANY_LAYER: SafetensorsNames = {
    "attn_norm": ("input_layernorm", "norm"),
    "post_attention_norm": ("post_attention_layernorm",),
    "ffn_norm": ("pre_feedforward_layernorm",),
    "post_ffw_norm": ("post_feedforward_layernorm",),
    "inp_gate": ("per_layer_input_gate",),
    "proj": ("per_layer_projection",),
    "post_norm": ("post_per_layer_input_norm",),
    "layer_output_scale.weight": ("layer_scalar",),
}
# What an MTP layer has beside a decoder layer's weights: within that layer or, in Qwen's models, under "mtp.".
_OF_MTP = {
    "nextn.eh_proj.weight": ("eh_proj.weight", "fc.weight"),
    "nextn.enorm.weight": ("enorm.weight", "pre_fc_norm_embedding.weight"),
    "nextn.hnorm.weight": ("hnorm.weight", "pre_fc_norm_hidden.weight"),
    "nextn.shared_head_norm.weight": ("shared_head.norm.weight", "norm.weight"),
}
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "language_model.", "backbone.", "")
_VALUE_TYPES = FLOAT_TYPES | {FP8.name: FP8}
_FIRST_EXPERT = "experts.0."
_FIRST_PART = ".shard_0."
_MXFP4_PACKED_BYTES = 16  # of one block, without its scale


class SafetensorsCatalog(TensorCatalog):
    """The tensors of a checkpoint that transformers saved."""

    def __init__(
        self,
        source_name: str,
        tensors: dict[str, StoredTensor],
        settings: ModelSettings,
        model: Blueprint,
        fp8_blocks: list[fp8.BlockSize],
    ) -> None:
        super().__init__(source_name, tensors)
        self._settings = settings
        self._fp8_blocks = fp8_blocks
        self._has_fp8 = any(tensor.dtype == FP8.name for tensor in tensors.values())
        embeddings = _OUTSIDE_LAYERS["token_embd"]
        roots = (root for root in _ROOTS for name in embeddings if f"{root}{name}.weight" in tensors)
        self._root = next(roots, _ROOTS[0])
        self._experts_transposed = settings.experts_transposed and not _has_plain_experts(tensors, model.hidden_size)
        of_streams = model.hyper_connection.safetensors_names if model.hyper_connection else {}
        self._names_outside_layers = {**_OUTSIDE_LAYERS, **of_streams}
        self._names_by_layer = [
            {**_IN_ANY_LAYER, **of_streams, **layer.mixer.safetensors_names, **layer.feed_forward.safetensors_names}
            for layer in model.layers
        ]
        self._layer_count = len(model.layers)
        self._mtp_root = next((root for root in ("mtp.", "model.mtp.") if f"{root}fc.weight" in tensors), None)

    def add_mtp_layer(self, like: int) -> None:
        own = {name: within[:1] for name, within in _OF_MTP.items()}
        self._names_by_layer.append(self._names_by_layer[like] | own)

    def stored_names(self, name: str) -> list[str]:
        if name == "output.weight":
            return ["lm_head.weight", "language_model.lm_head.weight", "head.weight"]
        prefix, known = self._root, self._names_outside_layers
        if name.startswith("blk."):
            _, index, name = name.split(".", 2)
            prefix += f"layers.{index}."
            known = self._names_by_layer[int(index)]
            if self._mtp_root and int(index) == self._layer_count:
                if name in _OF_MTP:
                    return [self._mtp_root + _OF_MTP[name][1]]
                prefix = f"{self._mtp_root}layers.0."
        if name in known:
            return [prefix + tensor for tensor in known[name]]
        module, _, suffix = name.partition(".")  # its weight or its bias
        return [f"{prefix}{stored}.{suffix}" for stored in known.get(module, (module,))]

    def take(self, name: str, shape: StoredShape) -> tuple[WeightPiece, ...]:
        found = self.find(name)
        stored_name = found.name if found else self.stored_names(name)[0]
        if _FIRST_EXPERT in stored_name:
            return self._take_each_expert(stored_name, shape)
        if stored_name.endswith("_blocks"):
            return (self._take_mxfp4(stored_name, shape),)
        return (self._take_floats(stored_name, shape, self._transform(name)),)

    def take_table(self, name: str, columns: int) -> tuple[WeightPiece, ...]:
        """Return the pieces of a lookup table, which may be stored in numbered parts."""
        found = self.find(name)
        names = [found.name if found else self.stored_names(name)[0]]
        if found and _FIRST_PART in found.name:
            numbered = (found.name.replace(_FIRST_PART, f".shard_{index}.") for index in itertools.count())
            names = list(itertools.takewhile(self.tensors.__contains__, numbered))
        heights = (math.prod(self.tensors[part].shape[:1]) if found else 1 for part in names)
        pieces = tuple(self._take_floats(part, (rows, columns)) for part, rows in zip(names, heights, strict=True))
        if len({piece.kind for piece in pieces}) > 1:
            raise UnsupportedModelError(f"the parts beside {names[0]} differ in type; save the model in one type")
        return pieces

    def _affects_text(self, stored_name: str, layers: int) -> bool:
        if self._has_fp8 and stored_name.endswith(fp8.UNUSED_SCALES):
            return False
        in_layer = re.match(rf"{re.escape(self._root)}layers\.(\d{{1,9}})\.", stored_name)
        return bool(in_layer and int(in_layer[1]) < layers and "rotary_emb" not in stored_name)

    def _transform(self, name: str) -> Transform:
        """Return what llama.cpp's converter would have done to the tensor."""
        if name.endswith("ssm_a"):
            return Transform.NEGATED_EXP
        if name.endswith("_exps.weight") and self._experts_transposed:
            return Transform.TRANSPOSE
        is_norm = name.endswith("norm.weight") or ".ple_norm_" in name
        if is_norm and "ssm_norm" not in name and self._settings.norms_around_zero:
            return Transform.ADD_ONE
        return Transform.PLAIN

    def _take_each_expert(self, first_name: str, shape: StoredShape) -> tuple[WeightPiece, ...]:
        names = (first_name.replace(_FIRST_EXPERT, f"experts.{index}.") for index in range(shape[0]))
        pieces = tuple(self._take_expert(name, shape[1:]) for name in names)
        if len({piece.kind for piece in pieces}) > 1:
            raise UnsupportedModelError(f"the experts beside {first_name} differ in type; save the model in one type")
        return pieces

    def _take_expert(self, stored_name: str, shape: StoredShape) -> WeightPiece:
        """DeepSeek V4's experts are MXFP4, as matrices of bytes with their scales beside them."""
        found, scales = self.tensors.get(stored_name), self.tensors.get(stored_name.removesuffix("weight") + "scale")
        if not (found and scales and found.dtype in ("I8", "U8") and fp8.SCALE_TYPES.get(scales.dtype) == E8M0):
            return self._take_floats(stored_name, shape)
        rows, columns = shape
        self._check_mxfp4_rows(stored_name, columns)
        scales = self._take_bytes(scales.name, (rows, columns // MXFP4.block_values))
        return WeightPiece(self._take_bytes(stored_name, (rows, columns // 2)), MXFP4, shape, scales=scales)

    def _check_mxfp4_rows(self, stored_name: str, columns: int) -> None:
        if columns % MXFP4.block_values:
            raise ModelError(f"the rows of {stored_name} of {self.source_name} do not fill whole MXFP4 blocks")

    def _take_mxfp4(self, stored_name: str, shape: StoredShape) -> WeightPiece:
        blocks = (*shape[:-1], shape[-1] // MXFP4.block_values)
        scales = self._take_bytes(stored_name.removesuffix("blocks") + "scales", blocks)
        self._check_mxfp4_rows(stored_name, shape[-1])
        packed = self._take_bytes(stored_name, (*blocks, _MXFP4_PACKED_BYTES))
        return WeightPiece(packed, MXFP4, shape, scales=scales)

    def _take_floats(self, stored_name: str, shape: StoredShape, transform: Transform = Transform.PLAIN) -> WeightPiece:
        found = self.tensors.get(stored_name)
        if found and found.dtype not in _VALUE_TYPES:
            raise UnsupportedModelError(
                f"{stored_name} of {self.source_name} is stored as {found.dtype}; "
                "use an F32, F16, BF16 or FP8 (E4M3) checkpoint, or a GGUF"
            )
        stored_shape = (shape[0], shape[2], shape[1]) if transform is Transform.TRANSPOSE else shape
        tensor = self._claim([stored_name], stored_shape)
        kind = _VALUE_TYPES[tensor.dtype]
        _check_size(tensor, kind.block_bytes)
        if kind == FP8 and (len(shape) < 2 or tensor.shape != stored_shape):
            raise UnsupportedModelError(
                f"{stored_name} of {self.source_name} is FP8, but no matrix; use the unquantized model, or a GGUF of it"
            )
        grid = self._take_scale_grid(tensor) if kind == FP8 else None
        return WeightPiece(tensor, kind, shape, transform, scale_grid=grid)

    def _take_scale_grid(self, weight: StoredTensor) -> ScaleGrid:
        names = fp8.scale_names(weight.name)
        scales = self._first_of(names)
        if scales is None or scales.dtype not in fp8.SCALE_TYPES:
            raise UnsupportedModelError(
                f"{weight.name} of {self.source_name} is FP8, but has no scales that can be read, such as {names[0]}; "
                "use the unquantized model, or a GGUF of it"
            )
        grid = fp8.scale_grid(self.source_name, weight, scales, self._fp8_blocks)
        _check_size(self._claim([scales.name], scales.shape), grid.kind.block_bytes)
        return grid

    def _take_bytes(self, stored_name: str, shape: StoredShape) -> StoredTensor:
        tensor = self._claim([stored_name], shape)
        _check_size(tensor, value_bytes=1)
        return tensor


def _has_plain_experts(tensors: dict[str, StoredTensor], hidden_size: int) -> bool:
    """Tell whether the experts' shapes rule out that they are transposed.

    Qwen3-VL's are published transposed, but transformers 5 saves them plain. At most one of the two matrices is square.
    """
    return any(
        (name.endswith("experts.gate_up_proj") and tensor.shape[1:2] != (hidden_size,))
        or (name.endswith("experts.down_proj") and tensor.shape[2:] != (hidden_size,))
        for name, tensor in tensors.items()
    )


def _check_size(tensor: StoredTensor, value_bytes: int) -> None:
    if tensor.end - tensor.start != value_bytes * math.prod(tensor.shape):
        raise ModelError(f"{tensor.file} is damaged: the size of {tensor.name} does not match its shape")
