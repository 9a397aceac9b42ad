"""Mistral Small 4: DeepSeek V3's layers with a softmax router, and queries that grow along the context."""

from pydantic import Field

from shardwright.model.architectures.deepseek.deepseek_v3 import DeepseekV3
from shardwright.model.formats.gguf_keys import GgufKeys
from shardwright.model.rope import Positive
from shardwright.model.settings import HeadDim, Size
from shardwright.records import Json

_DEFAULT_ROPE = {
    "rope_type": "yarn",
    "factor": 128,
    "original_max_position_embeddings": 8192,
    "mscale": 1,
    "mscale_all_dim": 1,
    "llama_4_scaling_beta": 0.1,
}


class Mistral4(DeepseekV3):
    """The settings of a Mistral Small 4 model."""

    title = "Mistral Small 4"
    model_types = ("mistral4",)
    classes = ("Mistral4ForCausalLM", "Mistral3ForConditionalGeneration")
    gguf_names = ("mistral4",)
    supports_query_growth = True
    router = "softmax"

    max_position_embeddings: Size = 1048576
    q_lora_rank: int = Field(1024, ge=0, le=2**24)
    kv_lora_rank: HeadDim = 256
    qk_nope_head_dim: HeadDim = 64
    first_k_dense_replace: int = Field(0, ge=0)
    routed_scaling_factor: Positive = 1
    n_group: Size = 1
    topk_group: Size = 1

    @classmethod
    def from_gguf(cls, keys: GgufKeys) -> Json:
        config = super().from_gguf(keys)
        config["rope_parameters"]["llama_4_scaling_beta"] = keys.get("attention.temperature_scale")
        return config

    @classmethod
    def gather_ropes(cls, given: Json) -> Json:
        return super().gather_ropes({"rope_parameters": _DEFAULT_ROPE} | given)

    def check(self) -> None:
        super().check()
        if self.rope.llama_4_scaling_beta and not self.rope.original_max_position_embeddings:
            raise ValueError("llama_4_scaling_beta needs original_max_position_embeddings")
