"""The lookup of a parameter's types in a function's JSON schema, for models that write values without quotes."""

from collections.abc import Iterator

from shardwright.records import Json


def parameter_types(schema: Json, name: str) -> set[str]:
    """Returns the JSON types that a property of the schema may have, as far as the schema says."""
    types: set[str] = set()
    for subschema in _subschemas(schema, _look_up(schema, ["properties", name])):
        types.update(map(str, _as_list(subschema.get("type"))))
        constants = _as_list(subschema.get("enum", subschema.get("const")))
        if any(isinstance(value, str) for value in constants):
            types.add("string")
    return types


def _subschemas(root: Json, start: object) -> Iterator[Json]:
    """Yields `start` and every schema that it combines or refers to, each once, since references may form a loop."""
    pending = [start]
    seen: set[int] = set()
    while pending:
        schema = pending.pop()
        if not isinstance(schema, dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in ("allOf", "anyOf", "oneOf"):
            pending += _as_list(schema.get(keyword))
        reference = schema.get("$ref")
        if isinstance(reference, str):
            pending.append(_look_up(root, reference.split("/")[1:]))


def _look_up(value: object, path: list[str]) -> object:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _as_list(value: object) -> list[object]:
    if value is None:
        return []
    return value if isinstance(value, list) else [value]
