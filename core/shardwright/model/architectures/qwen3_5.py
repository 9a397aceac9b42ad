"""Qwen3.5: most layers are recurrent, and the others have gated attention."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from shardwright.model.blueprint import Attention, DeltaNet, Layer, Mlp
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.settings import FULL, HeadDim, ModelSettings, Size, UnsupportedSettingError, WithExperts
from shardwright.records import Json

_RECURRENT = "linear_attention"


class Qwen35(ModelSettings):
    title = "Qwen3.5"
    model_types = ("qwen3_5_text",)
    classes = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    gguf_names = ("qwen35",)
    known_layer_types = (FULL, _RECURRENT)
    default_rope = {"rope_theta": 10000.0, "partial_rotary_factor": 0.25}
    turns_whole_heads = False
    norms_around_zero = True

    head_dim: HeadDim = 256
    full_attention_interval: Size = 4
    linear_conv_kernel_dim: int = Field(4, ge=2, le=16)
    linear_key_head_dim: HeadDim = 128
    linear_value_head_dim: HeadDim = 128
    linear_num_key_heads: Size = 16
    linear_num_value_heads: Size = 32
    attn_output_gate: Literal[True] = True

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        period, heads = keys.number("full_attention_interval", 4), keys.number("ssm.time_step_rank", least=1)
        return keys.common() | {
            "layer_types": keys.layer_types("attention.recurrent_layers", period, _RECURRENT),
            "linear_conv_kernel_dim": keys.number("ssm.conv_kernel"),
            "linear_key_head_dim": keys.number("ssm.state_size"),
            "linear_value_head_dim": keys.number("ssm.inner_size") // heads,
            "linear_num_key_heads": keys.number("ssm.group_count"),
            "linear_num_value_heads": heads,
        }

    def check(self) -> None:
        super().check()
        if self.linear_value_head_dim != self.linear_key_head_dim:
            raise UnsupportedSettingError("linear_value_head_dim", self.linear_value_head_dim)
        if self.linear_num_value_heads % self.linear_num_key_heads:
            raise ValueError("linear_num_value_heads must be a multiple of linear_num_key_heads")

    def usual_layer_type(self, index: int) -> str:
        return _RECURRENT if (index + 1) % self.full_attention_interval else FULL

    def mixer(self, index: int) -> Attention | DeltaNet:
        if self.layer_type(index) == FULL:
            return replace(self.attention(index), head_norms=True, gated=True)
        heads = self.linear_num_key_heads, self.linear_num_value_heads
        return DeltaNet(*heads, self.linear_key_head_dim, self.linear_conv_kernel_dim, tiled=self.is_gguf)

    def layer(self, index: int) -> Layer:
        return Layer(self.mixer(index), Mlp(self.intermediate_size))


class Qwen35Moe(Qwen35, WithExperts):
    title = "Qwen3.5-MoE"
    model_types = ("qwen3_5_moe_text",)
    classes = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    gguf_names = ("qwen35moe",)

    intermediate_size: Size = 1  # it has no plain MLP
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        shared = {"shared_expert_intermediate_size": keys.number("expert_shared_feed_forward_length")}
        return super().from_gguf(keys) | keys.experts() | shared

    def layer(self, index: int) -> Layer:
        experts = replace(self.experts(self.moe_intermediate_size), shared=self.shared_expert_intermediate_size)
        return Layer(self.mixer(index), experts=experts)
