"""Reading the headers of a GGUF file and of its other parts. The gguf package needs the whole file on disk."""

import math
import re
import struct
from dataclasses import dataclass
from typing import Any

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.storage import WEIGHT_TYPES, StoredTensor, check_extents
from shardwright.quantity import MIB, format_bytes
from shardwright.records import Json
from shardwright.sources import MissingFileError, Source

MAX_HEADER_BYTES = 64 * MIB
MAX_ITEMS = 2**21  # in all of a header's arrays
MAX_ENTRIES = 2**16  # keys, and tensors
MAX_PARTS = 256
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_TYPES = {kind.ggml_id: kind for kind in WEIGHT_TYPES.values()}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class GgufHeader:
    metadata: Json
    tensors: dict[str, StoredTensor]


def read_gguf(source: Source, file: str, vocabulary: bool) -> GgufHeader:
    """`file` may be any of the parts. Without `vocabulary`, the tokenizer's long lists are passed over."""
    named = _PART.fullmatch(file)
    files = [file]
    if named and int(named[3]) > MAX_PARTS:
        raise ModelError(
            f"{source.name} has more parts than the limit of {MAX_PARTS}; merge some with llama-gguf-split"
        )
    if named and int(named[3]):
        files = [f"{named[1]}-{part:05}-of-{named[3]}{named[4]}" for part in range(1, int(named[3]) + 1)]
    metadata: Json = {}
    tensors: dict[str, StoredTensor] = {}
    for index, name in enumerate(files):
        try:
            part = _Reader(source, name).header(vocabulary and not index)
        except MissingFileError as error:
            raise ModelError(f"{error}; check spec.model.source, and that all parts are in one folder") from None
        if (part.metadata.get("split.no", 0), part.metadata.get("split.count") or 1) != (index, len(files)):
            raise ModelError(
                f"{name} of {source.name} is not part {index + 1} of {len(files)}; "
                "parts must keep the names that they were given, like model-00001-of-00003.gguf"
            )
        if tensors.keys() & part.tensors.keys() or len(tensors) + len(part.tensors) > MAX_ENTRIES:
            raise ModelError(f"{name} of {source.name} does not belong with the other parts; copy them all again")
        metadata = metadata or part.metadata
        tensors |= part.tensors
    return GgufHeader(metadata, tensors)


class _Reader:
    def __init__(self, source: Source, file: str) -> None:
        self._source, self._file = source, file
        self._buffer, self._buffer_start, self._at = b"", 0, 0
        self._items = 0

    def header(self, vocabulary: bool) -> GgufHeader:
        self._check_magic()
        tensor_count, key_count = self._numbers("Q", 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(f"it claims more than {MAX_ENTRIES} tensors or keys")
        metadata: Json = {}
        for _ in range(key_count):
            key = self._string()
            metadata[key] = self._value(keep=vocabulary or not key.startswith("tokenizer."))
        entries = [self._entry() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("its alignment is not a power of two")
        base = -(-(self._buffer_start + self._at) // alignment) * alignment
        tensors = {
            name: StoredTensor(name, self._file, dtype, shape, base + offset, base + offset + size)
            for name, dtype, shape, offset, size in entries
        }
        if len(tensors) < len(entries) or any(entry[3] % alignment for entry in entries):
            raise self._damaged("a tensor is there twice, or out of line")
        check_extents(self._source.name, tensors.values())
        self._source.require(self._file, max((tensor.end for tensor in tensors.values()), default=0))
        return GgufHeader(metadata, tensors)

    def _check_magic(self) -> None:
        what = f"{self._file} of {self._source.name}"
        magic = self._take(8)
        if magic == b"version ":
            raise ModelError(f"{what} is a Git LFS pointer, not weights; run git lfs pull")
        if magic[:4] != b"GGUF":
            raise ModelError(f"{what} is not a GGUF file; check that the source is the file, not a page about it")
        if int.from_bytes(magic[4:], "little") not in (2, 3):
            raise UnsupportedModelError(f"{what} is not a little-endian GGUF of version 2 or 3; convert it again")

    def _entry(self) -> tuple[str, str, tuple[int, ...], int, int]:
        name, (rank,) = self._string(), self._numbers("I")
        if not 0 < rank <= 4 or len(name) > 256:
            raise self._damaged("a tensor's description cannot be read")
        shape, (number,), (offset,) = self._numbers("Q", rank)[::-1], self._numbers("I"), self._numbers("Q")
        if number not in _TYPES:
            raise UnsupportedModelError(
                f"{name} of {self._source.name} has the ggml type {number}, which this ggml cannot multiply by; "
                "use another quantization, such as Q4_K_M"
            )
        kind = _TYPES[number]
        if shape[-1] % kind.block_values:
            raise self._damaged(f"the rows of {name} do not fill whole {kind.name} blocks")
        return name, kind.name, shape, offset, kind.size(math.prod(shape))

    def _value(self, keep: bool) -> Any:
        (kind,) = self._numbers("I")
        if kind != _ARRAY:
            return self._values(kind, 1, True)[0]
        (kind,), (count,) = self._numbers("I"), self._numbers("Q")
        self._items += count
        if self._items > MAX_ITEMS:
            raise self._damaged(f"its lists claim more than {MAX_ITEMS} items")
        return self._values(kind, count, keep)

    def _values(self, kind: int, count: int, keep: bool) -> list[Any]:
        if kind == _STRING:
            return [text for text in (self._string() for _ in range(count)) if keep]
        if kind not in _NUMBERS:
            raise self._damaged(f"a value has the unknown type {kind}")
        if keep:
            return list(self._numbers(_NUMBERS[kind], count))
        self._take(struct.calcsize(f"<{count}{_NUMBERS[kind]}"))
        return []

    def _numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self._take(struct.calcsize(layout)))

    def _string(self) -> str:
        return self._take(int.from_bytes(self._take(8), "little")).decode(errors="replace")

    def _take(self, size: int) -> bytes:
        if self._at + size > len(self._buffer):
            start, held = self._buffer_start + self._at, self._buffer_start + len(self._buffer)
            if start + size > MAX_HEADER_BYTES:
                raise self._damaged(f"its header claims more than {format_bytes(MAX_HEADER_BYTES)}")
            # A header does not say how long it is. Growing steps keep both requests and waste few.
            end = max(start + size, held + min(max(held // 2, 32768), 2 * MIB))
            self._buffer = self._buffer[self._at :] + self._source.peek(self._file, held, end)
            self._buffer_start, self._at = start, 0
            if size > len(self._buffer):
                raise ModelError(f"{self._file} of {self._source.name} is cut short in its header; copy it again")
        self._at += size
        return self._buffer[self._at - size : self._at]

    def _damaged(self, why: str) -> ModelError:
        return ModelError(f"{self._file} of {self._source.name} is damaged: {why}; copy it again")
