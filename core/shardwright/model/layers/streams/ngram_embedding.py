"""Qwen's n-gram embedding, which one layer adds to the residual streams: its hash, its sizes and its weights."""

from dataclasses import dataclass
from typing import Self

from shardwright.api.slices import Share
from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.base import Mixer
from shardwright.model.layers.gated_delta_net import GatedDeltaNet
from shardwright.model.storage import ModuleWeights
from shardwright.model.tensor_parallel.slicing import SplitAxis, WeightSlicer

_OBSTACLE = "every rank would need all of its table of n-gram embeddings"


@dataclass(frozen=True)
class NgramHash:
    """How the n-grams that end at a token, from 2 tokens up, become rows of the table.

    An n-gram's hash is the XOR of its ids, each times its multiplier. Each length of n-gram has as many heads, and each
    head takes the hash modulo its own number of rows.
    """

    multipliers: tuple[int, ...]  # for the token itself, and then for each one further back
    head_rows: tuple[int, ...]
    head_offsets: tuple[int, ...]  # of each head's rows in the table
    eos_token_id: int  # stands in for every token before the start of the text, or before the last such token

    @property
    def earlier_tokens(self) -> int:
        return len(self.multipliers) - 1

    @property
    def table_rows(self) -> int:
        return max(offset + rows for offset, rows in zip(self.head_offsets, self.head_rows, strict=True))


@dataclass(frozen=True)
class WithNgramEmbedding(Mixer):
    """A recurrent mixer, before which each stream takes in a gated embedding of the n-grams that end at the token.

    A dilated convolution follows the gate. Its last inputs, and the last tokens' ids, join the mixer's state.
    """

    mixer: GatedDeltaNet
    hash: NgramHash
    head_dim: int  # the length of the table's rows
    conv_kernel_size: int
    channels: int  # the values of all streams

    safetensors_names = {
        **GatedDeltaNet.safetensors_names,
        "per_layer_token_embd": ("ple.ple_embedding.ngram_embedding.shard_0", "ple.ple_embedding.ngram_embedding"),
        "ple_key": ("ple.key_proj",),
        "ple_value": ("ple.value_proj",),
        "ple_norm_key": ("ple.norm_key",),
        "ple_norm_query": ("ple.norm_query",),
        "ple_norm_conv": ("ple.norm_conv",),
        "ple_conv1d": ("ple.conv1d",),
    }

    @property
    def reads_token_ids(self) -> bool:
        return True

    @property
    def embedding_size(self) -> int:
        return len(self.hash.head_rows) * self.head_dim

    @property
    def dilation(self) -> int:
        return len(self.hash.multipliers)

    @property
    def conv_reach(self) -> int:
        """How many tokens back the convolution sees."""
        return (self.conv_kernel_size - 1) * self.dilation

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return (*self.mixer.state_sizes, self.conv_reach * self.channels, self.hash.earlier_tokens)

    @property
    def state_heads(self) -> int:
        return 1

    def check(self) -> None:
        self.mixer.check()

    def working_values(self, hidden_size: int) -> int:
        return self.embedding_size + max(self.mixer.working_values(hidden_size), 4 * self.channels)

    def pick_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        self.mixer.pick_weights(picker, hidden_size)
        picker.lookup_table("ngram_table", "per_layer_token_embd.weight", self.head_dim, self.hash.table_rows)
        picker.matrices("ngram_key_value", self.embedding_size, {"ple_key": self.channels, "ple_value": hidden_size})
        streams = self.channels // hidden_size
        for part in ("key", "query", "conv"):
            picker.grouped_vector(f"ngram_{part}_norm", f"ple_norm_{part}.weight", streams, hidden_size)
        picker.vector("ngram_conv_kernel", "ple_conv1d.weight", self.conv_kernel_size, rows=self.channels)

    def split_axis(self, weights: ModuleWeights) -> SplitAxis:
        return SplitAxis(1, (), obstacle=_OBSTACLE)

    def sliced(self, slicer: WeightSlicer, share: Share) -> Self:
        return self
