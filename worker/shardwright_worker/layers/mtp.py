"""The graph of a layer for multi-token prediction (MTP).

Its cell at a position is made from the model's final hidden state there and from the next token's embedding.
"""

from dataclasses import dataclass, replace

from shardwright.model.storage import F32
from shardwright_worker.ggml import AttentionShape, Graph, Tensor
from shardwright_worker.layers.base import CacheAccess, MixerState
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.decoder import build_layers
from shardwright_worker.layers.registry import mixer_module


def build_mtp(builder: ModuleBuilder, state: MixerState, hidden: Tensor, embeddings: Tensor) -> Tensor:
    """Add the whole layer, which is the last of the builder's model. `hidden` has been through a final norm."""
    index = len(builder.model.layers) - 1
    return build_layers({index: builder}, {index: state}, None, _combine(builder, hidden, embeddings), builder)


def build_mtp_cells(builder: ModuleBuilder, state: MixerState, hidden: Tensor, embeddings: Tensor) -> None:
    """Add only what fills its KV cache. That needs neither attention nor the feed-forward block."""
    x = builder.norm("mixer_norm", _combine(builder, hidden, embeddings))
    write_only = replace(state, access=_WriteOnlyAccess(builder.graph, builder.tokens, state.access))
    mixer_module(builder.model.layers[-1].mixer).build(builder, write_only, x)


def _combine(builder: ModuleBuilder, hidden: Tensor, embeddings: Tensor) -> Tensor:
    both = builder.graph.concat(builder.norm("embedding_norm", embeddings), builder.norm("hidden_norm", hidden))
    return builder.project("projection", both).whole()


@dataclass(frozen=True)
class _WriteOnlyAccess:
    graph: Graph
    tokens: int
    access: CacheAccess

    def write(self, shape: AttentionShape, kv_cache: list[Tensor], *rows: Tensor) -> None:
        self.access.write(shape, kv_cache, *rows)

    def attend(self, shape: AttentionShape, kv_cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor:
        """Return a placeholder. Nothing uses the mixer's output, so what follows from this never joins the graph."""
        return self.graph.input(F32, shape.value_dim, shape.heads, self.tokens)
