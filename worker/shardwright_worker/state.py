"""What a shard's layers remember of requests, on the device."""

from collections.abc import Iterator

import numpy as np

from shardwright.model.blueprint import Attention, Blueprint, DeltaNet, Rope
from shardwright.model.room import Room
from shardwright.model.storage import F16, F32, I32, TensorType
from shardwright.wire import PAGE_TOKENS, LinkError, Order
from shardwright_worker import ggml
from shardwright_worker.cache import Lease, Page, Pages, Seat
from shardwright_worker.layers.attention import attend
from shardwright_worker.layers.block import Block
from shardwright_worker.layers.recurrent import recur
from shardwright_worker.layers.stack import Mix
from shardwright_worker.sights import Masks, Tables, Values

Swaps = tuple[tuple[int, int], ...]


class State:
    def __init__(self, device: ggml.Device, model: Blueprint, layers: range, room: Room) -> None:
        self._model, self._room = model, room
        attentions = {i: mixer for i in layers if isinstance(mixer := model.layers[i].mixer, Attention)}
        self.recurrent = {i: mixer for i in layers if isinstance(mixer := model.layers[i].mixer, DeltaNet)}
        self._caches = {index: attention for index, attention in attentions.items() if attention.reads is None}
        windows = list(dict.fromkeys(attention.window for attention in attentions.values()))
        slotted = self.recurrent or any(map(room.ring, windows))
        self.pages = Pages(room.cache_tokens, room.slots if slotted else None)
        # How far back a request may start again. A ring holds a step more than its window.
        self._rewind = 0 if self.recurrent else self._room.step_tokens if slotted else room.cache_tokens
        self._attends = bool(attentions)
        self._sights: Masks | Tables = Masks(self.pages, room, windows)
        if attentions and device.kernels and all(map(device.kernels.can_attend, attentions.values())):
            self._sights = Tables(device.kernels, room)
        shapes: dict[int | Rope, list[tuple[TensorType, tuple[int, int, int]]]] = {}
        shapes |= {i: [(F32, (values, room.slots, 1)) for values in n.state_values] for i, n in self.recurrent.items()}
        shapes |= {i: [(F16, (a.key_width, room.cells(a.window), 1))] * 2 for i, a in self._caches.items()}
        shapes |= {a.rope: [(F32, (len(a.rope.slowdowns), 1, 1))] for a in attentions.values()}
        self.storage = ggml.Storage(device.buffer_type, *(shape for group in shapes.values() for shape in group))
        self.storage.clear()  # masked cells still take part in sums, so none may be NaN
        made = iter(self.storage.tensors)
        self._tensors = {key: [next(made) for _ in group] for key, group in shapes.items()}
        for rope in {attention.rope for attention in attentions.values()}:
            ggml.write(self._tensors[rope][0], np.array(rope.slowdowns_for(room.max_seq_len), np.float32))

    @property
    def widest(self) -> tuple[int, ...]:
        return 1, *self._sights.widest

    def seat(self, lease: Lease, position: int, tokens: int) -> Seat:
        """Make room for a request's next tokens. Raises CacheFullError."""
        if lease.reach - position > self._rewind:
            raise LinkError(f"these layers cannot go back from position {lease.reach} to {position}")
        return self.pages.seat(lease, position, tokens)

    def batches(self, seats: list[Seat]) -> Iterator[list[Seat]]:
        """Recurrent layers take one request's tokens, or one token each of as many as there is room to compute for."""
        most = min(
            (self._room.step_tokens * n.working_values // 3 // sum(n.state_values) for n in self.recurrent.values()),
            default=0,
        )
        batch: list[Seat] = []
        for seat in seats:
            if batch and self.recurrent and (seat.tokens > 1 or batch[0].tokens > 1 or len(batch) >= most):
                yield batch
                batch = []
            batch.append(seat)
        yield batch

    def mixing(self, g: ggml.Graph, tokens: int, layout: tuple[int, ...]) -> tuple[list[ggml.Tensor], Mix]:
        """A graph's inputs, in the order of `prepare`, and the way to run mixers on them."""
        requests, (inputs, sight) = layout[0], self._sights.build(g, tokens, layout[1:])
        positions = [g.input(I32, tokens)] if self._attends else []
        slots = [g.input(I32, requests)] if self.recurrent else []

        def mix(b: Block, index: int, x: ggml.Tensor) -> ggml.Tensor:
            mixer = self._model.layers[index].mixer
            if not isinstance(mixer, Attention):
                return recur(b, mixer, self._tensors[index], slots[0], requests, x)
            cache = self._tensors[index if mixer.reads is None else mixer.reads]
            return attend(b, mixer, cache, sight, positions[0], self._tensors[mixer.rope][0], x)

        return inputs + positions + slots, mix

    def gather(self, seats: list[Seat], for_others: bool) -> Swaps:
        """A span costs the same whoever holds its pages, so those that are only kept must not widen it."""
        wanted = for_others or isinstance(self._sights, Masks)
        return tuple(pair for seat in seats for pair in self.pages.gather(seat.lease)) if wanted else ()

    def seats_of(self, order: Order) -> list[Seat]:
        """As rank 0 lent them."""
        seats = [
            Seat(Lease(position + tokens, slot=slot, pages=list(map(Page, pages))), position, tokens)
            for position, tokens, slot, pages in order.places
        ]
        highest = max(map(max, [*(place.pages for place in order.places), *order.swaps]))
        beyond = highest >= self.pages.total or max(place.slot for place in order.places) >= self._room.slots
        if beyond or len(list(self.batches(seats))) > 1:
            raise LinkError("an order does not suit this shard's cache")
        return seats

    def prepare(self, seats: list[Seat], swaps: Swaps) -> tuple[tuple[int, ...], Values]:
        """The layout of a step's graph, and the values of its inputs."""
        for seat in seats:
            if not seat.position:
                self._forget(seat.lease.slot)
        for pair in swaps:
            self._swap(pair)
        spans, values = self._sights.fill(seats)
        if self._attends:
            positions = [at for seat in seats for at in range(seat.position, seat.position + seat.tokens)]
            values.append(np.array(positions, np.int32))
        if self.recurrent:
            values.append(np.array([seat.lease.slot for seat in seats], np.int32))
        return (len(seats) if self.recurrent else 1, *spans), values

    def wipe(self, seats: list[Seat]) -> bool:
        """After a step that was not finite, since a mask does not hide NaN. Returns whether it could have spread."""
        if not isinstance(self._sights, Masks):
            return False
        for index, attention in self._caches.items():
            zeros = np.zeros(attention.key_width, np.float16)
            for cell in (c for seat in seats for c in self._sights.cells(seat, attention.window)[-seat.tokens :]):
                for tensor in self._tensors[index]:
                    ggml.write(tensor, zeros, int(cell) * zeros.nbytes)
        return True

    def _swap(self, pair: tuple[int, int]) -> None:
        for index, attention in self._caches.items():
            both = np.empty((2, PAGE_TOKENS, attention.key_width), np.float16)
            for tensor in () if self._room.ring(attention.window) else self._tensors[index]:
                for contents, page in zip(both, pair, strict=True):
                    ggml.read(tensor, contents, page * contents.nbytes)
                for contents, page in zip(both[::-1], pair, strict=True):
                    ggml.write(tensor, contents, page * contents.nbytes)

    def _forget(self, slot: int) -> None:
        """What the slot's last request left in recurrent layers."""
        for index, net in self.recurrent.items():
            for tensor, values in zip(self._tensors[index], net.state_values, strict=True):
                ggml.write(tensor, np.zeros(values, np.float32), F32.size(slot * values))
