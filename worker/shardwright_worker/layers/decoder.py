"""The graph of the forward pass: from the embeddings, through a range of decoder layers, to the LM head."""

from collections.abc import Mapping

from shardwright.model.blueprint import Blueprint, Layer
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import MixerState
from shardwright_worker.layers.builder import ModuleBuilder, Projection
from shardwright_worker.layers.registry import feed_forward_module, hyper_connection_module, mixer_module
from shardwright_worker.layers.streams.base import HyperConnectionModule

_DENSE_LAYER_TENSORS = 144


def max_graph_tensors(model: Blueprint, layer: Layer) -> int:
    """Return an upper bound on the tensors that a layer adds to a graph, with its weights and its state."""
    # Two blocks and, after the last layer, the collapse.
    streams = 3 * hyper_connection_module(model.hyper_connection).extra_tensors if model.hyper_connection else 0
    blocks = mixer_module(layer.mixer).extra_tensors + feed_forward_module(layer.feed_forward).extra_tensors
    return _DENSE_LAYER_TENSORS + blocks + streams


def build_layers(
    builders: Mapping[int, ModuleBuilder],
    states: Mapping[int, MixerState],
    embedding: ModuleBuilder | None,
    inputs: Tensor,
    lm_head: ModuleBuilder,
) -> Tensor:
    """Add the nodes of a range of layers, which `builders` and `states` have by index.

    Each row of `inputs` and of the result is a token's hidden state, and then its per-layer inputs for the layers
    still to come. On the first shard, which has `embedding`, the inputs are rows of the embedding tables.
    `lm_head` is only for the weights that collapse several residual streams after the last layer.
    """
    start, first = next(iter(builders.items()))
    graph, model = first.graph, first.model
    if model.hyper_connection:
        return _build_on_streams(hyper_connection_module(model.hyper_connection), builders, states, inputs, lm_head)
    hidden_size, per_layer_size = model.hidden_size, model.per_layer_input_size
    carried = Projection(graph, [(inputs, model.link_width(start))], (first.tokens, 1))
    x = graph.cont(carried.columns(0, hidden_size)) if per_layer_size else inputs
    if embedding and per_layer_size:
        looked_up = carried.heads(hidden_size, len(model.layers), per_layer_size)
        per_layer = _per_layer_inputs(embedding, x, looked_up)
        carried = Projection(graph, [(x, hidden_size), (per_layer, len(model.layers) * per_layer_size)], carried.rows)
    column = hidden_size
    for index, builder in builders.items():
        per_layer_input = carried.columns(column, per_layer_size) if per_layer_size else None
        x = _build_layer(builder, model.layers[index], states[index], x, per_layer_input)
        column += per_layer_size
    remaining = model.link_width(start) - column
    return graph.concat(x, graph.cont(carried.columns(column, remaining))) if remaining else x


def build_lm_head(builder: ModuleBuilder, x: Tensor) -> Tensor:
    """Add the final norm and the LM head, and return the logits. An embedding model ends at the norm."""
    if builder.model.pooling:
        return builder.input_norm("norm", x)
    graph = builder.graph
    logits = builder.project("lm_head", builder.input_norm("norm", x)).whole()
    if builder.model.logit_scale != 1:
        logits = graph.scale(logits, builder.model.logit_scale)
    if softcap := builder.model.logit_softcap:
        return graph.scale(graph.tanh(graph.scale(logits, 1 / softcap)), softcap)
    return logits


def _build_layer(
    builder: ModuleBuilder, layer: Layer, state: MixerState, x: Tensor, per_layer_input: Tensor | None
) -> Tensor:
    if layer.mixer.is_present:
        mixed = mixer_module(layer.mixer).build(builder, state, builder.norm("mixer_norm", x))
        x = _add_residual(builder, x, builder.all_reduce(mixed), "mixer_out_norm")
    if layer.feed_forward.is_present:
        x = _add_residual(builder, x, feed_forward_module(layer.feed_forward).build(builder, x), "ffn_out_norm")
    if per_layer_input:
        gated = builder.glu(builder.project("input_gate", x).whole(), per_layer_input)
        x = _add_residual(builder, x, builder.project("input_out", gated).whole(), "input_out_norm")
    if builder.model.output_scales:
        x = builder.graph.mul(x, builder.vector("output_scale"))
    return x


def _build_on_streams(
    connection: HyperConnectionModule,
    builders: Mapping[int, ModuleBuilder],
    states: Mapping[int, MixerState],
    inputs: Tensor,
    lm_head: ModuleBuilder,
) -> Tensor:
    """Add the layers of a model that has several residual streams. A link carries them side by side."""
    graph, model, tokens = lm_head.graph, lm_head.model, lm_head.tokens
    shape = model.hidden_size, model.streams, tokens
    if 0 in builders:
        streams = graph.repeat(graph.reshape(inputs, model.hidden_size, 1, tokens), *shape)
    else:
        streams = graph.reshape(inputs, *shape)
    for index, builder in builders.items():
        streams = _build_layer_on_streams(connection, builder, model.layers[index], states[index], streams)
    is_last = len(model.layers) - 1 in builders
    output = connection.collapse(lm_head, streams) if is_last else graph.reshape(streams, shape[0] * shape[1], tokens)
    return graph.cont(output)  # an output keeps its memory to the end only if it is no view


def _build_layer_on_streams(
    connection: HyperConnectionModule, builder: ModuleBuilder, layer: Layer, state: MixerState, streams: Tensor
) -> Tensor:
    mixer, feed_forward = mixer_module(layer.mixer), feed_forward_module(layer.feed_forward)

    def build_mixer(x: Tensor) -> Tensor:
        return builder.all_reduce(mixer.build(builder, state, builder.input_norm("mixer_norm", x)))

    streams = connection.around(builder, "attn", mixer.enter(builder, state, streams), build_mixer)
    return connection.around(builder, "ffn", streams, lambda x: feed_forward.build(builder, x))


def _add_residual(builder: ModuleBuilder, x: Tensor, output: Tensor, output_norm: str) -> Tensor:
    if builder.model.output_norms:
        output = builder.norm(output_norm, output)
    if builder.model.residual_scale != 1:
        output = builder.graph.scale(output, builder.model.residual_scale)
    return builder.graph.add(x, output)


def _per_layer_inputs(builder: ModuleBuilder, x: Tensor, looked_up: Tensor) -> Tensor:
    """Combine each layer's own embedding of the tokens with a projection of their main embedding."""
    graph, model = builder.graph, builder.model
    size, layers = model.per_layer_input_size, len(model.layers)
    projected = graph.scale(builder.project("per_layer_projection", x).whole(), model.hidden_size**-0.5)
    normed = builder.norm("per_layer_norm", graph.reshape(projected, size, layers, builder.tokens))
    return graph.reshape(graph.scale(graph.add(normed, looked_up), 0.5**0.5), size * layers, builder.tokens)
