"""The reading of a model's JSON files, such as config.json."""

import json
from typing import Any

from shardwright.errors import ModelError
from shardwright.quantity import MIB
from shardwright.records import Json
from shardwright.sources import Source

MAX_CONFIG_BYTES = 16 * MIB


def read_json(source: Source, file: str) -> Json | None:
    """Return the JSON object in one of a model's files, or None if it has no such file."""
    value: Json | None = _read(source, file, dict, "object")
    return value


def read_json_list(source: Source, file: str) -> list[Any] | None:
    value: list[Any] | None = _read(source, file, list, "list")
    return value


def _read(source: Source, file: str, expected: type, kind: str) -> Any:
    data = source.read(file, MAX_CONFIG_BYTES)
    if data is None:
        return None
    try:
        value = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{file} of {source.name} is not valid JSON: {error}") from None
    if not isinstance(value, expected):
        raise ModelError(f"{file} of {source.name} is not a JSON {kind}")
    return value
