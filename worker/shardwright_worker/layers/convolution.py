"""The short causal convolution with which a recurrent mixer begins. Its last inputs are the mixer's first state."""

from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import MixerState
from shardwright_worker.layers.builder import ModuleBuilder


def convolve(builder: ModuleBuilder, state: MixerState, x: Tensor, channels: int) -> Tensor:
    """Convolve each channel's last inputs and its new ones, apply SiLU, and keep the newest for the next step."""
    assert state.slots is not None
    graph, requests = builder.graph, state.requests
    conv_states, kept = state.recurrent[0], state.spec.last_tokens
    present = graph.permute(x, 1, 2, 0) if requests > 1 else graph.permute(x, 1, 0, 2)
    past = graph.reshape(graph.get_rows(conv_states, state.slots), kept, channels, requests)
    inputs = graph.concat(past, present)
    history, length = inputs, kept + builder.tokens // requests
    if state.padding:
        # The past is joined on only so that no order of nodes can overwrite it before it has been read.
        history = graph.concat(past, graph.permute(graph.get_rows(x, state.padding.last_rows), 1, 0, 2))
        length = 2 * kept
    newest = graph.cont(graph.view(history, (kept, channels, requests), (length, length * channels), length - kept))
    state.write(graph, 0, graph.reshape(newest, kept * channels, requests))
    convolved = graph.ssm_conv(inputs, builder.vector("conv_kernel"))
    for bias in builder.weights.get("conv_kernel.bias", ()):
        convolved = graph.add(convolved, bias.tensor)
    return graph.silu(convolved)
