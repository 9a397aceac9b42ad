"""Gemma 3: norms around each block, and five sliding-window layers for each with full attention."""

from dataclasses import replace
from typing import Literal

from shardwright.model.blueprint import Activation, Blueprint
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.layers.attention import Attention
from shardwright.model.rope import Positive, RopeSettings
from shardwright.model.settings import FULL, SLIDING, HeadDim, ModelSettings, Size, merged
from shardwright.records import Json

_LAYERS_OF_27B = 62


class Gemma(ModelSettings):
    """The settings that Gemma 3 and Gemma 4 have in common."""

    known_layer_types = (FULL, SLIDING)
    default_rope = {"rope_theta": 1e6}

    num_attention_heads: Size = 8
    num_key_value_heads: Size = 4
    head_dim: HeadDim = 256
    max_position_embeddings: Size = 131072
    tie_word_embeddings: bool = True
    sliding_window_pattern: Size = 6
    sliding_rope: RopeSettings
    final_logit_softcapping: Positive | None = None
    hidden_act: Literal["silu", "gelu_pytorch_tanh"] = "silu"  # type: ignore[assignment]  # not read
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_bidirectional_attention: Literal[False, "vision"] = False
    attn_logit_softcapping: Literal[None] = None

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config = keys.common()
        return config | {
            "sliding_window": keys.get("attention.sliding_window") or None,
            "layer_types": keys.layer_types("attention.sliding_window_pattern", 6, SLIDING),
            "final_logit_softcapping": keys.get("final_logit_softcapping") or None,
            "rope_local_base_freq": keys.get("rope.freq_base_swa"),
            "rope_parameters": {FULL: config["rope_parameters"]},
        }

    @classmethod
    def gather_ropes(cls, given: Json) -> Json:
        by_type = given.get("rope_parameters", {})
        if not isinstance(by_type, dict) or by_type.keys() - {FULL, SLIDING}:
            raise ValueError(f"rope_parameters must have an entry for {FULL} and for {SLIDING}")
        full = merged(cls.default_rope, {"rope_theta": given.get("rope_theta")}, by_type.get(FULL) or {})
        sliding = merged({"rope_theta": given.get("rope_local_base_freq", 1e4)}, by_type.get(SLIDING) or {})
        return {"rope": merged(full, given.get("rope_scaling", {})), "sliding_rope": sliding}

    def blueprint(self) -> Blueprint:
        return replace(
            super().blueprint(),
            activation=Activation.GELU,
            embedding_scale=self.hidden_size**0.5,
            output_norms=True,
            logit_softcap=self.final_logit_softcapping,
        )

    def default_layer_type(self, index: int) -> str:
        return SLIDING if (index + 1) % self.sliding_window_pattern else FULL

    def rope_settings(self, index: int) -> RopeSettings:
        return self.sliding_rope if self.layer_type(index) == SLIDING else self.rope


class Gemma3(Gemma):
    """The settings of a Gemma 3 model."""

    title = "Gemma 3"
    model_types = ("gemma3_text",)
    classes = ("Gemma3ForCausalLM", "Gemma3ForConditionalGeneration")
    gguf_names = ("gemma3",)
    norms_around_zero = True

    vocab_size: Size = 262208
    sliding_window: Size | None = 4096
    query_pre_attn_scalar: Positive = 256

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config = super().from_gguf(keys)
        if not config["sliding_window"]:
            config["layer_types"] = [FULL] * keys.layers
        # A GGUF does not state the scale of queries. Of Google's models, only the largest has an unusual one.
        scalar = config["head_dim"]
        if keys.layers == _LAYERS_OF_27B:
            scalar = keys.number("embedding_length") / keys.number("attention.head_count", least=1)
        return config | {"query_pre_attn_scalar": scalar}

    def attention(self, index: int) -> Attention:
        return replace(super().attention(index), qk_norm=True, scale=self.query_pre_attn_scalar**-0.5)
