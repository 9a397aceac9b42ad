"""The shapes of the models that are compared, as their publishers' config.json files give them."""

from dataclasses import dataclass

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
FULL_SIZE = ["qwen3-8b", "qwen3-30b-a3b"]
SMALL = ["small-dense", "small-moe"]
