"""The limits of a request's JSON, checked before it is parsed: 8 MiB of `[{},{},…` would take 25 times that."""

import numpy as np

from shardwright.quantity import MIB
from shardwright_gateway.errors import ApiError

MAX_BODY_BYTES = 8 * MIB
MAX_VALUES = 2**19
MAX_OBJECTS = 2**16
MAX_DEPTH = 128
_VALUE_BYTES = 64  # about what each takes once parsed
_OBJECT_BYTES = 256
_SLICE = 2**16  # how many marks are looked at together, which bounds the memory of the check itself
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},:'))

# Two tables, by byte.
_DEPTH_CHANGE = np.zeros(256, np.int32)
_DEPTH_CHANGE[list(b"[{")] = 1
_DEPTH_CHANGE[list(b"]}")] = -1
_BEGINS_VALUE = np.zeros(256, np.bool_)
_BEGINS_VALUE[list(b"[{,:")] = True


def parsed_size(text: bytes) -> int:
    """Estimates how many bytes the JSON takes once parsed, and raises ApiError if it is over a limit.

    Keys count as values, and so does the inside of `[]` and `{}`.
    """
    without_escapes = text.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = without_escapes.translate(None, _NOT_STRUCTURE)
    del without_escapes  # it may be as large as the body
    values = 1
    objects = 0
    depth = 0
    is_in_string = False
    for start in range(0, len(marks), _SLICE):
        chunk = np.frombuffer(marks[start : start + _SLICE], np.uint8)
        in_string = np.logical_xor.accumulate(chunk == ord('"')) ^ is_in_string
        structure = chunk[~in_string]
        depths = depth + _DEPTH_CHANGE[structure].cumsum()
        values += int(np.count_nonzero(_BEGINS_VALUE[structure]))
        objects += int(np.count_nonzero(structure == ord("{")))
        if depths.max(initial=0) > MAX_DEPTH:
            raise ApiError(400, f"the request is nested deeper than the limit of {MAX_DEPTH}")
        if values > MAX_VALUES:
            raise ApiError(400, f"the request has more than the limit of {MAX_VALUES} JSON values and keys")
        if objects > MAX_OBJECTS:
            raise ApiError(400, f"the request has more than the limit of {MAX_OBJECTS} JSON objects")
        if len(depths):
            depth = int(depths[-1])
        is_in_string = bool(in_string[-1])
    return len(text) + values * _VALUE_BYTES + objects * _OBJECT_BYTES
