"""The byte layout of frames, in this version of the protocol and the one before.

Every frame is a fixed header and a body. The header's layout never changes, so any two versions can refuse each other.
A link keeps the version of its Hello. That may be the one before ours, since an upgrade mixes gateways and workers.
"""

import math
import struct
from dataclasses import replace
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from shardwright.api.spec import Precision
from shardwright.protocol import codecs
from shardwright.protocol.drafts import MAX_DRAFTS_IN_FLIGHT, Draft, DraftParams
from shardwright.protocol.frames import (
    MAX_STEP_TOKENS,
    MUST_WAIT,
    NO_ROOM,
    NOT_FINITE,
    BatchEntry,
    CopySlot,
    Frame,
    Hello,
    LinkError,
    Loading,
    PartialSum,
    Ping,
    PlacedEntry,
    PooledResult,
    RankStep,
    Refusal,
    Release,
    Reserve,
    SaveCheckpoint,
    SharePrefix,
    Step,
    StepResult,
    TokenLogprobs,
    Trim,
    Welcome,
    pages_for,
)
from shardwright.protocol.kv_pages import PageFrame
from shardwright.protocol.sampling_params import SamplingParams
from shardwright.quantity import MIB

PROTOCOL_VERSION = 5
PREVIOUS_VERSION = 4  # it has no kinds from Reserve on, and a byte for each count within a step
PREVIOUS_STEP_TOKENS = 128  # the most that its workers take, whatever their plan says
MAX_BODY_BYTES = 64 * MIB

_MAGIC = b"SHWR"
HEADER = struct.Struct("<4sHHII")  # magic, version, kind, epoch, body length
_STEP = struct.Struct("<HIB?")  # entries, columns, type, alone
# By version: request, position, tokens, wanted, fault, logits_params' length, sampling
_ENTRY = {PROTOCOL_VERSION: struct.Struct("<QIHHhIddQId"), PREVIOUS_VERSION: struct.Struct("<QIBBhIddQId")}
# These three follow what the previous version has: a step's header, an entry's, and a result's tokens.
_STEP_FLOW = struct.Struct("<f??")  # busy seconds, leads, trails
_ENTRY_DRAFTS = struct.Struct("<HI")  # draft tokens, draft_params' length
_RESULT_DRAFTS = struct.Struct("<ff?H")  # busy seconds, drafting seconds, whether it was delayed, drafts
# By version: entry, how many top logprobs follow, logprob
_LOGPROB = {PROTOCOL_VERSION: struct.Struct("<HBf"), PREVIOUS_VERSION: struct.Struct("<BBf")}
_TOP_LOGPROB = struct.Struct("<If")
_POOLED = struct.Struct("<hI")  # an entry's fault, and the length of its sum
_RELEASE = struct.Struct("<Q?")
_SHARE = struct.Struct("<QQI")
_RESERVE = struct.Struct("<QIIQ")
_SAVE_CHECKPOINT = struct.Struct("<QQI?")
_TRIM = struct.Struct("<QI")
_COPY_SLOT = struct.Struct("<III")
_LOADING = struct.Struct("<QQ")
_RANK_STEP = struct.Struct("<HIB??HI")  # rows, columns, type, alone, greedy, entries, swaps
_PLACED_ENTRY = struct.Struct("<IIIHI")  # position, tokens, slot, drafts, and how many pages follow
_SWAP = struct.Struct("<II")
_TYPES = (None, Precision.FULL, Precision.INT8, Precision.INT4)  # token ids, or activations at a precision

_PREVIOUS_KINDS = (Hello, Welcome, Refusal, Ping, Step, StepResult, Release, SharePrefix, RankStep, PartialSum)
_PAGE_KINDS: dict[type, type[PageFrame]] = {kind: kind for kind in get_args(PageFrame)}
_KINDS: tuple[type, ...] = (*_PREVIOUS_KINDS, Reserve, Loading, SaveCheckpoint, Trim, CopySlot, *_PAGE_KINDS)
_KINDS += (PooledResult, Draft)
_PARTIAL_SUM = _KINDS.index(PartialSum)


