"""Mistral: Llama with a sliding window. Most of its GGUFs call themselves llama, and have no window."""

from shardwright.model.settings import FULL, SLIDING, ModelSettings, Size


class Mistral(ModelSettings):
    """The settings of a Mistral or Ministral model."""

    title = "Mistral"
    model_types = ("mistral", "ministral")
    classes = ("MistralForCausalLM", "MinistralForCausalLM", "Mistral3ForConditionalGeneration")
    gguf_names = ("mistral3",)
    known_layer_types = (FULL, SLIDING)
    rope_interleaved_in_gguf = True

    num_key_value_heads: Size = 8
    max_position_embeddings: Size = 131072
    sliding_window: Size | None = 4096

    def default_layer_type(self, index: int) -> str:
        return SLIDING
