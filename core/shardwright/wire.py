"""The binary frames on links. docs/architecture.md describes the protocol.

Every frame is a fixed header and a body. The header's layout never changes, so any two versions can refuse each other.
"""

import math
import struct
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from shardwright import codecs
from shardwright.errors import ShardwrightError
from shardwright.quantity import MIB
from shardwright.records import Record
from shardwright.spec import Precision

PROTOCOL_VERSION = 1
MAX_BODY_BYTES = 64 * MIB
STEP_TOKENS = 128  # the most tokens in one step
PAGE_TOKENS = 64  # the attention cache is lent to requests in pages of this size

_MAGIC = b"SHWR"
HEADER = struct.Struct("<4sHHII")  # magic, version, kind, epoch, body length
_STEP = struct.Struct("<QIIIB?2xddQ")  # request, position, rows, columns, type, sample, temperature, top_p, seed
_RESULT = struct.Struct("<Qi")
_RELEASE = struct.Struct("<Q")
_TYPES = (None, Precision.FULL, Precision.INT8, Precision.INT4)  # token ids, or activations at a precision


class LinkError(ShardwrightError):
    reason = "LinkFailed"


class Role(IntEnum):
    STEPS = 0  # from the gateway or the worker before
    RESULTS = 1  # from the gateway to the last worker, which answers on it


class Hello(Record):
    role: Role
    to: str  # the identity that the caller expects
    session: str = ""


@dataclass(frozen=True)
class Welcome:
    """The callee, and every worker after it, holds this epoch."""


@dataclass(frozen=True)
class Refusal:
    message: str


@dataclass(frozen=True)
class Ping:
    """Passed along like a step, to show that an idle pipeline is whole."""


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0


@dataclass(frozen=True)
class Step:
    """Some tokens of one request, from `position` on: one row each, of an id or of activations."""

    request: int
    position: int
    data: NDArray[Any]
    sampling: Sampling | None = None  # set if a token is wanted after these


@dataclass(frozen=True)
class Result:
    request: int
    token: int


NO_TOKEN = -1  # the step asked for none
NO_ROOM = -3  # another gateway holds the cache; the request's later steps are dropped
NOT_FINITE = -2  # the model's output held NaN or infinity


@dataclass(frozen=True)
class Release:
    """Frees a request's cache."""

    request: int


Frame = Hello | Welcome | Refusal | Ping | Step | Result | Release
_KINDS = (Hello, Welcome, Refusal, Ping, Step, Result, Release)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def encode(frame: Frame, epoch: int, precision: Precision = Precision.FULL) -> bytes:
    body: list[bytes] = []
    match frame:
        case Hello():
            body = [frame.model_dump_json().encode()]
        case Refusal():
            body = [frame.message.encode(errors="replace")]
        case Step(request, position, data, sampling):
            options = sampling or Sampling()
            is_ids = data.dtype.kind == "i"
            layout = (*data.shape, _TYPES.index(None if is_ids else precision))
            fields = (request, position, *layout, bool(sampling), options.temperature, options.top_p, options.seed)
            body = [_STEP.pack(*fields), data.astype("<i4").tobytes() if is_ids else codecs.pack(data, precision)]
        case Result():
            body = [_RESULT.pack(frame.request, frame.token)]
        case Release():
            body = [_RELEASE.pack(frame.request)]
    header = HEADER.pack(_MAGIC, PROTOCOL_VERSION, _KINDS.index(type(frame)), epoch, sum(map(len, body)))
    return b"".join([header, *body])


def decode_header(header: bytes) -> tuple[int, int, int]:
    """The kind, the epoch and the body's length."""
    magic, version, kind, epoch, length = HEADER.unpack(header)
    if magic != _MAGIC:
        raise LinkError("the peer does not speak Shardwright's protocol")
    if version != PROTOCOL_VERSION:
        raise LinkError(f"protocol versions {version} and {PROTOCOL_VERSION} cannot work together; run one image")
    if kind >= len(_KINDS) or length > MAX_BODY_BYTES:
        raise LinkError(f"a frame of kind {kind} and {length} bytes is unknown or over {MAX_BODY_BYTES} bytes")
    return kind, epoch, length


def decode_body(kind: int, body: bytes) -> Frame:
    frame_type = _KINDS[kind]
    try:
        if frame_type is Step:
            return _decode_step(body)
        if frame_type is Result:
            return Result(*_RESULT.unpack(body))
        if frame_type is Release:
            return Release(*_RELEASE.unpack(body))
        if frame_type is Hello:
            return Hello.model_validate_json(body)
    except (struct.error, ValidationError, ValueError, IndexError):
        raise LinkError(f"a {frame_type.__name__} frame is damaged") from None
    if frame_type is Refusal:
        return Refusal(body[:2000].decode(errors="replace"))
    return Ping() if frame_type is Ping else Welcome()


def _decode_step(body: bytes) -> Step:
    request, position, rows, columns, dtype, sample, temperature, top_p, seed = _STEP.unpack_from(body)
    if not (0 < rows <= STEP_TOKENS and columns and 0 <= temperature < math.inf and 0 <= top_p <= 1):
        raise ValueError
    payload, precision = memoryview(body)[_STEP.size :], _TYPES[dtype]
    data: NDArray[Any]
    if precision is None:
        data = np.frombuffer(payload, "<i4").reshape(rows, columns)
    else:
        data = codecs.unpack(payload, rows, columns, precision)
    return Step(request, position, data, Sampling(temperature, top_p, seed) if sample else None)


def admit(frame: Frame, epoch: int, expected: int) -> Frame:
    """Raises for a refusal, and for a frame of another epoch."""
    if isinstance(frame, Refusal):
        raise LinkError(frame.message)
    if epoch != expected:
        raise LinkError(f"a frame of epoch {epoch} arrived on a link of epoch {expected}")
    return frame
