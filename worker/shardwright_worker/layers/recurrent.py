"""The gated delta rule. Its state has taken in every token so far, so it can be made again but not cut back."""

from shardwright.model.blueprint import Activation, DeltaNet
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.block import Block

_EPSILON = 1e-6


def recur(b: Block, net: DeltaNet, state: list[Tensor], slot: Tensor, x: Tensor) -> Tensor:
    """`state` has a row for each request, of which `slot` picks one."""
    g, n, dim, heads = b.g, b.tokens, net.head_dim, net.value_heads
    qkv_gate, rates = b.project("qkv_gate", x), b.project("rates", x)
    queries, keys, values = _split(b, net, _convolve(b, net, state[0], slot, qkv_gate.columns(0, net.mixed_width)))
    rate = g.apply("sigmoid", g.dense(rates.columns(0, heads)))
    steps = g.apply("softplus", g.add(g.dense(rates.columns(heads, heads)), b.vector("step_bias")))
    log_decay = g.times(steps, b.vector("decay"))
    memory = g.reshape(g.get_rows(state[1], slot), dim, dim, heads)
    both = g.delta_rule(queries, keys, values, g.reshape(log_decay, 1, heads, n), g.reshape(rate, 1, heads, n), memory)
    size = net.state_values[1]
    g.set_rows(state[1], g.view(both, (size, 1, 1), (size, size), n * net.value_width), slot)
    recalled = b.norm("value_norm", g.view(both, (dim, heads, n), (dim, net.value_width)))
    gate = qkv_gate.columns(net.mixed_width, net.value_width)
    return b.project("out", g.gated(Activation.SILU, gate, g.reshape(recalled, net.value_width, n))).whole()


def _convolve(b: Block, net: DeltaNet, pasts: Tensor, slot: Tensor, mixed: Tensor) -> Tensor:
    g, kept, channels = b.g, net.kernel - 1, net.mixed_width
    joined = g.join(g.reshape(g.get_rows(pasts, slot), kept, channels), g.permute(mixed, 1, 0, 2))
    length = kept + b.tokens
    latest = g.dense(g.view(joined, (kept, channels, 1), (length, length * channels), b.tokens))
    g.set_rows(pasts, g.reshape(latest, kept * channels), slot)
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
