"""The graph of grouped-query attention over a KV cache."""

from shardwright.model.layers.attention import Attention
from shardwright_worker.ggml import AttentionShape, Tensor
from shardwright_worker.layers.base import MixerModule, MixerState, StateSpec
from shardwright_worker.layers.builder import ModuleBuilder, Projection


class AttentionModule(MixerModule):
    """An attention layer. The attention back end does the attending itself, and this does all around it."""

    attention_shape: AttentionShape

    def __init__(self, attention: Attention) -> None:
        self._attention = attention
        self.attention_shape = AttentionShape(
            attention.heads, attention.kv_heads, attention.head_dim, attention.scale, attention.window, attention.sinks
        )

    def state_spec(self, max_seq_len: int) -> StateSpec:
        frequency_factors = self._attention.rope.frequency_factors_for(max_seq_len)
        return StateSpec(kv_cache=self._attention.kv_cache_sizes, constants=(frequency_factors,))

    def build(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        graph, attention = builder.graph, self._attention
        qkv = builder.project("qkv", x)
        # GPUs fuse a norm, RoPE and the write to the KV cache if their nodes follow each other, joined by a view.
        for tensor, _ in qkv.tensors:
            graph.build_forward_expand(tensor)
        queries = qkv.heads(0, attention.heads, attention.head_dim, attention.query_stride)
        queries = graph.build_forward_expand(self._norm_and_rope(builder, state, queries, "query_norm"))
        if attention.has_own_kv:
            self._write_kv_cache(builder, state, qkv)
        sinks = builder.vector("sinks") if attention.sinks else None
        attended = state.access.attend(self.attention_shape, state.kv_cache, queries, sinks)
        if attention.gated:
            gates = qkv.heads(attention.head_dim, attention.heads, attention.head_dim, attention.query_stride)
            attended = graph.mul(attended, graph.sigmoid(graph.cont(gates)))
        return builder.project("out", graph.reshape(attended, attention.query_size, builder.tokens)).whole()

    def _write_kv_cache(self, builder: ModuleBuilder, state: MixerState, qkv: Projection) -> None:
        graph, attention = builder.graph, self._attention
        kv_size, tokens = attention.kv_size, builder.tokens
        keys_start = attention.heads * attention.query_stride
        values_start = keys_start if attention.keys_are_values else keys_start + kv_size
        keys = qkv.heads(keys_start, attention.kv_heads, attention.head_dim)
        keys = self._norm_and_rope(builder, state, keys, "key_norm")
        keys = graph.view(keys, (kv_size, tokens, 1), (kv_size, kv_size * tokens))
        if attention.value_norm:
            values = builder.norm(None, qkv.heads(values_start, attention.kv_heads, attention.head_dim))
            values = graph.reshape(values, kv_size, tokens)
        else:
            values = qkv.columns(values_start, kv_size)
        state.access.write(self.attention_shape, state.kv_cache, keys, values)

    def _norm_and_rope(self, builder: ModuleBuilder, state: MixerState, heads: Tensor, norm: str) -> Tensor:
        assert state.positions is not None
        if self._attention.qk_norm:
            heads = builder.norm(norm, heads)
        (frequency_factors,) = state.constants
        return builder.graph.rope_ext(heads, state.positions, frequency_factors, self._attention.rope)
