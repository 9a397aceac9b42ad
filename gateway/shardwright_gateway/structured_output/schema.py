"""What the gateway itself must know of a JSON schema."""

from collections.abc import Iterator

from shardwright.records import Json


def reach(schema: Json) -> int:
    """A bound on how deep references lead. A path meets each target once, at no more than its deepest mention."""
    deepest: dict[tuple[int, str], int] = {}
    left: list[tuple[object, int, int]] = [(schema, 0, 0)]
    while left:
        part, depth, base = left.pop()
        if isinstance(part, list):
            left += [(item, depth + 1, base) for item in part]
        elif isinstance(part, dict):
            if isinstance(part.get("$id", part.get("id")), str):  # below it, the same text names another target
                base = id(part)
            if isinstance(target := part.get("$ref"), str):
                deepest[base, target] = max(deepest.get((base, target), 0), depth)
            left += [(item, depth + 1, base) for item in part.values()]
    return sum(deepest.values())


def types_of(schema: Json, key: str) -> set[str]:
    """Those that a property of the schema may have, as far as it says so."""
    found: set[str] = set()
    for option in _options(schema, _at(schema, ["properties", key])):
        found.update(map(str, _listed(option.get("type"))))
        if any(isinstance(value, str) for value in _listed(option.get("enum", option.get("const")))):
            found.add("string")
    return found


def _options(root: Json, part: object) -> Iterator[Json]:
    left, seen = [part], set[int]()
    while left:
        if isinstance(option := left.pop(), dict) and id(option) not in seen:
            seen.add(id(option))
            yield option
            left += [each for key in ("allOf", "anyOf", "oneOf") for each in _listed(option.get(key))]
            if isinstance(target := option.get("$ref"), str):
                left.append(_at(root, target.split("/")[1:]))


def _at(part: object, path: list[str]) -> object:
    for step in path:
        part = part.get(step) if isinstance(part, dict) else None
    return part


def _listed(value: object) -> list[object]:
    return value if isinstance(value, list) else [] if value is None else [value]
