"""What a shard's layers remember of requests, on the device, and how a step finds its own part of that."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.model.blueprint import Attention, Blueprint, Rope
from shardwright.model.room import Room, whole_spans
from shardwright.model.storage import F16, F32, I32, I64, TensorType
from shardwright.wire import PAGE_TOKENS
from shardwright_worker import ggml
from shardwright_worker.cache import Lease, Pages
from shardwright_worker.layers.attention import Sight, attend
from shardwright_worker.layers.block import Block
from shardwright_worker.layers.recurrent import recur
from shardwright_worker.layers.stack import Mix


@dataclass(frozen=True)
class Inputs:
    spans: tuple[int, ...]  # for each size of window
    values: list[NDArray[Any]]


class State:
    def __init__(self, device: ggml.Device, model: Blueprint, layers: range, room: Room) -> None:
        self._model, self._room = model, room
        attentions = {i: mixer for i in layers if isinstance(mixer := model.layers[i].mixer, Attention)}
        self._windows = list(dict.fromkeys(attention.window for attention in attentions.values()))
        self._recurrent = [index for index in layers if index not in attentions]
        slotted = self._recurrent or any(map(room.ring, self._windows))
        self.pages = Pages(room.cache_tokens, room.slots if slotted else None)
        shapes: dict[int | Rope, list[tuple[TensorType, tuple[int, int, int]]]] = {}
        for index in layers:
            mixer = model.layers[index].mixer
            if not isinstance(mixer, Attention):
                shapes[index] = [(F32, (values, room.slots, 1)) for values in mixer.state_values]
                continue
            shapes[mixer.rope] = [(F32, (len(mixer.rope.slowdowns), 1, 1))]
            if mixer.reads is None:
                shapes[index] = [(F16, (mixer.key_width, room.cells(mixer.window), 1))] * 2
        self.storage = ggml.Storage(device.buffer_type, *(shape for group in shapes.values() for shape in group))
        self.storage.clear()  # masked cells still take part in sums, so none may be NaN
        made = iter(self.storage.tensors)
        self._tensors = {key: [next(made) for _ in group] for key, group in shapes.items()}
        for rope in {attention.rope for attention in attentions.values()}:
            ggml.write(self._tensors[rope][0], np.array(rope.slowdowns_for(room.max_seq_len), np.float32))

    @property
    def widest(self) -> tuple[int, ...]:
        return tuple(map(self._room.cells, self._windows))

    def mixing(self, g: ggml.Graph, tokens: int, spans: tuple[int, ...]) -> tuple[list[ggml.Tensor], Mix]:
        """A graph's inputs, in the order of `advance`, and the way to run mixers on them."""
        sights = {
            window: Sight(span, g.input(I32, tokens), g.input(I64, tokens), g.input(F16, span, tokens))
            for window, span in zip(self._windows, spans, strict=True)
        }
        slot = [g.input(I32, 1)] if self._recurrent else []

        def mix(b: Block, index: int, x: ggml.Tensor) -> ggml.Tensor:
            mixer = self._model.layers[index].mixer
            if not isinstance(mixer, Attention):
                return recur(b, mixer, self._tensors[index], slot[0], x)
            cache = self._tensors[index if mixer.reads is None else mixer.reads]
            return attend(b, mixer, cache, sights[mixer.window], self._tensors[mixer.rope][0], x)

        inputs = [tensor for sight in sights.values() for tensor in (sight.positions, sight.cells, sight.mask)]
        return inputs + slot, mix

    def advance(self, lease: Lease, tokens: int) -> Inputs:
        """Make room for a request's next tokens. Raises CacheFullError."""
        position = lease.length
        self.pages.grow(lease, tokens)
        spans, values = [], list[NDArray[Any]]()
        for window in self._windows:
            if ring := self._room.ring(window):
                cells = lease.slot * ring + np.arange(max(lease.length - ring, 0), lease.length) % ring
                # The same span for all that run, so that they share a graph.
                spans.append(whole_spans(self.pages.slots_reach * ring))
            else:
                cells = lease.cells()
                spans.append(whole_spans((max(lease.pages) + 1) * PAGE_TOKENS))
            positions = np.arange(position, lease.length, dtype=np.int32)
            values += [positions, cells[-tokens:], _mask(cells, tokens, spans[-1], window or len(cells))]
        return Inputs(tuple(spans), values + [np.array([lease.slot], np.int32)] * bool(self._recurrent))

    def forget(self, slot: int) -> None:
        """What the slot's last request left in recurrent layers."""
        for index in self._recurrent:
            mixer = self._model.layers[index].mixer
            assert not isinstance(mixer, Attention)
            for tensor, values in zip(self._tensors[index], mixer.state_values, strict=True):
                ggml.write(tensor, np.zeros(values, np.float32), F32.size(slot * values))


def _mask(cells: NDArray[np.int64], tokens: int, span: int, window: int) -> NDArray[np.float16]:
    """`cells` are those of the latest positions in order, and end with the step's own."""
    mask, first = np.full((tokens, span), -np.inf, np.float16), len(cells) - tokens
    mask[0, cells[max(first + 1 - window, 0) : first + 1]] = 0
    for row in range(1, tokens):
        mask[row] = mask[row - 1]
        mask[row, cells[first + row]] = 0
        if first + row >= window:
            mask[row, cells[first + row - window]] = -np.inf
    return mask
