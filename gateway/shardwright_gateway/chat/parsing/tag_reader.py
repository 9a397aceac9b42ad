"""The reader of arguments that a model writes between tags, as Qwen3.5, GLM, MiniMax and DeepSeek V4 do."""

import json
import re
from contextlib import suppress

from shardwright.records import Json
from shardwright_gateway.chat.parsing.json_reader import PYTHON_CONSTANTS, MalformedCallError, escape, to_json
from shardwright_gateway.chat.parsing.parameter_types import parameter_types
from shardwright_gateway.chat.parsing.scanner import Reading, Scanner, TextSink, discard
from shardwright_gateway.chat.tool_formats import ParameterTags

_PART_OF_MARKUP = re.compile(r"[^>\s]*>")
_REST_OF_TAG = re.compile(r"[^>\n]*")
_NUMBER_STARTS = tuple("-0123456789")
_STARTS = {  # of a value of each JSON type
    "null": ("null", "None"),
    "boolean": ("true", "false", "True", "False"),
    "integer": _NUMBER_STARTS,
    "number": _NUMBER_STARTS,
    "array": ("[",),
    "object": ("{",),
}


class TagReader:
    """A reader that writes a JSON object as it goes. Values have no quotes, so only the schema says what 123 is."""

    def __init__(self, scanner: Scanner, write: TextSink, tags: ParameterTags, call_ends: tuple[str, ...]) -> None:
        """`call_ends` has the closing tag of the function first, and then any others that end the call."""
        self._scanner = scanner
        self._write = write
        self._tags = tags
        self._call_ends = call_ends
        self._key = re.compile(rf"[^>\n{re.escape(tags.after_key[0])}]*")

    def read_object(self, schema: Json) -> Reading[None]:
        scanner = self._scanner
        opening = self._tags.opening
        self._write("{")
        separator = ""
        while (yield from scanner.pass_until((opening, *self._call_ends), discard)) == opening:
            scanner.advance(len(opening))
            key = yield from scanner.take_while(self._key)
            types = yield from self._read_after_key(parameter_types(schema, key))
            self._write(f"{separator}{to_json(key)}: ")
            separator = ", "
            yield from self._read_value(types)
        self._write("}")

    def _read_after_key(self, schema_types: set[str]) -> Reading[set[str]]:
        """Takes the markup between a key and its value, and returns the types that the value may have."""
        scanner, tags = self._scanner, self._tags
        if tags.after_json_key:
            if marker := (yield from scanner.take(tags.after_key, tags.after_json_key)):
                return {"string"} if marker == tags.after_key else set()
            yield from scanner.take_while(_REST_OF_TAG)  # the model has not said which it is
            yield from scanner.take(">")
            return schema_types
        first_tag, *other_tags = _PART_OF_MARKUP.findall(tags.after_key)
        yield from scanner.take(first_tag)
        for tag in other_tags:
            yield from scanner.take_space()
            yield from scanner.take(tag)
        return schema_types

    def _read_value(self, types: set[str]) -> Reading[None]:
        """Streams a string. Any other value is held to its end, since it becomes a string if it is no JSON."""
        is_block = bool((yield from self._scanner.take(self._tags.padding)))
        if (yield from self._is_string(types)):
            self._write('"')
            yield from self._read_text(lambda text: self._write(escape(text)), is_block)
            self._write('"')
        else:
            pieces: list[str] = []
            yield from self._read_text(pieces.append, is_block)
            self._write(_typed_json("".join(pieces)))

    def _is_string(self, types: set[str]) -> Reading[bool]:
        """Tells whether the start of the value already rules out every other type."""
        scanner = self._scanner
        if "string" in types:
            return not (yield from scanner.sees(*(start for name in types for start in _STARTS.get(name, ()))))
        offset = scanner.offset
        yield from scanner.take_space()
        found = yield from scanner.sees('"', *(start for starts in _STARTS.values() for start in starts))
        scanner.rewind(offset)
        return not found

    def _read_text(self, sink: TextSink, is_block: bool) -> Reading[None]:
        """Passes a value without the padding on each side of it, and takes its closing tag."""
        scanner = self._scanner
        closing = self._tags.closing
        markers = (self._tags.padding + closing, closing, f"\n{self._call_ends[0]}")
        while marker := (yield from scanner.pass_until(markers, sink)):
            offset = scanner.offset
            scanner.advance(len(marker))
            if marker.endswith(closing):
                if (yield from self._is_end_of_value(needs_newline=is_block and marker == closing)):
                    return
            elif (yield from self._is_end_of_answer()):  # the model has left out the value's closing tag
                return
            scanner.rewind(offset)
            sink(scanner.advance(len(marker)))
        raise MalformedCallError

    def _is_end_of_value(self, needs_newline: bool) -> Reading[bool]:
        """Tells a closing tag from the same text in a value: only another of the call's tags can follow it."""
        space = yield from self._scanner.take_space()
        if needs_newline and not space.startswith("\n"):
            return (yield from self._is_end_of_answer())
        if not (yield from self._scanner.peek()):
            return True
        return bool((yield from self._scanner.sees(self._tags.opening, *self._call_ends)))

    def _is_end_of_answer(self) -> Reading[bool]:
        for marker in self._call_ends:
            yield from self._scanner.take_space()
            yield from self._scanner.take(marker)
        yield from self._scanner.take_space()
        return not (yield from self._scanner.peek())


def _typed_json(text: str) -> str:
    with suppress(ValueError, RecursionError):
        return to_json(json.loads(PYTHON_CONSTANTS.get(text.strip(), text), strict=False))
    return to_json(text)
