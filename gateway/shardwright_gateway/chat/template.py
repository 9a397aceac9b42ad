"""A model's chat template. It is the model's code, not ours, so it is compiled and rendered in a confined process."""

from shardwright.errors import ModelError
from shardwright.quantity import MIB, format_bytes
from shardwright.records import Json
from shardwright_gateway.chat.reasoning_parser import thinking_of
from shardwright_gateway.chat.sandbox import OverLimitError, Sandbox
from shardwright_gateway.chat.tool_formats import calling_of
from shardwright_gateway.errors import ApiError

MAX_TEMPLATE_BYTES = MIB // 4
MAX_PROMPT_BYTES = 12 * MIB
MEMORY_BYTES = 256 * MIB
SECONDS, MESSAGES_PER_SECOND = 2, 4096
_renderers = Sandbox("shardwright_gateway.chat.render_process", MEMORY_BYTES, MAX_PROMPT_BYTES + len('{"text": ""}'))
_CURE = "use a copy of the model with another"


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
        if len(source.encode(errors="replace")) > MAX_TEMPLATE_BYTES:
            limit = format_bytes(MAX_TEMPLATE_BYTES)
            raise ModelError(f"the model's chat template is larger than the limit of {limit}; {_CURE}")
        try:
            found = _renderers.run([source, None], SECONDS)
        except OverLimitError as over:
            raise ModelError(f"the model's chat template takes too much {over} to compile; {_CURE}") from None
        if "error" in found:
            where = f" on line {found['line']}" if found["line"] else ""
            raise ModelError(f"the model's chat template has an error{where}: {found['error']}")
        self._source, self._special_tokens = source, special_tokens
        self.variables: set[str] = set(found["variables"])
        self.thinking, self.calling = thinking_of(source), calling_of(source, self.variables)
        self.markers = "".join(each.markers for each in (self.thinking, self.calling) if each)

    def render(self, messages: list[Json], tools: list[Json] | None = None, settings: Json | None = None) -> str:
        given = {**self._special_tokens, "add_generation_prompt": True, "documents": None, **(settings or {})}
        values = given | {"messages": messages, "tools": tools or None}
        try:
            found = _renderers.run([self._source, values], SECONDS + len(messages) / MESSAGES_PER_SECOND)
        except OverLimitError as over:
            message = f"the model's chat template takes too much {over} on these messages; send fewer or shorter ones"
            raise ApiError(400, message, "messages") from None
        if "error" in found:
            raise ApiError(400, f"the model's chat template refuses these messages: {found['error']}", "messages")
        return str(found["text"])
