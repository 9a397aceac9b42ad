"""What clients may send. Unknown fields are ignored; a known one that cannot be honoured is refused."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    StrictInt,
    ValidationError,
    field_validator,
    model_validator,
)

from shardwright.protocol.sampling_params import MAX_TOP_LOGPROBS
from shardwright.records import Json
from shardwright_gateway.chat.messages import Function, Given, Message, NamedTool, ResponseFormat, Tool
from shardwright_gateway.errors import ApiError

MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_CHOICES = 128
MAX_MESSAGES = 32768
MAX_TOOLS = 512
MAX_BIASES = 1024

# OpenAI's and vLLM's, each with the values that change nothing.
_UNSUPPORTED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(["audio", "prompt_logprobs", "structured_outputs", "truncate_prompt_tokens"], ()),
    **dict.fromkeys(["guided_choice", "guided_grammar", "guided_json", "guided_regex", "web_search_options"], ()),
    **dict.fromkeys(["allowed_token_ids", "bad_words", "documents", "functions"], ([],)),
    **dict.fromkeys(["continue_final_message", "include_stop_str_in_output", "use_beam_search"], (False,)),
    "chat_template": ("",),
    "function_call": ("none", "auto"),
    "include_reasoning": (True,),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "skip_special_tokens": (True,),
    "suffix": ("",),
}
_Ids = Annotated[list[StrictInt], Field(fail_fast=True)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_Stops = Annotated[list[_Stop], Field(max_length=MAX_STOPS, fail_fast=True)]
_Alternatives = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _batched(prompt: object) -> object:
    return prompt if isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list) else [prompt]


class Body(Given):
    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, data: Any) -> Any:
        for key, harmless in cls.unsupported.items():
            if isinstance(data, dict) and data.get(key) is not None and data[key] not in harmless:
                raise ApiError(400, f"{key} is not supported here; leave it out", key, "unsupported_parameter")
        return data

    @classmethod
    def parse(cls, body: bytes) -> Self:
        try:
            return cls.model_validate_json(body.removeprefix(b"\xef\xbb\xbf"))
        except ValidationError as error:
            detail = error.errors()[0]
            # Pydantic also names the member of a union that it tried, which means nothing to a client.
            where = ".".join(str(key) for key in detail["loc"] if "[" not in str(key) and key != "str")
            message = f"{where or 'the body'}: {detail['msg'].removeprefix('Value error, ')}"
            raise ApiError(400, message, where or None) from None


class SamplingDefaults(Body):
    """The settings of which a model may have its own."""

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)


class StreamOptions(Given):
    include_usage: bool = False


class GenerationOptions(SamplingDefaults):
    default_max_tokens: ClassVar[int | None] = None

    model: SkipValidation[str] = ""  # any will do
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    best_of: int = 1
    seed: int | None = None
    cache_salt: str = ""
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        {}, max_length=MAX_BIASES, json_schema_extra={"propertyNames": {"pattern": "^[0-9]{1,9}$"}}
    )
    stop: Annotated[_Stops, BeforeValidator(_listed, _Stop | _Stops)] = []
    stop_token_ids: list[int] = Field([], max_length=MAX_BIASES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _are_few(cls, biases: object) -> object:
        """Pydantic would first describe each entry that is wrong."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"it should have at most {MAX_BIASES} items")
        return biases

    @model_validator(mode="after")
    def _keeps_all(self) -> Self:
        if self.best_of not in (1, self.n):
            raise ApiError(400, "best_of is not supported here; leave it out", "best_of", "unsupported_parameter")
        return self

    @property
    def has_schema(self) -> bool:
        return self.response_format.wanted is not None

    @property
    def token_limit(self) -> int | None:
        limits = self.max_completion_tokens, self.max_tokens, self.default_max_tokens
        return next((limit for limit in limits if limit is not None), None)


class Chat(Body):
    """All that goes into a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = Field(None, max_length=20)

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _is_known(cls, choice: object) -> object:
        if choice not in ("none", "auto", "required") and not (isinstance(choice, dict) and "function" in choice):
            raise ValueError('it must be none, auto, required or {"type": "function", "function": {"name": …}}')
        return choice

    @model_validator(mode="after")
    def _can_call(self) -> Self:
        if self.must_call and not self.functions:
            raise ApiError(400, "tool_choice asks for a tool that is not among tools; add it there", "tool_choice")
        return self

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    @property
    def functions(self) -> list[Function]:
        """Those that may be called."""
        offered, choice = [tool.function for tool in self.tools], self.tool_choice
        if isinstance(choice, NamedTool):
            return [function for function in offered if function.name == choice.function.name]
        return [] if choice == "none" else offered


class ChatRequest(GenerationOptions, Chat):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = _UNSUPPORTED | {"echo": (False,)}

    logprobs: bool = False
    top_logprobs: _Alternatives = 0
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _has_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self

    @property
    def has_schema(self) -> bool:
        return super().has_schema or self.must_call or any(function.strict for function in self.functions)

    @property
    def alternatives(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


class CompletionRequest(GenerationOptions):
    default_max_tokens: ClassVar[int | None] = 16  # as OpenAI has it
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = _UNSUPPORTED | {"tools": ([],), "top_logprobs": (0,)}

    prompt: Annotated[list[str | _Ids], Field(fail_fast=True), BeforeValidator(_batched, str | _Ids | list[str | _Ids])]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    add_special_tokens: bool = True
    alternatives: Annotated[_Alternatives | None, BeforeValidator(lambda v: None if v is False else v)] = Field(
        None, alias="logprobs"
    )

    @model_validator(mode="after")
    def _asks_for_enough(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "max_tokens must be 1 or more, unless echo is true", "max_tokens")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ApiError(400, f"prompts times n is over the limit of {MAX_CHOICES}; send several requests", "prompt")
        return self


class TokenizeRequest(Chat):
    unsupported: ClassVar[dict[str, tuple[object, ...]]] = {
        key: _UNSUPPORTED[key] for key in ("chat_template", "continue_final_message", "documents")
    }

    messages: list[Message] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False

    @model_validator(mode="after")
    def _has_one(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ValueError("give either prompt or messages")
        return self


class DetokenizeRequest(Body):
    tokens: _Ids
