"""Reading Kubernetes objects from files as people save them."""

import json
import sys
from collections.abc import Iterator
from typing import Any

import yaml

from shardwright.errors import SpecError
from shardwright.quantity import MIB, format_bytes
from shardwright.records import Json
from shardwright.text import decode_text

MAX_FILE_BYTES = 64 * MIB
MAX_DEPTH = 64


def read_objects(path: str) -> list[Json]:
    """Reads every object in a YAML or JSON file (`-` is standard input), with Lists opened and nulls dropped."""
    text = _read_text(path)
    try:
        # Aliases can repeat a value without end, but a real file has fewer values than characters.
        documents = _plain(_parse(text), allowance=iter(range(len(text) + 100_000)), depth=0)
    except yaml.YAMLError as error:
        raise SpecError(_describe(error, path, text)) from None
    except RecursionError:
        raise SpecError(f"{path} is nested more than {MAX_DEPTH} deep, or its aliases repeat too much") from None
    objects: list[Json] = []
    for document in documents:
        if isinstance(document, dict) and str(document.get("kind", "List")).endswith("List") and "items" in document:
            document = document["items"]
        for item in document if isinstance(document, list) else [document]:
            if not isinstance(item, dict):
                raise SpecError(f"{path} holds {str(item)[:60]!r} where a Kubernetes object should be")
            objects.append(item)
    return objects


def _describe(error: yaml.YAMLError, path: str, text: str) -> str:
    if not (isinstance(error, yaml.MarkedYAMLError) and error.problem_mark):
        return f"{path}: not valid YAML or JSON: {error}"
    index = error.problem_mark.line
    message = f"{path}, line {index + 1}: not valid YAML or JSON: {error.problem or error}"
    lines = text.splitlines()
    if index < len(lines):
        # The line is shown with escapes, because the usual cause is a tab or a space that cannot be seen.
        message += f" in {lines[index][:80]!a}"
    return message


def _read_text(path: str) -> str:
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise SpecError(f"cannot read {path}: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise SpecError(f"{path} is larger than the limit of {format_bytes(MAX_FILE_BYTES)}")
    try:
        return decode_text(data)
    except UnicodeDecodeError as error:
        raise SpecError(f"{path} is not UTF-8 text (byte {error.start}); save it as UTF-8") from None


def _parse(text: str) -> list[Any]:
    try:
        return [json.loads(text)]  # JSON may be indented with tabs, which YAML refuses
    except ValueError:
        pass
    try:
        return list(yaml.load_all(text, _Loader))
    except (ValueError, LookupError, AttributeError) as error:  # such as a date that does not exist
        raise yaml.YAMLError(f"a value does not suit its type: {error}") from None


class _Loader(getattr(yaml, "CSafeLoader", yaml.SafeLoader)):  # type: ignore[misc]
    """Refuses a key that stands twice, of which PyYAML would keep the last without a word."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen:
                    raise yaml.MarkedYAMLError(problem=f"{key.value} stands twice", problem_mark=key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


def _plain(value: Any, allowance: Iterator[int], depth: int) -> Any:
    """Copies a value as plain JSON data without nulls. Each value in it takes one item from `allowance`."""
    if next(allowance, None) is None or depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(value, dict):
        return {str(key): _plain(item, allowance, depth + 1) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_plain(item, allowance, depth + 1) for item in value if item is not None]
    return value if isinstance(value, str | int | float) else str(value)
