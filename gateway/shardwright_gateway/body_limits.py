"""The limits of a request's JSON, checked before it is parsed: 8 MiB of `[{},{},…` would take 25 times that."""

import numpy as np

from shardwright.quantity import MIB
from shardwright_gateway.errors import ApiError

MAX_BODY_BYTES = 8 * MIB
MAX_VALUES, MAX_OBJECTS = 2**19, 2**16
MAX_DEPTH = 128
_VALUE_BYTES, _OBJECT_BYTES = 64, 256
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))
_SLICE = 2**16
_STEPS, _VALUES = np.zeros(256, np.int32), np.zeros(256, np.bool_)
_STEPS[list(b"[{")], _STEPS[list(b"]}")], _VALUES[list(b"[{,:")] = 1, -1, True


def weigh(text: bytes) -> int:
    """About how many bytes it takes once parsed. Keys count as values, and so does the inside of `[]` and `{}`."""
    marks = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE)
    values, objects, depth, is_quoted = 1, 0, 0, False
    for start in range(0, len(marks), _SLICE):
        piece = np.frombuffer(marks[start : start + _SLICE], np.uint8)
        quoted = np.logical_xor.accumulate(piece == ord('"')) ^ is_quoted
        outside = piece[~quoted]
        depths = depth + _STEPS[outside].cumsum()
        values += int(_VALUES[outside].sum())
        objects += int((outside == ord("{")).sum())
        if depths.max(initial=0) > MAX_DEPTH:
            raise ApiError(400, f"the request is nested deeper than the limit of {MAX_DEPTH}")
        if values > MAX_VALUES:
            raise ApiError(400, f"the request has more than the limit of {MAX_VALUES} JSON values and keys")
        if objects > MAX_OBJECTS:
            raise ApiError(400, f"the request has more than the limit of {MAX_OBJECTS} JSON objects")
        depth, is_quoted = int(depths[-1]) if len(depths) else depth, bool(quoted[-1])
    return len(text) + values * _VALUE_BYTES + objects * _OBJECT_BYTES
