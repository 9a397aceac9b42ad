"""What the requests of Chat Completions and Completions share. Docstrings appear in the OpenAPI document."""

from abc import abstractmethod
from typing import Annotated, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, SkipValidation, field_validator, model_validator

from shardwright.protocol.sampling_params import MAX_TOP_LOGPROBS
from shardwright.records import Json
from shardwright_gateway.client_json import ClientJson
from shardwright_gateway.dialects.base import RequestBody, UnsupportedFields
from shardwright_gateway.errors import ApiError
from shardwright_gateway.processing.request import GenerationRequest, PromptInput
from shardwright_gateway.sampling_defaults import SamplingDefaults

MAX_STOPS = 32
MAX_STOP_LENGTH = 256
MAX_CHOICES = 128
MAX_BIASES = 1024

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
