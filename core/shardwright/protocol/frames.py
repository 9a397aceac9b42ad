"""The binary frames on links. docs/architecture.md describes the protocol.

Every frame is a fixed header and a body. The header's layout never changes, so any two versions can refuse each other.
"""

import math
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from shardwright.api.spec import Precision
from shardwright.errors import ShardwrightError
from shardwright.protocol import codecs
from shardwright.protocol.sampling_params import SamplingParams
from shardwright.quantity import MIB
from shardwright.records import Record

PROTOCOL_VERSION = 5
MAX_BODY_BYTES = 64 * MIB
MAX_STEP_TOKENS = 2048  # that a frame can hold; each plan has a limit of its own
PAGE_TOKENS = 64  # the attention cache is lent to requests in pages of this size

_MAGIC = b"SHWR"
HEADER = struct.Struct("<4sHHII")  # magic, version, kind, epoch, body length
_STEP = struct.Struct("<HIB?")  # parts, columns, type, alone
_PART = struct.Struct("<QIHHhIddQId")  # request, position, tokens, wanted, fault, the steering's length, sampling
_SCORE = struct.Struct("<HBf")  # part, alternatives, log-probability
_ALTERNATIVE = struct.Struct("<If")
_RELEASE = struct.Struct("<Q?")
_SHARE = struct.Struct("<QQI")
_ORDER = struct.Struct("<HIB??HI")  # rows, columns, type, alone, greedy, places, swaps
_PLACE = struct.Struct("<IIII")  # position, tokens, slot, and how many pages follow
_SWAP = struct.Struct("<II")
_TYPES = (None, Precision.FULL, Precision.INT8, Precision.INT4)  # token ids, or activations at a precision


class LinkError(ShardwrightError):
    reason = "LinkFailed"


class LinkRole(IntEnum):
    STEPS = 0  # from the gateway or the worker before
    RESULTS = 1  # from the gateway to the last worker, which answers on it
    PEER = 2  # from a lower rank of the same tensor-parallel group


class Hello(Record):
    role: LinkRole
    to: str  # the identity that the caller expects
    session: str = ""
    rank: int = 0  # a peer's


@dataclass(frozen=True)
class Welcome:
    """The callee, and every worker after it, holds this epoch."""


@dataclass(frozen=True)
class Refusal:
    message: str


@dataclass(frozen=True)
class Ping:
    """Passed along like a step, to show that an idle pipeline is whole."""


NOT_FINITE = -2  # the model's output held NaN or infinity
NO_ROOM = -3  # another gateway holds the cache


@dataclass(frozen=True)
class BatchEntry:
    """Some tokens of one request. They replace whatever it had from `position` on."""

    request: int
    position: int
    tokens: int
    wanted: int = 0  # a token is chosen after each of this many of its last
    sampling: SamplingParams = field(default=SamplingParams())
    fault: int = 0  # if a worker could not run it; then it has no tokens
    logits_params: bytes = b""  # see shardwright.protocol.sampling_params


@dataclass(frozen=True)
class Step:
    """One row for each token of its parts: an id, or activations."""

    entries: tuple[BatchEntry, ...]
    data: NDArray[Any]
    alone: bool = True  # no other shard has work meanwhile

    def rows(self) -> Iterator[tuple[BatchEntry, slice]]:
        row = 0
        for part in self.entries:
            yield part, slice(row, row := row + part.tokens)


class TokenLogprobs(NamedTuple):
    logprob: float
    top_logprobs: tuple[tuple[int, float], ...]  # the likeliest first


@dataclass(frozen=True)
class StepResult:
    """For each part of a step: the tokens that it wanted, or its fault."""

    tokens: tuple[tuple[int, ...], ...]
    logprobs: dict[int, list[TokenLogprobs]] = field(
        default_factory=dict
    )  # by the number of each part that asked for them


@dataclass(frozen=True)
class Release:
    """A request has ended. Its cache is freed, or kept until a later Release."""

    request: int
    keep: bool = False


@dataclass(frozen=True)
class SharePrefix:
    """A new request begins with the first pages of another."""

    request: int
    source: int
    pages: int


class PlacedEntry(NamedTuple):
    """Where in the cache a request's tokens go."""

    position: int
    tokens: int
    slot: int
    pages: tuple[int, ...]  # more than it needs, after it has gone back


