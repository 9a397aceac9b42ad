"""Finding the tool calls in an answer. It reads more forms than a model is asked for, because models stray."""

import json
import re
import secrets
from contextlib import suppress
from typing import TypeVar

from shardwright.records import Json
from shardwright_gateway.chat.messages import CALL_ID_LENGTH, TOOL_NAME, Function
from shardwright_gateway.chat.tool_formats import ToolFormat
from shardwright_gateway.structured_output.schema import types_of
from shardwright_gateway.tokenizer.detokenizer import StopFilter

_BARE_STARTS = ('{"name"', '[{"name"', '{"type":"function"')
_FILLER = re.compile(r"(?:[\s;,]|</tool_call>)*")
_NAMED = re.compile(rf"({TOOL_NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]\s*")
_TAGGED = re.compile(rf"<function=({TOOL_NAME})>(.*?)</function>", re.DOTALL)  # Qwen3.5
_PARAMETER = re.compile(r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
T = TypeVar("T")
_Found = list[tuple[str, Json]]


class ToolParser:
    """Text passes until a call may begin. The rest is held to the end, so a call is sent whole or stays text."""

    def __init__(self, calling: ToolFormat, functions: list[Function], bare: bool = True) -> None:
        """With `bare`, an answer that opens with a call in JSON needs no trigger."""
        self._trigger, self._functions = calling.trigger, {function.name: function for function in functions}
        self._filter = StopFilter([calling.trigger])
        self._held, self._is_undecided, self._is_holding = "", bare, False

    def add(self, text: str) -> str:
        self._held += text
        if self._is_undecided:
            squeezed = "".join(self._held.split())
            self._is_holding = squeezed.startswith(_BARE_STARTS)
            self._is_undecided = not self._is_holding and any(start.startswith(squeezed) for start in _BARE_STARTS)
            text = self._held
        if self._is_undecided or self._is_holding:
            return ""
        spaces = self._held[: len(self._held) - len(text)]
        passed = spaces + self._filter.add(text)
        self._held = passed[len(shown := passed.rstrip()) :]  # spaces before a call are no content
        if self._filter.stopped:
            self._held, self._is_holding = self._held + self._trigger + self._filter.rest, True
        return shown

    def finish(self) -> tuple[str, list[Json]]:
        """The text that was held and is no call, and the calls."""
        text, left, found, at = self._held + self._filter.finish(), "", _Found(), 0
        while self._is_holding and at < len(text):
            begin = _skip(text, at)
            is_marked = text.startswith(self._trigger, begin)
            calls, end = self._read(text, _skip(text, begin + len(self._trigger) * is_marked))
            if calls and (is_marked or all(name in self._functions for name, _ in calls)):
                found, at = found + calls, _skip(text, end)
            else:
                end = text.find(self._trigger, begin + 1) % (len(text) + 1)
                left, at = left + text[at:end], end
        return left + text[at:], [_for_clients(*call) for call in found]

    def _read(self, text: str, at: int) -> tuple[_Found, int]:
        if tagged := _TAGGED.match(text, at):
            given = _PARAMETER.findall(tagged[2])
            return [(tagged[1], {key: self._typed(tagged[1], key, value) for key, value in given})], tagged.end()
        named = _NAMED.match(text, at)
        try:
            value, end = json.JSONDecoder().raw_decode(text, named.end() if named else at)
            value = {"name": named[1], "arguments": value} if named else value
            return [_call(each) for each in (value if isinstance(value, list) else [value])], end
        except (ValueError, RecursionError):
            return [], at

    def _typed(self, name: str, key: str, text: str) -> object:
        """A value between tags has no quotes, so only the schema says whether 123 is a number."""
        kinds = types_of(self._functions[name].parameters, key) if name in self._functions else set()
        if "string" not in kinds or ("null" in kinds and text in ("null", "None")):
            with suppress(ValueError, RecursionError):
                return _finite(json.loads(_PYTHON_WORDS.get(text.strip(), text)))
        return text


def _skip(text: str, at: int) -> int:
    return filler.end() if (filler := _FILLER.match(text, at)) else at


def _call(value: object) -> tuple[str, Json]:
    if isinstance(value, dict) and isinstance(name := value.get("name"), str) and re.fullmatch(TOOL_NAME, name):
        arguments = value.get("arguments", value.get("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        if isinstance(arguments, dict):
            return name, _finite(arguments)
    raise ValueError("it is no call")


def _finite(value: T) -> T:
    """Python reads 1e999 and NaN, and then writes what is no JSON."""
    json.dumps(value, allow_nan=False)
    return value


def _for_clients(name: str, arguments: Json) -> Json:
    # Half of a surrogate pair cannot be sent, but its escape can.
    text = json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode()
    call_id = secrets.token_hex(CALL_ID_LENGTH)[:CALL_ID_LENGTH]
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": text}}