def encode(frame: Frame, epoch: int, precision: Precision = Precision.FULL, version: int = PROTOCOL_VERSION) -> bytes:
    body: list[bytes] = []
    match frame:
        case Hello():
            body = [frame.model_dump_json().encode()]
        case Refusal():
            body = [frame.message.encode(errors="replace")]
        case Step():
            body = _encode_step(frame, precision, version)
        case RankStep():
            body = _encode_rank_step(frame, precision)
        case PartialSum():
            body = [frame.payload]
        case PooledResult():
            pairs = zip(frame.tokens, frame.sums, strict=True)
            body = [_POOLED.pack(fault[0] if fault else 0, len(total)) + total for fault, total in pairs]
        case StepResult():
            body = _encode_result(frame, version)
        case Draft():
            body = [frame.pack()]
        case Release():
            body = [_RELEASE.pack(frame.request, frame.keep)]
        case SharePrefix():
            body = [_SHARE.pack(frame.request, frame.source, frame.pages)]
        case Reserve():
            body = [_RESERVE.pack(frame.request, frame.cached_tokens, frame.tokens, frame.arrived_at)]
        case SaveCheckpoint():
            body = [_SAVE_CHECKPOINT.pack(frame.checkpoint, frame.request, frame.pages, frame.in_ram)]
        case Trim():
            body = [_TRIM.pack(frame.request, frame.pages)]
        case CopySlot():
            body = [_COPY_SLOT.pack(frame.source, frame.target, frame.tokens)]
        case Loading():
            body = [_LOADING.pack(frame.load_bytes, frame.fetch_bytes)]
        case _ if isinstance(frame, PageFrame):
            body = [frame.pack()]
    header = HEADER.pack(_MAGIC, version, _KINDS.index(type(frame)), epoch, sum(map(len, body)))
    return b"".join([header, *body])


def _encode_step(step: Step, precision: Precision, version: int) -> list[bytes]:
    dtype, payload = _encode_rows(step.data, precision)
    body = [_STEP.pack(len(step.entries), step.data.shape[1], dtype, step.alone)]
    if version != PREVIOUS_VERSION:
        body.append(_STEP_FLOW.pack(step.busy_seconds, step.leads, step.trails))
    for entry in step.entries:
        params = entry.sampling
        counts = (entry.request, entry.position, entry.tokens, entry.wanted, entry.fault, len(entry.logits_params))
        sampling = (params.temperature, params.top_p, params.seed, params.top_k, params.min_p)
        body += [_ENTRY[version].pack(*counts, *sampling), entry.logits_params]
        if version != PREVIOUS_VERSION:
            draft_params = entry.draft_params.pack() if entry.draft_params else b""
            body += [_ENTRY_DRAFTS.pack(entry.drafts, len(draft_params)), draft_params]
    return [*body, payload]


def _encode_rank_step(step: RankStep, precision: Precision) -> list[bytes]:
    dtype, payload = _encode_rows(step.data, precision)
    body = [_RANK_STEP.pack(*step.data.shape, dtype, step.alone, step.greedy, len(step.entries), len(step.swaps))]
    for position, tokens, slot, pages, drafts in step.entries:
        body += [_PLACED_ENTRY.pack(position, tokens, slot, drafts, len(pages)), struct.pack(f"<{len(pages)}I", *pages)]
    body += [_SWAP.pack(*pair) for pair in step.swaps]
    return [*body, payload]


def _encode_result(result: StepResult, version: int) -> list[bytes]:
    numbers = [number for tokens in result.tokens for number in (len(tokens), *tokens)]
    body = [struct.pack(f"<H{len(numbers)}i", len(numbers), *numbers)]
    if version != PREVIOUS_VERSION:
        timing = result.busy_seconds, result.drafting_seconds, result.was_delayed
        body.append(_RESULT_DRAFTS.pack(*timing, len(result.drafts)))
        body += [draft.pack() for draft in result.drafts]
    for entry, logprobs in result.logprobs.items():
        for logprob, top_logprobs in logprobs:
            body.append(_LOGPROB[version].pack(entry, len(top_logprobs), logprob))
            body += [_TOP_LOGPROB.pack(*pair) for pair in top_logprobs]
    return body


def _encode_rows(data: NDArray[Any], precision: Precision) -> tuple[int, bytes]:
    if data.dtype.kind == "i":
        return _TYPES.index(None), data.astype("<i4", copy=False).tobytes()
    return _TYPES.index(precision), codecs.pack(data, precision) if len(data) else b""


def partial_sum_header(epoch: int, length: int) -> bytes:
    """The header of a PartialSum. Each token needs dozens of those frames, so they take a shorter way than `encode`."""
    return HEADER.pack(_MAGIC, PROTOCOL_VERSION, _PARTIAL_SUM, epoch, length)


