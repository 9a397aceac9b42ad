"""What clients may send. Unknown fields are ignored; a known one that cannot be honoured is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictInt, ValidationError, model_validator

from shardwright.quantity import MIB
from shardwright.records import Json
from shardwright_gateway.errors import ApiError

MAX_BODY_BYTES = 8 * MIB
MAX_STOPS, MAX_STOP_LENGTH = 32, 256

# With the values that change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "chat_template_kwargs": ({},),
    "echo": (False,),
    "frequency_penalty": (0,),
    "functions": ([],),
    "logit_bias": ({},),
    "min_p": (0,),
    "n": (1,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_k": (0, -1),
    "top_logprobs": (0,),
}


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _joined(content: object) -> object:
    if not isinstance(content, list):
        return "" if content is None else content
    for part in content:
        if not (isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)):
            raise ValueError("only parts of type text are supported")
    return "\n".join(part["text"] for part in content)


def _single(prompt: object) -> object:
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list):
        if len(prompt) > 1:
            raise ValueError("several prompts in one request are not supported; send one request for each")
        return prompt[0]
    return prompt


class StreamOptions(BaseModel):
    include_usage: bool | None = False


class Options(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)
    default_max_tokens: ClassVar[int | None] = None

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    seed: int | None = None
    stop: Annotated[
        list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]], Field(max_length=MAX_STOPS), BeforeValidator(_listed)
    ] = []
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        given = {key: value for key, value in data.items() if value is not None}
        refused = [key for key, harmless in _UNSUPPORTED.items() if key in given and given[key] not in harmless]
        if refused := refused + ["logprobs"] * (given.get("logprobs", False) is not False):
            raise ApiError(400, f"{refused[0]} is not supported; leave it out", refused[0], "unsupported_parameter")
        return given

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            detail = error.errors()[0]
            where = ".".join(map(str, detail["loc"]))
            message = f"{where or 'the body'}: {detail['msg'].removeprefix('Value error, ')}"
            raise ApiError(400, message, where or None) from None

    @property
    def token_limit(self) -> int | None:
        return self.max_completion_tokens or self.max_tokens or self.default_max_tokens


class Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[str, BeforeValidator(_joined)] = ""

    def for_template(self) -> Json:
        return {"role": "system" if self.role == "developer" else self.role, "content": self.content}


class ChatRequest(Options):
    messages: list[Message] = Field(min_length=1)


class CompletionRequest(Options):
    default_max_tokens: ClassVar[int | None] = 16  # as OpenAI has it

    prompt: Annotated[str | list[StrictInt], BeforeValidator(_single)]
