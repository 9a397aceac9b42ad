"""Activations as bytes, at a link's precision.

Scales are float32, because activations outgrow float16. A few values in each row are far larger than the rest, so Int4
keeps those exact and quantizes what is left.
"""

import numpy as np
from numpy.typing import NDArray

from shardwright.api.spec import Precision

_BLOCK = 32
_COLUMNS_PER_OUTLIER = 64
Floats = NDArray[np.float32]


def _outliers(columns: int) -> int:
    return -(-columns // _COLUMNS_PER_OUTLIER)


def size(rows: int, columns: int, precision: Precision) -> int:
    if precision is Precision.FULL:
        return 4 * rows * columns
    blocks = rows * -(-columns // _BLOCK)
    if precision is Precision.INT8:
        return blocks * (4 + _BLOCK)
    return blocks * (4 + _BLOCK // 2) + 8 * rows * _outliers(columns)


def pack(values: Floats, precision: Precision) -> bytes:
    if precision is Precision.FULL:
        return values.astype("<f4", copy=False).tobytes()
    rows, columns = values.shape
    padded = np.zeros((rows, -(-columns // _BLOCK) * _BLOCK), np.float32)
    padded[:, :columns] = values
    if precision is Precision.INT8:
        scales, levels = _quantize(padded, 127)
        return scales.tobytes() + levels.tobytes()
    kept = _outliers(columns)
    places = np.argpartition(np.abs(values), -kept, axis=1)[:, -kept:]
    exact = np.take_along_axis(padded, places, axis=1)
    np.put_along_axis(padded, places, 0, axis=1)
    scales, levels = _quantize(padded, 7)
    nibbles = (levels + 8).view(np.uint8).reshape(-1, 2)
    packed = nibbles[:, 0] | nibbles[:, 1] << 4
    return b"".join([scales.tobytes(), exact.tobytes(), places.astype("<u4").tobytes(), packed.tobytes()])


def _quantize(padded: Floats, top: int) -> tuple[Floats, NDArray[np.int8]]:
    blocks = padded.reshape(-1, _BLOCK)
    scales = np.abs(blocks).max(axis=1, keepdims=True) / np.float32(top)
    # A block that is not finite keeps that in its scale, for the last shard to report.
    with np.errstate(all="ignore"):
        return scales, np.nan_to_num(np.rint(blocks / scales)).clip(-top, top).astype(np.int8)


def unpack(data: bytes | memoryview, rows: int, columns: int, precision: Precision) -> Floats:
    """Raises ValueError or IndexError if `data` is not what `pack` makes for this shape."""
    if precision is Precision.FULL:
        return np.frombuffer(data, "<f4").reshape(rows, columns)
    blocks = rows * -(-columns // _BLOCK)
    scales = np.frombuffer(data, "<f4", blocks)[:, None]
    if precision is Precision.INT8:
        levels = np.frombuffer(data, np.int8, offset=scales.nbytes)
    else:
        kept = rows * _outliers(columns)
        exact = np.frombuffer(data, "<f4", kept, scales.nbytes)
        places = np.frombuffer(data, "<u4", kept, scales.nbytes + 4 * kept)
        packed = np.frombuffer(data, np.uint8, offset=scales.nbytes + 8 * kept)
        levels = np.stack([packed & 15, packed >> 4], axis=1).view(np.int8) - np.int8(8)
    with np.errstate(all="ignore"):
        values: Floats = (levels.reshape(blocks, _BLOCK) * scales).reshape(rows, -1)
    if precision is Precision.INT4:
        np.put_along_axis(values, places.reshape(rows, -1), exact.reshape(rows, -1), axis=1)
    return np.ascontiguousarray(values[:, :columns])
