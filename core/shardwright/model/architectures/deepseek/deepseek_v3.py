"""DeepSeek V3 and R1: latent attention, a few dense layers, and then experts in groups beside a shared expert."""

import math
from dataclasses import replace
from typing import ClassVar, Literal

from pydantic import Field, model_validator

from shardwright.model.blueprint import Layer
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.layers.latent_attention import LatentAttention
from shardwright.model.layers.mlp import Mlp
from shardwright.model.rope import Positive
from shardwright.model.settings import HeadDim, ModelSettings, Size, UnsupportedSettingError, WithExperts
from shardwright.records import Json

_LATENT_NORM_EPSILON = 1e-6  # transformers does not give these norms rms_norm_eps
_LOG_MULTIPLIER_UNIT = 0.1  # the converter stores mscale_all_dim times this


class DeepseekV3(ModelSettings, WithExperts):
    """The settings of a DeepSeek V3 or R1 model, and of those that are built like it."""

    title = "DeepSeek V3"
    model_types: ClassVar[tuple[str, ...]] = ("deepseek_v3",)
    classes: ClassVar[tuple[str, ...]] = ("DeepseekV3ForCausalLM",)
    gguf_names: ClassVar[tuple[str, ...]] = ("deepseek2",)
    supports_partial_rotary = True
    router: ClassVar[str] = "sigmoid"  # which comes with a selection bias

    max_position_embeddings: Size = 4096
    attention_bias: Literal[False] = False
    q_lora_rank: int = Field(1536, ge=0, le=2**24)
    kv_lora_rank: HeadDim = 512
    qk_nope_head_dim: HeadDim = 128
    qk_rope_head_dim: HeadDim = 64
    v_head_dim: HeadDim = 128
    rope_interleave: bool = True
    first_k_dense_replace: int = Field(3, ge=0)
    moe_intermediate_size: Size
    n_shared_experts: int = Field(1, ge=0, le=64)
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    n_group: Size = 8
    topk_group: Size = 4
    scoring_func: str | int | None = None
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1

    @model_validator(mode="before")
    @classmethod
    def _null_is_off(cls, raw: Json) -> Json:
        """Most settings have their default if they are null, but not these."""
        return raw | {key: 0 for key in ("q_lora_rank", "rope_interleave") if raw.get(key, 0) is None}

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config = keys.common() | keys.experts()
        rope_dims = keys.number("rope.dimension_count")
        multiplier = keys.get("rope.scaling.yarn_log_multiplier")
        mscale = multiplier / _LOG_MULTIPLIER_UNIT if isinstance(multiplier, float) else multiplier
        # mscale is not stored. It equals mscale_all_dim in every published model.
        config["rope_parameters"] |= {"partial_rotary_factor": 1, "mscale": mscale, "mscale_all_dim": mscale}
        # The converter names the router only if config.json does, but a selection bias gives it away.
        has_bias = keys.has(f"blk.{keys.layers - 1}.exp_probs_b.bias")
        return config | {
            "head_dim": None,
            "q_lora_rank": keys.number("attention.q_lora_rank", 0),
            "kv_lora_rank": keys.number("attention.kv_lora_rank"),
            "qk_nope_head_dim": keys.number("attention.key_length_mla") - rope_dims,
            "qk_rope_head_dim": rope_dims,
            "v_head_dim": keys.number("attention.value_length_mla"),
            "first_k_dense_replace": keys.number("leading_dense_block_count", 0),
            "n_shared_experts": keys.number("expert_shared_count", 0),
            "norm_topk_prob": keys.get("expert_weights_norm", False),  # it is written only if it is true
            "routed_scaling_factor": keys.get("expert_weights_scale") or 1,
            "n_group": keys.get("expert_group_count") or 1,
            "topk_group": keys.get("expert_group_used_count") or 1,
            "scoring_func": keys.scoring_func() or ("sigmoid" if has_bias else "softmax"),
        }

    def check(self) -> None:
        super().check()
        if self.scoring_func not in (None, self.router):
            raise UnsupportedSettingError("scoring_func", self.scoring_func)
        # RoPE always covers qk_rope_head_dim. Some configs say so as a share of the whole query.
        share = self.qk_rope_head_dim / (self.qk_nope_head_dim + self.qk_rope_head_dim)
        if not any(math.isclose(self.rope.partial_rotary_factor, known) for known in (1, share)):
            raise UnsupportedSettingError("partial_rotary_factor", self.rope.partial_rotary_factor)

    def is_dense(self, index: int) -> bool:
        return index < self.first_k_dense_replace

    def layer(self, index: int) -> Layer:
        if self.is_dense(index):
            return Layer(self._latent_attention(), Mlp(self.intermediate_size))
        shared_size = self.n_shared_experts * self.moe_intermediate_size
        moe = replace(
            self.moe(self.moe_intermediate_size),
            renormalize=self.norm_topk_prob,
            sigmoid_router=self.router == "sigmoid",
            selection_bias=self.router == "sigmoid",
            routed_scale=self.routed_scaling_factor,
            groups=self.n_group,
            groups_per_token=self.topk_group,
            shared_expert=Mlp(shared_size) if shared_size else None,
        )
        return Layer(self._latent_attention(), moe)

    def _latent_attention(self) -> LatentAttention:
        rope = self.rope.model_copy(update={"partial_rotary_factor": 1})
        # YaRN's mscale_all_dim is for the whole of each query and key, and not only for what RoPE rotates.
        factor = 1 if rope.rope_type == "default" else max(rope.factor or 1, 1)
        mscale = 1 + 0.1 * rope.mscale_all_dim * math.log(factor)
        return LatentAttention(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_dim=self.kv_lora_rank,
            unrotated_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            scale=mscale**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim),
            rope=rope.rope(self.qk_rope_head_dim, self.max_position_embeddings, self.rope_interleave),
            norm_epsilon=_LATENT_NORM_EPSILON,
        )
