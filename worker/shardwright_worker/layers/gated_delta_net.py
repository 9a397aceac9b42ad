"""The graph of Gated DeltaNet. Its state has taken in every token so far, so it can be recomputed but not rewound."""

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.gated_delta_net import GatedDeltaNet
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import MixerState, StateSpec
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.convolution import convolve
from shardwright_worker.layers.recurrence import RecurrentModule

_L2_NORM_EPSILON = 1e-6


class GatedDeltaNetModule(RecurrentModule):
    """A Gated DeltaNet layer. A step has several tokens of one request, or one token each of several."""

    def __init__(self, net: GatedDeltaNet) -> None:
        self._net = net

    def state_spec(self, capacity: ShardCapacity) -> StateSpec:
        net = self._net
        kept = net.conv_kernel_size - 1
        values_per_key = net.value_heads // net.key_heads
        value_runs = (net.head_dim,) * values_per_key if net.tiled else (net.head_dim * values_per_key,)
        convolution = tuple(kept * channels for channels in (net.head_dim, net.head_dim, *value_runs))
        matrices = tuple(net.head_dim * rows for rows in value_runs)
        return StateSpec(recurrent=net.state_sizes, last_tokens=kept, recurrent_layout=(convolution, matrices))

    def build(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        net = self._net
        qkv_gate = builder.project("qkv_gate", x)
        beta_alpha = builder.project("beta_alpha", x)
        beta, alpha = (beta_alpha.columns(start, net.value_heads) for start in (0, net.value_heads))
        read = self.run_recurrence(builder, state, qkv_gate.columns(0, net.conv_channels), beta, alpha)
        return self._gated_output(builder, read, qkv_gate.columns(net.conv_channels, net.value_size))

    def _gated_output(self, builder: ModuleBuilder, read: Tensor, gate: Tensor) -> Tensor:
        graph, net = builder.graph, self._net
        heads = builder.norm("value_norm", graph.reshape(read, net.head_dim, net.value_heads, builder.tokens))
        values = graph.reshape(heads, net.value_size, builder.tokens)
        if net.sigmoid_gate:
            return builder.project("out", graph.mul(values, graph.sigmoid(graph.cont(gate)))).whole()
        return builder.project("out", graph.swiglu_split(gate, values)).whole()

    def _log_decay(self, builder: ModuleBuilder, alpha: Tensor) -> Tensor:
        """Return a row for each token, with a value for each head or for each of its channels."""
        graph = builder.graph
        time_steps = graph.softplus(graph.add(alpha, builder.vector("dt_bias")))
        return graph.mul(time_steps, builder.vector("decay"))

    def recur(self, builder: ModuleBuilder, state: MixerState, *inputs: Tensor) -> Tensor:
        qkv, beta, alpha = inputs
        return self._delta_rule(builder, state, convolve(builder, state, qkv, self._net.conv_channels), beta, alpha)

    def _delta_rule(
        self, builder: ModuleBuilder, state: MixerState, qkv: Tensor, beta: Tensor, alpha: Tensor
    ) -> Tensor:
        """Update each request's matrices by its tokens, and return what the queries read from them."""
        assert state.slots is not None
        graph, net = builder.graph, self._net
        tokens, requests = builder.tokens, state.requests
        heads, head_dim = net.value_heads, net.head_dim
        queries = self._l2_normed_heads(builder, qkv, 0)
        keys = self._l2_normed_heads(builder, qkv, net.key_heads)
        values = self._heads(builder, qkv, 2 * net.key_heads, heads)
        if requests > 1:
            queries, keys, values = (graph.permute(each, 0, 1, 3, 2) for each in (queries, keys, values))
        per_head = (1, heads, tokens // requests, requests)
        beta = graph.sigmoid(graph.cont(beta))
        log_decay = self._log_decay(builder, graph.cont(alpha))
        if state.padding:  # a row that writes nothing and lets nothing decay leaves the matrices as they are
            beta = graph.mul(beta, state.padding.is_token)
            log_decay = graph.mul(log_decay, state.padding.is_token)
        beta = graph.reshape(beta, *per_head)
        log_decay = graph.reshape(log_decay, graph.shape(log_decay)[0] // heads, *per_head[1:])
        matrices, size = state.recurrent[1], net.state_sizes[1]
        before = graph.reshape(graph.get_rows(matrices, state.slots), head_dim, head_dim, heads, requests)
        result = graph.gated_delta_net(queries, keys, values, log_decay, beta, before)
        after = graph.view(result, (size, requests, 1), (size, size * requests), tokens * net.value_size)
        state.write(graph, 1, after)
        return graph.view(result, (head_dim, heads, tokens), (head_dim, net.value_size))

    def _heads(self, builder: ModuleBuilder, qkv: Tensor, first: int, count: int) -> Tensor:
        head_dim = self._net.head_dim
        shape = (head_dim, count, builder.tokens)
        return builder.graph.view(qkv, shape, (head_dim, self._net.conv_channels), first * head_dim)

    def _l2_normed_heads(self, builder: ModuleBuilder, qkv: Tensor, first: int) -> Tensor:
        """Return the queries or the keys at unit length, in the order in which the value heads use them."""
        graph, net = builder.graph, self._net
        head_dim, tokens = net.head_dim, builder.tokens
        heads = self._heads(builder, qkv, first, net.key_heads)
        heads = graph.scale(graph.rms_norm(heads, _L2_NORM_EPSILON / head_dim), head_dim**-0.5)
        if net.tiled or net.key_heads == net.value_heads:  # ggml cycles through them by itself
            return heads
        heads = graph.reshape(heads, head_dim, 1, net.key_heads, tokens)
        heads = graph.repeat(heads, head_dim, net.value_heads // net.key_heads, net.key_heads, tokens)
        return graph.reshape(heads, head_dim, net.value_heads, tokens)
