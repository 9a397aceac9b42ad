"""Finding tensors in safetensors files from their headers alone."""

import json
import struct

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright.model.storage import StoredTensor, check_extents
from shardwright.quantity import MIB, format_bytes
from shardwright.sources import MissingFileError, Source

MAX_HEADER_BYTES = 32 * MIB
_SINGLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.00.pth")


class _SafetensorsEntry(BaseModel):
    dtype: str
    shape: tuple[NonNegativeInt, ...]
    data_offsets: tuple[NonNegativeInt, NonNegativeInt]


class _SafetensorsIndex(BaseModel):
    weight_map: dict[str, str]


_ENTRIES = TypeAdapter(dict[str, _SafetensorsEntry])


def find_tensors(source: Source) -> dict[str, StoredTensor]:
    """Return the tensors of model.safetensors, or of all the files that its index names."""
    index = source.read(_INDEX, MAX_HEADER_BYTES)
    files = [_SINGLE] if index is None else _files_in_index(source, index)
    try:
        return {tensor.name: tensor for file in files for tensor in _read_header(source, file)}
    except MissingFileError as error:
        if index is None and any(_exists(source, file) for file in _PICKLES):
            raise UnsupportedModelError(
                f"{source.name} has only pickled weights, which can run code and are never read; "
                "use its safetensors or a GGUF of it"
            ) from None
        raise ModelError(f"{error}; copy it again, or for a GGUF add the file's name to the source") from None


def pop_integers(source: Source, tensors: dict[str, StoredTensor], ending: str) -> list[int] | None:
    """Take a short vector that is really a setting out of `tensors`, by the end of its name, and return its values."""
    name = next((name for name in tensors if name.endswith(ending)), None)
    if name is None:
        return None
    tensor = tensors.pop(name)
    count, rest = divmod(tensor.end - tensor.start, 8)
    if tensor.dtype != "I64" or rest or not 0 < count <= 8192:
        raise ModelError(f"{name[:200]} of {source.name} is not a short I64 vector; use the model as it was published")
    return list(struct.unpack(f"<{count}q", b"".join(source.stream(tensor.file, tensor.start, tensor.end))))


def has_safetensors(source: Source) -> bool:
    return _exists(source, _INDEX) or _exists(source, _SINGLE)


def _files_in_index(source: Source, index: bytes) -> list[str]:
    try:
        files = sorted(set(_SafetensorsIndex.model_validate_json(index).weight_map.values()))
    except ValidationError:
        raise ModelError(f"{_INDEX} of {source.name} is damaged: it has no weight_map") from None
    for file in files:
        if "/" in file or not file.isprintable() or not file.strip("."):
            raise ModelError(f"{_INDEX} of {source.name} names {file!r}, which is not a file beside it")
    return files


def _exists(source: Source, file: str) -> bool:
    try:
        source.size(file)
    except MissingFileError:
        return False
    return True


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
    check_extents(source.name, tensors)
    source.require(file, max((tensor.end for tensor in tensors), default=base))
    return tensors
