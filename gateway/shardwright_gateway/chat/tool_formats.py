"""How each family of models writes a tool call, and what a model that knows none is told."""

import json
from dataclasses import dataclass, replace

from shardwright.records import Json


@dataclass(frozen=True)
class ToolFormat:
    """The calls are `trigger + head + separator.join(before + name + between + arguments + after) + tail`."""

    trigger: str
    before: str = '{"name": "'
    between: str = '", "arguments": '
    after: str = "}"
    separator: str | None = None  # without one, there is only one call
    head: str = ""
    tail: str = ""
    needs_trigger: bool = True
    is_taught: bool = False  # its template knows no tools, so they are put in the text of the messages

    @property
    def markers(self) -> str:
        return f"{self.trigger}{self.between}{self.after}[CALL_ID]"


QWEN = ToolFormat("<tool_call>", '\n{"name": "', after="}\n</tool_call>", separator="\n<tool_call>")
LLAMA = ToolFormat("<|python_tag|>", between='", "parameters": ', needs_trigger=False)
MISTRAL = ToolFormat("[TOOL_CALLS]", separator=", ", head="[", tail="]")
MISTRAL_NAMED = ToolFormat("[TOOL_CALLS]", "", "[ARGS]", "", "[TOOL_CALLS]")
TAUGHT = replace(QWEN, is_taught=True)

_BY_SIGN = {"<tool_call>": QWEN, "[ARGS]": MISTRAL_NAMED, "[TOOL_CALLS]": MISTRAL, "<|start_header_id|>": LLAMA}
_LESSON = """You can call these functions:
{functions}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result will come between <tool_response> tags."""


def calling_of(template: str, variables: set[str]) -> ToolFormat | None:
    """None for a convention that is not known here."""
    if "tools" not in variables:
        return TAUGHT
    return next((calling for sign, calling in _BY_SIGN.items() if sign in template), None)


def teach(messages: list[Json], tools: list[Json]) -> list[Json]:
    """The same chat in nothing but the usual roles and text."""
    turns: list[tuple[Json, list[str]]] = []
    for before, message in zip([{}, *messages], messages, strict=False):
        calls = [f"<tool_call>\n{_text(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
        content = "\n".join(filter(None, [message["content"], *calls]))
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        if message["role"] == "tool":
            rest, content = {"role": "user"}, f"<tool_response>\n{content}\n</tool_response>"
        if before.get("role") == "tool" and rest["role"] == "user":  # in one turn, since roles may have to alternate
            turns[-1][1].append(content)
        else:
            turns.append((rest, [content]))
    plain = [rest | {"content": "\n".join(parts)} for rest, parts in turns]
    if tools:
        lesson = _LESSON.format(functions="\n".join(_text(tool["function"]) for tool in tools))
        given = plain.pop(0)["content"] + "\n\n" if plain[0]["role"] == "system" else ""
        plain.insert(0, {"role": "system", "content": given + lesson})
    return plain


def _text(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
