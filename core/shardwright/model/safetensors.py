"""Finding tensors in safetensors files from their headers alone."""

import json
import math
from dataclasses import dataclass

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.sources import MissingFileError, Source
from shardwright.model.storage import FLOAT_TYPES, TensorType
from shardwright.quantity import MIB, format_bytes

MAX_HEADER_BYTES = 32 * MIB
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"


@dataclass(frozen=True)
class StoredTensor:
    name: str
    file: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def type(self) -> TensorType:
        """Raises unless it is a plain float tensor of the size that its shape says."""
        if self.dtype not in FLOAT_TYPES:
            raise UnsupportedModelError(f"{self.name} is stored as {self.dtype}; use an F32, F16 or BF16 checkpoint")
        kind = FLOAT_TYPES[self.dtype]
        if self.end - self.start != kind.size(math.prod(self.shape)):
            raise ModelError(f"{self.file} is damaged: the size of {self.name} does not match its shape")
        return kind


class _Entry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class _Index(BaseModel):
    weight_map: dict[str, str]


_ENTRIES = TypeAdapter(dict[str, _Entry])


def find_tensors(source: Source) -> dict[str, StoredTensor]:
    index = source.read(_INDEX, MAX_HEADER_BYTES)
    try:
        files = [_SINGLE] if index is None else sorted(set(_Index.model_validate_json(index).weight_map.values()))
    except ValidationError:
        raise ModelError(f"{_INDEX} of {source.name} is damaged: it has no weight_map") from None
    if strays := [file for file in files if "/" in file or "\0" in file]:
        raise ModelError(f"{_INDEX} of {source.name} names {strays[0]!r}, which is not a file beside it")
    try:
        return {tensor.name: tensor for file in files for tensor in _read_header(source, file)}
    except MissingFileError as error:
        raise ModelError(f"{error}; only safetensors checkpoints are read, not GGUF or pickle") from None


def _read_header(source: Source, file: str) -> list[StoredTensor]:
    prefix = b"".join(source.stream(file, 0, 8))
    if prefix == b"version ":
        raise ModelError(f"{file} of {source.name} is a Git LFS pointer, not weights; run git lfs pull")
    length = int.from_bytes(prefix, "little")
    if length > MAX_HEADER_BYTES:
        raise ModelError(
            f"{file} of {source.name} is not a safetensors file, or its header is over {format_bytes(MAX_HEADER_BYTES)}"
        )
    base = 8 + length
    try:
        header = json.loads(b"".join(source.stream(file, 8, base)))
        header.pop("__metadata__", None)
        entries = _ENTRIES.validate_python(header)
    except (ValueError, TypeError, AttributeError, RecursionError):
        raise ModelError(f"{file} of {source.name} is damaged: its header cannot be read") from None
    tensors = [
        StoredTensor(name, file, entry.dtype, entry.shape, base + entry.data_offsets[0], base + entry.data_offsets[1])
        for name, entry in entries.items()
    ]
    # Ask for the last byte, so that a short file is refused now and not after a long load.
    end = max((tensor.end for tensor in tensors), default=base)
    if end >= 2**62:
        raise ModelError(f"{file} of {source.name} is damaged: its header points beyond any file")
    b"".join(source.stream(file, end - 1, end))
    return tensors