@dataclass(frozen=True)
class RankStep:
    """From rank 0 to the rest of its group: rows to run through the layers or, with no places, through the head."""

    data: NDArray[Any]
    entries: tuple[PlacedEntry, ...] = ()
    swaps: tuple[tuple[int, int], ...] = ()  # pages whose contents first change places
    alone: bool = True
    greedy: bool = False  # only the best of each row's logits is wanted


@dataclass(frozen=True)
class PartialSum:
    """One rank's part of a sum, or of the logits. The order and the plan say its shape and its precision."""

    payload: bytes


Frame = Hello | Welcome | Refusal | Ping | Step | StepResult | Release | SharePrefix | RankStep | PartialSum
_KINDS = (Hello, Welcome, Refusal, Ping, Step, StepResult, Release, SharePrefix, RankStep, PartialSum)
_PARTIAL_SUM = _KINDS.index(PartialSum)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def encode(frame: Frame, epoch: int, precision: Precision = Precision.FULL) -> bytes:
    body: list[bytes] = []
    match frame:
        case Hello():
            body = [frame.model_dump_json().encode()]
        case Refusal():
            body = [frame.message.encode(errors="replace")]
        case Step(parts, data, alone):
            dtype, payload = _encode_rows(data, precision)
            body = [_STEP.pack(len(parts), data.shape[1], dtype, alone)]
            for p in parts:
                s, seat = p.sampling, (p.request, p.position, p.tokens, p.wanted, p.fault, len(p.logits_params))
                body += [_PART.pack(*seat, s.temperature, s.top_p, s.seed, s.top_k, s.min_p), p.logits_params]
            body.append(payload)
        case RankStep(data, places, swaps, alone, greedy):
            dtype, payload = _encode_rows(data, precision)
            body = [_ORDER.pack(*data.shape, dtype, alone, greedy, len(places), len(swaps))]
            for position, count, slot, pages in places:
                body += [_PLACE.pack(position, count, slot, len(pages)), struct.pack(f"<{len(pages)}I", *pages)]
            body += [*(_SWAP.pack(*pair) for pair in swaps), payload]
        case PartialSum():
            body = [frame.payload]
        case StepResult():
            numbers = [number for tokens in frame.tokens for number in (len(tokens), *tokens)]
            body = [struct.pack(f"<H{len(numbers)}i", len(numbers), *numbers)]
            for part, scores in frame.logprobs.items():
                for logprob, others in scores:
                    body += [_SCORE.pack(part, len(others), logprob), *(_ALTERNATIVE.pack(*pair) for pair in others)]
        case Release():
            body = [_RELEASE.pack(frame.request, frame.keep)]
        case SharePrefix():
            body = [_SHARE.pack(frame.request, frame.source, frame.pages)]
    header = HEADER.pack(_MAGIC, PROTOCOL_VERSION, _KINDS.index(type(frame)), epoch, sum(map(len, body)))
    return b"".join([header, *body])


def _encode_rows(data: NDArray[Any], precision: Precision) -> tuple[int, bytes]:
    if data.dtype.kind == "i":
        return _TYPES.index(None), data.astype("<i4", copy=False).tobytes()
    return _TYPES.index(precision), codecs.pack(data, precision) if len(data) else b""


def partial_sum_header(epoch: int, length: int) -> bytes:
    """A token has scores of these frames, so they take a shorter way than `encode`."""
    return HEADER.pack(_MAGIC, PROTOCOL_VERSION, _PARTIAL_SUM, epoch, length)


def decode_header(header: bytes) -> tuple[int, int, int]:
    """The kind, the epoch and the body's length."""
    magic, version, kind, epoch, length = HEADER.unpack(header)
    if magic != _MAGIC:
        raise LinkError("the peer does not speak Shardwright's protocol")
    if version != PROTOCOL_VERSION:
        raise LinkError(f"protocol versions {version} and {PROTOCOL_VERSION} cannot work together; run one image")
    if kind >= len(_KINDS):
        raise LinkError(f"a frame of kind {kind} is unknown")
    if length > MAX_BODY_BYTES:
        raise LinkError(f"a frame of {length} bytes is over the limit of {MAX_BODY_BYTES}")
    return kind, epoch, length


