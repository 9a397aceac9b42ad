"""Running batches through a shard's layers and its head: their graphs, and what goes in and comes out."""

import time
from collections.abc import Iterator
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity
from shardwright.api.slices import Slice, token_ids
from shardwright.api.spec import Precision
from shardwright.model.storage import F32, I32
from shardwright.protocol.frames import LinkError, pages_for
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import BlockTable, Page, PagedEntry
from shardwright_worker.kv_cache.padding import PaddedBatch, RowLayout, round_up
from shardwright_worker.kv_cache.storage import KvStorage, Swaps
from shardwright_worker.layers.block import Block
from shardwright_worker.layers.decoder import graph_tensors, run_head, run_layers
from shardwright_worker.loading.weights import Weights
from shardwright_worker.runner.graph_cache import CachedGraph, GraphCache, Outputs
from shardwright_worker.runner.lm_head import TOP_K, build_head

_END_TENSORS = 96  # that a graph has beside those of its layers
_KEPT_PADDED, _KEPT_EXACT = 64, 16  # graphs
_HEAD_UNIT = 16


class ForwardPass:
    """Its caller holds the device's lock."""

    def __init__(
        self, weights: Weights, layers: range, precision: Precision, capacity: ShardCapacity, own: Slice | None
    ) -> None:
        checkpoint, self._device = weights.seen_by(own), weights.device
        self.model = model = checkpoint.blueprint
        self.ids = token_ids(own.vocabulary, model.vocab_size) if own else range(model.vocab_size)
        self.busy_since: float | None = None
        self._capacity, self._is_slice = capacity, bool(own)
        self._width = model.link_width(layers.start)
        scales = {"table": model.embedding_scale, "layer_table": model.layer_inputs**0.5}
        tables = {name: checkpoint.embedding[name][0] for name in scales if name in checkpoint.embedding}
        self._tables = [(weights.table(it, precision), scales[name]) for name, it in tables.items() if not layers.start]
        self._layers = {index: weights.tensors(checkpoint.layers[index], precision) for index in layers}
        self._embedding = weights.beside_tables(checkpoint.embedding, precision) if layers.start == 0 else None
        self._head = weights.tensors(checkpoint.head, precision) if layers.stop == len(checkpoint.layers) else {}
        self._takes_top = model.vocab_size > TOP_K and self._device.has_top_k(model.vocab_size, TOP_K)
        self.state = KvStorage(self._device, model, layers, capacity)
        most_tensors = _END_TENSORS + sum(graph_tensors(model.layers[index]) for index in layers)
        input_bytes = capacity.step_tokens * (F32.size(self._width) + I32.size(3)) + self.state.backend.input_bytes
        kept = _KEPT_PADDED if self.state.backend.pads or self._device.is_gpu else _KEPT_EXACT
        try:
            self.programs = GraphCache(self._device, most_tensors, input_bytes, self._is_slice, kept)
        except ggml.EngineError:
            self.state.storage.free()
            raise
        try:
            self._reserve()
        except ggml.EngineError:
            self.free()
            raise

    def batches(self, seats: list[PagedEntry]) -> Iterator[tuple[PaddedBatch, ggml.InputShapes]]:
        """The seats in their order, in as few batches as the layers and the room for padding allow."""
        for group in self.state.batches(seats):
            batch = self.state.backend.arrange(group)
            shapes = self.input_shapes(batch)
            if self._fits(batch, shapes) and (not self._is_slice or self.state.suits_any_rank(group)):
                yield batch, shapes
            elif half := len(group) // 2:
                yield from self.batches(group[:half])
                yield from self.batches(group[half:])
            else:
                raise LinkError(f"a step goes beyond the context of {self._capacity.max_seq_len} tokens")

    def input_shapes(self, batch: PaddedBatch) -> ggml.InputShapes:
        """Those that graphs take views of come first, since only the lengths of the last ones change."""
        hidden: ggml.InputShapes = {"hidden": (F32, (self._width, batch.layout.rows))}
        return hidden | {"head_rows": (I32, (self._capacity.head_rows,))} | self.state.input_shapes(batch)

    def build_ahead(self, sizes: list[int], wanted: int) -> None:
        """The graph for seats of these sizes, of whose tokens so many have their logits wanted."""
        seats = [PagedEntry(BlockTable(tokens, pages=[Page(0)] * pages_for(tokens)), 0, tokens) for tokens in sizes]
        batch = self.state.backend.arrange(seats)
        shapes = self.input_shapes(batch)
        if self._fits(batch, shapes):
            head_rows = self._head_rows(batch, wanted) if self._head and not self._is_slice else None
            self._program(batch.layout, shapes, len(seats), head_rows)

    def embed(self, ids: NDArray[np.int32]) -> NDArray[np.float32]:
        """A slice has zeros for the ids that it lacks."""
        parts = []
        for table, scale in self._tables:
            parts.append(rows := table.look_up(ids - self.ids.start))
            if scale != 1:
                rows *= np.float32(scale)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def prepare(
        self, batch: PaddedBatch, shapes: ggml.InputShapes, given: NDArray[np.float32], head: list[int] | None
    ) -> tuple[CachedGraph, list[int] | slice]:
        """The batch's graph with its inputs filled in, and the rows of its tokens.

        With `head`, the graph ends with the logits of those tokens in place of activations.
        """
        head_rows = None if head is None else self._head_rows(batch, len(head))
        program = self._program(batch.layout, shapes, len(batch.seats), head_rows)
        inputs, rows = program.inputs, batch.rows_of_tokens()
        hidden, where = inputs["hidden"], slice(len(rows)) if rows == list(range(len(rows))) else rows
        if len(rows) < len(hidden):
            # A copy of a token chooses the experts that the token does, so that no other has to be read.
            hidden[len(rows) if isinstance(where, slice) else 0 :] = given[0]
        hidden[where] = given
        self.state.fill(batch, inputs)
        if head is not None and head_rows:
            inputs["head_rows"][:head_rows] = [rows[token] for token in head] + [rows[0]] * (head_rows - len(head))
        return program, where

    def run_head(self, hidden: NDArray[np.float32], alone: bool) -> ggml.Tensor:
        """Apart from the layers. Returns the logits."""
        program = self._head_program(len(hidden))
        program.inputs["hidden"][:] = hidden
        self.run(program, alone)
        return program.outputs["logits"]

    def swap(self, swaps: Swaps) -> None:
        for shapes, values in self.state.moves(swaps):
            program = self.programs.get(("swap",), shapes, self.state.build_move)
            for name, cells in values.items():
                program.inputs[name][:] = cells
            self.run(program, alone=False)

    def run(self, program: CachedGraph, alone: bool, pause: ggml.Pause | None = None) -> float:
        """Returns the seconds that it took, without those of waiting."""
        self.busy_since = time.monotonic()
        try:
            self.programs.inputs.upload(program.input_bytes)
            self._device.compute(program.graph, alone and not self._is_slice, pause)
            return time.monotonic() - self.busy_since
        finally:
            self.busy_since = None

    def free(self) -> None:
        self.programs.free()
        self.state.storage.free()

    def _reserve(self) -> None:
        """The largest graphs come first, so that a lack of memory shows now and not in the middle of an answer."""
        self.build_ahead([self._capacity.step_tokens], self._capacity.head_rows)
        if self._head:
            self._head_program(self._capacity.head_rows)

    def _fits(self, batch: PaddedBatch, shapes: ggml.InputShapes) -> bool:
        return batch.layout.rows <= self._capacity.step_tokens and self.programs.inputs.holds(shapes)

    def _head_rows(self, batch: PaddedBatch, wanted: int) -> int:
        if not self.state.backend.pads:
            return wanted
        if batch.layout.rows <= self._capacity.head_rows and wanted == sum(seat.tokens for seat in batch.seats):
            return batch.layout.rows
        return min(round_up(wanted or 1, _HEAD_UNIT), self._capacity.head_rows)

    def _program(self, layout: RowLayout, shapes: ggml.InputShapes, seats: int, head_rows: int | None) -> CachedGraph:
        requests = seats if self.state.recurrent else 1
        build = partial(self._build, layout, requests, head_rows)
        return self.programs.get(("layers", layout, requests, head_rows), shapes, build)

    def _head_program(self, rows: int) -> CachedGraph:
        def build(g: ggml.Graph, inputs: ggml.InputTensors) -> Outputs:
            return {"logits": g.output(run_head(Block(g, self.model, self._head, rows), inputs["hidden"]))}

        return self.programs.get(("head", rows), {"hidden": (F32, (self.model.width, rows))}, build)

    def _build(
        self, layout: RowLayout, requests: int, head_rows: int | None, g: ggml.Graph, inputs: ggml.InputTensors
    ) -> Outputs:
        model, rows = self.model, layout.rows
        blocks = {index: Block(g, model, weights, rows, self._is_slice) for index, weights in self._layers.items()}
        embedding = None if self._embedding is None else Block(g, model, self._embedding, rows)
        hidden = run_layers(blocks, embedding, self.state.mixing(g, layout, requests, inputs), inputs["hidden"])
        if head_rows is None:
            return {"hidden": g.output(hidden)}
        outputs = {"sums": g.output(g.sum_rows(hidden))}  # enough to tell which rows are not finite
        if head_rows:
            chosen = g.get_rows(hidden, g.view(inputs["head_rows"], (head_rows, 1, 1), (head_rows,) * 2, kind=I32))
            outputs |= build_head(Block(g, model, self._head, head_rows), chosen, self._takes_top)
        return outputs
