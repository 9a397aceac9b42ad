"""The graph of Qwen's gated residual."""

from functools import reduce

from shardwright.model.layers.streams.base import BlockName
from shardwright.model.layers.streams.gated import GatedResidual
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.streams.base import BuildBlock, HyperConnectionModule


class GatedResidualModule(HyperConnectionModule):
    """Gates on what a block reads from the streams and on what it writes. The streams never mix with each other."""

    def __init__(self, residual: GatedResidual) -> None:
        self._streams = residual.streams
        self.extra_tensors = 32 + 2 * residual.streams

    def around(self, builder: ModuleBuilder, block: BlockName, streams: Tensor, build_block: BuildBlock) -> Tensor:
        graph, name = builder.graph, f"hc_{block}"
        hidden_size, count, tokens = builder.model.hidden_size, self._streams, builder.tokens
        normed = normed_streams(builder, f"{name}_norm", streams)
        logits = graph.scale(builder.project(f"{name}_inject", normed).whole(), 1 / count)
        # Before the block, so that the normalized streams are freed while it runs.
        factors = graph.build_forward_expand(graph.scale(graph.sigmoid(logits), 2))
        output = graph.reshape(build_block(self._read(builder, name, normed)), hidden_size, 1, tokens)
        written = graph.mul(graph.repeat(output, hidden_size, count, tokens), graph.reshape(factors, 1, count, tokens))
        return graph.add(written, streams)

    def collapse(self, builder: ModuleBuilder, streams: Tensor) -> Tensor:
        return self._read(builder, "output_hc", normed_streams(builder, "output_hc_norm", streams))

    def _read(self, builder: ModuleBuilder, name: str, normed: Tensor) -> Tensor:
        graph, size, count, tokens = builder.graph, builder.model.hidden_size, self._streams, builder.tokens
        narrow = graph.silu(graph.scale(builder.project(f"{name}_down", normed).whole(), 1 / count))
        gated = graph.mul(graph.sigmoid(builder.project(f"{name}_up", narrow).whole()), normed)
        strides = count * size, count * size * tokens
        each = [graph.view(gated, (size, tokens, 1), strides, stream * size) for stream in range(count)]
        return graph.scale(reduce(graph.add, each), 1 / count)


def normed_streams(builder: ModuleBuilder, name: str, streams: Tensor) -> Tensor:
    """Normalize each stream by itself, with its own part of a weight, and return each token's side by side."""
    graph, model = builder.graph, builder.model
    weight = graph.build_forward_expand(graph.reshape(builder.vector(name), model.hidden_size, model.streams))
    normed = graph.mul(builder.norm(None, streams), weight)
    return graph.reshape(normed, model.streams * model.hidden_size, builder.tokens)
