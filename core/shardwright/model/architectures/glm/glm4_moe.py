"""GLM-4.5 to GLM-4.7: a few dense layers, and then experts behind a sigmoid router, beside a shared expert."""

from dataclasses import replace
from typing import Literal

from pydantic import Field

from shardwright.model.blueprint import Layer
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.layers.mlp import Mlp
from shardwright.model.rope import Positive
from shardwright.model.settings import ModelSettings, Size, WithExperts
from shardwright.records import Json


class Glm4Moe(ModelSettings, WithExperts):
    """The settings of a GLM-4.5, GLM-4.6 or GLM-4.7 model."""

    title = "GLM-4.5"
    model_types = ("glm4_moe",)
    classes = ("Glm4MoeForCausalLM",)
    gguf_names = ("glm4moe",)
    default_rope = {"rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    supports_partial_rotary = True

    num_key_value_heads: Size = 8
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    use_qk_norm: bool = False
    first_k_dense_replace: int = Field(1, ge=0)
    moe_intermediate_size: Size
    n_shared_experts: int = Field(1, ge=0, le=64)
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 1
    scoring_func: Literal["sigmoid"] = "sigmoid"
    n_group: Literal[1] = 1  # with more, a token's experts must come from the best few groups
    topk_group: Literal[1] = 1

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config = keys.common() | keys.experts()
        return config | {
            "attention_bias": keys.has("blk.0.attn_q.bias") or keys.has("blk.0.attn_qkv.bias"),
            "use_qk_norm": keys.has("blk.0.attn_q_norm.weight"),
            "first_k_dense_replace": keys.number("leading_dense_block_count", 0),
            "n_shared_experts": keys.number("expert_shared_count", 0),
            "norm_topk_prob": keys.get("expert_weights_norm"),
            "routed_scaling_factor": keys.get("expert_weights_scale") or None,
            "scoring_func": keys.scoring_func(),
            "n_group": keys.get("expert_group_count") or None,
            "topk_group": keys.get("expert_group_used_count") or None,
        }

    def layer(self, index: int) -> Layer:
        attention = replace(self.attention(index), qk_norm=self.use_qk_norm, out_bias=False)
        if index < self.first_k_dense_replace:
            return Layer(attention, Mlp(self.intermediate_size))
        shared_size = self.n_shared_experts * self.moe_intermediate_size
        moe = replace(
            self.moe(self.moe_intermediate_size),
            renormalize=self.norm_topk_prob,
            sigmoid_router=True,
            selection_bias=True,
            routed_scale=self.routed_scaling_factor,
            shared_expert=Mlp(shared_size) if shared_size else None,
        )
        return Layer(attention, moe)
