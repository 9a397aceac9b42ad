"""The base class of the JSON objects that clients send."""

from typing import Any

from pydantic import BaseModel, model_validator


class ClientJson(BaseModel):
    """A JSON object from a client, to whom a null field and an absent one are the same."""

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        return {key: value for key, value in data.items() if value is not None}
