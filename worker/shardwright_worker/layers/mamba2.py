"""The graph of Mamba-2. Its state has taken in every token so far, so it can be recomputed but not rewound."""

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.mamba2 import Mamba2
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import MixerState, StateSpec
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.convolution import convolve
from shardwright_worker.layers.recurrence import RecurrentModule

_NO_TIME = -1e4  # a time step whose softplus is exactly zero


class Mamba2Module(RecurrentModule):
    """A Mamba-2 layer. A step has several tokens of one request, or one token each of several."""

    def __init__(self, mamba: Mamba2) -> None:
        self._mamba = mamba

    def state_spec(self, capacity: ShardCapacity) -> StateSpec:
        mamba = self._mamba
        kept = mamba.conv_kernel_size - 1
        convolution = tuple(kept * channels for channels in (mamba.group_size, mamba.state_size, mamba.state_size))
        matrices = (mamba.group_size * mamba.state_size,)
        return StateSpec(recurrent=mamba.state_sizes, last_tokens=kept, recurrent_layout=(convolution, matrices))

    def build(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        graph, mamba, tokens = builder.graph, self._mamba, builder.tokens
        inner_size, channels = mamba.inner_size, mamba.conv_channels
        projected = builder.project("in", x)
        time_steps = projected.columns(inner_size + channels, mamba.heads)
        scanned = self.run_recurrence(builder, state, projected.columns(inner_size, channels), time_steps)
        gated = graph.swiglu_split(projected.columns(0, inner_size), graph.reshape(scanned, inner_size, tokens))
        normed = builder.norm(None, graph.reshape(gated, mamba.group_size, mamba.groups, tokens))
        normed = graph.mul(graph.reshape(normed, inner_size, tokens), builder.vector("group_norm"))
        return builder.project("out", normed).whole()

    def recur(self, builder: ModuleBuilder, state: MixerState, *inputs: Tensor) -> Tensor:
        channels, time_steps = inputs
        return self._scan(builder, state, convolve(builder, state, channels, self._mamba.conv_channels), time_steps)

    def _scan(self, builder: ModuleBuilder, state: MixerState, convolved: Tensor, time_steps: Tensor) -> Tensor:
        """Update each request's matrices by its tokens, and return what is read from them, with the skip connection."""
        assert state.slots is not None
        graph, mamba = builder.graph, self._mamba
        requests, length = state.requests, builder.tokens // state.requests

        def heads_of(tensor: Tensor, row_size: int, start: int, count: int, size: int) -> Tensor:
            return graph.view(tensor, (size, count, length, requests), (size, row_size, row_size * length), start)

        def per_head(name: str) -> Tensor:
            return graph.reshape(builder.vector(name), 1, mamba.heads)

        x = heads_of(convolved, mamba.conv_channels, 0, mamba.heads, mamba.head_dim)
        b, c = (
            heads_of(convolved, mamba.conv_channels, start, mamba.groups, mamba.state_size)
            for start in (mamba.inner_size, mamba.inner_size + mamba.groups * mamba.state_size)
        )
        time_steps = graph.add(graph.cont(time_steps), builder.vector("dt_bias"))
        if state.padding:  # in a row that takes no time, nothing is written and nothing decays
            time_steps = graph.add(time_steps, graph.scale_bias(state.padding.is_token, -_NO_TIME, _NO_TIME))
        time_steps = graph.reshape(time_steps, mamba.heads, length, requests)
        matrices, size = state.recurrent[1], mamba.state_sizes[1]
        result = graph.ssm_scan(matrices, state.slots, x, time_steps, per_head("decay"), b, c)
        after = graph.view(result, (size, requests, 1), (size, size * requests), builder.tokens * mamba.inner_size)
        state.write(graph, 1, after)
        read = heads_of(result, mamba.inner_size, 0, mamba.heads, mamba.head_dim)
        return graph.add(graph.mul(x, per_head("skip")), read)
