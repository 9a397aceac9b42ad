"""The tensors of a shard's KV cache and recurrent state, on the device."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity
from shardwright.model.blueprint import Blueprint
from shardwright.model.storage import F16, F32, I32, TensorType
from shardwright.protocol.frames import PAGE_TOKENS, LinkError, RankStep
from shardwright_worker import ggml
from shardwright_worker.kv_cache import backends
from shardwright_worker.kv_cache.allocator import BlockTable, PageAllocator, PagedEntry
from shardwright_worker.kv_cache.conversion import reserve_conversion
from shardwright_worker.kv_cache.draft_log import DraftLog, NoCacheAccess
from shardwright_worker.kv_cache.padding import PaddedBatch, RowLayout
from shardwright_worker.kv_cache.page_names import Page
from shardwright_worker.kv_cache.slots import SlotStore, SlotTensor
from shardwright_worker.layers.base import CacheAccess, MixerState, PrefillPadding, SparseAccess, StateSpec
from shardwright_worker.layers.registry import mixer_module

PageSwaps = tuple[tuple[int, int], ...]  # pairs of pages whose contents change places, in order


class KvStorage:
    """All that a shard's mixers keep of requests. It knows each mixer only by the tensors that it asks for."""

    def __init__(self, device: ggml.Device, model: Blueprint, layers: range, capacity: ShardCapacity) -> None:
        self._capacity = capacity
        self._hidden_size = model.hidden_size
        self._mixers = {index: model.layers[index].mixer for index in layers}
        self._specs = {index: mixer_module(mixer).state_spec(capacity) for index, mixer in self._mixers.items()}
        attention_shapes = [spec.attention for spec in self._specs.values() if spec.attention]
        windows = list(dict.fromkeys(shape.window for shape in attention_shapes))
        self._attends = bool(attention_shapes)
        self.is_recurrent = any(spec.recurrent for spec in self._specs.values())
        has_slots = self.is_recurrent or any(map(capacity.sliding_window_cells, windows))
        self.pages = PageAllocator(capacity.cache_tokens, capacity.slots if has_slots else None, capacity.checkpoints)
        # How far back a request may start again, as it does after rejected draft tokens.
        # The draft log knows the limit of recurrent layers.
        self.draft_log = DraftLog(self._mixers, capacity)
        if any(map(capacity.sliding_window_cells, windows)):
            self._max_rewind = capacity.step_tokens  # a sliding-window cache holds a step more than its window
        else:
            self._max_rewind = capacity.cache_tokens
        self._max_recurrent_batch = self._count_recurrent_batch()
        self.last_tokens = {spec.last_tokens for spec in self._specs.values() if spec.last_tokens}
        self._cells = backends.CellMap(self.pages, capacity, windows)
        sparsities = [spec.sparsity for spec in self._specs.values() if spec.sparsity]
        self.is_sparse = bool(sparsities)
        self.backend: backends.AttentionBackend
        if sparsities:
            self.backend = backends.PickedCells(self._cells, sparsities, device.is_gpu)
            self._max_recurrent_batch = min(self._max_recurrent_batch, capacity.head_rows)  # which bounds its tiles
        else:
            self.backend = backends.choose(device, attention_shapes, self._cells, self._count_spare_cells(model))
        self._allocate_tensors(device)
        self.slots = SlotStore(self._slot_tensors(), capacity)
        if device.has_conversion_buffer and not self.is_sparse:
            try:
                self._reserve_conversion(device)
            except ggml.EngineError:
                self.storage.free()
                raise

    def allocate(
        self, table: BlockTable, position: int, tokens: int, drafts: int = 0, following: tuple[int, ...] = ()
    ) -> PagedEntry:
        """Find cells for a request's next tokens. Raises CacheFullError."""
        if table.max_length - position > self._max_rewind:
            raise LinkError(f"these layers cannot go back from position {table.max_length} to {position}")
        if self.is_recurrent:
            if table.has_slot and table.length and position < (taken_in := self.draft_log.pending(table.slot).start):
                raise LinkError(f"these layers cannot go back from position {taken_in} to {position}")
            if drafts > self.draft_log.tokens:
                raise LinkError(f"these layers can take back {self.draft_log.tokens} draft tokens, not {drafts}")
        entry = self.pages.allocate(table, position, tokens)
        return replace(entry, drafts=drafts, following=following) if drafts or following else entry

    def batches(self, entries: list[PagedEntry]) -> Iterator[list[PagedEntry]]:
        """Split a step for recurrent layers, which take one request's tokens, or one token each of several."""
        if not self.is_recurrent:
            yield entries
            return
        batch: list[PagedEntry] = []
        for entry in entries:
            if batch and (_runs_alone(entry) or _runs_alone(batch[0]) or len(batch) >= self._max_recurrent_batch):
                yield batch
                batch = []
            if entry.drafts and entry.tokens > self.draft_log.tokens:  # the log has no room for those before the drafts
                settled, drafts = entry.split(entry.tokens - entry.drafts)
                yield [settled]
                batch = [drafts]
                continue
            batch.append(entry)
        yield batch

    def arrange(self, entries: list[PagedEntry]) -> PaddedBatch:
        """Lay one of `batches` out as the rows of a graph."""
        return self.backend.arrange(entries, self._forbids_padding(entries))

    def suits_any_rank(self, entries: list[PagedEntry]) -> bool:
        """Return whether they are one batch on every attention back end. A group's ranks may be on unlike devices."""
        if len(entries) == 1:
            return True
        strictest = backends.CellLists(self._cells)
        batch = strictest.arrange(entries, self._forbids_padding(entries))
        if self._attends and ggml.InputBuffer.needed(strictest.input_shapes(batch)) > strictest.input_bytes:
            return False
        return batch.layout.rows <= self._capacity.step_tokens and len(entries) <= self._capacity.head_rows

    def input_shapes(self, batch: PaddedBatch) -> ggml.InputShapes:
        shapes = ggml.InputShapes()
        if self.is_recurrent:
            shapes["slots"] = I32, (len(batch.entries),)
            if batch.entries[0].drafts:
                shapes |= self.draft_log.input_shapes(batch.entries[0], batch.layout.rows)
            elif self.backend.pads and not self._forbids_padding(batch.entries):
                shapes["is_token"] = F32, (1, batch.layout.rows)
                for count in self.last_tokens:
                    shapes["last_rows", count] = I32, (count,)
        return shapes | self.attention_input_shapes(batch)

    def attention_input_shapes(self, batch: PaddedBatch) -> ggml.InputShapes:
        positions: ggml.InputShapes = {"positions": (I32, (batch.layout.rows,))} if self._attends else {}
        return positions | self.backend.input_shapes(batch)

    def bind(
        self, graph: ggml.Graph, layout: RowLayout, requests: int, inputs: ggml.InputTensors
    ) -> dict[int, MixerState]:
        """Return each layer's state, for a graph that has these inputs."""
        return self._bind(self.backend.bind(graph, layout, inputs), requests, inputs)

    def bind_recurrent(self, inputs: ggml.InputTensors) -> dict[int, MixerState]:
        """Do as `bind` does, for a graph that runs only one request's recurrences."""
        return self._bind(NoCacheAccess(), 1, inputs)

    def _bind(self, access: CacheAccess, requests: int, inputs: ggml.InputTensors) -> dict[int, MixerState]:
        drafts = self.draft_log.bind(inputs)
        paddings = {
            index: PrefillPadding(inputs["is_token"], inputs["last_rows", spec.last_tokens])
            for index, spec in self._specs.items()
            if spec.last_tokens and "is_token" in inputs
        }
        return {
            index: MixerState(
                spec=self._specs[index],
                kv_cache=self._kv_caches[index if mixer.kv_source_layer is None else mixer.kv_source_layer],
                recurrent=self._recurrent_states[index],
                constants=[self._constants[values] for values in self._specs[index].constants],
                access=access,
                positions=inputs.get("positions"),
                slots=inputs.get("slots"),
                requests=requests,
                padding=paddings.get(index),
                sparse=self._sparse_access(access, index),
                drafts=drafts.get(index),
            )
            for index, mixer in self._mixers.items()
        }

    def fill(self, batch: PaddedBatch, inputs: ggml.InputArrays) -> None:
        """Write the values of the inputs that `input_shapes` names."""
        if self.is_recurrent:
            for entry, row in batch.with_rows():  # it is the only entry, or each has one row
                inputs["slots"][row] = entry.table.slot
                if entry.position == 0:
                    self._clear_slot(entry.table.slot)
                if entry.drafts:
                    self.draft_log.fill(entry, inputs)
                else:
                    self.draft_log.set_state(entry.table.slot, entry.position + entry.tokens)
        if "is_token" in inputs:
            (entry,) = batch.entries
            inputs["is_token"][: entry.tokens] = 1
            inputs["is_token"][entry.tokens :] = 0
            for count in self.last_tokens:
                inputs["last_rows", count][:] = range(entry.tokens - count, entry.tokens)
        self.fill_attention(batch, inputs)

    def fill_attention(self, batch: PaddedBatch, inputs: ggml.InputArrays) -> None:
        if self._attends:
            positions = inputs["positions"]
            positions[:] = 0
            for entry, row in batch.with_rows():
                positions[row : row + entry.tokens] = range(entry.position, entry.position + entry.tokens)
        self.backend.fill(batch, inputs)

    def compact(self, entries: list[PagedEntry], for_other_ranks: bool) -> PageSwaps:
        """Plan to move these entries' pages to the start of the KV cache, if any back end needs that.

        A span costs the same whoever holds its pages, so those that are only kept for reuse must not widen it.
        """
        if not (for_other_ranks or self.backend.reads_others_cells):
            return ()
        return tuple(pair for entry in entries for pair in self.pages.compact(entry.table))

    def entries_of(self, step: RankStep) -> list[PagedEntry]:
        """Return a step's entries, with the pages and the slots that rank 0 allocated."""
        entries = [
            PagedEntry(BlockTable(position + tokens, slot=slot, pages=list(map(Page, pages))), position, tokens, drafts)
            for position, tokens, slot, pages, drafts in step.entries
        ]
        page_lists = [*(entry.pages for entry in step.entries), *step.swaps]
        highest_page = max(map(max, page_lists))
        highest_slot = max(entry.slot for entry in step.entries)
        has_room = not self.is_recurrent or all(entry.drafts <= self.draft_log.tokens for entry in entries)
        if highest_page >= self.pages.total or highest_slot >= self._capacity.slots or not has_room:
            raise LinkError("a RankStep frame does not suit this shard's KV cache")
        return entries

    def swap_rounds(self, swaps: PageSwaps) -> list[NDArray[np.int32]]:
        """Return the inputs "to" and "from" of `build_swap`, for a step's worth of cells at a time."""
        if not swaps or not self._paged_tensors():
            return []
        pairs = max(self._capacity.step_tokens // (2 * PAGE_TOKENS), 1)
        rounds = []
        for start in range(0, len(swaps), pairs):
            sources: dict[int, int] = {}  # by the page that they end up in
            for first, second in swaps[start : start + pairs]:
                sources[first], sources[second] = sources.get(second, second), sources.get(first, first)
            cells = np.full((2, 2 * pairs * PAGE_TOKENS), self._cells.spare(None), np.int32)
            pages = np.array([list(sources), list(sources.values())])
            moved = (pages[:, :, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).reshape(2, -1)
            cells[:, : moved.shape[1]] = moved
            rounds.append(cells)
        return rounds

    def build_swap(self, graph: ggml.Graph, inputs: ggml.InputTensors) -> dict[str, ggml.Tensor]:
        """Build the graph that moves cells within the device. It has no outputs.

        Cells pass through F32. That loses nothing of Q8_0 either: a block's largest code is 127, so quantizing its
        values again gives the same scale and the same codes.
        """
        for tensor in self._paged_tensors():
            graph.set_rows(tensor, graph.get_rows(tensor, inputs["from"]), inputs["to"])
        return {}

    def wipe(self, entries: list[PagedEntry], layers: Collection[int] = ()) -> bool:
        """Zero what a step that was not finite has written, since a mask does not hide NaN.

        Returns whether the NaN could have spread from one entry to another.
        """
        if not self.backend.reads_others_cells:
            return False
        for index in layers or self._specs:
            spec = self._specs[index]
            for tensor, values in zip(self._kv_caches[index], spec.kv_cache, strict=True):
                for entry in entries:
                    for cell in self._cells.visible(entry, self._mixers[index].window)[-entry.tokens :].tolist():
                        ggml.zero(tensor, spec.cache_type.size(cell * values), spec.cache_type.size(values))
        return True

    def recurrent_state(self, index: int) -> list[ggml.Tensor]:
        """Return the tensors of a layer's recurrent state, each with a row for each slot."""
        return self._recurrent_states[index]

    def own_tensors(self) -> Iterator[tuple[int, StateSpec, list[ggml.Tensor], bool]]:
        """Yield each layer's KV cache with any entries, and its recurrent state, and whether it is the latter."""
        for index, spec in self._specs.items():
            if tensors := self._kv_caches[index] + self._entries[index]:
                yield index, spec, tensors, False
            if tensors := self._recurrent_states[index]:
                yield index, spec, tensors, True

    def _sparse_access(self, access: CacheAccess, index: int) -> SparseAccess | None:
        spec = self._specs[index]
        if spec.sparsity and isinstance(access, backends.PickedAccess):
            return access.of_layer(spec, self._entries[index], self._recurrent_states[index])
        return None

    def _forbids_padding(self, entries: list[PagedEntry]) -> bool:
        """Return whether recurrent layers must have these entries as they are.

        A row that pads a decode batch would need a slot, and would read and write a whole state. And a prefill that
        is padded must itself hold all the tokens whose inputs the state keeps.
        """
        return self.is_recurrent and entries[0].tokens < max([2, *self.last_tokens])

    def _count_spare_cells(self, model: Blueprint) -> int:
        """Return how many cells fit in what the plan counts for a feed-forward block's work, beyond its mixer's."""
        counts = []
        for index, mixer in self._mixers.items():
            if shape := self._specs[index].attention:
                feed_forward = model.layers[index].feed_forward.working_values(self._hidden_size)
                spare_values = max(feed_forward - mixer.working_values(self._hidden_size), 0)
                counts.append(F32.size(self._capacity.step_tokens * spare_values) // backends.gathered_bytes(shape))
        return min(counts, default=0)

    def _count_recurrent_batch(self) -> int:
        """Return for how many requests' recurrent state the working memory of a step has space, three times over."""
        step_tokens = self._capacity.step_tokens
        counts = [
            step_tokens * self._mixers[index].working_values(self._hidden_size) // 3 // sum(spec.recurrent)
            for index, spec in self._specs.items()
            if spec.recurrent
        ]
        return min(counts, default=0)

    def _allocate_tensors(self, device: ggml.Device) -> None:
        specs = self._specs
        constants = list(dict.fromkeys(values for spec in specs.values() for values in spec.constants))
        shapes: list[tuple[TensorType, ggml.TensorShape]] = []
        for spec in specs.values():
            shapes += [(F32, (values, self._capacity.slots, 1)) for values in spec.recurrent]
        for index, spec in specs.items():
            cells = self._cells.spare(self._mixers[index].window) + 1
            shapes += [(spec.cache_type, (values, cells, 1)) for values in spec.kv_cache]
        entries = {index: self._entry_shapes(spec) for index, spec in specs.items()}
        shapes += [(F16, shape) for own in entries.values() for shape in own]
        shapes += [(F32, (len(values), 1, 1)) for values in constants]
        self.storage = ggml.Storage(device.buffer_type, *self.draft_log.tensor_shapes(), *shapes)
        self.storage.clear()  # masked cells still take part in sums, so none may be NaN
        tensors = iter(self.storage.tensors)
        self.draft_log.take_tensors(tensors)
        self._recurrent_states = {index: [next(tensors) for _ in spec.recurrent] for index, spec in specs.items()}
        self._kv_caches = {index: [next(tensors) for _ in spec.kv_cache] for index, spec in specs.items()}
        self._entries = {index: [next(tensors) for _ in own] for index, own in entries.items()}
        self._constants = dict(zip(constants, tensors, strict=True))
        for values, tensor in self._constants.items():
            ggml.write(tensor, np.array(values, np.float32))

    def _entry_shapes(self, spec: StateSpec) -> list[ggml.TensorShape]:
        if spec.sparsity and isinstance(self.backend, backends.PickedCells):
            return [(values, self.backend.entry_rows(spec.sparsity), 1) for values in spec.sparsity.entry_sizes]
        return []

    def _reserve_conversion(self, device: ggml.Device) -> None:
        capacity = self._capacity
        quantized = {
            spec.attention: self._kv_caches[index]
            for index, spec in self._specs.items()
            if spec.kv_cache and spec.attention and spec.attention.is_quantized
        }
        if quantized:
            largest = max(quantized, key=lambda shape: shape.kv_size * capacity.cells(shape.window))
            cells = capacity.cells(largest.window)
            reserve_conversion(device, largest, quantized[largest], cells, capacity.step_tokens)

    def _paged_tensors(self) -> list[ggml.Tensor]:
        return [
            tensor
            for index, kv_cache in self._kv_caches.items()
            if not self._capacity.sliding_window_cells(self._mixers[index].window)
            for tensor in kv_cache
        ]

    def _slot_tensors(self) -> list[SlotTensor]:
        tensors = []
        for index, spec in self._specs.items():
            for tensor, values in zip(self._recurrent_states[index], spec.recurrent, strict=True):
                tensors.append(SlotTensor(tensor, F32.size(values)))
            window = self._mixers[index].window
            if cells := self._capacity.sliding_window_cells(window):
                for tensor, values in zip(self._kv_caches[index], spec.kv_cache, strict=True):
                    tensors.append(
                        SlotTensor(tensor, spec.cache_type.size(PAGE_TOKENS * values), cells // PAGE_TOKENS, window)
                    )
        return tensors

    def _clear_slot(self, slot: int) -> None:
        """Zero the recurrent state that the slot's last request left."""
        self.draft_log.set_state(slot, 0)
        for index, spec in self._specs.items():
            for tensor, values in zip(self._recurrent_states[index], spec.recurrent, strict=True):
                ggml.zero(tensor, F32.size(slot * values), F32.size(values))


def _runs_alone(entry: PagedEntry) -> bool:
    return entry.tokens > 1 or entry.drafts > 0
