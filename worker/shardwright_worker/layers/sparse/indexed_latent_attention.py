"""The graph of latent attention over the tokens that an indexer picks."""

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.indexed_latent_attention import INDEX_NORM_EPSILON, IndexedLatentAttention
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import SPARSE_TENSORS, CacheAccess, MixerState, StateSpec
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.latent_attention import LatentAttentionModule


class IndexedLatentAttentionModule(LatentAttentionModule):
    """A layer of latent attention, whose KV cache shows each token only what its indexer has picked."""

    extra_tensors = SPARSE_TENSORS

    def __init__(self, attention: IndexedLatentAttention) -> None:
        super().__init__(attention)
        self._indexed = attention

    def state_spec(self, capacity: ShardCapacity) -> StateSpec:
        return super().state_spec(capacity).made_sparse(self._indexed.sparsity)

    def _access(self, builder: ModuleBuilder, state: MixerState, x: Tensor, bottleneck: Tensor | None) -> CacheAccess:
        graph, sparse = builder.graph, state.sparse
        assert sparse
        assert bottleneck
        size, heads, span = self._indexed.index_dim, self._indexed.index_heads, self._indexed.group_size
        projected = builder.project("index_key_gate_weights", x)
        keys = graph.norm(graph.cont(projected.columns(0, size)), INDEX_NORM_EPSILON)
        keys = graph.add(graph.mul(keys, builder.vector("index_key_norm")), builder.vector("index_key_bias"))
        groups = sparse.groups(0, graph.concat(keys, projected.columns(size, size)))
        keys, gates = (
            graph.view(groups, (size, span, sparse.group_count), (2 * size, 2 * size * span), start)
            for start in (0, size)
        )
        pooled = sparse.pool(keys, graph.add(gates, builder.vector("index_gate_bias")))
        queries = builder.project("index_query", bottleneck).heads(0, heads, size)
        return sparse.over_tokens(sparse.pick(pooled, queries, projected.columns(2 * size, heads)))
