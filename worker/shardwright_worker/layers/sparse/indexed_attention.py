"""The graph of Qwen's sparse attention: its indexer, and then attention over the tokens that this picks."""

from dataclasses import replace

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.indexed_attention import IndexedAttention
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.attention import AttentionModule
from shardwright_worker.layers.base import SPARSE_TENSORS, MixerModule, MixerState, StateSpec
from shardwright_worker.layers.builder import ModuleBuilder


class IndexedAttentionModule(MixerModule):
    """An attention layer with an indexer."""

    extra_tensors = SPARSE_TENSORS

    def __init__(self, layer: IndexedAttention) -> None:
        self._layer = layer
        self._attention = AttentionModule(layer.attention)

    def state_spec(self, capacity: ShardCapacity) -> StateSpec:
        return self._attention.state_spec(capacity).made_sparse(self._layer.sparsity)

    def build(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        assert state.sparse
        assert state.positions is not None
        graph, layer, sparse = builder.graph, self._layer, state.sparse
        rope, frequency_factors = layer.attention.rope, state.constants[0]
        projected = builder.project("index_qk", x)
        queries = builder.norm("index_query_norm", projected.heads(0, layer.index_heads, layer.index_dim))
        queries = graph.rope_ext(queries, state.positions, frequency_factors, rope)
        token_keys = graph.cont(projected.columns(layer.index_heads * layer.index_dim, layer.index_dim))
        keys = builder.norm("index_key_norm", sparse.pool(sparse.groups(0, token_keys), gates=None))
        keys = graph.rope_ext(keys, sparse.group_positions, frequency_factors, rope)
        picks = sparse.pick(keys, queries, weights=None)
        return self._attention.build(builder, replace(state, access=sparse.over_tokens(picks)), x)
