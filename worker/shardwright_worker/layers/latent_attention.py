"""The graph of multi-head latent attention."""

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.latent_attention import LatentAttention
from shardwright_worker.ggml import AttentionShape, Tensor
from shardwright_worker.layers.attention import hadamard_transform, query_scales, rotation_size, zero_or_nan
from shardwright_worker.layers.base import CacheAccess, CacheTensor, MixerModule, MixerState, StateSpec, hadamard_matrix
from shardwright_worker.layers.builder import ModuleBuilder, Projection


class LatentAttentionModule(MixerModule):
    """A layer of latent attention. To an attention back end it has one KV head, whose values begin its keys."""

    def __init__(self, attention: LatentAttention) -> None:
        self._attention = attention
        self._rotation_size = min(rotation_size(attention.latent_dim), rotation_size(attention.rope.dims))

    def state_spec(self, capacity: ShardCapacity) -> StateSpec:
        attention = self._attention
        cache_type = attention.cache_type(capacity.cache_precision)
        shape = AttentionShape(
            attention.heads,
            1,
            attention.head_dim,
            attention.scale,
            cache_type=cache_type,
            latent_dim=attention.latent_dim,
        )
        frequency_factors = attention.rope.frequency_factors_for(capacity.max_seq_len)
        constants = [frequency_factors] if frequency_factors else []
        if shape.is_quantized:
            constants.append(hadamard_matrix(self._rotation_size))
        return StateSpec(
            attention.kv_cache_sizes,
            cache_type,
            shape,
            constants=tuple(constants),
            cache_layout=(CacheTensor(attention.head_dim, rotation=self._rotation_size),),
            variant="" if frequency_factors == attention.rope.frequency_factors else "long RoPE",
        )

    def build(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        graph, attention, tokens = builder.graph, self._attention, builder.tokens
        shape = state.spec.attention
        assert shape
        projected = builder.project("query_latent", x)
        cells = self._cells(builder, state, projected)
        bottleneck = None
        if attention.query_rank:
            bottleneck = self._norm(builder, "query_norm", projected.columns(0, attention.query_rank))
        access = self._access(builder, state, x, bottleneck)
        queries = self._queries(builder, state, builder.project("query_up", bottleneck) if bottleneck else projected)
        nan_if_lost = None
        if shape.is_quantized:
            rows = [graph.reshape(cells, shape.kv_size, tokens), graph.reshape(queries, shape.query_size, tokens)]
            nan_if_lost = graph.build_forward_expand(zero_or_nan(graph, rows))
            cells = self._rotate(builder, state, cells, attention.head_dim, 1)
            queries = self._rotate(builder, state, queries, attention.head_dim, attention.heads)
        access.write(shape, state.kv_cache, graph.reshape(cells, shape.kv_size, tokens))
        attended = access.attend(shape, state.kv_cache, queries, None)
        if shape.is_quantized:  # the values were rotated with the keys, and the rotation is its own inverse
            attended = self._rotate(builder, state, attended, attention.latent_dim, attention.heads)
        values = graph.cont(builder.project_heads("value_up", attended))
        output = builder.project("out", graph.reshape(values, attention.heads * attention.value_dim, tokens)).whole()
        return graph.add(output, nan_if_lost) if nan_if_lost else output

    def _access(self, builder: ModuleBuilder, state: MixerState, x: Tensor, bottleneck: Tensor | None) -> CacheAccess:
        """Return the way to the KV cache, which decides what each token sees of it."""
        return state.access

    def _cells(self, builder: ModuleBuilder, state: MixerState, projected: Projection) -> Tensor:
        """Return each token's latent and then its rotated key, which is the order that CUDA's kernels assume."""
        attention = self._attention
        start = attention.query_rank or attention.heads * attention.query_dim
        latents = self._norm(builder, "latent_norm", projected.heads(start, 1, attention.latent_dim))
        if not attention.rope.dims:
            return latents
        keys = self._rope(builder, state, projected.heads(start + attention.latent_dim, 1, attention.rope.dims))
        return builder.graph.concat(latents, keys)

    def _queries(self, builder: ModuleBuilder, state: MixerState, projected: Projection) -> Tensor:
        """Return each head's query in the terms of a cell."""
        graph, attention = builder.graph, self._attention
        heads, stride = attention.heads, attention.query_dim
        absorbed = builder.project_heads("key_up", projected.heads(0, heads, attention.unrotated_dim, stride))
        if not attention.rope.dims:
            return graph.cont(absorbed)
        rotary = projected.heads(attention.unrotated_dim, heads, attention.rope.dims, stride)
        queries = graph.concat(absorbed, self._rope(builder, state, rotary))
        if attention.rope.query_growth:
            queries = graph.mul(queries, query_scales(builder, state, attention.rope))
        return queries

    def _norm(self, builder: ModuleBuilder, name: str, x: Tensor) -> Tensor:
        return builder.graph.mul(builder.graph.rms_norm(x, self._attention.norm_epsilon), builder.vector(name))

    def _rope(self, builder: ModuleBuilder, state: MixerState, heads: Tensor) -> Tensor:
        assert state.positions is not None
        frequency_factors = state.constants[0]
        return builder.graph.rope_ext(heads, state.positions, frequency_factors, self._attention.rope)

    def _rotate(self, builder: ModuleBuilder, state: MixerState, heads: Tensor, head_dim: int, count: int) -> Tensor:
        shape = (head_dim, count, builder.tokens)
        return hadamard_transform(builder.graph, state.constants[-1], self._rotation_size, heads, shape)