def decode_header(header: bytes) -> tuple[int, int, int]:
    """Returns the frame's kind, its epoch and the length of its body."""
    magic, version, kind, epoch, length = HEADER.unpack(header)
    if magic != _MAGIC:
        raise LinkError("the peer does not speak Shardwright's protocol")
    if version not in (PROTOCOL_VERSION, PREVIOUS_VERSION):
        raise LinkError(f"protocol versions {version} and {PROTOCOL_VERSION} cannot work together; run one image")
    if kind >= len(_KINDS):
        raise LinkError(f"a frame of kind {kind} is unknown")
    if length > MAX_BODY_BYTES:
        raise LinkError(f"a frame of {length} bytes is over the limit of {MAX_BODY_BYTES}")
    return kind, epoch, length


def version_of(header: bytes) -> int:
    version: int = HEADER.unpack(header)[1]
    return version


def decode_body(kind: int, body: bytes, version: int = PROTOCOL_VERSION) -> Frame:
    frame_type = _KINDS[kind]
    try:
        if frame_type is Step:
            return _decode_step(body, version)
        if frame_type is RankStep:
            return _decode_rank_step(body)
        if frame_type is StepResult:
            return _decode_result(body, version)
        if frame_type is PooledResult:
            return _decode_pooled(body)
        if frame_type is Draft:
            return Draft.unpack_from(body)[0]
        if frame_type is Release:
            return Release(*_RELEASE.unpack(body))
        if frame_type is SharePrefix:
            return SharePrefix(*_SHARE.unpack(body))
        if frame_type is Reserve:
            return Reserve(*_RESERVE.unpack(body))
        if frame_type is SaveCheckpoint:
            return SaveCheckpoint(*_SAVE_CHECKPOINT.unpack(body))
        if frame_type is Trim:
            return Trim(*_TRIM.unpack(body))
        if frame_type is CopySlot:
            return CopySlot(*_COPY_SLOT.unpack(body))
        if frame_type is Loading:
            return Loading(*_LOADING.unpack(body))
        if frame_type in _PAGE_KINDS:
            return _PAGE_KINDS[frame_type].unpack(body)
        if frame_type is Hello:
            return Hello.model_validate_json(body)
    except (struct.error, ValidationError, ValueError, IndexError):
        raise LinkError(f"a {frame_type.__name__} frame is damaged") from None
    if frame_type is PartialSum:
        return PartialSum(body)
    if frame_type is Refusal:
        return Refusal(body[:2000].decode(errors="replace"))
    return Ping() if frame_type is Ping else Welcome()


def _decode_step(body: bytes, version: int) -> Step:
    entry_count, columns, dtype, alone = _STEP.unpack_from(body)
    if not (0 < entry_count <= MAX_STEP_TOKENS and columns):
        raise ValueError
    entries = []
    rows = 0
    offset = _STEP.size
    busy_seconds, leads, trails = 0.0, False, False
    if version != PREVIOUS_VERSION:
        busy_seconds, leads, trails = _STEP_FLOW.unpack_from(body, offset)
        offset += _STEP_FLOW.size
    layout = _ENTRY[version]
    for _ in range(entry_count):
        request, position, tokens, wanted, fault, params_length, *settings = layout.unpack_from(body, offset)
        sampling = SamplingParams(*settings)
        offset += layout.size + params_length
        has_tokens_or_fault = fault in (NOT_FINITE, NO_ROOM, MUST_WAIT) if tokens == 0 else fault == 0
        can_sample = 0 <= sampling.temperature < math.inf and 0 <= sampling.top_p <= 1 and 0 <= sampling.min_p <= 1
        if not (has_tokens_or_fault and can_sample and wanted <= tokens and offset <= len(body)):
            raise ValueError
        logits_params = body[offset - params_length : offset]
        entry = BatchEntry(request, position, tokens, wanted, sampling, fault, logits_params)
        if version != PREVIOUS_VERSION:
            entry, offset = _decode_entry_drafts(entry, body, offset)
        entries.append(entry)
        rows += tokens
    if rows > MAX_STEP_TOKENS:
        raise ValueError
    data = _decode_rows(memoryview(body)[offset:], rows, columns, dtype)
    return Step(tuple(entries), data, alone, busy_seconds, leads, trails)


def _decode_entry_drafts(entry: BatchEntry, body: bytes, offset: int) -> tuple[BatchEntry, int]:
    """Returns the entry with its drafts, and the offset of their end."""
    drafts, length = _ENTRY_DRAFTS.unpack_from(body, offset)
    offset += _ENTRY_DRAFTS.size + length
    if not (drafts or length):
        return entry, offset
    params = DraftParams.unpack(body[offset - length : offset]) if length else None
    end = entry.position + entry.tokens
    has_its_tokens = params is None or (params.start <= entry.position and end <= params.start + len(params.tokens))
    if offset > len(body) or not has_its_tokens or drafts > MAX_DRAFTS_IN_FLIGHT:
        raise ValueError
    return replace(entry, drafts=drafts, draft_params=params), offset


