"""gpt-oss: experts with a clamped activation, attention sinks, and a sliding window on every other layer."""

from dataclasses import replace

from shardwright.model.blueprint import Layer
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.rope import Positive
from shardwright.model.settings import FULL, SLIDING, HeadDim, ModelSettings, Size, WithExperts
from shardwright.records import Json

_YARN = {"rope_type": "yarn", "factor": 32, "truncate": False, "original_max_position_embeddings": 4096}


class GptOss(ModelSettings, WithExperts):
    """The settings of a gpt-oss model."""

    title = "gpt-oss"
    model_types = ("gpt_oss",)
    classes = ("GptOssForCausalLM",)
    gguf_names = ("gpt-oss",)
    known_layer_types = (FULL, SLIDING)
    default_rope = {"rope_theta": 150000.0}
    experts_transposed = True

    head_dim: HeadDim = 64
    max_position_embeddings: Size = 131072
    rms_norm_eps: Positive = 1e-5
    attention_bias: bool = True
    sliding_window: Size | None = 128
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7.0

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config = keys.common() | keys.experts()
        return config | {
            "intermediate_size": config["moe_intermediate_size"],
            "sliding_window": keys.number("attention.sliding_window"),
            "layer_types": keys.layer_types("attention.sliding_window_pattern", 2, SLIDING),
            "rope_parameters": {"truncate": False} | config["rope_parameters"],  # older files do not say
        }

    @classmethod
    def gather_ropes(cls, given: Json) -> Json:
        return super().gather_ropes({"rope_parameters": _YARN} | given)

    def default_layer_type(self, index: int) -> str:
        return FULL if index % 2 else SLIDING

    def layer(self, index: int) -> Layer:
        moe = replace(
            self.moe(self.intermediate_size),
            bias=True,
            swiglu_clamp=(self.swiglu_alpha, self.swiglu_limit),
            interleaved=not self.is_gguf,
        )
        return Layer(replace(self.attention(index), sinks=True), moe)
