"""The weights and graphs of the last shard's layer for multi-token prediction (MTP)."""

from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from shardwright.api.capacity import ShardCapacity
from shardwright.api.spec import Precision
from shardwright.model.mtp import MtpLayer
from shardwright.model.storage import F32
from shardwright.protocol.codecs import Floats
from shardwright.protocol.frames import LinkError
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import PagedEntry
from shardwright_worker.kv_cache.padding import PaddedBatch, RowLayout
from shardwright_worker.kv_cache.storage import KvStorage
from shardwright_worker.layers.base import MixerState
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.mtp import build_mtp, build_mtp_cells
from shardwright_worker.loading.weights import Weights
from shardwright_worker.runner.graph_cache import CachedGraph, GraphCache, GraphOutputs
from shardwright_worker.runner.lm_head import build_logits


class MtpPass:
    """An MTP layer on the device. Its KV cache is in the shard's own pages, so it is shared and moved with them."""

    def __init__(
        self,
        weights: Weights,
        layer: MtpLayer,
        precision: Precision,
        capacity: ShardCapacity,
        storage: KvStorage,
        graphs: GraphCache,
        takes_top_k: bool,
    ) -> None:
        checkpoint = weights.checkpoint
        self.index = layer.index
        self._model = layer.model
        self._weights = weights.tensors(layer.weights, precision)
        self._lm_head = weights.tensors(checkpoint.lm_head, precision)
        self._table = weights.embedding_table(checkpoint.embedding["embedding"][0], precision)
        self._capacity = capacity
        self._storage = storage
        self._graphs = graphs
        self._takes_top_k = takes_top_k

    def input_shapes(self, rows: int) -> ggml.InputShapes:
        return {"next_embeddings": (F32, (self._model.hidden_size, rows))}

    def build_cells(
        self,
        graph: ggml.Graph,
        rows: int,
        states: dict[int, MixerState],
        hidden: ggml.Tensor,
        inputs: ggml.InputTensors,
    ) -> None:
        """Add the nodes that fill its KV cache from the output of the model's last layer."""
        builder = ModuleBuilder(graph, self._model, self._weights, rows)
        build_mtp_cells(builder, states[self.index], self._normed(graph, rows, hidden), inputs["next_embeddings"])

    def fill(self, batch: PaddedBatch, inputs: ggml.InputArrays) -> None:
        """Where the next token has yet to be sampled the embedding is zeros, and the cell is written again later."""
        embeddings = inputs["next_embeddings"]
        embeddings[:] = 0
        for entry, row in batch.with_rows():
            if entry.following:
                if max(entry.following) >= self._model.vocab_size:
                    raise LinkError(f"a token id is outside the vocabulary of {self._model.vocab_size}")
                embeddings[row : row + len(entry.following)] = self._table.look_up(np.array(entry.following, np.int32))

    def prepare_cells(self, entries: list[PagedEntry], hidden: Sequence[Floats]) -> Iterator[CachedGraph]:
        """Yield the graphs that write one cell for each entry. Each must be run before the next is taken."""
        batch, shapes = self._arrange(entries)
        if len(entries) > 1 and not (
            batch.layout.rows <= self._capacity.step_tokens and self._graphs.inputs.holds(shapes)
        ):
            half = len(entries) // 2
            yield from self.prepare_cells(entries[:half], hidden[:half])
            yield from self.prepare_cells(entries[half:], hidden[half:])
            return
        cached = self._graphs.get(
            ("mtp cells", batch.layout, *shapes), shapes, partial(self._build_alone, batch.layout)
        )
        self._fill_alone(batch, cached.inputs, hidden)
        yield cached

    def prepare_draft(self, entry: PagedEntry, hidden: Floats, is_own_output: bool) -> CachedGraph:
        """Return the graph that runs the layer and the LM head for one token. It leaves "hidden" beside the logits."""
        batch, shapes = self._arrange([entry])
        build = partial(self._build_draft, batch.layout, is_own_output)
        cached = self._graphs.get(("mtp draft", batch.layout, is_own_output, *shapes), shapes, build)
        self._fill_alone(batch, cached.inputs, [hidden])
        return cached

    def _arrange(self, entries: list[PagedEntry]) -> tuple[PaddedBatch, ggml.InputShapes]:
        batch = self._storage.backend.arrange(entries, exact=False)
        rows = batch.layout.rows
        hidden: ggml.InputShapes = {"hidden": (F32, (self._model.hidden_size, rows))}
        return batch, hidden | self.input_shapes(rows) | self._storage.attention_input_shapes(batch)

    def _fill_alone(self, batch: PaddedBatch, inputs: ggml.InputArrays, hidden: Sequence[Floats]) -> None:
        inputs["hidden"][:] = 0
        inputs["hidden"][batch.starts] = hidden
        self.fill(batch, inputs)
        self._storage.fill_attention(batch, inputs)

    def _normed(self, graph: ggml.Graph, rows: int, hidden: ggml.Tensor) -> ggml.Tensor:
        return ModuleBuilder(graph, self._model, self._lm_head, rows).norm("norm", hidden)

    def _build_alone(self, layout: RowLayout, graph: ggml.Graph, inputs: ggml.InputTensors) -> GraphOutputs:
        self.build_cells(graph, layout.rows, self._storage.bind(graph, layout, 1, inputs), inputs["hidden"], inputs)
        return {}

    def _build_draft(
        self, layout: RowLayout, is_own_output: bool, graph: ggml.Graph, inputs: ggml.InputTensors
    ) -> GraphOutputs:
        builder = ModuleBuilder(graph, self._model, self._weights, layout.rows)
        state = self._storage.bind(graph, layout, 1, inputs)[self.index]
        hidden = inputs["hidden"]
        normed = builder.norm("norm", hidden) if is_own_output else self._normed(graph, layout.rows, hidden)
        output = graph.output(build_mtp(builder, state, normed, inputs["next_embeddings"]))
        head = ModuleBuilder(graph, self._model, self._lm_head | {"norm": self._weights["norm"]}, layout.rows)
        return {"hidden": output} | build_logits(head, output, self._takes_top_k)
