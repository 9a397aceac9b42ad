"""Phi-3, Phi-3.5 and Phi-4: stored with fused matrices, and scaled by LongRoPE."""

from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.rope import Positive
from shardwright.model.settings import SLIDING, ModelSettings, Size
from shardwright.records import Json


class Phi3(ModelSettings):
    """The settings of a Phi-3, Phi-3.5 or Phi-4 model."""

    title = "Phi-3"
    model_types = ("phi3",)
    classes = ("Phi3ForCausalLM",)
    gguf_names = ("phi3",)
    default_rope = {"rope_theta": 10000.0, "original_max_position_embeddings": 4096}
    supports_partial_rotary = True

    max_position_embeddings: Size = 4096
    rms_norm_eps: Positive = 1e-5

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config: Json = keys.common() | {"sliding_window": keys.get("attention.sliding_window") or None}
        mscale = keys.get("rope.scaling.attn_factor")
        if long_factors := keys.floats("rope_factors_long.weight"):
            config["rope_parameters"] |= {
                "rope_type": "longrope",
                "long_factor": long_factors,
                "short_factor": keys.floats("rope_factors_short.weight"),
                "attention_factor": mscale,
            }
        return config

    @classmethod
    def gather_ropes(cls, given: Json) -> Json:
        rope = super().gather_ropes(given)["rope"]
        if isinstance(rope, dict) and rope.get("rope_type", rope.get("type")) in ("su", "yarn"):  # its earlier names
            rope["rope_type"] = "longrope"
        return {"rope": rope}

    def default_layer_type(self, index: int) -> str:
        return SLIDING
