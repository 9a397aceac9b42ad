"""The grammars of arguments that are no JSON object: those between tags, and Gemma's, with a token for quotes."""

import json
from abc import ABC, abstractmethod

from shardwright.records import Json
from shardwright_gateway.chat.tool_formats import ParameterTags
from shardwright_gateway.structured_output.branches import FunctionSchema
from shardwright_gateway.structured_output.rules import LarkRules, quoted, without
from shardwright_gateway.structured_output.schema import UnenforceableError
from shardwright_gateway.structured_output.strings import string_expression

_ANY_KEY = r"""/[^:,{}\[\]"'<>\s]+( [^:,{}\[\]"'<>\s]+)*/"""
_UNSUPPORTED_IN_OBJECTS = ("patternProperties", "minProperties", "maxProperties", "enum")
_PYTHON_SPELLINGS = {"boolean": '"True" | "False"', "null": '"None"'}  # Qwen3-Coder's template writes these


class _ObjectWriter(ABC):
    """What both syntaxes share: an object is its members, each a key and a value, in any order."""

    def __init__(self, rules: LarkRules, function: FunctionSchema) -> None:
        self._rules = rules
        self._function = function

    @abstractmethod
    def write(self) -> str:
        """Returns the name of the rule for the function's arguments."""

    @abstractmethod
    def _member(self, key: str, schema: object, path: str) -> str | None:
        """Returns the expression for a key, given as a regular expression, with its value, if any value fits."""

    def _members(self, branch: Json, path: str, separator: str) -> str:
        for keyword in _UNSUPPORTED_IN_OBJECTS:
            if keyword in branch:
                self._function.give_up(f"{keyword} is not supported for an object", f"{path}.{keyword}")
        others = True if "patternProperties" in branch else branch.get("additionalProperties", True)
        required_names = set(branch.get("required", []))
        properties = dict.fromkeys(sorted(required_names), others) | branch.get("properties", {})
        required: list[str] = []
        optional: list[str] = []
        for name, schema in properties.items():
            member = self._member(quoted(name), schema, f"{path}.properties.{name}")
            if member:
                (required if name in required_names else optional).append(member)
            elif name in required_names:
                raise UnenforceableError("no value fits", f"{path}.properties.{name}")
        other_key = f"({_ANY_KEY} & ~({' | '.join(map(quoted, properties))}))" if properties else _ANY_KEY
        other = self._member(other_key, others, f"{path}.additionalProperties")
        return self._rules.any_order(required, optional, [other] if other else [], separator)

    def _root_branches(self) -> list[Json]:
        branches = [each for each in self._function.branches(self._function.root, "") if each["type"] == "object"]
        if not branches:
            raise UnenforceableError("the arguments must be an object", ".type")
        return branches


class TaggedArguments(_ObjectWriter):
    """The writer of a grammar for arguments between tags. A string stands as it is, and any other value as JSON."""

    def __init__(self, rules: LarkRules, function: FunctionSchema, tags: ParameterTags) -> None:
        super().__init__(rules, function)
        self._tags = tags

    def write(self) -> str:
        branches = self._root_branches()
        alternatives = [self._members(branch, "", "") or '""' for branch in branches]
        if self._tags.in_place_of_none and not all(branch.get("required") for branch in branches):
            alternatives.append(quoted(self._tags.in_place_of_none))
        return self._rules.rule(" | ".join(alternatives))

    def _member(self, key: str, schema: object, path: str) -> str | None:
        branches = self._function.branches(schema, path)
        if not branches:
            return None
        by_markup: dict[str, list[Json]] = {}
        for branch in branches:
            after_key = self._tags.after_key if branch["type"] == "string" else self._tags.after_json_key
            by_markup.setdefault(after_key or self._tags.after_key, []).append(branch)
        return self._rules.rule(" | ".join(self._argument(key, *each, path) for each in by_markup.items()))

    def _argument(self, key: str, after_key: str, branches: list[Json], path: str) -> str:
        rules, before, after = self._rules, self._tags.opening, after_key + self._tags.padding
        if rules.has_special_token(before + after):
            opening = f"{rules.literal(before)} {rules.terminal(key)} {rules.literal(after)}"
        else:
            opening = rules.terminal(f"{quoted(before)} {key} {quoted(after)}")
        return f"{opening} ({' | '.join(self._values(branches, path))})"

    def _values(self, branches: list[Json], path: str) -> list[str]:
        """Returns the alternatives for a value with its closing tag."""
        rules, tags, closing = self._rules, self._tags, self._tags.closing
        end = rules.literal(tags.padding + closing + tags.ending)
        strings = [string_expression(self._function, each, path) for each in branches if each["type"] == "string"]
        others = [branch for branch in branches if branch["type"] != "string"]
        if "TEXT" in strings:  # which any number matches too
            others = [branch for branch in others if _is_container(branch)]
        values = []
        for branch in others:
            value = rules.json(self._function.standalone(branch), self._function.is_strict)
            if branch["type"] in _PYTHON_SPELLINGS and "enum" not in branch:
                value = f"({value} | {_PYTHON_SPELLINGS[branch['type']]})"
            values.append(f"{value} {end}")
        # The parser takes a value that begins with a bracket for JSON, if the schema allows that.
        brackets = [quoted("[" if each["type"] == "array" else "{") for each in others if _is_container(each)]
        no_json = f" & ~(({' | '.join(brackets)}) TEXT)" if brackets else ""
        if rules.has_special_token(closing):
            return values + [f"{rules.terminal(f'({text}) & {without(closing)}{no_json}')} {end}" for text in strings]
        if (
            "TEXT" in strings and not tags.padding
        ):  # nothing sets a closing tag apart from its text, so the first counts
            up_to_closing = rules.rule(f"(TEXT {quoted(closing)}){no_json}", "[lazy]")
            return [*values, f"{up_to_closing} {rules.literal(tags.ending)}"]
        if "TEXT" in strings:
            # The closing tag is text as long as it has no newline on either side, for the parser too.
            opens_a_line = "TEXT {} /[^\\n]/ TEXT".format(quoted(f"\n{closing}"))
            ends_a_line = "TEXT {}".format(quoted(f"{closing}\n"))
            return [*values, rules.rule(f"({ends_a_line}) & ~({opens_a_line}){no_json}", "[lazy]")]
        return values + [rules.terminal(f"(({text}) & {without(closing)}{no_json}) {end}") for text in strings]


