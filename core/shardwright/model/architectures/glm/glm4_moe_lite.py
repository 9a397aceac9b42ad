"""GLM-4.7-Flash, which has DeepSeek V3's layers. Its GGUF is one of that architecture."""

from typing import Literal

from pydantic import Field

from shardwright.model.architectures.deepseek.deepseek_v3 import DeepseekV3
from shardwright.model.rope import Positive
from shardwright.model.settings import HeadDim, Size


class Glm4MoeLite(DeepseekV3):
    """The settings of a GLM-4.7-Flash model."""

    title = "GLM-4.7-Flash"
    model_types = ("glm4_moe_lite",)
    classes = ("Glm4MoeLiteForCausalLM",)
    gguf_names = ()

    max_position_embeddings: Size = 202752
    rms_norm_eps: Positive = 1e-5
    q_lora_rank: int = Field(768, ge=0, le=2**24)
    qk_nope_head_dim: HeadDim = 192
    v_head_dim: HeadDim = 256
    first_k_dense_replace: int = Field(1, ge=0)
    mlp_layer_types: list[Literal["dense", "sparse"]] | None = None
    routed_scaling_factor: Positive = 1.8
    n_group: Size = 1
    topk_group: Size = 1

    def check(self) -> None:
        super().check()
        if self.mlp_layer_types and len(self.mlp_layer_types) != self.num_hidden_layers:
            raise ValueError("mlp_layer_types must have one entry for each layer")

    def is_dense(self, index: int) -> bool:
        return self.mlp_layer_types[index] == "dense" if self.mlp_layer_types else super().is_dense(index)
