"""The `tokenizer.ggml.*` keys of a GGUF header, checked: the tokenizers library panics on some bad input."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from shardwright.errors import ModelError

PREFIX = "tokenizer.ggml."
# Each is about four times what the largest supported family needs, or more.
MAX_TOKENS = 2**20
MAX_TOKEN_CHARACTERS = 1024
MAX_TABLE_CHARACTERS = 2**23
MAX_MERGES = 2**21
_NO_TOKEN = 2**32 - 1
_BOS_TOKENS = frozenset({"<s>", "<bos>", "<|begin_of_text|>"})

_MergeText = Annotated[str, Field(max_length=MAX_TOKEN_CHARACTERS + 1)]  # a merge is a token and a space
_SettingName = Annotated[str, Field(max_length=100)]


class TokenKind(IntEnum):
    """The values of `tokenizer.ggml.token_type`."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class TokenTable(BaseModel):
    """The vocabulary and the settings of a GGUF's tokenizer, named as its keys are."""

    model_config = ConfigDict(strict=True, frozen=True)

    model: _SettingName | None = None
    pre: _SettingName | None = None
    tokens: list[Annotated[str, Field(max_length=MAX_TOKEN_CHARACTERS)]] = Field(
        min_length=1, max_length=MAX_TOKENS, fail_fast=True
    )
    token_type: list[Annotated[int, Field(ge=1, le=len(TokenKind))]] = Field(max_length=MAX_TOKENS, fail_fast=True)
    scores: list[Annotated[float, Field(allow_inf_nan=False)]] = Field([], max_length=MAX_TOKENS, fail_fast=True)
    merges: list[_MergeText] = Field([], max_length=MAX_MERGES, fail_fast=True)
    bos_token_id: int | None = None
    eos_token_id: int | None = None
    eot_token_id: int | None = None
    eom_token_id: int | None = None
    unknown_token_id: int | None = None
    padding_token_id: int | None = None
    mask_token_id: int | None = None
    add_bos_token: bool | None = None
    add_eos_token: bool = False
    add_space_prefix: bool | None = None
    prepend_scheme: _SettingName | None = Field(None, alias="metaspace.prepend_scheme")
    nfc: bool | None = Field(None, alias="normalizer.nfc")

    @field_validator("*")
    @classmethod
    def _none_for_no_token(cls, value: Any) -> Any:
        return None if value == _NO_TOKEN else value

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        count = len(self.tokens)
        for key, values in (("token_type", self.token_type), ("scores", self.scores or self.tokens)):
            if len(values) != count:
                raise ValueError(f"{PREFIX}{key} has {len(values)} entries for {count} tokens")
        for key, value in self:
            if key.endswith("_id") and value is not None and not 0 <= value < count:
                raise ValueError(f"{PREFIX}{key} is {value}, but there are {count} tokens")
        characters = sum(map(len, self.tokens))
        if characters > MAX_TABLE_CHARACTERS:
            raise ValueError(f"its tokens have {characters} characters, and the limit is {MAX_TABLE_CHARACTERS}")
        return self


def read_table(name: str, metadata: Mapping[str, Any]) -> TokenTable:
    given = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    try:
        table = TokenTable.model_validate(given)
    except ValidationError as error:
        first = error.errors(include_input=False)[0]
        where = f"{PREFIX}{'.'.join(map(str, first['loc']))}: " if first["loc"] else ""
        raise damaged(name, where + first["msg"].removeprefix("Value error, ")) from None
    return table if "bos_token_id" in given else table.model_copy(update={"bos_token_id": _bos_by_text(table)})


def _bos_by_text(table: TokenTable) -> int | None:
    """Finds the BOS token of a header that does not name it. llama.cpp runs such files, with a fixed id."""
    found = [
        token_id
        for token_id, token in enumerate(table.tokens)
        if token in _BOS_TOKENS and table.token_type[token_id] == TokenKind.CONTROL
    ]
    return found[0] if len(found) == 1 else None


def damaged(name: str, cause: str) -> ModelError:
    """Returns the error for a header whose tokenizer makes no sense."""
    return ModelError(f"the tokenizer in {name} cannot be read: {cause}; download or convert the file again")
