"""Nemotron-H and Nemotron 3: each layer is one block, which is Mamba-2, attention without RoPE, an MLP or experts."""

import math
from dataclasses import replace
from typing import Any, Literal

from pydantic import AliasChoices, Field, model_validator

from shardwright.model.blueprint import Blueprint, Layer
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.layers.absent import NoFeedForward, NoMixer
from shardwright.model.layers.mamba2 import Mamba2
from shardwright.model.layers.mlp import Mlp
from shardwright.model.layers.moe import MixtureOfExperts
from shardwright.model.rope import NO_ROPE, Positive
from shardwright.model.settings import FULL, HeadDim, ModelSettings, Size, UnsupportedSettingError
from shardwright.records import Json

_MAMBA, _MLP, _MOE = "linear_attention", "mlp", "moe"
# The letters of hybrid_override_pattern, and the older words of layers_block_type.
_LAYER_TYPES = {"M": _MAMBA, "*": FULL, "-": _MLP, "E": _MOE, "mamba": _MAMBA, "attention": FULL}
_INFINITY = {"__float__": "Infinity"}  # as transformers 5 writes it
_LARGEST_F32 = 3.4e38  # JSON has no infinity, so other files have a number that no time step can reach
# Many converters wrote this context for any model without RoPE. The published models have the shorter ones, but for
# Nemotron 3.5, which has the sizes of Nemotron 3 Nano.
_PLACEHOLDER_CONTEXT, _CONTEXT_WITH_EXPERTS, _DENSE_CONTEXT = 2**20, 2**18, 2**17


