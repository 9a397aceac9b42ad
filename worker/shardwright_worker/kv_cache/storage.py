"""What a shard's layers remember of requests, on the device."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity
from shardwright.model.blueprint import Attention, Blueprint, DeltaNet, Rope
from shardwright.model.storage import F16, F32, I32, I64, TensorType
from shardwright.protocol.frames import PAGE_TOKENS, LinkError, RankStep
from shardwright_worker import ggml
from shardwright_worker.kv_cache import backends
from shardwright_worker.kv_cache.allocator import BlockTable, Page, PageAllocator, PagedEntry
from shardwright_worker.kv_cache.padding import PaddedBatch, RowLayout
from shardwright_worker.layers.attention import attend
from shardwright_worker.layers.block import Block
from shardwright_worker.layers.decoder import Mix
from shardwright_worker.layers.gated_delta_net import recur

Swaps = tuple[tuple[int, int], ...]


class KvStorage:
    def __init__(self, device: ggml.Device, model: Blueprint, layers: range, capacity: ShardCapacity) -> None:
        self._model, self._capacity = model, capacity
        attentions = {i: mixer for i in layers if isinstance(mixer := model.layers[i].mixer, Attention)}
        self.recurrent = {i: mixer for i in layers if isinstance(mixer := model.layers[i].mixer, DeltaNet)}
        self._caches = {index: attention for index, attention in attentions.items() if attention.reads is None}
        windows = list(dict.fromkeys(attention.window for attention in attentions.values()))
        slotted = self.recurrent or any(map(capacity.sliding_window_cells, windows))
        self.pages = PageAllocator(capacity.cache_tokens, capacity.slots if slotted else None)
        # How far back a request may start again. A ring holds a step more than its window.
        self._rewind = 0 if self.recurrent else self._capacity.step_tokens if slotted else capacity.cache_tokens
        self._attends = bool(attentions)
        self._cells = backends.Cells(self.pages, capacity, windows)
        self.backend = backends.choose(device, attentions.values(), self._cells, bool(self.recurrent))
        shapes: dict[int | Rope, list[tuple[TensorType, tuple[int, int, int]]]] = {}
        shapes |= {
            i: [(F32, (values, capacity.slots, 1)) for values in n.state_values] for i, n in self.recurrent.items()
        }
        shapes |= {i: [(F16, (a.key_width, self._cells.spare(a.window) + 1, 1))] * 2 for i, a in self._caches.items()}
        shapes |= {a.rope: [(F32, (len(a.rope.slowdowns), 1, 1))] for a in attentions.values()}
        self.storage = ggml.Storage(device.buffer_type, *(shape for group in shapes.values() for shape in group))
        self.storage.clear()  # masked cells still take part in sums, so none may be NaN
        made = iter(self.storage.tensors)
        self._tensors = {key: [next(made) for _ in group] for key, group in shapes.items()}
        for rope in {attention.rope for attention in attentions.values()}:
            ggml.write(self._tensors[rope][0], np.array(rope.slowdowns_for(capacity.max_seq_len), np.float32))

    def seat(self, lease: BlockTable, position: int, tokens: int) -> PagedEntry:
        """Make room for a request's next tokens. Raises CacheFullError."""
        if lease.reach - position > self._rewind:
            raise LinkError(f"these layers cannot go back from position {lease.reach} to {position}")
        return self.pages.seat(lease, position, tokens)

    def batches(self, seats: list[PagedEntry]) -> Iterator[list[PagedEntry]]:
        """Recurrent layers take one request's tokens, or one token each of as many as there is room to compute for."""
        most = min(
            (
                self._capacity.step_tokens * n.working_values // 3 // sum(n.state_values)
                for n in self.recurrent.values()
            ),
            default=0,
        )
        batch: list[PagedEntry] = []
        for seat in seats:
            if batch and self.recurrent and (seat.tokens > 1 or batch[0].tokens > 1 or len(batch) >= most):
                yield batch
                batch = []
            batch.append(seat)
        yield batch

    def suits_any_rank(self, seats: list[PagedEntry]) -> bool:
        """Whether they are one batch on every attention back end, since a group's ranks may be on unlike devices."""
        if len(seats) == 1:
            return True
        lists = backends.CellLists(self._cells, exact=bool(self.recurrent))
        batch = lists.arrange(seats)
        has_room = ggml.InputBuffer.needed(lists.input_shapes(batch)) <= lists.input_bytes or not self._attends
        return has_room and batch.layout.rows <= self._capacity.step_tokens and len(seats) <= self._capacity.head_rows

    def input_shapes(self, batch: PaddedBatch) -> ggml.InputShapes:
        shapes = ggml.InputShapes()
        if self._attends:
            shapes["positions"] = I32, (batch.layout.rows,)
        if self.recurrent:
            shapes["slots"] = I32, (len(batch.seats),)
        return shapes | self.backend.input_shapes(batch)

    def mixing(self, g: ggml.Graph, layout: RowLayout, requests: int, inputs: ggml.InputTensors) -> Mix:
        """The way to run mixers on this state."""
        access = self.backend.bind(g, layout, inputs)

        def mix(b: Block, index: int, x: ggml.Tensor) -> ggml.Tensor:
            mixer = self._model.layers[index].mixer
            if not isinstance(mixer, Attention):
                return recur(b, mixer, self._tensors[index], inputs["slots"], requests, x)
            cache = self._tensors[index if mixer.reads is None else mixer.reads]
            return attend(b, mixer, cache, access, inputs["positions"], self._tensors[mixer.rope][0], x)

        return mix

    def fill(self, batch: PaddedBatch, inputs: ggml.InputArrays) -> None:
        if self._attends:
            positions = inputs["positions"]
            positions[:] = 0
            for seat, row in batch.placed():
                positions[row : row + seat.tokens] = range(seat.position, seat.position + seat.tokens)
        if self.recurrent:
            for seat, row in batch.placed():  # it is the only seat, or each has one row
                inputs["slots"][row] = seat.lease.slot
                if not seat.position:
                    self._forget(seat.lease.slot)
        self.backend.fill(batch, inputs)

    def gather(self, seats: list[PagedEntry], for_others: bool) -> Swaps:
        """A span costs the same whoever holds its pages, so those that are only kept must not widen it."""
        wanted = for_others or self.backend.reads_others_cells
        return tuple(pair for seat in seats for pair in self.pages.gather(seat.lease)) if wanted else ()

    def seats_of(self, order: RankStep) -> list[PagedEntry]:
        """As rank 0 lent them."""
        seats = [
            PagedEntry(BlockTable(position + tokens, slot=slot, pages=list(map(Page, pages))), position, tokens)
            for position, tokens, slot, pages in order.entries
        ]
        highest = max(map(max, [*(place.pages for place in order.entries), *order.swaps]))
        beyond = highest >= self.pages.total or max(place.slot for place in order.entries) >= self._capacity.slots
        if beyond:
            raise LinkError("an order does not suit this shard's cache")
        return seats

    def moves(self, swaps: Swaps) -> Iterator[tuple[ggml.InputShapes, dict[str, NDArray[np.int64]]]]:
        """The inputs of `build_move` that carry the swaps out, a step's worth of cells at a time."""
        pairs = max(self._capacity.step_tokens // (2 * PAGE_TOKENS), 1)
        count = 2 * pairs * PAGE_TOKENS
        for start in range(0, len(swaps) if swaps and self._paged() else 0, pairs):
            sources = dict[int, int]()  # by the page that they end up in
            for a, b in swaps[start : start + pairs]:
                sources[a], sources[b] = sources.get(b, b), sources.get(a, a)
            cells = np.full((2, count), self._cells.spare(None))
            pages = np.array([list(sources), list(sources.values())])
            moved = (pages[:, :, None] * PAGE_TOKENS + np.arange(PAGE_TOKENS)).reshape(2, -1)
            cells[:, : moved.shape[1]] = moved
            yield {"to": (I64, (count,)), "from": (I32, (count,))}, {"to": cells[0], "from": cells[1]}

    def build_move(self, g: ggml.Graph, inputs: ggml.InputTensors) -> dict[str, ggml.Tensor]:
        """Cells move within the device."""
        for tensor in self._paged():
            g.set_rows(tensor, g.get_rows(tensor, inputs["from"]), inputs["to"])
        return {}

    def wipe(self, seats: list[PagedEntry]) -> bool:
        """After a step that was not finite, since a mask does not hide NaN. Returns whether it could have spread."""
        if not self.backend.reads_others_cells:
            return False
        for index, attention in self._caches.items():
            size = F16.size(attention.key_width)
            for cell in (c for seat in seats for c in self._cells.of(seat, attention.window)[-seat.tokens :].tolist()):
                for tensor in self._tensors[index]:
                    ggml.zero(tensor, cell * size, size)
        return True

    def _paged(self) -> list[ggml.Tensor]:
        caches = (
            index
            for index, attention in self._caches.items()
            if not self._capacity.sliding_window_cells(attention.window)
        )
        return [tensor for index in caches for tensor in self._tensors[index]]

    def _forget(self, slot: int) -> None:
        """What the slot's last request left in recurrent layers."""
        for index, net in self.recurrent.items():
            for tensor, values in zip(self._tensors[index], net.state_values, strict=True):
                ggml.zero(tensor, F32.size(slot * values), F32.size(values))
