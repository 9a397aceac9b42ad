"""What a chat is made of: its messages, the tools on offer, and the form that the answer must have."""

import hashlib
import json
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, Field, model_validator

from shardwright.records import Json
from shardwright_gateway.errors import ApiError

TOOL_NAME = r"[A-Za-z0-9_.:/-]{1,128}"
CALL_ID_LENGTH = 9  # Mistral's templates refuse any other
_Name = Annotated[str, Field(pattern=f"^{TOOL_NAME}$")]


class Given(BaseModel):
    """To a client, null and absent are the same."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data


class TextPart(BaseModel):
    type: Literal["text"]
    text: str


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return content
    for part in content:
        kind = part.get("type") if isinstance(part, dict) else None
        if not (kind in ("text", "refusal") and isinstance(part.get(kind), str)):
            raise ValueError("only parts of type text are supported")
    return "\n".join(part[part["type"]] for part in content)


def _decoded(arguments: str | Json) -> Json:
    """Templates want the object, and clients send its text."""
    with suppress(ValueError):
        if isinstance(
            found := json.loads(arguments.strip() or "{}") if isinstance(arguments, str) else arguments, dict
        ):
            return found
    message = "a tool call's arguments must be a JSON object, as text"
    raise ApiError(400, message, "messages.tool_calls.function.arguments")


def _short(call_id: str) -> str:
    is_short = re.fullmatch(f"[A-Za-z0-9]{{{CALL_ID_LENGTH}}}", call_id)
    return call_id if is_short else hashlib.sha256(call_id.encode()).hexdigest()[:CALL_ID_LENGTH]


class Invocation(Given):
    name: str
    arguments: str | Json = {}  # text is opened only for the template, since it takes far less memory

    def for_template(self) -> Json:
        return {"name": self.name, "arguments": _decoded(self.arguments)}


class ToolCall(Given):
    id: str = ""
    function: Invocation


class Message(Given):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined, str | list[TextPart])] = ""
    name: str = ""
    reasoning: str = Field("", validation_alias=AliasChoices("reasoning_content", "reasoning"))
    tool_calls: list[ToolCall] = Field([], fail_fast=True)
    tool_call_id: str = ""

    def for_template(self) -> Json:
        """Templates ask whether a key is there, so the empty ones are left out."""
        calls = [
            {"id": _short(c.id), "type": "function", "function": c.function.for_template()} for c in self.tool_calls
        ]
        more = {"name": self.name, "reasoning_content": self.reasoning, "tool_calls": calls}
        more["tool_call_id"] = _short(self.tool_call_id) if self.role == "tool" else ""
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": self.content} | {key: value for key, value in more.items() if value}


class Function(Given):
    name: _Name
    description: str = ""
    parameters: Json = {"type": "object", "properties": {}}
    strict: bool = Field(False, exclude=True)


class Tool(Given):
    type: Literal["function"] = "function"
    function: Function


class NamedTool(Given):
    type: Literal["function"] = "function"
    function: Invocation


class NamedSchema(Given):
    body: Json = Field({}, alias="schema")


class ResponseFormat(Given):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _has_its_schema(self) -> Self:
        if self.type == "json_schema" and not (self.json_schema and "body" in self.json_schema.model_fields_set):
            raise ValueError("the type json_schema needs json_schema.schema")
        return self

    @property
    def wanted(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.body
        return {"type": "object"} if self.type == "json_object" else None
