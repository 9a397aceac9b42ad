"""Running batches through a shard's layers and its LM head: their graphs, and what goes in and comes out."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity, sparse_graph_bytes
from shardwright.api.slices import Slice, token_ids
from shardwright.api.spec import Precision
from shardwright.model.layers.streams.ngram_embedding import WithNgramEmbedding
from shardwright.model.storage import F32, I32
from shardwright.protocol.frames import LinkError, pages_for
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import BlockTable, PagedEntry
from shardwright_worker.kv_cache.padding import PaddedBatch, RowLayout, round_up
from shardwright_worker.kv_cache.page_names import Page
from shardwright_worker.kv_cache.storage import KvStorage, PageSwaps
from shardwright_worker.layers.builder import ModuleBuilder
from shardwright_worker.layers.decoder import build_layers, build_lm_head, max_graph_tensors
from shardwright_worker.loading.weights import Weights
from shardwright_worker.runner.experts_in_ram import ExpertsInRam
from shardwright_worker.runner.graph_cache import CachedGraph, GraphCache, GraphOutputs
from shardwright_worker.runner.lm_head import TOP_K, build_logits
from shardwright_worker.runner.mtp_pass import MtpPass
from shardwright_worker.runner.ngrams import NgramLookup
from shardwright_worker.runner.settling import Settler

_END_TENSORS = 96  # that a graph has beside those of its layers
_DRAFT_TENSORS = 24  # that a recurrent layer adds to those, in a step with draft tokens
_KEPT_PADDED, _KEPT_EXACT = 64, 16  # graphs
_HEAD_UNIT = 16  # the LM head's rows are padded to a multiple of this


class ForwardPass:
    """The graphs of one shard, with its KV cache. Its caller holds the device's lock."""

    def __init__(
        self,
        weights: Weights,
        layers: range,
        precision: Precision,
        capacity: ShardCapacity,
        rank_slice: Slice | None,
        experts_in_ram: range,
    ) -> None:
        checkpoint = weights.checkpoint_for(rank_slice)
        self._device = weights.device
        self.model = model = checkpoint.blueprint
        self.ids = token_ids(rank_slice.vocabulary, model.vocab_size) if rank_slice else range(model.vocab_size)
        self.busy_since: float | None = None
        self.graph_seconds = 0.0  # that graphs have run so far, without the time of waiting for other ranks
        self._capacity = capacity
        self._tensor_parallel = bool(rank_slice)
        self._input_width = model.link_width(layers.start)
        self._reads_token_ids = any(model.layers[index].reads_token_ids for index in layers)
        scales = {"embedding": model.embedding_scale, "per_layer_embedding": model.per_layer_input_size**0.5}
        self._tables = [
            (weights.embedding_table(checkpoint.embedding[name][0], precision), scale)
            for name, scale in scales.items()
            if layers.start == 0 and name in checkpoint.embedding
        ]
        on_host = weights.experts_on_host(experts_in_ram)
        self._layers = {
            index: weights.tensors(checkpoint.layers[index], precision, on_host.get(index, ())) for index in layers
        }
        self._embedding = None
        if layers.start == 0:
            self._embedding = weights.tensors_beside_embeddings(checkpoint.embedding, precision)
        self._lm_head = weights.tensors(checkpoint.lm_head, precision) if layers.stop == len(checkpoint.layers) else {}
        self._takes_top_k = model.vocab_size > TOP_K and self._device.has_top_k(model.vocab_size, TOP_K)
        mtp = checkpoint.mtp if capacity.mtp and self._lm_head else None
        with_mtp, held = (mtp.model, range(layers.start, mtp.index + 1)) if mtp else (model, layers)
        self.kv_storage = KvStorage(self._device, with_mtp, held, capacity)
        self._ngrams: NgramLookup | None = None
        for index in layers:
            if isinstance(mixer := model.layers[index].mixer, WithNgramEmbedding):
                table = weights.embedding_table(checkpoint.layers[index]["ngram_table"][0], precision)
                self._ngrams = NgramLookup(mixer, table, self.kv_storage.recurrent_state(index))
        max_tensors = _END_TENSORS + sum(max_graph_tensors(model, with_mtp.layers[index]) for index in held)
        max_tensors += _DRAFT_TENSORS * len(self.kv_storage.draft_log.tensors)
        # With an id, a position, a slot, a row of the LM head, and whether it is padding.
        bytes_per_token = F32.size(self._input_width + 1) + I32.size(4)
        bytes_per_token += F32.size(model.hidden_size) if mtp else 0
        if self._ngrams:
            bytes_per_token += self._ngrams.input_bytes_per_token
        input_bytes = capacity.step_tokens * bytes_per_token + self.kv_storage.backend.input_bytes
        kept = _KEPT_PADDED if self.kv_storage.backend.pads or self._device.is_gpu else _KEPT_EXACT
        kept += _KEPT_EXACT if mtp or self.kv_storage.draft_log.tokens else 0  # for their small graphs
        is_sparse = any(layer.mixer.sparsity for layer in model.layers)
        graph_bytes = sparse_graph_bytes(len(layers), self._device.is_gpu) if is_sparse else None
        self.experts_in_ram: ExpertsInRam | None = None
        with ExitStack() as undo:
            undo.callback(self.kv_storage.storage.free)
            undo.callback(self.kv_storage.slots.free)
            self.graphs = GraphCache(self._device, max_tensors, input_bytes, self._tensor_parallel, kept, graph_bytes)
            undo.callback(self.graphs.free)
            self._settler = Settler(model, self._layers, self.kv_storage, self.graphs)
            self.mtp = (
                MtpPass(weights, mtp, precision, capacity, self.kv_storage, self.graphs, self._takes_top_k)
                if mtp
                else None
            )
            if on_host:
                in_ram = {index: self._layers[index] for index in on_host}
                self.experts_in_ram = ExpertsInRam(self._device, checkpoint, in_ram, capacity)
                undo.callback(self.experts_in_ram.free)
            self._reserve()
            self._memory = undo.pop_all()

    @property
    def size(self) -> int:
        """The bytes on the device of its KV cache and of the memory that it computes in."""
        staging = self.experts_in_ram.size if self.experts_in_ram else 0
        return self.kv_storage.storage.size + self.graphs.size + staging

    def batches(self, entries: list[PagedEntry]) -> Iterator[tuple[PaddedBatch, ggml.InputShapes]]:
        """Yield the entries in their order, in as few batches as the layers and the space for padding allow."""
        for group in self.kv_storage.batches(entries):
            batch = self.kv_storage.arrange(group)
            shapes = self.input_shapes(batch)
            if self._fits(batch, shapes) and (not self._tensor_parallel or self.kv_storage.suits_any_rank(group)):
                yield batch, shapes
            elif half := len(group) // 2:
                yield from self.batches(group[:half])
                yield from self.batches(group[half:])
            else:
                raise LinkError(f"a step goes beyond the context of {self._capacity.max_seq_len} tokens")

    def input_shapes(self, batch: PaddedBatch) -> ggml.InputShapes:
        """Return a batch's inputs. Those that graphs take views of come first, since only the last change in length."""
        hidden: ggml.InputShapes = {"hidden": (F32, (self._input_width, batch.layout.rows))}
        if self._reads_token_ids:
            hidden["token_ids"] = I32, (batch.layout.rows,)
        if self._ngrams:
            hidden |= self._ngrams.input_shapes(batch)
        hidden |= self.mtp.input_shapes(batch.layout.rows) if self.mtp else {}
        return hidden | {"head_rows": (I32, (self._capacity.head_rows,))} | self.kv_storage.input_shapes(batch)

    def build_ahead(self, sizes: list[int], wanted: int, position: int = 0) -> None:
        """Build the graph for entries of these sizes, of whose tokens so many have their logits wanted."""
        ends = [position + tokens for tokens in sizes]
        tables = [BlockTable(end, pages=[Page(0)] * pages_for(end)) for end in ends]
        entries = [PagedEntry(table, position, table.length - position) for table in tables]
        batch = self.kv_storage.arrange(entries)
        shapes = self.input_shapes(batch)
        if self._fits(batch, shapes) and len(list(self.kv_storage.batches(entries))) == 1:
            has_logits = self._lm_head and not (self._tensor_parallel or self.model.pooling)
            head_rows = self._head_rows(batch, wanted) if has_logits else None
            self._layers_graph(batch, shapes, head_rows)

    def embed(self, ids: NDArray[np.int32]) -> NDArray[np.float32]:
        """Look up the tokens' embeddings. A tensor-parallel rank has zeros for the ids that it lacks."""
        parts = []
        for table, scale in self._tables:
            rows = table.look_up(ids - self.ids.start)
            parts.append(rows)
            if scale != 1:
                rows *= np.float32(scale)
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def prepare(
        self,
        batch: PaddedBatch,
        shapes: ggml.InputShapes,
        hidden_states: NDArray[np.float32],
        head: list[int] | None,
        alone: bool,
        ids: NDArray[np.int32] | None = None,
    ) -> tuple[CachedGraph, list[int] | slice]:
        """Return the batch's graph with its inputs filled in, and the rows of its tokens.

        With `head`, the graph ends with the logits of those tokens in place of activations. The first shard gives
        the tokens' `ids`.
        """
        for entry in batch.entries:
            if entry.position:  # or else the slot still has another request's tokens
                self.settle(entry.table.slot, entry.settled_before, alone)
        head_rows = None if head is None else self._head_rows(batch, len(head))
        cached = self._layers_graph(batch, shapes, head_rows)
        inputs = cached.inputs
        rows = batch.rows_of_tokens()
        hidden = inputs["hidden"]
        token_rows = slice(len(rows)) if rows == list(range(len(rows))) else rows
        if len(rows) < len(hidden):
            # A copy of a token chooses the experts that the token does, so that no other has to be read.
            first_padding = len(rows) if isinstance(token_rows, slice) else 0
            hidden[first_padding:] = hidden_states[0]
        hidden[token_rows] = hidden_states
        self.kv_storage.fill(batch, inputs)
        if self._reads_token_ids:
            assert ids is not None
            inputs["token_ids"][:] = ids[0]
            inputs["token_ids"][token_rows] = ids
            if self._ngrams:
                self._ngrams.fill(batch, ids, inputs)
        if self.mtp:
            self.mtp.fill(batch, inputs)
        if head is not None and head_rows:
            padding = [rows[0]] * (head_rows - len(head))
            inputs["head_rows"][:head_rows] = [rows[token] for token in head] + padding
        if self.experts_in_ram:
            self.experts_in_ram.begin_batch(token_rows, len(hidden), alone)
        return cached, token_rows

    def settle(self, slot: int, tokens: int, alone: bool = False) -> None:
        """Have a slot's recurrent state take in those of the request's first tokens that are only in the draft log."""
        if cached := self._settler.prepare(slot, tokens):
            self.run(cached, alone)

    def run_lm_head(self, hidden: NDArray[np.float32], alone: bool) -> ggml.Tensor:
        """Run the LM head apart from the layers, and return the logits."""
        cached = self._lm_head_graph(len(hidden))
        cached.inputs["hidden"][:] = hidden
        self.run(cached, alone)
        return cached.outputs["logits"]

    def swap(self, swaps: PageSwaps) -> None:
        """Move pages within the device. That takes many rounds, but one copy brings it the cells of them all."""
        rounds = self.kv_storage.swap_rounds(swaps)
        while rounds:
            fitting = self.graphs.inputs.size // rounds[0].nbytes
            self._run_swap_rounds(np.array(rounds[:fitting]))
            del rounds[:fitting]

    def run(
        self, cached: CachedGraph, alone: bool, pause: ggml.PauseCallback | None = None, upload: bool = True
    ) -> None:
        self.busy_since = time.monotonic()
        try:
            if upload:
                self.graphs.inputs.upload(cached.input_bytes)
            self._device.compute(cached.graph, alone and not self._tensor_parallel, pause)
            self.graph_seconds += time.monotonic() - self.busy_since
        finally:
            self.busy_since = None

    def free(self) -> None:
        self._memory.close()

    def _run_swap_rounds(self, rounds: NDArray[np.int32]) -> None:
        """Inputs lie side by side, so as "earlier" grows, "to" and "from" come to lie on each round's cells in turn."""
        cells = rounds.shape[-1]
        for number in range(len(rounds)):
            shapes: ggml.InputShapes = {
                "earlier": (I32, (cells, 2, number)),
                "to": (I32, (cells,)),
                "from": (I32, (cells,)),
                "later": (I32, (cells, 2, len(rounds) - number - 1)),
            }
            cached = self.graphs.get(("swap",), shapes, self.kv_storage.build_swap)
            if number == 0:
                cached.inputs["to"][:], cached.inputs["from"][:] = rounds[0]
                cached.inputs["later"][:] = rounds[1:]
            self.run(cached, alone=False, upload=number == 0)

    def _reserve(self) -> None:
        """The largest graphs come first, so that a lack of memory shows now and not in the middle of an answer."""
        if self.kv_storage.is_sparse:  # its scores grow with the context
            last_step = max(self._capacity.max_seq_len - self._capacity.step_tokens, 0)
            self.build_ahead([self._capacity.step_tokens], self._capacity.head_rows, last_step)
        self.build_ahead([self._capacity.step_tokens], self._capacity.head_rows)
        if self._lm_head:
            self._lm_head_graph(self._capacity.head_rows)

    def _fits(self, batch: PaddedBatch, shapes: ggml.InputShapes) -> bool:
        return batch.layout.rows <= self._capacity.step_tokens and self.graphs.inputs.holds(shapes)

    def _head_rows(self, batch: PaddedBatch, wanted: int) -> int:
        """Return for how many rows the LM head runs, padding included."""
        if not self.kv_storage.backend.pads:
            return wanted
        if batch.layout.rows <= self._capacity.head_rows and wanted == sum(entry.tokens for entry in batch.entries):
            return batch.layout.rows
        return min(round_up(wanted or 1, _HEAD_UNIT), self._capacity.head_rows)

    def _layers_graph(self, batch: PaddedBatch, shapes: ggml.InputShapes, head_rows: int | None) -> CachedGraph:
        requests = len(batch.entries) if self.kv_storage.is_recurrent else 1
        experts = self.experts_in_ram
        staged = experts is not None and sum(entry.tokens for entry in batch.entries) >= experts.staged_from
        build = partial(self._build, batch.layout, requests, head_rows, staged)
        return self.graphs.get(("layers", batch.layout, requests, head_rows, staged, *shapes), shapes, build)

    def _lm_head_graph(self, rows: int) -> CachedGraph:
        def build(graph: ggml.Graph, inputs: ggml.InputTensors) -> GraphOutputs:
            builder = ModuleBuilder(graph, self.model, self._lm_head, rows)
            return {"logits": graph.output(build_lm_head(builder, inputs["hidden"]))}

        return self.graphs.get(("head", rows), {"hidden": (F32, (self.model.hidden_size, rows))}, build)

    def _build(
        self,
        layout: RowLayout,
        requests: int,
        head_rows: int | None,
        staged: bool,
        graph: ggml.Graph,
        inputs: ggml.InputTensors,
    ) -> GraphOutputs:
        model = self.model
        rows = layout.rows
        ids, ngrams = inputs.get("token_ids"), self._ngrams.bind(inputs) if self._ngrams else None
        builders = {
            index: ModuleBuilder(graph, model, weights, rows, self._tensor_parallel, token_ids=ids, ngrams=ngrams)
            for index, weights in self._layers.items()
        }
        if experts := self.experts_in_ram:
            builders = {index: experts.bind(builder, index, staged) for index, builder in builders.items()}
        embedding = None if self._embedding is None else ModuleBuilder(graph, model, self._embedding, rows)
        states = self.kv_storage.bind(graph, layout, requests, inputs)
        lm_head = ModuleBuilder(graph, model, self._lm_head, rows)
        hidden = build_layers(builders, states, embedding, inputs["hidden"], lm_head)
        if head_rows is None or self.mtp:
            outputs = {"hidden": graph.output(hidden)}
        else:
            outputs = {"sums": graph.output(graph.sum_rows(hidden))}  # enough to tell which rows are not finite
        if self.mtp:
            self.mtp.build_cells(graph, rows, states, hidden, inputs)
        if head_rows:
            row_numbers = graph.view(inputs["head_rows"], (head_rows, 1, 1), (head_rows, head_rows), kind=I32)
            chosen = graph.get_rows(hidden, row_numbers)
            outputs |= build_logits(ModuleBuilder(graph, model, self._lm_head, head_rows), chosen, self._takes_top_k)
        return outputs