def decode_body(kind: int, body: bytes) -> Frame:
    frame_type = _KINDS[kind]
    try:
        if frame_type is Step:
            return _decode_step(body)
        if frame_type is RankStep:
            return _decode_order(body)
        if frame_type is StepResult:
            return _decode_result(body)
        if frame_type is Release:
            return Release(*_RELEASE.unpack(body))
        if frame_type is SharePrefix:
            return SharePrefix(*_SHARE.unpack(body))
        if frame_type is Hello:
            return Hello.model_validate_json(body)
    except (struct.error, ValidationError, ValueError, IndexError):
        raise LinkError(f"a {frame_type.__name__} frame is damaged") from None
    if frame_type is PartialSum:
        return PartialSum(body)
    if frame_type is Refusal:
        return Refusal(body[:2000].decode(errors="replace"))
    return Ping() if frame_type is Ping else Welcome()


def _decode_step(body: bytes) -> Step:
    count, columns, dtype, alone = _STEP.unpack_from(body)
    if not (0 < count <= MAX_STEP_TOKENS and columns):
        raise ValueError
    parts, rows, end = [], 0, _STEP.size
    for _ in range(count):
        request, position, tokens, wanted, fault, length, *draw = _PART.unpack_from(body, end)
        s, end = SamplingParams(*draw), end + _PART.size + length
        is_sound = fault in (NOT_FINITE, NO_ROOM) if tokens == 0 else fault == 0
        can_draw = 0 <= s.temperature < math.inf and 0 <= s.top_p <= 1 and 0 <= s.min_p <= 1
        if not (is_sound and can_draw and wanted <= tokens and end <= len(body)):
            raise ValueError
        parts.append(BatchEntry(request, position, tokens, wanted, s, fault, body[end - length : end]))
        rows += tokens
    if rows > MAX_STEP_TOKENS:
        raise ValueError
    return Step(tuple(parts), _decode_rows(memoryview(body)[end:], rows, columns, dtype), alone)


def _decode_order(body: bytes) -> RankStep:
    rows, columns, dtype, alone, greedy, count, swaps = _ORDER.unpack_from(body)
    if not (0 < rows <= MAX_STEP_TOKENS and columns and count <= rows):
        raise ValueError
    places, end = [], _ORDER.size
    for _ in range(count):
        position, tokens, slot, held = _PLACE.unpack_from(body, end)
        if held < pages_for(position + tokens):
            raise ValueError
        pages = struct.unpack_from(f"<{held}I", body, end + _PLACE.size)
        places.append(PlacedEntry(position, tokens, slot, pages))
        end += _PLACE.size + 4 * len(pages)
    sizes = [place.tokens for place in places] or [rows]
    if sum(sizes) != rows or not all(sizes) or swaps > sum(len(place.pages) for place in places):
        raise ValueError
    pairs = tuple(_SWAP.iter_unpack(body[end : (end := end + swaps * _SWAP.size)]))
    return RankStep(_decode_rows(memoryview(body)[end:], rows, columns, dtype), tuple(places), pairs, alone, greedy)


def _decode_rows(payload: memoryview, rows: int, columns: int, dtype: int) -> NDArray[Any]:
    precision = _TYPES[dtype]
    if precision is None or not rows:
        return np.frombuffer(payload, "<i4").reshape(rows, columns)
    return codecs.unpack(payload, rows, columns, precision)


def _decode_result(body: bytes) -> StepResult:
    if len(body) > 256 * MAX_STEP_TOKENS:
        raise ValueError
    numbers, parts, at = struct.unpack_from(f"<{int.from_bytes(body[:2], 'little')}i", body, 2), [], 0
    while at < len(numbers):
        if not 0 <= numbers[at] < len(numbers) - at:
            raise ValueError
        parts.append(numbers[at + 1 : (at := at + 1 + numbers[at])])
    result, end = StepResult(tuple(parts)), 2 + 4 * len(numbers)
    while end < len(body):
        part, count, logprob = _SCORE.unpack_from(body, end)
        others = body[end + _SCORE.size : (end := end + _SCORE.size + count * _ALTERNATIVE.size)]
        if part >= len(parts) or end > len(body):
            raise ValueError
        result.logprobs.setdefault(part, []).append(TokenLogprobs(logprob, tuple(_ALTERNATIVE.iter_unpack(others))))
    return result


def admit(frame: Frame, epoch: int, expected: int) -> Frame:
    """Raises for a refusal, and for a frame of another epoch."""
    if isinstance(frame, Refusal):
        raise LinkError(frame.message)
    if epoch != expected:
        raise LinkError(f"a frame of epoch {epoch} arrived on a link of epoch {expected}")
    return frame
