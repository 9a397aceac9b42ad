"""The interface of a hyper-connection, which takes the place of the residual addition in a model of several streams."""

from abc import ABC, abstractmethod
from typing import ClassVar, Literal

from shardwright.model.formats.picker import WeightPicker
from shardwright.model.layers.base import SafetensorsNames

BlockName = Literal["attn", "ffn"]  # a layer's mixer or its feed-forward block, as GGUF's tensors call them


class HyperConnection(ABC):
    """How each block reads from the residual streams and writes to them, and how the last layer's become one.

    Every stream begins as the token's embedding. Every kind is a frozen dataclass of its sizes and options, and each
    rank of a tensor-parallel group holds all of its weights.
    """

    safetensors_names: ClassVar[SafetensorsNames]  # of its tensors within a layer, and of those after the last
    replaces_norms: ClassVar[bool] = False  # the blocks and the LM head then have no norm of their input

    streams: int

    @abstractmethod
    def pick_weights(self, picker: WeightPicker, hidden_size: int, block: BlockName) -> None:
        """Take the weights around one block of a layer."""

    @abstractmethod
    def pick_collapse_weights(self, picker: WeightPicker, hidden_size: int) -> None:
        """Take the weights that make one hidden state of the streams. They are held with the LM head's."""

    @abstractmethod
    def working_values(self, hidden_size: int) -> int:
        """Return how many F32 values of each token are alive at once, beside a block's own, the streams included."""
