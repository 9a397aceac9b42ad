"""The Llama architecture as a ggml graph."""

from dataclasses import dataclass

from shardwright.model.llama import Llama
from shardwright.model.storage import F16, F32
from shardwright_worker.ggml import Graph, Tensor

TENSORS_PER_LAYER = 36  # that `layer` adds to a graph, with its weights and cache


@dataclass(frozen=True)
class Batch:
    """Where a step's tokens stand, and what they may attend to."""

    tokens: int
    window: int  # the cache cells that attention looks at
    positions: Tensor
    cells: Tensor
    mask: Tensor
    rope_slowdowns: Tensor


def layer(g: Graph, config: Llama, w: dict[str, Tensor], cache: list[Tensor], batch: Batch, x: Tensor) -> Tensor:
    dim, n = config.head_dim, batch.tokens
    q_width, k_width = config.query_width, config.key_width
    qk_width, qkv_width = q_width + k_width, q_width + 2 * k_width

    qkv = g.multiply(w["qkv"], g.rms_norm(x, w["attention_norm"], config.rms_norm_eps))
    qk = g.view(qkv, F32, (dim, qk_width // dim, n), (dim, qkv_width), 0)
    qk = g.rope(qk, batch.positions, batch.rope_slowdowns, dim, config.rope.rope_theta)
    queries = g.view(qk, F32, (dim, n, config.num_attention_heads), (qk_width, dim), 0)
    keys = g.view(qk, F32, (k_width, n, 1), (qk_width, qk_width * n), q_width)
    values = g.view(qkv, F32, (k_width, n, 1), (qkv_width, qkv_width * n), qk_width)
    keys, values = (
        g.view(g.set_rows(cached, new, batch.cells), F16, (dim, batch.window, k_width // dim), (k_width, dim), 0)
        for cached, new in zip(cache, (keys, values), strict=True)
    )
    attended = g.attention(queries, keys, values, batch.mask, dim**-0.5)
    x = g.add(x, g.multiply(w["out"], g.reshape(attended, q_width, n)))

    gate_up = g.multiply(w["gate_up"], g.rms_norm(x, w["mlp_norm"], config.rms_norm_eps))
    return g.add(x, g.multiply(w["down"], g.swiglu(gate_up)))


def head(g: Graph, config: Llama, w: dict[str, Tensor], x: Tensor) -> Tensor:
    return g.multiply(w["table"], g.rms_norm(x, w["norm"], config.rms_norm_eps))
