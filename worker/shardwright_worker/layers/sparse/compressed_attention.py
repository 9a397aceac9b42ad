"""The graph of DeepSeek V4's attention, over a window of tokens and compressed entries."""

from functools import partial, reduce

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.compressed_attention import CompressedAttention, Compressor, EntryIndexer
from shardwright_worker.ggml import AttentionShape, Tensor
from shardwright_worker.layers.base import SPARSE_TENSORS, MixerModule, MixerState, StateSpec
from shardwright_worker.layers.builder import ModuleBuilder


class CompressedAttentionModule(MixerModule):
    """A layer of compressed attention. `SparseAccess` keeps its window and its entries, and this makes them."""

    extra_tensors = SPARSE_TENSORS

    def __init__(self, attention: CompressedAttention) -> None:
        self._attention = attention

    def state_spec(self, capacity: ShardCapacity) -> StateSpec:
        attention = self._attention
        head_dim = attention.head_dim
        shape = AttentionShape(attention.heads, 1, head_dim, head_dim**-0.5, sinks=True, latent_dim=head_dim)
        return StateSpec(attention=shape, constants=(attention.rope.frequency_factors,)).made_sparse(attention.sparsity)

    def build(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        graph, attention, sparse = builder.graph, self._attention, state.sparse
        assert sparse
        projected = builder.project("query_key", x)
        bottleneck = builder.norm("query_norm", projected.columns(0, attention.query_rank))
        entries = picks = None
        if attention.compressor:
            entries = self._compress(builder, state, "attn_compressor", attention.compressor, 0, x)
        if attention.indexer:
            picks = graph.build_forward_expand(self._pick(builder, state, attention.indexer, x, bottleneck))
        keys = builder.norm("key_norm", projected.heads(attention.query_rank, 1, attention.head_dim))
        keys = self._rope(builder, state, keys, state.positions)
        queries = builder.project("query_up", bottleneck).heads(0, attention.heads, attention.head_dim)
        queries = self._rope(builder, state, builder.norm(None, queries), state.positions)
        attended = sparse.attend_entries(queries, keys, entries, picks, builder.vector("sinks"))
        return self._project_out(builder, self._rope(builder, state, attended, state.positions, undo=True))

    def _project_out(self, builder: ModuleBuilder, attended: Tensor) -> Tensor:
        graph, attention, groups = builder.graph, self._attention, self._attention.output_groups
        grouped = graph.reshape(attended, attention.query_size // groups, groups, builder.tokens)
        reduced = graph.cont(builder.project_heads("group_out", grouped))
        return builder.project("out", graph.reshape(reduced, groups * attention.output_rank, builder.tokens)).whole()

    def _pick(
        self, builder: ModuleBuilder, state: MixerState, indexer: EntryIndexer, x: Tensor, bottleneck: Tensor
    ) -> Tensor:
        """Return each token's entries. The scores' constant factors are left out, since they change no pick."""
        assert state.sparse
        keys = self._compress(builder, state, "indexer_compressor", indexer.keys, 1, x)
        queries = builder.project("index_queries", bottleneck).heads(0, indexer.heads, indexer.keys.size)
        queries = self._rope(builder, state, queries, state.positions)
        return state.sparse.pick(keys, queries, builder.project("index_weights", x).whole())

    def _compress(
        self, builder: ModuleBuilder, state: MixerState, name: str, compressor: Compressor, number: int, x: Tensor
    ) -> Tensor:
        """Return an entry for each group that the step may complete. `number` is its place in `Sparsity.pooled`."""
        graph, sparse = builder.graph, state.sparse
        assert sparse
        size, ratio, width = compressor.size, compressor.ratio, compressor.width
        halves = range(width // size)
        # The two matrices are apart if they differ in type.
        inputs = sparse.groups(number, reduce(graph.concat, (tensor for tensor, _ in builder.project(name, x).tensors)))

        def of_half(half: int, column: int) -> Tensor:
            """Where entries overlap, the first half of a row counts in the earlier group and the second in the own."""
            strides = 2 * width, 2 * width * ratio * len(halves)
            offset = half * ratio * 2 * width + column + half * size
            return graph.view(inputs, (size, ratio, sparse.group_count), strides, offset)

        def position_bias(half: int) -> Tensor:
            biases = builder.vector(f"{name}_position_bias")
            return graph.view(biases, (size, ratio, 1), (width, width * ratio), half * size)

        values = [of_half(half, 0) for half in halves]
        gates = [graph.add(of_half(half, width), position_bias(half)) for half in halves]
        join = partial(graph.concat, axis=1)
        pooled = sparse.pool(reduce(join, values), reduce(join, gates))
        return self._rope(builder, state, builder.norm(f"{name}_norm", pooled), sparse.group_positions)

    def _rope(
        self, builder: ModuleBuilder, state: MixerState, heads: Tensor, positions: Tensor | None, undo: bool = False
    ) -> Tensor:
        assert positions is not None
        return builder.graph.rope_tail(heads, positions, state.constants[0], self._attention.rope, undo)
