"""The sampling settings that a model's files may recommend and a request may override, with their valid ranges."""

from contextlib import suppress
from typing import Self

from pydantic import ConfigDict, Field, ValidationError

from shardwright.records import Json
from shardwright_gateway.client_json import ClientJson


class SamplingDefaults(ClientJson):
    """The sampling settings for which a model may have its own defaults."""

    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1, lt=2**31)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)

    @classmethod
    def from_recommended(cls, recommended: Json) -> Self:
        """Reads a model's own values. They are only advice, so one that a request could not ask for is passed over."""
        usable: Json = {}
        for key in cls.model_fields:
            with suppress(ValidationError):
                usable |= cls.model_validate({key: recommended.get(key)}).model_dump(exclude_unset=True)
        return cls.model_validate(usable)
