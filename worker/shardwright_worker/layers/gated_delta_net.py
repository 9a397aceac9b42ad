"""The gated delta rule. Its state has taken in every token so far, so it can be made again but not cut back."""

from shardwright.model.blueprint import Activation, DeltaNet
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.block import Block

_EPSILON = 1e-6


def recur(b: Block, net: DeltaNet, state: list[Tensor], slots: Tensor, requests: int, x: Tensor) -> Tensor:
    """`state` has a row for each request, of which `slots` picks some. If several, each has one token."""
    g, n, dim, heads = b.g, b.tokens, net.head_dim, net.value_heads
    qkv_gate, rates = b.project("qkv_gate", x), b.project("rates", x)
    mixed = _convolve(b, net, state[0], slots, requests, qkv_gate.columns(0, net.mixed_width))
    queries, keys, values = (g.permute(each, 0, 1, 3, 2) if requests > 1 else each for each in _split(b, net, mixed))
    rate = g.apply("sigmoid", g.dense(rates.columns(0, heads)))
    steps = g.apply("softplus", g.add(g.dense(rates.columns(heads, heads)), b.vector("step_bias")))
    log_decay, rate = (
        g.reshape(y, 1, heads, n // requests, requests) for y in (g.times(steps, b.vector("decay")), rate)
    )
    memory = g.reshape(g.get_rows(state[1], slots), dim, dim, heads, requests)
    both, size = g.delta_rule(queries, keys, values, log_decay, rate, memory), net.state_values[1]
    g.set_rows(state[1], g.view(both, (size, requests, 1), (size, size * requests), n * net.value_width), slots)
    recalled = b.norm("value_norm", g.view(both, (dim, heads, n), (dim, net.value_width)))
    gate = qkv_gate.columns(net.mixed_width, net.value_width)
    return b.project("out", g.gated(Activation.SILU, gate, g.reshape(recalled, net.value_width, n))).whole()


def _convolve(b: Block, net: DeltaNet, pasts: Tensor, slots: Tensor, requests: int, mixed: Tensor) -> Tensor:
    g, kept, channels, each = b.g, net.kernel - 1, net.mixed_width, b.tokens // requests
    present = g.permute(mixed, 1, 2, 0) if requests > 1 else g.permute(mixed, 1, 0, 2)
    joined, length = g.join(g.reshape(g.get_rows(pasts, slots), kept, channels, requests), present), kept + each
    latest = g.dense(g.view(joined, (kept, channels, requests), (length, length * channels), each))
    g.set_rows(pasts, g.reshape(latest, kept * channels, requests), slots)
    return g.apply("silu", g.convolve(joined, b.vector("kernel")))


def _split(b: Block, net: DeltaNet, mixed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    g, n, dim = b.g, b.tokens, net.head_dim

    def heads(first: int, count: int) -> Tensor:
        return g.view(mixed, (dim, count, n), (dim, net.mixed_width), first * dim)

    def unit(first: int) -> Tensor:
        x = g.scale(g.rms_norm(heads(first, net.key_heads), None, _EPSILON / dim), dim**-0.5)
        if net.tiled or net.key_heads == net.value_heads:  # ggml cycles through them by itself
            return x
        x = g.repeat(g.reshape(x, dim, 1, net.key_heads, n), dim, net.value_heads // net.key_heads, net.key_heads, n)
        return g.reshape(x, dim, net.value_heads, n)

    return unit(0), unit(net.key_heads), heads(2 * net.key_heads, net.value_heads)
