"""The interface through which the decoder uses a hyper-connection of any kind."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from shardwright.model.layers.streams.base import BlockName
from shardwright_worker.ggml import Tensor
from shardwright_worker.layers.builder import ModuleBuilder

BuildBlock = Callable[[Tensor], Tensor]  # adds a block's nodes, from its input norm to its last all-reduce


class HyperConnectionModule(ABC):
    """The worker's half of a kind of hyper-connection.

    `streams` is contiguous, with the axes (hidden size, streams, tokens). A block's input and output, and what
    `collapse` returns, are contiguous with the axes (hidden size, tokens).
    """

    extra_tensors: int  # an upper bound on how many it adds to a graph for one block or for `collapse`

    @abstractmethod
    def around(self, builder: ModuleBuilder, block: BlockName, streams: Tensor, build_block: BuildBlock) -> Tensor:
        """Read a block's input from the streams, build the block, and return the streams with its output written."""

    @abstractmethod
    def collapse(self, builder: ModuleBuilder, streams: Tensor) -> Tensor:
        """Return the hidden state for the LM head, whose weights `builder` has."""
