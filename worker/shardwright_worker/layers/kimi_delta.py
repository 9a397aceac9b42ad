"""The graph of Kimi delta attention. It has Gated DeltaNet's convolution, delta rule and state."""

from functools import reduce

from shardwright.model.layers.kimi_delta import KimiDeltaAttention
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import MixerState
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.gated_delta_net import GatedDeltaNetModule


class KimiDeltaModule(GatedDeltaNetModule):
    """A layer of Kimi delta attention."""

    extra_tensors = 32

    def __init__(self, net: KimiDeltaAttention) -> None:
        super().__init__(net)
        self._lowest_log_decay = net.lowest_log_decay

    def build(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        graph, net = builder.graph, self._net
        qkv = reduce(graph.concat, (tensor for tensor, _ in builder.project("qkv", x).tensors))
        small = builder.project("beta_alpha_gate", x)
        beta, alpha = small.columns(0, net.value_heads), small.columns(net.value_heads, net.head_dim)
        read = self.run_recurrence(builder, state, qkv, beta, alpha)
        gate = builder.project("output_gate", graph.cont(small.columns(net.value_heads + net.head_dim, net.head_dim)))
        return self._gated_output(builder, read, gate.whole())

    def _log_decay(self, builder: ModuleBuilder, alpha: Tensor) -> Tensor:
        graph, net = builder.graph, self._net
        alpha = builder.project("alpha_up", alpha).whole()
        by_head = (net.head_dim, net.value_heads, builder.tokens)
        alpha = graph.reshape(graph.add(alpha, builder.vector("dt_bias")), *by_head)
        rates = graph.scale(graph.reshape(builder.vector("decay"), 1, net.value_heads), -1)  # files hold them negated
        log_decay = graph.scale(graph.sigmoid(graph.mul(alpha, rates)), self._lowest_log_decay)
        return graph.reshape(log_decay, net.value_size, builder.tokens)
