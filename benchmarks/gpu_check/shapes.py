"""The shapes of the models that are compared, as their publishers' config.json files give them."""

from dataclasses import dataclass, replace

HEAD_DIM = 128


@dataclass(frozen=True)
class Shape:
    """The sizes of a model of the Qwen3 family."""

    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    intermediate_size: int  # of one expert, if it has experts
    experts: int = 0
    experts_used: int = 0
    tied_embeddings: bool = False
    vocabulary: int = 151_936
    draft_layers: int = 0  # of its draft model, if it has one
    layer_gain: float = 1.0  # scales what its layers add to a token's embedding

    @property
    def draft(self):
        return replace(self, layers=self.draft_layers, draft_layers=0) if self.draft_layers else None

    def kv_cache_bytes(self, tokens):
        """Return the size of so many tokens' keys and values, in F16."""
        return tokens * self.layers * self.kv_heads * HEAD_DIM * 2 * 2


SHAPES = {
    "qwen3-8b": Shape(layers=36, hidden_size=4096, heads=32, kv_heads=8, intermediate_size=12288),
    "qwen3-30b-a3b": Shape(
        layers=48, hidden_size=2048, heads=32, kv_heads=4, intermediate_size=768, experts=128, experts_used=8
    ),
    "qwen3-4b": Shape(layers=36, hidden_size=2560, heads=32, kv_heads=8, intermediate_size=9728, tied_embeddings=True),
    "small-dense": Shape(layers=4, hidden_size=256, heads=4, kv_heads=2, intermediate_size=512, vocabulary=8192),
    "small-moe": Shape(
        layers=4,
        hidden_size=256,
        heads=4,
        kv_heads=1,
        intermediate_size=256,
        experts=16,
        experts_used=4,
        vocabulary=8192,
    ),
}
SHAPES["qwen3-30b-a3b-slice"] = replace(SHAPES["qwen3-30b-a3b"], layers=12)
# A random draft predicts a random model only if both have the same embedding and LM head, and layers add little.
SHAPES["qwen3-8b-drafted"] = replace(SHAPES["qwen3-8b"], draft_layers=2, layer_gain=0.2)
SHAPES["small-drafted"] = replace(SHAPES["small-dense"], draft_layers=1, layer_gain=0.2)
FULL_SIZE = ["qwen3-8b", "qwen3-30b-a3b", "qwen3-8b-drafted"]
SMALL = ["small-dense", "small-moe", "small-drafted"]