class NemotronH(ModelSettings):
    """The settings of a Nemotron-H model, with or without experts."""

    title = "Nemotron-H"
    model_types = ("nemotron_h",)
    classes = ("NemotronHForCausalLM",)
    gguf_names = ("nemotron_h", "nemotron_h_moe")
    known_layer_types = (_MAMBA, FULL, _MLP, _MOE)

    layer_types: list[str]
    intermediate_size: Size = 21504
    num_key_value_heads: Size = 8
    head_dim: HeadDim = 128
    max_position_embeddings: Size = 4096
    default_seq_len: Size | None = None  # only for a GGUF
    rms_norm_eps: Positive = Field(1e-5, validation_alias="layer_norm_epsilon")
    sliding_window: None = None
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    use_bias: Literal[False] = False
    mlp_hidden_act: Literal["relu2"] = "relu2"
    mamba_hidden_act: Literal["silu"] = "silu"
    mamba_num_heads: Size = 128
    mamba_head_dim: HeadDim = 64
    ssm_state_size: HeadDim = 128
    n_groups: Size = Field(8, validation_alias=AliasChoices("mamba_n_groups", "n_groups"))
    conv_kernel: int = Field(4, ge=2, le=16, validation_alias=AliasChoices("mamba_d_conv", "conv_kernel"))
    use_conv_bias: bool = Field(True, validation_alias=AliasChoices("mamba_conv_bias", "use_conv_bias"))
    time_step_limit: tuple[Any, Any] = Field(
        (0.0, math.inf), validation_alias=AliasChoices("mamba_dt_limit", "time_step_limit")
    )
    n_routed_experts: int = Field(8, gt=0, le=4096)
    num_experts_per_tok: Size = 2
    moe_intermediate_size: Size = 7688
    moe_shared_expert_intermediate_size: Size = 7688
    moe_latent_size: Size | None = None
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1
    n_group: Literal[1] = 1
    topk_group: Literal[1] = 1

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        kv_heads, widths = keys.per_layer("attention.head_count_kv"), keys.per_layer("feed_forward_length")
        # The tensors tell what each layer is. Beside transformers 5, the converter takes every model for one with
        # experts, and states no width for an MLP.
        mlp_sizes = [keys.rows(f"blk.{index}.ffn_up.weight") for index in range(keys.layers)]
        layer_types = [
            _MLP if mlp_size else _MOE if keys.has(f"blk.{index}.ffn_gate_inp.weight") else FULL if heads else _MAMBA
            for index, (mlp_size, heads) in enumerate(zip(mlp_sizes, kv_heads, strict=True))
        ]
        if len(set(widths) - {0}) > 1:  # as in the pruned Puzzle models
            raise UnsupportedSettingError("feed_forward_length", widths)
        mamba_heads = keys.number("ssm.time_step_rank", least=1)
        keys.get("attention.layer_norm_epsilon")  # the same value under a second name
        config = keys.common()
        config |= {
            "layers_block_type": layer_types,
            "num_key_value_heads": max(kv_heads) or None,
            "intermediate_size": max(mlp_sizes) or None,
            "layer_norm_epsilon": config["rms_norm_eps"],
            "mamba_num_heads": mamba_heads,
            "mamba_head_dim": keys.number("ssm.inner_size") // mamba_heads,
            "ssm_state_size": keys.number("ssm.state_size"),
            "n_groups": keys.number("ssm.group_count"),
            "conv_kernel": keys.number("ssm.conv_kernel"),
            "use_conv_bias": any(keys.has(f"blk.{index}.ssm_conv1d.bias") for index in range(keys.layers)),
        }
        if keys.number("context_length") == _PLACEHOLDER_CONTEXT:
            config["default_seq_len"] = _CONTEXT_WITH_EXPERTS if _MOE in layer_types else _DENSE_CONTEXT
        return config | _experts_from_gguf(keys) if keys.get("expert_count") else config

    @classmethod
    def gather_ropes(cls, given: Json) -> Json:
        """Files state RoPE settings, which nothing uses."""
        return super().gather_ropes({})

    @model_validator(mode="before")
    @classmethod
    def _list_layers(cls, raw: Json) -> Json:
        listed = raw.get("layers_block_type") or raw.get("layer_types") or raw.get("hybrid_override_pattern")
        if not isinstance(listed, str | list):
            raise ValueError("layers_block_type or hybrid_override_pattern must give the kind of each layer")
        layer_types = [_LAYER_TYPES.get(str(name), name) for name in listed]
        return raw | {"layer_types": layer_types, "num_hidden_layers": len(layer_types)}

    def blueprint(self) -> Blueprint:
        return replace(super().blueprint(), default_seq_len=self.default_seq_len)

    def check(self) -> None:
        super().check()
        if self.layer_types[0] in (_MLP, _MOE):
            raise UnsupportedSettingError("the first layer's type", self.layer_types[0])
        shortest, longest = self.time_step_limit
        is_unbounded = longest == _INFINITY or (isinstance(longest, int | float) and longest > _LARGEST_F32)
        if shortest != 0 or not is_unbounded:  # ggml's scan has no clamp
            raise UnsupportedSettingError("time_step_limit", self.time_step_limit)

    def layer(self, index: int) -> Layer:
        layer_type = self.layer_type(index)
        if layer_type == _MAMBA:
            return Layer(self._mamba(), NoFeedForward())
        if layer_type == FULL:
            return Layer(replace(self.attention(index), rope=NO_ROPE), NoFeedForward())
        return Layer(NoMixer(), self._moe() if layer_type == _MOE else Mlp(self.intermediate_size, squared_relu=True))

    def _mamba(self) -> Mamba2:
        return Mamba2(
            heads=self.mamba_num_heads,
            head_dim=self.mamba_head_dim,
            groups=self.n_groups,
            state_size=self.ssm_state_size,
            conv_kernel_size=self.conv_kernel,
            conv_bias=self.use_conv_bias,
        )

    def _moe(self) -> MixtureOfExperts:
        return MixtureOfExperts(
            self.n_routed_experts,
            self.num_experts_per_tok,
            self.moe_intermediate_size,
            renormalize=self.norm_topk_prob,
            sigmoid_router=True,
            selection_bias=True,
            routed_scale=self.routed_scaling_factor,
            shared_expert=Mlp(self.moe_shared_expert_intermediate_size, squared_relu=True),
            squared_relu=True,
            latent_size=self.moe_latent_size,
        )


def _experts_from_gguf(keys: GgufKeys) -> Json:
    config = keys.experts()
    keys.get("expert_shared_count")  # whatever it says, there is one
    return config | {
        "n_routed_experts": config["num_local_experts"],
        "moe_shared_expert_intermediate_size": keys.number("expert_shared_feed_forward_length"),
        "moe_latent_size": keys.get("moe_latent_size") or None,
        "norm_topk_prob": keys.get("expert_weights_norm"),
        "routed_scaling_factor": keys.get("expert_weights_scale") or None,
        "n_group": keys.get("expert_group_count") or None,
        "topk_group": keys.get("expert_group_used_count") or None,
    }
