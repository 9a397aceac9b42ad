"""The part of a recurrent mixer that reads and changes its state, and how draft tokens pass through it."""

import math
from abc import abstractmethod
from dataclasses import replace

from shardwright_worker.ggml import Tensor
from shardwright_worker.ggml.tensors import TensorHeader
from shardwright_worker.layers.base import MixerModule, MixerState
from shardwright_worker.layers.builder import ModuleBuilder


class RecurrentModule(MixerModule):
    """A recurrent mixer that can verify draft tokens. Its core half names the sizes of its recurrence's inputs.

    A state cannot give a token back. So a step with drafts leaves it as it is and keeps their inputs, and the
    recurrence runs again for those that were right. That reads none of the layer's matrices.
    """

    @abstractmethod
    def recur(self, builder: ModuleBuilder, state: MixerState, *inputs: Tensor) -> Tensor:
        """Add the nodes that use the state, which they change only by `state.write`.

        Each input has a row for each token, and the result is contiguous with the tokens in order.
        """

    def run_recurrence(self, builder: ModuleBuilder, state: MixerState, *inputs: Tensor) -> Tensor:
        """Call `recur` for a step's tokens, after any earlier ones that the state has not taken in yet."""
        if (drafts := state.drafts) is None:
            return self.recur(builder, state, *inputs)
        graph = builder.graph
        kept = [graph.set_rows(log, rows, drafts.written) for log, rows in zip(drafts.logs, inputs, strict=True)]
        replayed = (graph.get_rows(log, drafts.replayed) for log in kept)
        output = self.recur(replace(builder, tokens=drafts.replayed_rows), replace(state, padding=None), *replayed)
        width = math.prod(TensorHeader.from_address(output).shape) // drafts.replayed_rows
        return graph.get_rows(graph.reshape(output, width, drafts.replayed_rows), drafts.own)
