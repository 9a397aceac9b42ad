"""The measure of a JSON schema that is checked before llguidance may compile it."""

from shardwright.records import Json


def reference_depth(schema: Json) -> int:
    """Returns a bound on how deep references lead. A path meets each target once, at its deepest mention at most."""
    deepest: dict[tuple[int, str], int] = {}  # by the base and the text of a reference
    pending: list[tuple[object, int, int]] = [(schema, 0, 0)]
    while pending:
        node, depth, base = pending.pop()
        if isinstance(node, list):
            pending += [(item, depth + 1, base) for item in node]
        elif isinstance(node, dict):
            if isinstance(node.get("$id", node.get("id")), str):  # below it, the same text names another target
                base = id(node)
            target = node.get("$ref")
            if isinstance(target, str):
                deepest[base, target] = max(deepest.get((base, target), 0), depth)
            pending += [(item, depth + 1, base) for item in node.values()]
    return sum(deepest.values())
