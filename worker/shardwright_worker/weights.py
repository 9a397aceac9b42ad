"""Streaming a shard's own tensors onto its device, converting a few rows at a time."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.model.checkpoint import Checkpoint
from shardwright.model.safetensors import StoredTensor
from shardwright.model.storage import BF16, F16, F32, FLOAT_TYPES, Part, Role, TensorType, Weight
from shardwright.quantity import MIB
from shardwright.spec import Precision
from shardwright_worker import ggml

Key = tuple[Weight, TensorType]
Progress = Callable[[int, int], None]  # bytes done and in all; it may raise, to stop the load


class Weights:
    """The weights of one checkpoint that are on the device. Plans that need the same ones share them."""

    def __init__(self, checkpoint: Checkpoint, device: ggml.Device) -> None:
        self.checkpoint, self.device = checkpoint, device
        self._held: dict[Key, ggml.Storage] = {}

    def keys(self, layers: range, precision: Precision) -> set[Key]:
        config = self.checkpoint.config
        parts = [config.layer(index) for index in layers]
        parts += [config.embedding()] * (layers.start == 0) + [config.head()] * (
            layers.stop == config.num_hidden_layers
        )
        return {(weight, self.checkpoint.held_as(weight, precision)) for part in parts for weight in part.values()}

    def tensors(self, part: Part, precision: Precision) -> dict[str, ggml.Tensor]:
        held_as = self.checkpoint.held_as
        return {name: self._held[weight, held_as(weight, precision)].tensors[0] for name, weight in part.items()}

    def keep_only(self, keys: set[Key]) -> None:
        for key in self._held.keys() - keys:
            self._held.pop(key).free()

    def load(self, keys: set[Key], progress: Progress = lambda done, total: None) -> None:
        pieces = []
        for key in keys - self._held.keys():
            row = 0
            for name, rows in key[0].rows:
                pieces.append(_Piece(self.checkpoint.tensors[name], key, row))
                row += rows
        pieces.sort(key=lambda piece: (piece.stored.file, piece.stored.start))
        done, total = 0, sum(piece.stored.end - piece.stored.start for piece in pieces)
        uploads: dict[Key, _Upload] = {}
        try:
            for piece, row, block in self._blocks(pieces):
                if piece.key not in uploads:
                    uploads[piece.key] = _Upload(self.device, *piece.key)
                if uploads[piece.key].put(row, block, piece.stored.type()):
                    self._held[piece.key] = uploads.pop(piece.key).storage
                done += len(block)
                progress(done, total)
        finally:
            for upload in uploads.values():
                upload.storage.free()

    def _blocks(self, pieces: list["_Piece"]) -> Iterator[tuple["_Piece", int, bytearray]]:
        """Whole rows, about 1 MiB at a time, with the row of the weight that each block begins at."""
        for run in _adjacent(pieces):
            first, last = run[0].stored, run[-1].stored
            pending = bytearray()
            with closing(self.checkpoint.source.stream(first.file, first.start, last.end)) as chunks:
                for piece in run:
                    row_bytes = piece.stored.type().size(piece.key[0].columns)
                    rows, step = (piece.stored.end - piece.stored.start) // row_bytes, max(MIB // row_bytes, 1)
                    for row in range(0, rows, step):
                        size = min(step, rows - row) * row_bytes
                        while len(pending) < size:
                            pending += next(chunks)
                        block, pending = pending[:size], pending[size:]
                        yield piece, piece.row + row, block
                next(chunks, None)  # reaching the end keeps the connection for the next run


@dataclass(frozen=True)
class _Piece:
    stored: StoredTensor
    key: Key
    row: int


def _adjacent(pieces: Iterable[_Piece]) -> list[list[_Piece]]:
    """Neighbours in a file are fetched with one request."""
    runs: list[list[_Piece]] = []
    for piece in pieces:
        if runs and (runs[-1][-1].stored.file, runs[-1][-1].stored.end) == (piece.stored.file, piece.stored.start):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    return runs


class _Upload:
    def __init__(self, device: ggml.Device, weight: Weight, kind: TensorType) -> None:
        self._kind, self._columns = kind, weight.columns
        self._missing = kind.size(weight.columns * weight.row_count)
        self._whole: NDArray[np.uint8] | None = None
        shape = (kind, weight.columns, weight.row_count)
        # The CPU multiplies some quantized types much faster with their rows interleaved, but takes those only whole.
        if device.repacking and weight.role is Role.MATRIX and kind.name not in FLOAT_TYPES:
            self.storage = ggml.Storage(device.repacking, shape)
            if device.can_multiply(self.storage.tensors[0], weight.columns):
                self._whole = np.empty(self._missing, np.uint8)
                return
            self.storage.free()
        self.storage = ggml.Storage(device.buffer_type, shape)

    def put(self, row: int, block: bytearray, stored: TensorType) -> bool:
        """Returns whether the weight is now complete."""
        data = np.frombuffer(block, np.uint8)
        if stored != self._kind:
            values = _as_floats(data, stored).reshape(-1, self._columns)
            data = values.view(np.uint8).ravel() if self._kind == F32 else ggml.quantize(values, self._kind)
        offset = self._kind.size(row * self._columns)
        self._missing -= len(data)
        if self._whole is None:
            ggml.write(self.storage.tensors[0], data, offset)
        else:
            self._whole[offset : offset + len(data)] = data
            if not self._missing:
                ggml.write(self.storage.tensors[0], self._whole)
        return not self._missing


def _as_floats(data: NDArray[Any], kind: TensorType) -> NDArray[np.float32]:
    if kind == BF16:
        widened: NDArray[np.uint32] = np.left_shift(data.view("<u2"), 16, dtype=np.uint32)
        return widened.view(np.float32)
    return data.view("<f2" if kind == F16 else "<f4").astype(np.float32)
