"""Qwen3.8-Flash-Next: Qwen3.5-MoE with sparse attention, several residual streams and an embedding of n-grams."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from shardwright.model.architectures.qwen.qwen3_5 import RECURRENT, Qwen35Moe
from shardwright.model.blueprint import Blueprint, Layer
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.layers.attention import Attention
from shardwright.model.layers.base import Mixer
from shardwright.model.layers.gated_delta_net import GatedDeltaNet
from shardwright.model.layers.indexed_attention import IndexedAttention
from shardwright.model.layers.streams.gated import GatedResidual
from shardwright.model.layers.streams.ngram_embedding import NgramHash, WithNgramEmbedding
from shardwright.model.settings import FULL, HeadDim, Size, UnsupportedSettingError
from shardwright.records import Json

_PUBLISHED_GROUP_SIZE = 4
_TokenId = Annotated[int, Field(ge=0, lt=2**24)]
_Int64 = Annotated[int, Field(ge=0, lt=2**63)]


class Qwen4Exp(Qwen35Moe):
    """The settings of a Qwen3.8-Flash-Next model."""

    title = "Qwen3.8-Flash-Next"
    model_types = ("qwen4_exp_text",)
    classes = ("Qwen4ExpForCausalLM", "Qwen4ExpForConditionalGeneration")
    gguf_names = ("qwen4exp",)
    known_layer_types = (FULL, "indexed_attention", "qwen_sparse_attention", RECURRENT)  # three names for one kind
    # transformers makes these from other settings, but what a checkpoint holds takes their place.
    settings_in_tensors = {
        "layer_multipliers": ".ple_embedding.layer_multipliers",
        "ngram_heads_vocab_sizes": ".ple_embedding.ngram_heads_vocab_sizes",
        "ngram_heads_offsets": ".ple_embedding.ngram_heads_offsets",
    }

    norm_topk_prob: bool = True
    output_gate_type: Literal["silu", "sigmoid"] = "silu"
    hc_count: int = Field(4, ge=2, le=16)
    hc_lowrank: Size = 320
    indexer_n_heads: int = Field(gt=0, le=1024)
    indexer_kv_heads: Literal[1] = 1
    indexer_head_dim: HeadDim
    indexer_budget: Size
    indexer_compress_ratio: Size
    ple_layer_ids: list[int] = []  # they count from 1
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: int = Field(4, ge=2, le=16)
    ngram_size: int = Field(3, ge=2, le=16)
    heads_per_ngram: Size = 8
    eos_token_id: _TokenId | list[_TokenId] = []
    layer_multipliers: list[_Int64] = []
    ngram_heads_vocab_sizes: list[Annotated[int, Field(gt=0, lt=2**63)]] = []
    ngram_heads_offsets: list[_Int64] = []

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config = super().from_gguf(keys)
        by_layer = zip(keys.per_layer("attention.compress_ratios"), config["layer_types"], strict=True)
        # With a transformers that calls these layers indexed_attention, the converter writes 0 for every one.
        ratios = sorted({ratio for ratio, kind in by_layer if kind == FULL})
        ratios = [_PUBLISHED_GROUP_SIZE] if ratios == [0] else ratios
        if len(ratios) != 1:
            raise UnsupportedSettingError("attention.compress_ratios", ratios)
        return (
            config
            | cls._ngrams_from_gguf(keys)
            | {
                "output_gate_type": "sigmoid",  # which no key states
                "hc_count": keys.number("hyper_connection.count"),
                "hc_lowrank": keys.number("hyper_connection.low_rank"),
                "indexer_n_heads": keys.number("attention.indexer.head_count"),
                "indexer_head_dim": keys.number("attention.indexer.key_length"),
                "indexer_budget": keys.number("attention.indexer.top_k"),
                "indexer_compress_ratio": ratios[0],
            }
        )

    @staticmethod
    def _ngrams_from_gguf(keys: GgufKeys) -> Json:
        layers = keys.get("ple.layers")
        if not layers:
            return {}
        if not isinstance(layers, list) or not all(isinstance(index, int) for index in layers):
            raise ValueError("ple.layers must be a list of layers")
        keys.get("ple.image_token_id")  # only images need it
        size, heads = keys.number("ple.ngram_size"), keys.number("ple.heads_per_ngram")
        return {
            "ple_layer_ids": [index + 1 for index in layers],
            "ple_embed_dim": (size - 1) * heads * keys.number("embedding_length_per_layer_input"),
            "ple_conv_kernel_size": keys.number("ple.conv_kernel"),
            "ngram_size": size,
            "heads_per_ngram": heads,
            "eos_token_id": keys.number("ple.eos_token_id"),
            "layer_multipliers": keys.get("ple.layer_multipliers"),
            "ngram_heads_vocab_sizes": keys.get("ple.head_vocab_sizes"),
            "ngram_heads_offsets": keys.get("ple.head_offsets"),
        }

    def check(self) -> None:
        super().check()
        if self.indexer_budget % self.indexer_compress_ratio:
            raise ValueError("indexer_budget must be a multiple of indexer_compress_ratio")
        if len(set(self.ple_layer_ids)) > 1:
            raise UnsupportedSettingError("ple_layer_ids", self.ple_layer_ids)
        for number in self.ple_layer_ids:
            if not 0 < number <= self.num_hidden_layers or self.layer_type(number - 1) != RECURRENT:
                raise ValueError(f"ple_layer_ids must name a layer of the type {RECURRENT}, counting from 1")

    def blueprint(self) -> Blueprint:
        return replace(super().blueprint(), hyper_connection=GatedResidual(self.hc_count, self.hc_lowrank))

    def layer_type(self, index: int) -> str:
        return RECURRENT if super().layer_type(index) == RECURRENT else FULL

    def layer(self, index: int) -> Layer:
        return Layer(self.mixer(index), replace(self.moe_with_shared_expert(), renormalize=self.norm_topk_prob))

    def mixer(self, index: int) -> Mixer:
        mixer = super().mixer(index)
        if isinstance(mixer, Attention):
            group_size = self.indexer_compress_ratio
            picks = self.indexer_budget // group_size
            return IndexedAttention(mixer, self.indexer_n_heads, self.indexer_head_dim, group_size, picks)
        assert isinstance(mixer, GatedDeltaNet)
        mixer = replace(mixer, sigmoid_gate=self.output_gate_type == "sigmoid")
        return self._with_ngram_embedding(mixer) if index + 1 in self.ple_layer_ids else mixer

    def _with_ngram_embedding(self, mixer: GatedDeltaNet) -> WithNgramEmbedding:
        heads = (self.ngram_size - 1) * self.heads_per_ngram
        head_dim, rest = divmod(self.ple_embed_dim or self.hidden_size, heads)
        if rest:
            raise ValueError(f"ple_embed_dim must be a multiple of the {heads} heads of the n-grams")
        counts = {"layer_multipliers": self.ngram_size, "ngram_heads_vocab_sizes": heads, "ngram_heads_offsets": heads}
        for name, count in counts.items():
            if (found := len(getattr(self, name))) != count:
                raise ValueError(f"the n-grams need {count} values of {name}, but the checkpoint has {found}")
        eos_ids = self.eos_token_id if isinstance(self.eos_token_id, list) else [self.eos_token_id]
        if not eos_ids:
            raise ValueError("eos_token_id must be set, since n-grams end there")
        rows, offsets = tuple(self.ngram_heads_vocab_sizes), tuple(self.ngram_heads_offsets)
        ngram_hash = NgramHash(tuple(self.layer_multipliers), rows, offsets, eos_ids[0])
        channels = self.hc_count * self.hidden_size
        return WithNgramEmbedding(mixer, ngram_hash, head_dim, self.ple_conv_kernel_size, channels)
