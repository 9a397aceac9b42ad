"""The graph of a layer that adds an n-gram embedding to the residual streams. `runner.ngrams` looks that up."""

from dataclasses import replace

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.streams.ngram_embedding import WithNgramEmbedding
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.base import MixerModule, MixerState, StateSpec
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.gated_delta_net import GatedDeltaNetModule
from shardwright_worker.layers.streams.gated import normed_streams

CONV_STATE, ID_STATE = -2, -1  # their places among the layer's recurrent tensors
_LEAST_SCORE = 1e-6


class NgramEmbeddingModule(MixerModule):
    """A Gated DeltaNet layer, with the n-gram embedding before it."""

    def __init__(self, layer: WithNgramEmbedding) -> None:
        self._layer = layer
        self._mixer = GatedDeltaNetModule(layer.mixer)
        self.extra_tensors = 64 + 4 * layer.conv_kernel_size

    def state_spec(self, capacity: ShardCapacity) -> StateSpec:
        sizes = self._layer.state_sizes
        as_one_head = tuple((size,) for size in sizes)
        return replace(self._mixer.state_spec(capacity), recurrent=sizes, recurrent_layout=as_one_head)

    def build(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        return self._mixer.build(builder, state, x)

    def enter(self, builder: ModuleBuilder, state: MixerState, streams: Tensor) -> Tensor:
        assert builder.ngrams
        graph, channels, tokens = builder.graph, self._layer.channels, builder.tokens
        size, count = builder.model.hidden_size, builder.model.streams
        key_value = builder.project("ngram_key_value", builder.ngrams.embeddings)
        keys = normed_streams(builder, "ngram_key_norm", key_value.heads(0, count, size))
        products = graph.mul(keys, normed_streams(builder, "ngram_query_norm", streams))
        scores = graph.scale(graph.sum_rows(graph.reshape(products, size, count, tokens)), size**-0.5)
        # A score divided by the root of its magnitude is that root, with the score's sign.
        roots = graph.sqrt(graph.sqrt(graph.clamp(graph.mul(scores, scores), low=_LEAST_SCORE**2)))
        values = graph.repeat(graph.cont(key_value.heads(channels, 1, size)), size, count, tokens)
        gated = graph.mul(values, graph.sigmoid(graph.div(scores, roots)))
        convolved = self._convolve(builder, state, normed_streams(builder, "ngram_conv_norm", gated))
        return graph.add(graph.add(gated, graph.reshape(convolved, size, count, tokens)), streams)

    def _convolve(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        """Convolve and keep the newest inputs. ggml's own convolution has no dilation, so this adds up the taps."""
        assert builder.ngrams
        assert state.slots is not None
        graph, layer, requests = builder.graph, self._layer, state.requests
        channels, reach, tokens = layer.channels, layer.conv_reach, builder.tokens // requests
        states, length = state.recurrent[CONV_STATE], reach + tokens
        past = graph.reshape(graph.get_rows(states, state.slots), channels, reach, requests)
        history = graph.concat(past, graph.reshape(x, channels, tokens, requests), axis=1)
        newest = graph.get_rows(graph.reshape(history, channels, length * requests), builder.ngrams.newest_rows)
        graph.set_rows(states, graph.reshape(newest, reach * channels, requests), state.slots)
        kernel = graph.cont(graph.permute(builder.vector("ngram_conv_kernel"), 1, 0, 2))

        def tap(number: int) -> Tensor:
            start = number * layer.dilation * channels
            inputs = graph.view(history, (channels, tokens, requests), (channels, length * channels), start)
            return graph.mul(inputs, graph.view(kernel, (channels, 1, 1), (channels, channels), number * channels))

        total = tap(0)
        for number in range(1, layer.conv_kernel_size):
            total = graph.add(total, tap(number))
        return graph.silu(total)
