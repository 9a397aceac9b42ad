"""How transformers names and lays out the tensors that GGUF's names ask for."""

import math
import re

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.formats.catalog import Shape, TensorCatalog
from shardwright.model.settings import ModelSettings
from shardwright.model.storage import FLOAT_TYPES, MXFP4, StoredTensor, Transform, WeightPiece

# Each with a weight, and perhaps a bias.
_MODULES = {
    "token_embd": "embed_tokens",
    "output_norm": "norm",
    "per_layer_token_embd": "embed_tokens_per_layer",
    "per_layer_model_proj": "per_layer_model_projection",
    "per_layer_proj_norm": "per_layer_projection_norm",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj linear_attn.in_proj_qkv",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj mlp.gate_up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate mlp.router router.proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_TENSORS = {
    "attn_sinks.weight": "self_attn.sinks",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_gate_exps.weight": "mlp.experts.0.gate_proj.weight experts.0.gate_proj.weight",
    "ffn_up_exps.weight": "mlp.experts.0.up_proj.weight experts.0.up_proj.weight",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj experts.gate_up_proj mlp.experts.gate_up_proj_blocks",
    "ffn_gate_up_exps.bias": "mlp.experts.gate_up_proj_bias",
    "ffn_down_exps.weight": "mlp.experts.down_proj experts.down_proj mlp.experts.down_proj_blocks "
    "mlp.experts.0.down_proj.weight experts.0.down_proj.weight",
    "ffn_down_exps.bias": "mlp.experts.down_proj_bias",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}
_ROOTS = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")
_FIRST_EXPERT = "experts.0."


class SafetensorsCatalog(TensorCatalog):
    def __init__(self, source_name: str, tensors: dict[str, StoredTensor], settings: ModelSettings) -> None:
        super().__init__(source_name, tensors)
        self._settings = settings
        self._root = next((root for root in _ROOTS if f"{root}embed_tokens.weight" in tensors), _ROOTS[0])

    def spellings(self, name: str) -> list[str]:
        if name == "output.weight":
            return ["lm_head.weight", "language_model.lm_head.weight"]
        prefix = self._root
        if name.startswith("blk."):
            _, index, name = name.split(".", 2)
            prefix += f"layers.{index}."
        if name in _TENSORS:
            return [prefix + spelt for spelt in _TENSORS[name].split()]
        module, _, suffix = name.partition(".")
        return [f"{prefix}{spelt}.{suffix}" for spelt in _MODULES.get(module, module).split()]

    def take(self, name: str, shape: Shape) -> tuple[WeightPiece, ...]:
        found = self.find(name)
        spelt = found.name if found else self.spellings(name)[0]
        if _FIRST_EXPERT in spelt:
            names = (spelt.replace(_FIRST_EXPERT, f"experts.{index}.") for index in range(shape[0]))
            pieces = tuple(self._floats(each, shape[1:]) for each in names)
            if len({piece.kind for piece in pieces}) > 1:
                raise UnsupportedModelError(f"the experts beside {spelt} differ in type; save the model in one type")
            return pieces
        if spelt.endswith("_blocks"):
            blocks = (*shape[:-1], shape[-1] // MXFP4.block_values)
            scales = self._bytes(spelt.removesuffix("blocks") + "scales", blocks)
            if shape[-1] % MXFP4.block_values:
                raise ModelError(f"the rows of {spelt} of {self.source_name} do not fill whole MXFP4 blocks")
            return (WeightPiece(self._bytes(spelt, (*blocks, 16)), MXFP4, shape, scales=scales),)
        return (self._floats(spelt, shape, self._form(name)),)

    def matters(self, stored_name: str, layers: int) -> bool:
        in_layer = re.match(rf"{re.escape(self._root)}layers\.(\d{{1,9}})\.", stored_name)
        return bool(in_layer and int(in_layer[1]) < layers and "rotary_emb" not in stored_name)

    def _form(self, name: str) -> Transform:
        if name.endswith("ssm_a"):
            return Transform.NEGATED_EXP
        if name.endswith("_exps.weight") and self._settings.experts_transposed:
            return Transform.TRANSPOSE
        if name.endswith("norm.weight") and "ssm_norm" not in name and self._settings.norms_around_zero:
            return Transform.ADD_ONE
        return Transform.PLAIN

    def _floats(self, spelt: str, shape: Shape, form: Transform = Transform.PLAIN) -> WeightPiece:
        if spelt in self.tensors and (dtype := self.tensors[spelt].dtype) not in FLOAT_TYPES:
            raise UnsupportedModelError(
                f"{spelt} of {self.source_name} is stored as {dtype}; use an F32, F16 or BF16 checkpoint, or a GGUF"
            )
        tensor = self.claim([spelt], (shape[0], shape[2], shape[1]) if form is Transform.TRANSPOSE else shape)
        kind = FLOAT_TYPES[tensor.dtype]
        return WeightPiece(_sized(tensor, kind.block_bytes), kind, shape, form)

    def _bytes(self, spelt: str, shape: Shape) -> StoredTensor:
        return _sized(self.claim([spelt], shape), 1)


def _sized(tensor: StoredTensor, value_bytes: int) -> StoredTensor:
    if tensor.end - tensor.start != value_bytes * math.prod(tensor.shape):
        raise ModelError(f"{tensor.file} is damaged: the size of {tensor.name} does not match its shape")
    return tensor
