"""A model's own layer for multi-token prediction (MTP), which gives draft tokens for speculative decoding.

It is a decoder layer with a KV cache of its own. From a token's final hidden state and the embedding of the next token,
it predicts the token after that. It shares the model's embeddings and LM head, so a file's copies of them are not read.
"""

from dataclasses import dataclass, replace

from shardwright.errors import ModelError
from shardwright.model import weight_layout
from shardwright.model.blueprint import Blueprint
from shardwright.model.formats.catalog import TensorCatalog
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.settings import ModelSettings
from shardwright.model.storage import ModuleWeights

# Other architectures have tensors of the same names, but combine them in other ways.
_MODEL_TYPES = {"qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "glm4_moe", "glm4_moe_lite", "deepseek_v3"}


@dataclass(frozen=True)
class MtpLayer:
    """The first MTP layer of a checkpoint. Running it again on its own output gives further draft tokens."""

    model: Blueprint  # the model, with this as one more layer
    weights: ModuleWeights

    @property
    def index(self) -> int:
        return len(self.model.layers) - 1


def find_mtp_layer(settings: ModelSettings, model: Blueprint, catalog: TensorCatalog) -> MtpLayer | None:
    """Return the checkpoint's MTP layer. The model's output does not depend on it, so one that is unfit is left out."""
    attending = [index for index, layer in enumerate(model.layers) if layer.mixer.kv_cache_sizes]
    if model.pooling or not attending or _MODEL_TYPES.isdisjoint(settings.model_types):
        return None
    index, hidden_size = len(model.layers), model.hidden_size
    extended = replace(model, layers=(*model.layers, model.layers[attending[-1]]))
    catalog.add_mtp_layer(attending[-1])
    picker = WeightPicker(catalog, f"blk.{index}.nextn.")
    try:
        picker.matrices("projection", 2 * hidden_size, {"eh_proj": hidden_size})
        picker.vector("embedding_norm", "enorm.weight", hidden_size)
        picker.vector("hidden_norm", "hnorm.weight", hidden_size)
        picker.vector("norm", "shared_head_norm.weight", hidden_size)
        return MtpLayer(extended, picker.weights | weight_layout.layer(extended, catalog, index))
    except ModelError:
        return None
