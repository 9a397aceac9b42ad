"""Gemma 4: wider heads on full layers, and by size shared caches, an embedding for each layer, or experts."""

from dataclasses import replace

from pydantic import Field, TypeAdapter

from shardwright.model.architectures.gemma3 import Gemma
from shardwright.model.blueprint import Blueprint, Experts, Layer, Mlp
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.settings import FULL, SLIDING, HeadDim, Size, UnsupportedSettingError
from shardwright.records import Json

_HEAD_SIZES = TypeAdapter(tuple[Size, HeadDim])
_USUAL_ROPES = {FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25}}


class Gemma4(Gemma):
    title = "Gemma 4"
    model_types = ("gemma4_text",)
    classes = ("Gemma4ForCausalLM", "Gemma4ForConditionalGeneration")
    gguf_names = ("gemma4",)
    turns_whole_heads = False

    vocab_size: Size = 262144
    sliding_window: Size = 512
    global_head_dim: HeadDim = 512
    num_global_key_value_heads: Size | None = None
    attention_k_eq_v: bool = False
    num_kv_shared_layers: int = Field(0, ge=0)
    use_double_wide_mlp: bool = False
    hidden_size_per_layer_input: int = Field(256, ge=0, le=4096)
    enable_moe_block: bool = False
    num_experts: int = Field(1, gt=0, le=4096)
    top_k_experts: Size = 1
    moe_intermediate_size: Size = 1

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config, widths = super().from_gguf(keys), keys.per_layer("feed_forward_length")
        dims = {FULL: config["head_dim"], SLIDING: keys.number("attention.key_length_swa")}
        if (turning := keys.number("rope.dimension_count_swa", dims[SLIDING])) != dims[SLIDING]:
            raise UnsupportedSettingError("rope.dimension_count_swa", turning)
        kinds, key_heads = config["layer_types"], keys.per_layer("attention.head_count_kv")
        full = f"blk.{kinds.index(FULL)}"
        return config | {
            "intermediate_size": widths[0],
            "use_double_wide_mlp": widths[-1] != widths[0],
            "num_key_value_heads": key_heads[0],
            "per_layer_config": {
                index: {"head_dim": dims[kind], "num_key_value_heads": key_heads[index]}
                for index, kind in enumerate(kinds)
            },
            "attention_k_eq_v": keys.has(f"{full}.attn_k.weight") and not keys.has(f"{full}.attn_v.weight"),
            "num_kv_shared_layers": keys.number("attention.shared_kv_layers", 0),
            "hidden_size_per_layer_input": keys.number("embedding_length_per_layer_input", 0),
            "enable_moe_block": keys.has("blk.0.ffn_gate_inp.weight"),
            "num_experts": keys.get("expert_count") or None,
            "top_k_experts": keys.get("expert_used_count") or None,
            "moe_intermediate_size": keys.get("expert_feed_forward_length") or None,
        }

    @classmethod
    def gather_ropes(cls, given: Json) -> Json:
        return super().gather_ropes({"rope_parameters": _USUAL_ROPES} | given)

    def blueprint(self) -> Blueprint:
        return replace(super().blueprint(), output_scales=True, layer_inputs=self.hidden_size_per_layer_input)

    def varying_settings(self) -> set[str]:
        return {"head_dim", "num_key_value_heads"}

    def layer_type(self, index: int) -> str:
        return FULL if index == self.num_hidden_layers - 1 else super().layer_type(index)

    def head_sizes(self, index: int) -> tuple[int, int]:
        key_heads, head_dim = super().head_sizes(index)
        if "per_layer_config" in self.model_fields_set:
            own = self.per_layer_config.get(index, {})
            return _HEAD_SIZES.validate_python(
                (own.get("num_key_value_heads", key_heads), own.get("head_dim", head_dim))
            )
        if self.layer_type(index) == SLIDING:
            return key_heads, head_dim
        return (self.attention_k_eq_v and self.num_global_key_value_heads) or key_heads, self.global_head_dim

    def layer(self, index: int) -> Layer:
        reads = self._source(index)
        attention = replace(
            self.attention(index),
            scale=1.0,
            head_norms=True,
            value_norm=True,
            keys_are_values=self.attention_k_eq_v and self.layer_type(index) == FULL,
            reads=reads,
        )
        mlp = Mlp(self.intermediate_size * (2 if self.use_double_wide_mlp and reads is not None else 1))
        experts = Experts(self.num_experts, self.top_k_experts, self.moe_intermediate_size)
        return Layer(attention, mlp, experts if self.enable_moe_block else None)

    def _source(self, index: int) -> int | None:
        """The last layer of the same kind that has a cache, if this one has none."""
        owners = self.num_hidden_layers - self.num_kv_shared_layers
        if index < owners:
            return None
        alike = [other for other in range(owners) if self.layer_type(other) == self.layer_type(index)]
        if not alike or self.head_sizes(alike[-1]) != self.head_sizes(index):
            raise ValueError("num_kv_shared_layers leaves a layer with no cache of its own kind to share")
        return alike[-1]
