"""The two classes that every dialect extends: the body of its request, and its reply."""

import codecs
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Any, ClassVar, Self

from pydantic import ConfigDict, ValidationError, model_validator

from shardwright_gateway.client_json import ClientJson
from shardwright_gateway.errors import ApiError
from shardwright_gateway.processing.deltas import ChoiceDelta
from shardwright_gateway.processing.generation import Generation
from shardwright_gateway.tokenizer.token_bytes import TokenBytes

# Fields that are known but cannot be honoured, each with those of its values that change nothing and so may pass.
UnsupportedFields = dict[str, tuple[object, ...]]


class RequestBody(ClientJson):
    """The JSON body of a request. Unknown fields are ignored, and a known one that cannot be honoured is refused."""

    model_config = ConfigDict(allow_inf_nan=False)
    unsupported: ClassVar[UnsupportedFields] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse_unsupported(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key, harmless_values in cls.unsupported.items():
                if data.get(key) is not None and data[key] not in harmless_values:
                    raise ApiError(400, f"{key} is not supported here; leave it out", key, "unsupported_parameter")
        return data

    @classmethod
    def parse(cls, body: bytes) -> Self:
        """Validates the body, and raises ApiError for the first thing that is wrong with it."""
        try:
            return cls.model_validate_json(body.removeprefix(codecs.BOM_UTF8))
        except ValidationError as error:
            first = error.errors()[0]
            # Pydantic also names the member of a union that it tried, which means nothing to a client.
            param = ".".join(str(key) for key in first["loc"] if "[" not in str(key) and key != "str")
            message = f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}"
            raise ApiError(400, message, param or None) from None


class DialectReply(ABC):
    """The translation of one generation's deltas into a dialect's response, whole or as server-sent events."""

    def __init__(self, generation: Generation, model_name: str, token_bytes: TokenBytes) -> None:
        self._generation = generation
        self._model_name = model_name
        self._token_bytes = token_bytes

    @abstractmethod
    def body(self, deltas: list[ChoiceDelta]) -> bytes:
        """Returns the JSON for all deltas of a finished generation. It may be slow, and is called in a thread."""

    @abstractmethod
    def events(self, first: ChoiceDelta, rest: AsyncIterator[ChoiceDelta]) -> AsyncIterator[str]:
        """Yields server-sent events. The status has been sent by then, so an ApiError from `rest` becomes one."""
