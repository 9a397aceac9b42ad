"""Attention over a cache."""

from typing import Protocol

from shardwright.model.blueprint import Attention
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.block import Block


class CacheAccess(Protocol):
    """Where a step's keys and values go, and what its tokens may attend to."""

    def remember(self, a: Attention, cache: list[Tensor], keys: Tensor, values: Tensor) -> None: ...

    def attend(self, a: Attention, cache: list[Tensor], queries: Tensor, sinks: Tensor | None) -> Tensor: ...


def attend(
    b: Block, a: Attention, cache: list[Tensor], access: CacheAccess, positions: Tensor, slowdowns: Tensor, x: Tensor
) -> Tensor:
    g, dim, n = b.g, a.head_dim, b.tokens
    qkv, step = b.project("qkv", x), dim * (2 if a.gated else 1)

    def placed(heads: Tensor, norm: str) -> Tensor:
        return g.rope(b.norm(norm, heads) if a.head_norms else heads, positions, slowdowns, a.rope)

    # GPUs fuse a norm, RoPE and the write to the cache if their nodes follow each other, joined by a view.
    for product, _ in qkv.tensors:
        g.run_now(product)
    queries = g.run_now(placed(qkv.heads(0, a.heads, dim, step), "query_norm"))
    if a.reads is None:
        keys_at = a.heads * step
        values_at = keys_at if a.keys_are_values else keys_at + a.key_width
        keys = placed(qkv.heads(keys_at, a.key_heads, dim), "key_norm")
        keys = g.view(keys, (a.key_width, n, 1), (a.key_width, a.key_width * n))
        values = qkv.columns(values_at, a.key_width)
        if a.value_norm:
            values = g.reshape(b.norm(None, qkv.heads(values_at, a.key_heads, dim)), a.key_width, n)
        access.remember(a, cache, keys, values)
    attended = access.attend(a, cache, queries, b.vector("sinks") if a.sinks else None)
    if a.gated:
        attended = g.times(attended, g.apply("sigmoid", g.dense(qkv.heads(dim, a.heads, dim, step))))
    return b.project("out", g.reshape(attended, a.query_width, n)).whole()
