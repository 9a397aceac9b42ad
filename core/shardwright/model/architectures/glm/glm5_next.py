"""GLM-5.3-Flash: four residual streams, Kimi delta attention, and in every fourth layer sparse latent attention."""

import math
from dataclasses import replace
from typing import Literal

from pydantic import Field, model_validator

from shardwright.model.blueprint import Blueprint, Layer
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.layers.base import Mixer
from shardwright.model.layers.indexed_latent_attention import INDEX_NORM_EPSILON, IndexedLatentAttention
from shardwright.model.layers.kimi_delta import KimiDeltaAttention
from shardwright.model.layers.mlp import Mlp
from shardwright.model.layers.streams.manifold import ManifoldHyperConnection
from shardwright.model.rope import NO_ROPE, Positive
from shardwright.model.settings import FULL, HeadDim, ModelSettings, Size, UnsupportedSettingError, WithExperts
from shardwright.records import Json

_RECURRENT = "linear_attention"
_DENSE_LAYERS = 3  # of a config that has no mlp_layer_types
_RECURRENT_SETTINGS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
}
_GGUF_SETTINGS = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.kv_lora_rank": "kv_lora_rank",
    "attention.key_length_mla": "qk_nope_head_dim",
    "attention.value_length_mla": "v_head_dim",
    "attention.head_count": "linear_num_heads",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "attention.indexer.kpool": "index_kpool",
    "kda.head_dim": "linear_head_dim",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
    "expert_shared_count": "n_shared_experts",
}


