"""DeepSeek V4: four residual streams, attention over a window and compressed entries, and experts in every layer."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, model_validator

from shardwright.model.blueprint import Blueprint, Layer
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.layers.compressed_attention import CompressedAttention, Compressor, EntryIndexer
from shardwright.model.layers.mlp import Mlp
from shardwright.model.layers.streams.manifold import ManifoldHyperConnection
from shardwright.model.rope import Positive, RopeSettings
from shardwright.model.settings import (
    SLIDING,
    HeadDim,
    ModelSettings,
    Size,
    UnsupportedSettingError,
    WithExperts,
    merged,
)
from shardwright.records import Json

_SPARSE, _HEAVY = "compressed_sparse_attention", "heavily_compressed_attention"
_RATIOS = {SLIDING: 0, _SPARSE: 4, _HEAVY: 128}  # the tokens that make one entry
_GGUF_SETTINGS = {
    "attention.q_lora_rank": "q_lora_rank",
    "attention.sliding_window": "sliding_window",
    "attention.output_group_count": "o_groups",
    "attention.output_lora_rank": "o_lora_rank",
    "attention.indexer.head_count": "index_n_heads",
    "attention.indexer.key_length": "index_head_dim",
    "attention.indexer.top_k": "index_topk",
    "expert_shared_count": "n_shared_experts",
    "hash_layer_count": "num_hash_layers",
    "hyper_connection.count": "hc_mult",
    "hyper_connection.sinkhorn_iterations": "hc_sinkhorn_iters",
}


class DeepseekV4(ModelSettings, WithExperts):
    """The settings of a DeepSeek V4 model, as DeepSeek publishes them or as transformers saves them."""

    title = "DeepSeek V4"
    model_types = ("deepseek_v4",)
    classes = ("DeepseekV4ForCausalLM",)
    gguf_names = ("deepseek4",)
    known_layer_types = tuple(_RATIOS)
    supports_partial_rotary = True

    max_position_embeddings: Size = 1048576
    num_key_value_heads: Literal[1] = 1
    head_dim: HeadDim = 512
    attention_bias: Literal[False] = False
    sliding_window: Annotated[int, Field(gt=1, le=1024)] = 128
    q_lora_rank: Size = 1024
    o_groups: Size = 8
    o_lora_rank: Size = 1024
    compress_ratios: list[Literal[0, 4, 128]] | None = None  # it may go on, for multi-token prediction
    compress_rates: dict[str, int] = {}
    compress_rate_csa: Literal[4] = 4
    compress_rate_hca: Literal[128] = 128
    compress_rope: RopeSettings  # of the layers that compress
    index_n_heads: Size = 64
    index_head_dim: HeadDim = 128
    index_topk: Size = 512
    hc_mult: Literal[4] = 4
    hc_sinkhorn_iters: int = Field(20, gt=0, le=100)
    hc_eps: Positive = 1e-6
    mlp_layer_types: list[Literal["hash_moe", "moe"]] | None = None
    num_hash_layers: NonNegativeInt = 3
    mlp_bias: Literal[False] = False
    n_shared_experts: Literal[1] = 1
    scoring_func: Literal["sqrtsoftplus"] = "sqrtsoftplus"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    norm_topk_prob: Literal[True] = True
    routed_scaling_factor: Positive = 1.5
    swiglu_limit: Positive = 10

    @model_validator(mode="before")
    @classmethod
    def _experts_size(cls, raw: Json) -> Json:
        """The shared expert has the size of the others, and there is no other MLP."""
        return raw | {"intermediate_size": raw.get("moe_intermediate_size")}

    @classmethod
    def gather_ropes(cls, given: Json) -> Json:
        """Only the layers that compress scale their RoPE, and YaRN's own factor is not applied."""
        stated = given.get("rope_scaling") or given.get("rope_parameters") or {}
        if isinstance(stated, dict) and {"main", "compress"} <= stated.keys():
            return {"rope": stated["main"], "compress_rope": stated["compress"]}
        match given.get("qk_rope_head_dim"), given.get("head_dim", 512):
            case int(rotated), int(head_dim) if head_dim:
                share = rotated / head_dim
            case _:
                share = 1 / 8
        rotary = {"partial_rotary_factor": given.get("partial_rotary_factor", share)}
        compress_base = {"rope_theta": given.get("compress_rope_theta", 160000)}
        return {
            "rope": rotary | {"rope_theta": given.get("rope_theta", 10000)},
            "compress_rope": merged({"attention_factor": 1}, stated, rotary, compress_base),
        }

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config = keys.common() | keys.experts() | {name: keys.number(key) for key, name in _GGUF_SETTINGS.items()}
        keys.get("embedding_length_out")  # the size of all streams together
        return config | {
            "rope_theta": keys.get("rope.freq_base"),
            "qk_rope_head_dim": keys.number("rope.dimension_count"),
            "compress_rope_theta": keys.get("attention.compress_rope_freq_base"),
            "compress_ratios": keys.per_layer("attention.compress_ratios"),
            "hc_eps": keys.get("hyper_connection.epsilon"),
            "scoring_func": keys.scoring_func(),
            "norm_topk_prob": keys.get("expert_weights_norm"),
            "routed_scaling_factor": keys.get("expert_weights_scale"),
            "swiglu_limit": keys.swiglu_limit(),
        }

    def check(self) -> None:
        super().check()
        for name, values in (("compress_ratios", self.compress_ratios), ("mlp_layer_types", self.mlp_layer_types)):
            if values is not None and len(values) < self.num_hidden_layers:
                raise ValueError(f"{name} must have an entry for each layer")
        if not self.compress_rates.items() <= _RATIOS.items():
            raise UnsupportedSettingError("compress_rates", self.compress_rates)
        for rope in (self.rope, self.compress_rope):
            if rope.rope_type == "longrope" or rope.llama_4_scaling_beta:
                raise UnsupportedSettingError("rope_parameters", rope.model_dump(exclude_defaults=True))

    def blueprint(self) -> Blueprint:
        connection = ManifoldHyperConnection(self.hc_sinkhorn_iters, self.hc_eps, learned_collapse=True)
        return replace(super().blueprint(), hyper_connection=connection)

    def default_layer_type(self, index: int) -> str:
        if self.compress_ratios:
            return next(kind for kind, ratio in _RATIOS.items() if ratio == self.compress_ratios[index])
        return _SPARSE if index > 2 and index % 2 else _HEAVY

    def layer(self, index: int) -> Layer:
        is_hashed = self.mlp_layer_types[index] == "hash_moe" if self.mlp_layer_types else index < self.num_hash_layers
        moe = replace(
            self.moe(self.intermediate_size),
            sqrt_softplus_router=True,
            hashed_tokens=self.vocab_size if is_hashed else 0,
            selection_bias=not is_hashed,
            routed_scale=self.routed_scaling_factor,
            swiglu_limit=self.swiglu_limit,
            shared_expert=Mlp(self.intermediate_size, swiglu_limit=self.swiglu_limit),
        )
        return Layer(self._compressed_attention(self.layer_type(index)), moe)

    def _compressed_attention(self, kind: str) -> CompressedAttention:
        ratio = _RATIOS[kind]
        rope = self.compress_rope if ratio else self.rope
        index_keys = Compressor(self.index_head_dim, ratio, overlaps=True)
        return CompressedAttention(
            heads=self.num_attention_heads,
            head_dim=self.head_dim,
            query_rank=self.q_lora_rank,
            output_groups=self.o_groups,
            output_rank=self.o_lora_rank,
            recent_tokens=self.sliding_window,
            rope=rope.rope(self.head_dim, self.max_position_embeddings, interleaved=True),
            compressor=Compressor(self.head_dim, ratio, overlaps=kind == _SPARSE) if ratio else None,
            indexer=EntryIndexer(self.index_n_heads, self.index_topk, index_keys) if kind == _SPARSE else None,
        )
