"""Converting stored rows to the type in which they are run, and where in the weight cache the result goes."""

import functools
import hashlib
import math
import os
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.api.spec import Precision
from shardwright.model.checkpoint import Checkpoint
from shardwright.model.storage import F32, FP8, TensorType, Transform, WeightPiece, weights_of
from shardwright.sources.disk_cache.cache import ContentKey
from shardwright_worker import ggml
from shardwright_worker.loading.reader import Rows

_BACKGROUND_NICENESS = 10  # no lower priority, since such a thread also holds the interpreter's lock now and then


class Extent(NamedTuple):
    """A range of bytes in the weight cache."""

    key: ContentKey
    start: int
    end: int


class HeldPiece(NamedTuple):
    """A piece of a weight, and the type in which it is run."""

    piece: WeightPiece
    kind: TensorType

    @property
    def is_requantized(self) -> bool:
        """Widening a vector to F32 does not count, since it costs nothing."""
        return self.kind not in (self.piece.kind, F32)

    @property
    def stored_bytes(self) -> int:
        """The size in the checkpoint of the values that are kept, which is the unit of progress."""
        return self.piece.kind.size(self.piece.values)

    @property
    def row_bytes(self) -> int:
        return self.kind.size(self.piece.kept_columns)

    @property
    def row_count(self) -> int:
        return self.piece.values // self.piece.kept_columns

    @property
    def is_contiguous(self) -> bool:
        """Whether it is one range of a file, of which each row can be read by itself."""
        piece = self.piece
        return not (piece.rows or piece.columns or piece.scales or piece.transform is Transform.TRANSPOSE)

    def uncropped(self) -> "HeldPiece | None":
        """Return the piece without its crop, if cropping that after requantizing gives the same bytes."""
        piece = self.piece
        edges = [piece.shape[-1], *(edge for span in piece.columns for edge in (span.start, span.stop))]
        if not (piece.rows or piece.columns) or any(edge % self.kind.block_values for edge in edges):
            return None
        return HeldPiece(replace(piece, rows=(), columns=()), self.kind)

    def stored_extents(self, version: Callable[[str], str]) -> list[Extent]:
        tensors = self.piece.stored_tensors
        return [Extent(ContentKey(version(tensor.file)), tensor.start, tensor.end) for tensor in tensors]

    def requantized_extent(self, version: Callable[[str], str]) -> Extent:
        """Return the place of its requantized bytes. Changing this would orphan them in every cache.

        A block is quantized from its own values alone. So contiguous pieces are placed as if their whole file had been
        requantized, and any two layouts that need the same rows find them in the same place.
        """
        piece, kind = self
        start = piece.stored.start
        variant = f"{piece.kind.name} {piece.transform.name} {kind.name} {_quantizer_digest(kind)}"
        if grid := piece.scale_grid:  # the scales may be in another file, and config.json says how they are laid out
            variant += f" scales {version(grid.stored.file)} block {list(grid.block)}"
        if self.is_contiguous:
            values = math.lcm(piece.kind.block_values, kind.block_values)
            blocks, phase = divmod(start, piece.kind.size(values))
            variant += f" phase {phase}"
            start = blocks * kind.size(values)
        else:
            # It is smaller than it was, so it fits at its own offset. Only FP8 grows, to at most twice its size.
            if piece.kind == FP8:
                start *= 2
            rows, columns = ([(span.start, span.stop) for span in spans] for spans in (piece.rows, piece.columns))
            variant += f" shape {list(piece.shape)} rows {rows} columns {columns}"
        return Extent(ContentKey(version(piece.stored.file), variant), start, start + kind.size(piece.values))


def held_pieces(checkpoint: Checkpoint, layers: range, precision: Precision) -> list[HeldPiece]:
    """Return what a shard with these layers reads, with the embedding or the LM head if it is at an end.

    An MTP layer counts as the one after the last, so that nothing needs it unless it is asked for.
    """
    modules = checkpoint.layers[layers.start : layers.stop]
    if layers.start == 0:
        modules.append(checkpoint.embedding)
    if len(checkpoint.layers) - 1 in layers:
        modules.append(checkpoint.lm_head)
    if checkpoint.mtp and checkpoint.mtp.index in layers:
        modules += [checkpoint.mtp.weights, checkpoint.embedding]
    kinds = ((weight, weight.held_as(precision)) for weight in weights_of(*modules))
    return list(dict.fromkeys(HeldPiece(piece, kind) for weight, kind in kinds for piece in weight.pieces))


@functools.cache
def _quantizer_digest(kind: TensorType) -> str:
    """Name the quantizer by what it makes of fixed values. A build or version that rounds alike shares its results."""
    noise = np.frombuffer(hashlib.shake_128(b"shardwright").digest(2 * 64 * 256), "<i2").astype(np.float32) / 2**15
    return hashlib.sha256(ggml.quantize((noise * noise * noise).astype(np.float32), kind).tobytes()).hexdigest()[:12]


def _lower_priority() -> None:
    if sys.platform == "linux":  # elsewhere it would be that of the whole process
        with suppress(OSError):
            os.nice(_BACKGROUND_NICENESS)


class Converter(ThreadPoolExecutor):
    """Threads that convert rows to another type. Searching for 4-bit scales is slow, so every core takes some."""

    def __init__(self, threads: Callable[[], int], background: bool) -> None:
        """`threads` says how many to use for the next block."""
        super().__init__(max(threads(), os.cpu_count() or 1), initializer=_lower_priority if background else None)
        self._thread_count = threads

    def convert(self, rows: Rows, held: HeldPiece) -> NDArray[np.uint8]:
        piece, kind = held
        if piece.read_kind == kind and piece.transform in (Transform.PLAIN, Transform.TRANSPOSE):
            return rows.ravel()
        if kind == F32:
            return _as_floats(rows, piece).view(np.uint8)
        shares = np.array_split(rows, min(self._thread_count(), len(rows)))
        return np.concatenate(list(self.map(lambda share: ggml.quantize(_as_floats(share, piece), kind), shares)))


def _as_floats(rows: Rows, piece: WeightPiece) -> NDArray[np.float32]:
    values = ggml.dequantize(rows, piece.read_kind)
    if piece.transform is Transform.ADD_ONE:
        return values + np.float32(1)
    if piece.transform is Transform.NEGATED_EXP:
        return -np.exp(values)
    return values
