"""The requests of Chat Completions and Completions, and their limits. Docstrings appear in the OpenAPI document."""

from abc import abstractmethod
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SkipValidation, StrictInt, field_validator, model_validator

from shardwright.protocol.sampling_params import MAX_TOP_LOGPROBS
from shardwright.records import Json
from shardwright_gateway.chat.messages import ChatPrompt, Function, Invocation, Message, Tool
from shardwright_gateway.client_json import ClientJson
from shardwright_gateway.dialects.base import RequestBody, UnsupportedFields
from shardwright_gateway.errors import ApiError
from shardwright_gateway.processing.request import GenerationRequest, PromptInput
from shardwright_gateway.sampling_defaults import SamplingDefaults

MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_CHOICES = 128
MAX_BIASES = 1024
MAX_MESSAGES = 32768
MAX_TOOLS = 512

# These are OpenAI's fields and vLLM's.
UNSUPPORTED: UnsupportedFields = {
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
TokenIdList = Annotated[list[StrictInt], Field(fail_fast=True)]
TopLogprobsCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]
_StopString = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]
_StopStrings = Annotated[list[_StopString], Field(max_length=MAX_STOPS, fail_fast=True)]


def _as_stop_list(stop: object) -> object:
    return [stop] if isinstance(stop, str) else stop


class StreamOptions(ClientJson):
    """The options of a streamed reply."""

    include_usage: bool = False


class NamedSchema(ClientJson):
    """The JSON schema that an answer must fit."""

    body: Json = Field({}, alias="schema")


class ResponseFormat(ClientJson):
    """The form of the answer: free text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: NamedSchema | None = None

    @model_validator(mode="after")
    def _check_has_schema(self) -> Self:
        has_schema = self.json_schema is not None and "body" in self.json_schema.model_fields_set
        if self.type == "json_schema" and not has_schema:
            raise ValueError("the type json_schema needs json_schema.schema")
        return self

    def to_schema(self) -> Json | None:
        if self.type == "json_schema" and self.json_schema:
            return self.json_schema.body
        return {"type": "object"} if self.type == "json_object" else None


class GenerationOptions(SamplingDefaults, RequestBody):
    """The fields that Chat Completions and Completions have in common."""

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
    stop: Annotated[_StopStrings, BeforeValidator(_as_stop_list, _StopString | _StopStrings)] = []
    stop_token_ids: list[int] = Field([], max_length=MAX_BIASES, fail_fast=True)
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    ignore_eos: bool = False
    response_format: ResponseFormat = ResponseFormat()
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _check_bias_count(cls, biases: object) -> object:
        """Counts them first, because pydantic would describe each entry that is wrong before it did."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ValueError(f"it should have at most {MAX_BIASES} items")
        return biases

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (1, self.n):
            raise ApiError(400, "best_of is not supported here; leave it out", "best_of", "unsupported_parameter")
        return self

    @property
    @abstractmethod
    def prompts(self) -> list[PromptInput]: ...

    @property
    @abstractmethod
    def wanted_top_logprobs(self) -> int | None:
        """This is None if the reply has no logprobs at all."""

    def to_generation_request(self) -> GenerationRequest:
        limits = (self.max_completion_tokens, self.max_tokens, self.default_max_tokens)
        return GenerationRequest(
            prompts=self.prompts,
            n=self.n,
            stream=self.stream,
            cache_salt=self.cache_salt,
            sampling_overrides=self.model_dump(include=set(SamplingDefaults.model_fields), exclude_unset=True),
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            logit_bias=self.logit_bias,
            top_logprobs=self.wanted_top_logprobs,
            json_schema=self.response_format.to_schema(),
            max_tokens=next((limit for limit in limits if limit is not None), None),
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
        )


class NamedTool(ClientJson):
    """The one tool that the model must call."""

    type: Literal["function"] = "function"
    function: Invocation


