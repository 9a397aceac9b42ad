"""The format in which each family of models writes tool calls, and the prompt for a model that knows none."""

import json
from dataclasses import dataclass, replace

from shardwright.records import Json


@dataclass(frozen=True)
class ToolFormat:
    """One family's way of writing tool calls, from which both the parser and the grammar are made.

    The calls are `trigger + list_start + separator.join(calls) + list_end`, and each call is
    `before_name + name + before_arguments + arguments + after_arguments`.
    """

    trigger: str
    before_name: str = '{"name": "'
    before_arguments: str = '", "arguments": '
    after_arguments: str = "}"
    separator: str | None = None  # without one, there is only one call
    list_start: str = ""
    list_end: str = ""
    needs_trigger: bool = True
    is_prompted: bool = False  # the template knows no tools, so they are described in the text of the messages

    @property
    def markers(self) -> str:
        return f"{self.trigger}{self.before_arguments}{self.after_arguments}[CALL_ID]"


QWEN = ToolFormat(
    "<tool_call>", before_name='\n{"name": "', after_arguments="}\n</tool_call>", separator="\n<tool_call>"
)
LLAMA = ToolFormat("<|python_tag|>", before_arguments='", "parameters": ', needs_trigger=False)
MISTRAL = ToolFormat("[TOOL_CALLS]", separator=", ", list_start="[", list_end="]")
MISTRAL_NAMED = ToolFormat(
    "[TOOL_CALLS]", before_name="", before_arguments="[ARGS]", after_arguments="", separator="[TOOL_CALLS]"
)
PROMPTED = replace(QWEN, is_prompted=True)

# Each is keyed by a text that gives it away in a chat template. The first that is found counts.
_FORMATS = {"<tool_call>": QWEN, "[ARGS]": MISTRAL_NAMED, "[TOOL_CALLS]": MISTRAL, "<|start_header_id|>": LLAMA}
_INSTRUCTIONS = """You can call these functions:
{functions}

To call one, write:
<tool_call>
{{"name": "the function's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>
Its result will come between <tool_response> tags."""


def detect_tool_format(template: str, variables: set[str]) -> ToolFormat | None:
    """Returns the template's format, or None if it takes tools in a way that is not known here."""
    if "tools" not in variables:
        return PROMPTED
    return next((tool_format for sign, tool_format in _FORMATS.items() if sign in template), None)


def inline_tools(messages: list[Json], tools: list[Json]) -> list[Json]:
    """Rewrites a chat for the PROMPTED format: tools, calls and results become text in the usual roles."""
    groups: list[list[Json]] = []
    previous_role = None
    for message in messages:
        plain = _as_plain_message(message)
        if previous_role == "tool" and plain["role"] == "user":  # they are joined, since roles may have to alternate
            groups[-1].append(plain)
        else:
            groups.append([plain])
        previous_role = message["role"]
    chat = [group[0] | {"content": "\n".join(part["content"] for part in group)} for group in groups]
    if tools:
        system_prompt = _INSTRUCTIONS.format(functions="\n".join(_to_json(tool["function"]) for tool in tools))
        if chat[0]["role"] == "system":
            system_prompt = f"{chat.pop(0)['content']}\n\n{system_prompt}"
        chat.insert(0, {"role": "system", "content": system_prompt})
    return chat


def _as_plain_message(message: Json) -> Json:
    calls = [f"<tool_call>\n{_to_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", [])]
    content = "\n".join(part for part in [message["content"], *calls] if part)
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{content}\n</tool_response>"}
    return {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}


def _to_json(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
