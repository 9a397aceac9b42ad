"""From embeddings through a range of layers to the head."""

from collections.abc import Callable

from shardwright.model.blueprint import Layer
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.block import Block, Product
from shardwright_worker.layers.mlp import feed

Mix = Callable[[Block, int, Tensor], Tensor]  # runs the mixer of the layer with that number, on its state


def graph_tensors(layer: Layer) -> int:
    """More than `run_layers` adds to a graph for it, with its weights and state."""
    return 144 + (64 + 2 * layer.experts.used if layer.experts else 0)


def run_layers(blocks: dict[int, Block], embedding: Block | None, mix: Mix, given: Tensor) -> Tensor:
    """`given` is what crossed the link, or with `embedding` the rows of its tables."""
    start, first = next(iter(blocks.items()))
    g, model = first.g, first.model
    width, own = model.width, model.layer_inputs
    carried = Product(g, [(given, model.link_width(start))], (first.tokens, 1))
    x = g.dense(carried.columns(0, width)) if own else given
    if embedding and own:
        inputs = _layer_inputs(embedding, x, carried.heads(width, len(model.layers), own))
        carried = Product(g, [(x, width), (inputs, len(model.layers) * own)], carried.rows)
    at = width
    for index, b in blocks.items():
        x = _add(b, x, "mixer_out_norm", b.total(mix(b, index, b.norm("mixer_norm", x))))
        x = _add(b, x, "feed_out_norm", feed(b, model.layers[index], x))
        if own:
            gated = g.gated(model.activation, b.project("input_gate", x).whole(), carried.columns(at, own))
            x, at = _add(b, x, "input_out_norm", b.project("input_out", gated).whole()), at + own
        if model.output_scales:
            x = g.times(x, b.vector("scale"))
    left = model.link_width(start) - at
    return g.join(x, g.dense(carried.columns(at, left))) if left else x


def _add(b: Block, x: Tensor, norm: str, change: Tensor) -> Tensor:
    return b.g.add(x, b.norm(norm, change) if b.model.output_norms else change)


def _layer_inputs(b: Block, x: Tensor, looked_up: Tensor) -> Tensor:
    g, own, layers = b.g, b.model.layer_inputs, len(b.model.layers)
    projected = g.scale(b.project("layer_projection", x).whole(), b.model.width**-0.5)
    both = g.add(b.norm("layer_norm", g.reshape(projected, own, layers, b.tokens)), looked_up)
    return g.reshape(g.scale(both, 0.5**0.5), own * layers, b.tokens)


def run_head(b: Block, x: Tensor) -> Tensor:
    logits = b.project("table", b.norm("norm", x)).whole()
    if cap := b.model.logit_cap:
        return b.g.scale(b.g.apply("tanh", b.g.scale(logits, 1 / cap)), cap)
    return logits