class ChatFields(RequestBody):
    """The fields that make up a chat's prompt."""

    messages: list[Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["none", "auto", "required"] | NamedTool = "auto"
    add_generation_prompt: bool = True
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = Field(None, max_length=20)

    @field_validator("tool_choice", mode="before")
    @classmethod
    def _check_tool_choice(cls, choice: object) -> object:
        names_function = isinstance(choice, dict) and "function" in choice
        if choice not in ("none", "auto", "required") and not names_function:
            raise ValueError('it must be none, auto, required or {"type": "function", "function": {"name": …}}')
        return choice

    @model_validator(mode="after")
    def _check_can_call(self) -> Self:
        if self._must_call() and not self._callable_functions():
            raise ApiError(400, "tool_choice asks for a tool that is not among tools; add it there", "tool_choice")
        return self

    def to_chat_prompt(self, parallel_calls: bool = True) -> ChatPrompt:
        return ChatPrompt(
            messages=self.messages,
            tools=self.tools,
            callable_functions=self._callable_functions(),
            must_call=self._must_call(),
            parallel_calls=parallel_calls and not isinstance(self.tool_choice, NamedTool),
            add_generation_prompt=self.add_generation_prompt,
            reasoning_effort=self.reasoning_effort,
            template_kwargs=self.chat_template_kwargs,
        )

    def _must_call(self) -> bool:
        return self.tool_choice not in ("none", "auto")

    def _callable_functions(self) -> list[Function]:
        offered = [tool.function for tool in self.tools]
        if isinstance(self.tool_choice, NamedTool):
            return [function for function in offered if function.name == self.tool_choice.function.name]
        return [] if self.tool_choice == "none" else offered


class ChatRequest(GenerationOptions, ChatFields):
    """A request for the next message of a chat."""

    unsupported: ClassVar[UnsupportedFields] = UNSUPPORTED | {"echo": (False,)}

    logprobs: bool = False
    top_logprobs: TopLogprobsCount = 0
    parallel_tool_calls: bool = True

    @model_validator(mode="after")
    def _check_logprobs(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        return self

    @property
    def prompts(self) -> list[PromptInput]:
        return [self.to_chat_prompt(self.parallel_tool_calls)]

    @property
    def wanted_top_logprobs(self) -> int | None:
        return self.top_logprobs if self.logprobs else None


def _as_prompt_list(prompt: object) -> object:
    """Wraps a single prompt, which is a text or a list of token ids."""
    is_batch = isinstance(prompt, list) and prompt and isinstance(prompt[0], str | list)
    return prompt if is_batch else [prompt]


def _false_as_none(value: object) -> object:
    return None if value is False else value


class CompletionRequest(GenerationOptions):
    """A request to continue one prompt or several, each given as text or as token ids."""

    default_max_tokens: ClassVar[int | None] = 16  # as OpenAI has it
    unsupported: ClassVar[UnsupportedFields] = UNSUPPORTED | {"tools": ([],), "top_logprobs": (0,)}

    prompt: Annotated[
        list[str | TokenIdList],
        Field(fail_fast=True),
        BeforeValidator(_as_prompt_list, str | TokenIdList | list[str | TokenIdList]),
    ]
    max_tokens: int | None = Field(None, ge=0)
    echo: bool = False
    add_special_tokens: bool = True
    logprobs: Annotated[TopLogprobsCount | None, BeforeValidator(_false_as_none)] = None

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.max_tokens == 0 and not self.echo:
            raise ApiError(400, "max_tokens must be 1 or more, unless echo is true", "max_tokens")
        if len(self.prompt) * self.n > MAX_CHOICES:
            raise ApiError(400, f"prompts times n is over the limit of {MAX_CHOICES}; send several requests", "prompt")
        return self

    @property
    def prompts(self) -> list[PromptInput]:
        return list(self.prompt)

    @property
    def wanted_top_logprobs(self) -> int | None:
        return self.logprobs

    def to_generation_request(self) -> GenerationRequest:
        return replace(super().to_generation_request(), echo=self.echo, add_special_tokens=self.add_special_tokens)
