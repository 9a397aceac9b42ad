"""Attention over a cache."""

from dataclasses import dataclass

from shardwright.model.blueprint import Attention
from shardwright.model.storage import F16
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.block import Block


@dataclass(frozen=True)
class Sight:
    """Where a step's tokens stand, where their keys go, and what they may attend to."""

    span: int  # the cache cells that attention looks at
    positions: Tensor
    cells: Tensor
    mask: Tensor


def attend(b: Block, a: Attention, cache: list[Tensor], sight: Sight, slowdowns: Tensor, x: Tensor) -> Tensor:
    g, dim, n = b.g, a.head_dim, b.tokens
    qkv, step = b.project("qkv", x), dim * (2 if a.gated else 1)

    def placed(heads: Tensor, norm: str) -> Tensor:
        return g.rope(b.norm(norm, heads) if a.head_norms else heads, sight.positions, slowdowns, a.rope)

    queries = placed(qkv.heads(0, a.heads, dim, step), "query_norm")
    if a.reads is None:
        keys_at = a.heads * step
        values_at = keys_at if a.keys_are_values else keys_at + a.key_width
        keys = g.reshape(placed(qkv.heads(keys_at, a.key_heads, dim), "key_norm"), a.key_width, n)
        values = qkv.columns(values_at, a.key_width)
        if a.value_norm:
            values = g.reshape(b.norm(None, qkv.heads(values_at, a.key_heads, dim)), a.key_width, n)
        g.set_rows(cache[0], keys, sight.cells)
        g.set_rows(cache[1], values, sight.cells)
    keys, values = (g.view(cached, (dim, sight.span, a.key_heads), (a.key_width, dim), kind=F16) for cached in cache)
    sinks = b.vector("sinks") if a.sinks else None
    attended = g.attention(g.permute(queries, 0, 2, 1), keys, values, sight.mask, a.scale, sinks)
    if a.gated:
        attended = g.times(attended, g.apply("sigmoid", g.dense(qkv.heads(dim, a.heads, dim, step))))
    return b.project("out", g.reshape(attended, a.query_width, n)).whole()