class QuotedArguments(_ObjectWriter):
    """The writer of a grammar for Gemma's arguments, which are JSON but for bare keys and the marker around strings."""

    def __init__(self, rules: LarkRules, function: FunctionSchema, quote: str) -> None:
        super().__init__(rules, function)
        self._quote = quote
        self._names: dict[str, str] = {}  # of the rule for each schema, as JSON
        self._unwritten: list[tuple[str, list[Json], str]] = []  # a queue, since schemas can refer to themselves

    def write(self) -> str:
        start = self._rules.rule(" | ".join(self._branch(branch, "") for branch in self._root_branches()))
        while self._unwritten:
            name, branches, path = self._unwritten.pop()
            self._rules.define(name, " | ".join(self._branch(branch, path) for branch in branches))
        return start

    def _member(self, key: str, schema: object, path: str) -> str | None:
        value = self._value(schema, path)
        return value and self._rules.rule(f"""{self._rules.terminal(f'{key} ":"')} {value}""")

    def _value(self, schema: object, path: str) -> str | None:
        key = json.dumps(schema)
        if key not in self._names:
            branches = self._function.branches(schema, path)
            if not branches:
                return None
            self._names[key] = self._rules.new_name()
            self._unwritten.append((self._names[key], branches, path))
        return self._names[key]

    def _branch(self, branch: Json, path: str) -> str:
        rules = self._rules
        if branch["type"] == "string":
            text = string_expression(self._function, branch, path)
            return f"{rules.literal(self._quote)} {rules.text_until(self._quote, text)}"
        if branch["type"] == "object":
            members = self._members(branch, path, '","')
            return f'"{{" {members} "}}"'
        if branch["type"] == "array":
            return f'"[" {self._items(branch, path)} "]"'
        return rules.json(self._function.standalone(branch), self._function.is_strict)

    def _items(self, branch: Json, path: str) -> str:
        if "enum" in branch:
            self._function.give_up("enum is not supported for an array", f"{path}.enum")
        leading, others = branch.get("prefixItems", []), branch.get("items", True)
        if isinstance(others, list):  # a tuple, in the older drafts of JSON Schema
            leading, others = others, branch.get("additionalItems", True)
        least = int(branch.get("minItems", 0))
        most = int(branch["maxItems"]) if "maxItems" in branch else None
        items = [self._value(schema, f"{path}.prefixItems[{at}]") for at, schema in enumerate(leading)]
        other = self._value(others, f"{path}.items")
        items = (items or [other])[:most]
        if None in items:
            items, other = items[: items.index(None)], None
        rest = ""
        if other and (most is None or most > len(items)):
            rest = f'("," {other}){{{max(least - len(items), 0)},{"" if most is None else most - len(items)}}}'
        for at, item in reversed(list(enumerate(items))):
            comma = '"," ' if at else ""
            rest = self._rules.rule(f"{comma}{item} {rest}") + ("" if at < least else "?")
        return rest


def _is_container(branch: Json) -> bool:
    return branch["type"] in ("array", "object")