def _decode_rank_step(body: bytes) -> RankStep:
    rows, columns, dtype, alone, greedy, entry_count, swap_count = _RANK_STEP.unpack_from(body)
    if not (0 < rows <= MAX_STEP_TOKENS and columns and entry_count <= rows):
        raise ValueError
    entries = []
    offset = _RANK_STEP.size
    for _ in range(entry_count):
        position, tokens, slot, drafts, page_count = _PLACED_ENTRY.unpack_from(body, offset)
        if page_count < pages_for(position + tokens):
            raise ValueError
        pages = struct.unpack_from(f"<{page_count}I", body, offset + _PLACED_ENTRY.size)
        entries.append(PlacedEntry(position, tokens, slot, pages, drafts))
        offset += _PLACED_ENTRY.size + 4 * page_count
    sizes = [entry.tokens for entry in entries] or [rows]
    if sum(sizes) != rows or not all(sizes) or swap_count > sum(len(entry.pages) for entry in entries):
        raise ValueError
    payload_start = offset + swap_count * _SWAP.size
    swaps = tuple(_SWAP.iter_unpack(body[offset:payload_start]))
    data = _decode_rows(memoryview(body)[payload_start:], rows, columns, dtype)
    return RankStep(data, tuple(entries), swaps, alone, greedy)


def _decode_rows(payload: memoryview, rows: int, columns: int, dtype: int) -> NDArray[Any]:
    precision = _TYPES[dtype]
    if precision is None or not rows:
        return np.frombuffer(payload, "<i4").reshape(rows, columns)
    return codecs.unpack(payload, rows, columns, precision)


def _decode_result(body: bytes, version: int) -> StepResult:
    if len(body) > 256 * MAX_STEP_TOKENS:
        raise ValueError
    # For each entry there is a count, and then that many tokens.
    numbers = struct.unpack_from(f"<{int.from_bytes(body[:2], 'little')}i", body, 2)
    tokens = []
    index = 0
    while index < len(numbers):
        count = numbers[index]
        if not 0 <= count < len(numbers) - index:
            raise ValueError
        tokens.append(numbers[index + 1 : index + 1 + count])
        index += 1 + count
    offset = 2 + 4 * len(numbers)
    drafts = []
    busy_seconds, drafting_seconds, was_delayed = 0.0, 0.0, False
    if version != PREVIOUS_VERSION:
        busy_seconds, drafting_seconds, was_delayed, draft_count = _RESULT_DRAFTS.unpack_from(body, offset)
        offset += _RESULT_DRAFTS.size
        for _ in range(draft_count):
            draft, offset = Draft.unpack_from(body, offset)
            drafts.append(draft)
    if not all(0 <= each < math.inf for each in (busy_seconds, drafting_seconds)):
        raise ValueError
    result = StepResult(tuple(tokens), {}, tuple(drafts), busy_seconds, drafting_seconds, was_delayed)
    while offset < len(body):
        entry, count, logprob = _LOGPROB[version].unpack_from(body, offset)
        start = offset + _LOGPROB[version].size
        offset = start + count * _TOP_LOGPROB.size
        if entry >= len(tokens) or offset > len(body):
            raise ValueError
        top_logprobs = tuple(_TOP_LOGPROB.iter_unpack(body[start:offset]))
        result.logprobs.setdefault(entry, []).append(TokenLogprobs(logprob, top_logprobs))
    return result


def _decode_pooled(body: bytes) -> PooledResult:
    faults: list[tuple[int, ...]] = []
    sums: list[bytes] = []
    offset = 0
    while offset < len(body):
        fault, length = _POOLED.unpack_from(body, offset)
        offset += _POOLED.size + length
        if offset > len(body) or fault > 0 or len(sums) == MAX_STEP_TOKENS:
            raise ValueError
        faults.append((fault,) if fault else ())
        sums.append(body[offset - length : offset])
    return PooledResult(tuple(faults), sums=tuple(sums))


def admit(frame: Frame, epoch: int, expected: int) -> Frame:
    """Raises for a refusal, and for a frame of another epoch."""
    if isinstance(frame, Refusal):
        raise LinkError(frame.message)
    if epoch != expected:
        raise LinkError(f"a frame of epoch {epoch} arrived on a link of epoch {expected}")
    return frame
