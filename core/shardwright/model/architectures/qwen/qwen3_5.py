"""Qwen3.5: most layers are Gated DeltaNet, which is recurrent, and the others have gated attention."""

from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field

from shardwright.model.blueprint import Layer
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.layers.base import Mixer
from shardwright.model.layers.gated_delta_net import GatedDeltaNet
from shardwright.model.layers.mlp import Mlp
from shardwright.model.layers.moe import MixtureOfExperts
from shardwright.model.settings import FULL, HeadDim, ModelSettings, Size, UnsupportedSettingError, WithExperts
from shardwright.records import Json

RECURRENT = "linear_attention"


class Qwen35(ModelSettings):
    """The settings of a dense Qwen3.5 model."""

    title = "Qwen3.5"
    model_types = ("qwen3_5_text",)
    classes: ClassVar[tuple[str, ...]] = ("Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration")
    gguf_names = ("qwen35",)
    known_layer_types: ClassVar[tuple[str, ...]] = (FULL, RECURRENT)
    default_rope = {"rope_theta": 10000.0, "partial_rotary_factor": 0.25}
    supports_partial_rotary = True
    norms_around_zero = True
    value_heads_tiled_in_gguf: ClassVar[bool] = True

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
        period = keys.number("full_attention_interval", 4)
        value_heads = keys.number("ssm.time_step_rank", least=1)
        return keys.common() | {
            "layer_types": keys.layer_types("attention.recurrent_layers", period, RECURRENT),
            "linear_conv_kernel_dim": keys.number("ssm.conv_kernel"),
            "linear_key_head_dim": keys.number("ssm.state_size"),
            "linear_value_head_dim": keys.number("ssm.inner_size") // value_heads,
            "linear_num_key_heads": keys.number("ssm.group_count"),
            "linear_num_value_heads": value_heads,
        }

    def check(self) -> None:
        super().check()
        if self.linear_value_head_dim != self.linear_key_head_dim:
            raise UnsupportedSettingError("linear_value_head_dim", self.linear_value_head_dim)

    def default_layer_type(self, index: int) -> str:
        return RECURRENT if (index + 1) % self.full_attention_interval else FULL

    def mixer(self, index: int) -> Mixer:
        if self.layer_type(index) == FULL:
            return replace(self.attention(index), qk_norm=True, gated=True)
        return GatedDeltaNet(
            key_heads=self.linear_num_key_heads,
            value_heads=self.linear_num_value_heads,
            head_dim=self.linear_key_head_dim,
            conv_kernel_size=self.linear_conv_kernel_dim,
            tiled=self.is_gguf and self.value_heads_tiled_in_gguf,
        )

    def layer(self, index: int) -> Layer:
        return Layer(self.mixer(index), Mlp(self.intermediate_size))


class Qwen35Moe(Qwen35, WithExperts):
    """The settings of a Qwen3.5 model with a mixture of experts and one shared expert."""

    title = "Qwen3.5-MoE"
    model_types = ("qwen3_5_moe_text",)
    classes: ClassVar[tuple[str, ...]] = ("Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration")
    gguf_names = ("qwen35moe",)

    intermediate_size: Size = 1  # it has no plain MLP
    moe_intermediate_size: Size
    shared_expert_intermediate_size: Size

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        shared = {"shared_expert_intermediate_size": keys.number("expert_shared_feed_forward_length")}
        return super().from_gguf(keys) | keys.experts() | shared

    def layer(self, index: int) -> Layer:
        return Layer(self.mixer(index), self.moe_with_shared_expert())

    def moe_with_shared_expert(self) -> MixtureOfExperts:
        shared_expert = Mlp(self.shared_expert_intermediate_size)
        return replace(self.moe(self.moe_intermediate_size), shared_expert=shared_expert, shared_expert_gate=True)
