"""Reading the headers of a GGUF file and of its other parts. The gguf package needs the whole file on disk."""

import math
import re
import struct
from dataclasses import dataclass, replace
from typing import Any

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.storage import INTEGER_TYPES, WEIGHT_TYPES, StoredTensor, check_extents
from shardwright.quantity import MIB, format_bytes
from shardwright.records import Json
from shardwright.sources import MissingFileError, Source

MAX_HEADER_BYTES = 64 * MIB
MAX_ITEMS = 2**21  # in all of a header's arrays
MAX_ENTRIES = 2**16  # keys, and tensors
MAX_PARTS = 256
# From GGUF's types of value to the codes of the struct module.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_TYPES = {kind.ggml_id: kind for kind in (WEIGHT_TYPES | INTEGER_TYPES).values()}
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.gguf)", re.IGNORECASE)


@dataclass(frozen=True)
class GgufHeader:
    """The keys and the tensors of a GGUF, or of all its parts together."""

    metadata: Json
    tensors: dict[str, StoredTensor]


def read_gguf(source: Source, file: str, vocabulary: bool) -> GgufHeader:
    """Read the header of a GGUF, of which `file` may be any part.

    Without `vocabulary`, the tokenizer's long lists are passed over.
    """
    files = _all_parts(source, file)
    metadata: Json = {}
    tensors: dict[str, StoredTensor] = {}
    for index, name in enumerate(files):
        try:
            part = _GgufParser(source, name).header(vocabulary and index == 0)
        except MissingFileError as error:
            raise ModelError(f"{error}; check spec.model.source, and that all parts are in one folder") from None
        stated_index = part.metadata.get("split.no", 0)
        stated_count = part.metadata.get("split.count") or 1
        if stated_index != index or stated_count != len(files):
            raise ModelError(
                f"{name} of {source.name} is not part {index + 1} of {len(files)}; "
                "parts must keep the names that they were given, like model-00001-of-00003.gguf"
            )
        if tensors.keys() & part.tensors.keys() or len(tensors) + len(part.tensors) > MAX_ENTRIES:
            raise ModelError(f"{name} of {source.name} does not belong with the other parts; copy them all again")
        metadata = metadata or part.metadata
        tensors |= part.tensors
    return GgufHeader(metadata, tensors)


def _all_parts(source: Source, file: str) -> list[str]:
    match = _PART.fullmatch(file)
    if match is None:
        return [file]
    stem, _, count, extension = match.groups()
    if int(count) > MAX_PARTS:
        raise ModelError(
            f"{source.name} has more parts than the limit of {MAX_PARTS}; merge some with llama-gguf-split"
        )
    return [f"{stem}-{part:05}-of-{count}{extension}" for part in range(1, int(count) + 1)] or [file]


class _GgufParser:
    """A parser of one file's header, which fetches more of the file as it goes."""

    def __init__(self, source: Source, file: str) -> None:
        self._source = source
        self._file = file
        self._buffer = b""
        self._buffer_start = 0  # in the file
        self._at = 0  # in the buffer
        self._items = 0  # in the arrays so far

    def header(self, vocabulary: bool) -> GgufHeader:
        self._check_magic()
        tensor_count, key_count = self._numbers("Q", 2)
        if max(tensor_count, key_count) > MAX_ENTRIES:
            raise self._damaged(f"it claims more than {MAX_ENTRIES} tensors or keys")
        metadata: Json = {}
        for _ in range(key_count):
            key = self._string()
            metadata[key] = self._value(keep=vocabulary or not key.startswith("tokenizer."))
        entries = [self._tensor() for _ in range(tensor_count)]
        alignment = metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1 or alignment.bit_count() != 1:
            raise self._damaged("its alignment is not a power of two")
        header_end = self._buffer_start + self._at
        base = header_end + -header_end % alignment
        tensors = {entry.name: replace(entry, start=base + entry.start, end=base + entry.end) for entry in entries}
        if len(tensors) < len(entries) or any(entry.start % alignment for entry in entries):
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

    def _tensor(self) -> StoredTensor:
        """Read a tensor's description, whose offsets count from the end of the header."""
        name = self._string()
        (axes,) = self._numbers("I")
        if not 0 < axes <= 4 or len(name) > 256:
            raise self._damaged("a tensor's description cannot be read")
        shape = self._numbers("Q", axes)[::-1]
        (type_id,) = self._numbers("I")
        (offset,) = self._numbers("Q")
        if type_id not in _TYPES:
            raise UnsupportedModelError(
                f"{name} of {self._source.name} has the ggml type {type_id}, which this ggml cannot multiply by; "
                "use another quantization, such as Q4_K_M"
            )
        kind = _TYPES[type_id]
        if shape[-1] % kind.block_values:
            raise self._damaged(f"the rows of {name} do not fill whole {kind.name} blocks")
        return StoredTensor(name, self._file, kind.name, shape, offset, offset + kind.size(math.prod(shape)))

    def _value(self, keep: bool) -> Any:
        (kind,) = self._numbers("I")
        if kind != _ARRAY:
            return self._values(kind, 1, keep=True)[0]
        (kind,) = self._numbers("I")
        (count,) = self._numbers("Q")
        self._items += count
        if self._items > MAX_ITEMS:
            raise self._damaged(f"its lists claim more than {MAX_ITEMS} items")
        return self._values(kind, count, keep)

    def _values(self, kind: int, count: int, keep: bool) -> list[Any]:
        if kind == _STRING:
            strings = (self._string() for _ in range(count))  # which are read even if they are not kept
            return [text for text in strings if keep]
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
            start = self._buffer_start + self._at
            fetched = self._buffer_start + len(self._buffer)
            if start + size > MAX_HEADER_BYTES:
                raise self._damaged(f"its header claims more than {format_bytes(MAX_HEADER_BYTES)}")
            # A header does not say how long it is. Growing steps keep both requests and waste few.
            read_ahead = min(max(fetched // 2, 32768), 2 * MIB)
            end = max(start + size, fetched + read_ahead)
            self._buffer = self._buffer[self._at :] + self._source.peek(self._file, fetched, end)
            self._buffer_start, self._at = start, 0
            if size > len(self._buffer):
                raise ModelError(f"{self._file} of {self._source.name} is cut short in its header; copy it again")
        self._at += size
        return self._buffer[self._at - size : self._at]

    def _damaged(self, why: str) -> ModelError:
        return ModelError(f"{self._file} of {self._source.name} is damaged: {why}; copy it again")
