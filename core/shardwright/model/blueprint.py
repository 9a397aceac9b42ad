"""The skeleton that every architecture is described on. The planner counts it, and the worker runs it."""

from dataclasses import dataclass
from enum import Enum, auto

from shardwright.api.slices import Slice
from shardwright.model.layers.base import FeedForward, Mixer
from shardwright.model.layers.streams.base import HyperConnection
from shardwright.model.pooling import Pooling
from shardwright.model.storage import ModuleWeights
from shardwright.model.tensor_parallel.slicing import WeightSlicer


class Activation(Enum):
    """The function that a feed-forward block applies to its gate."""

    SILU = auto()
    GELU = auto()


@dataclass(frozen=True)
class Layer:
    """A decoder layer: a mixer and then a feed-forward block, each added to the residual stream."""

    mixer: Mixer
    feed_forward: FeedForward

    @property
    def reads_token_ids(self) -> bool:
        return self.mixer.reads_token_ids or self.feed_forward.reads_token_ids

    def working_values(self, hidden_size: int) -> int:
        """Return how many values are alive at once for one token."""
        largest_block = max(self.mixer.working_values(hidden_size), self.feed_forward.working_values(hidden_size))
        return 4 * hidden_size + largest_block

    def sliced(self, weights: ModuleWeights, rank_slice: Slice) -> tuple["Layer", ModuleWeights]:
        """Return the narrower layer that one rank of a tensor-parallel group runs, and its weights."""
        slicer = WeightSlicer(weights)
        mixer = self.mixer.sliced(slicer, rank_slice.heads)
        feed_forward = self.feed_forward.sliced(slicer, rank_slice.feed)
        return Layer(mixer, feed_forward), slicer.weights


@dataclass(frozen=True)
class Blueprint:
    """A model's sizes and layers, in terms that depend on neither its architecture nor its file format."""

    vocab_size: int
    hidden_size: int
    max_seq_len: int
    norm_epsilon: float
    layers: tuple[Layer, ...]
    default_seq_len: int | None = None  # where the model may not have been trained for max_seq_len
    pooling: Pooling | None = None  # only an embedding model has one
    activation: Activation = Activation.SILU
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what a mixer or a feed-forward block adds
    output_norms: bool = False  # what a mixer or a feed-forward block adds is normalized first
    output_scales: bool = False  # each layer ends with a learned factor
    per_layer_input_size: int = 0  # of an embedding that each layer has for itself
    logit_scale: float = 1.0
    logit_softcap: float | None = None
    hyper_connection: HyperConnection | None = None  # if it has several residual streams

    @property
    def streams(self) -> int:
        return self.hyper_connection.streams if self.hyper_connection else 1

    @property
    def has_input_norms(self) -> bool:
        """Whether each block, and the LM head, begins with a norm."""
        return not (self.hyper_connection and self.hyper_connection.replaces_norms)

    def link_width(self, cut: int) -> int:
        """Return how many values of a token cross a link before this layer.

        They are the residual streams, and the per-layer inputs of the layers still to come. Before the first layer and
        after the last there is only one stream.
        """
        streams = self.streams if 0 < cut < len(self.layers) else 1
        return streams * self.hidden_size + (len(self.layers) - cut) * self.per_layer_input_size

    def can_cut(self, before: int) -> bool:
        """Return whether a shard may start at this layer, which it cannot if a KV cache is shared across the cut.

        Nor does one start at a layer without a mixer, so that every shard keeps something of a request. And
        links carry no token ids, so the first shard has every layer that reads them.
        """
        if before and any(layer.reads_token_ids for layer in self.layers[before:]):
            return False
        if before and not self.layers[before].mixer.is_present:
            return False
        sources = (layer.mixer.kv_source_layer for layer in self.layers[before:])
        return all(source is None or source >= before for source in sources)

    @property
    def working_values(self) -> int:
        per_layer_inputs = len(self.layers) * self.per_layer_input_size
        streams = self.hyper_connection.working_values(self.hidden_size) if self.hyper_connection else 0
        return max(layer.working_values(self.hidden_size) for layer in self.layers) + 4 * per_layer_inputs + streams