class Glm5Next(ModelSettings, WithExperts):
    """The settings of a GLM-5.3-Flash model."""

    title = "GLM-5.3-Flash"
    model_types = ("glm5_next", "glm5_next_text")
    classes = ("Glm5NextForConditionalGeneration",)
    gguf_names = ("glm5-next", "glm5next")  # the second is from before llama.cpp had it
    known_layer_types = (_RECURRENT, FULL, "indexed_attention", "deepseek_sparse_attention")

    max_position_embeddings: Size = 1048576
    rms_norm_eps: Positive = 1e-5
    attention_bias: Literal[False] = False
    q_lora_rank: Size = 1536
    kv_lora_rank: HeadDim = 512
    qk_nope_head_dim: HeadDim = 256
    qk_rope_head_dim: Literal[0] = 0
    v_head_dim: HeadDim = 256
    index_n_heads: int = Field(32, gt=0, le=1024)
    index_head_dim: HeadDim = 128
    index_topk: Size = 2048
    index_kpool: int = Field(16, gt=0, le=64)
    index_kpool_compress: Literal[True] = True
    index_kpool_always_select_tail: Literal[True] = True
    # With any other values, some layers would take over an earlier layer's picks.
    indexer_types: list[Literal["full"]] | None = None
    index_topk_pattern: None = None
    index_topk_freq: Literal[1] = 1
    linear_num_heads: Size = 64
    linear_head_dim: HeadDim = 128
    linear_conv_kernel_dim: int = Field(4, ge=2, le=16)
    linear_lower_bound: float = Field(-5, ge=-1e3, lt=0)
    safe_gate: Literal[True] = True  # without it, and without a bound, the decay is that of Gated DeltaNet
    mhc: Literal[True] = True
    hc_mult: Literal[4] = 4
    hc_eps: Positive = 1e-6
    hc_sinkhorn_iters: int = Field(20, gt=0, le=1000)
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    moe_intermediate_size: Size
    n_shared_experts: int = Field(1, ge=0, le=64)
    norm_topk_prob: bool = True
    routed_scaling_factor: Positive = 2.5
    scoring_func: Literal["sigmoid"] = "sigmoid"
    n_group: Size = 1
    topk_group: Size = 1
    swiglu_limit: Positive = 10

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, raw: Json) -> Json:
        """`linear_attn_config` overrides the settings beside it. And `head_dim` is that of RoPE, which is 0."""
        nested = raw.get("linear_attn_config")
        if nested is not None and not isinstance(nested, dict):
            raise ValueError("linear_attn_config must be an object")
        flat = raw | {name: nested[key] for key, name in _RECURRENT_SETTINGS.items() if nested and key in nested}
        is_unbounded = flat.get("linear_lower_bound", 0) is None and not (nested and nested.get("safe_gate", True))
        flat = {key: value for key, value in flat.items() if value is not None and key != "head_dim"}
        return flat | {"safe_gate": not is_unbounded}

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config = keys.common() | keys.experts() | {name: keys.number(key) for key, name in _GGUF_SETTINGS.items()}
        keys.get("expert_shared_feed_forward_length")  # which the tensors' shapes must agree with
        epsilon = keys.get("attention.layer_norm_epsilon", INDEX_NORM_EPSILON)
        if not (isinstance(epsilon, float) and math.isclose(epsilon, INDEX_NORM_EPSILON, rel_tol=1e-3)):
            raise UnsupportedSettingError("attention.layer_norm_epsilon", epsilon)
        dense = keys.number("leading_dense_block_count", 0)
        own_indexers = keys.per_layer("attention.indexer.types") if keys.get("attention.indexer.types") else []
        return config | {
            "num_key_value_heads": None,
            "rope_parameters": None,
            "layer_types": [FULL if heads else _RECURRENT for heads in keys.per_layer("attention.head_count_kv")],
            "mlp_layer_types": ["dense" if index < dense else "sparse" for index in range(keys.layers)],
            "qk_rope_head_dim": keys.number("rope.dimension_count", 0),
            "index_kpool_always_select_tail": keys.get("attention.indexer.kpool_select_tail"),
            "indexer_types": ["full" if is_own else "shared" for is_own in own_indexers],
            "linear_lower_bound": keys.get("kda.gate_lower_bound"),
            "hc_eps": keys.get("hyper_connection.epsilon"),
            "norm_topk_prob": keys.get("expert_weights_norm"),
            "routed_scaling_factor": keys.get("expert_weights_scale"),
            "scoring_func": keys.scoring_func(),
            "n_group": keys.get("expert_group_count") or 1,
            "topk_group": keys.get("expert_group_used_count") or 1,
            "swiglu_limit": keys.swiglu_limit(),
        }

    def check(self) -> None:
        super().check()
        if self.mlp_layer_types and len(self.mlp_layer_types) != self.num_hidden_layers:
            raise ValueError("mlp_layer_types must have one entry for each layer")

    def blueprint(self) -> Blueprint:
        connection = ManifoldHyperConnection(self.hc_sinkhorn_iters, self.hc_eps, learned_collapse=False)
        return replace(super().blueprint(), hyper_connection=connection)

    def default_layer_type(self, index: int) -> str:
        return FULL if index % 4 == 3 else _RECURRENT

    def layer(self, index: int) -> Layer:
        if self.mlp_layer_types[index] == "dense" if self.mlp_layer_types else index < _DENSE_LAYERS:
            return Layer(self._mixer(index), Mlp(self.intermediate_size, swiglu_limit=self.swiglu_limit))
        shared_size = self.n_shared_experts * self.moe_intermediate_size
        moe = replace(
            self.moe(self.moe_intermediate_size),
            renormalize=self.norm_topk_prob,
            sigmoid_router=True,
            selection_bias=True,
            routed_scale=self.routed_scaling_factor,
            groups=self.n_group,
            groups_per_token=self.topk_group,
            swiglu_limit=self.swiglu_limit,
            shared_expert=Mlp(shared_size, swiglu_limit=self.swiglu_limit) if shared_size else None,
        )
        return Layer(self._mixer(index), moe)

    def _mixer(self, index: int) -> Mixer:
        if self.layer_type(index) == _RECURRENT:
            return KimiDeltaAttention(
                key_heads=self.linear_num_heads,
                value_heads=self.linear_num_heads,
                head_dim=self.linear_head_dim,
                conv_kernel_size=self.linear_conv_kernel_dim,
                tiled=False,
                sigmoid_gate=True,
                lowest_log_decay=self.linear_lower_bound,
            )
        return IndexedLatentAttention(
            heads=self.num_attention_heads,
            query_rank=self.q_lora_rank,
            latent_dim=self.kv_lora_rank,
            unrotated_dim=self.qk_nope_head_dim,
            value_dim=self.v_head_dim,
            scale=self.qk_nope_head_dim**-0.5,
            rope=NO_ROPE,
            norm_epsilon=self.rms_norm_eps,
            index_heads=self.index_n_heads,
            index_dim=self.index_head_dim,
            group_size=self.index_kpool,
            budget=self.index_topk,
        )
