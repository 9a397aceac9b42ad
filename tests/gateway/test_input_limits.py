"""The limits on a parsed body's size and on a text's length."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from shardwright_gateway import body_limits
from shardwright_gateway.errors import ApiError
from shardwright_gateway.processing.prompts import MAX_CHARACTERS, encode

_TRICKY = st.text('"\\[]{},:é', max_size=6)
_JSON = st.recursive(
    _TRICKY | st.integers(), lambda inner: st.lists(inner, min_size=1) | st.dictionaries(_TRICKY, inner, min_size=1)
)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(_JSON)
def test_brackets_in_strings_weigh_nothing(value):
    def weight(part):
        if isinstance(part, dict):
            return 256 + weight([*part, *part.values()])
        return 64 + (sum(map(weight, part)) if isinstance(part, list) else 0)

    text = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(body_limits, "_SLICE", 5)
        assert body_limits.parsed_size(text) == len(text) + weight(value)


def test_a_text_of_few_tokens_has_a_limit_too():
    class Model:
        tokenizer = Tokenizer(WordLevel({"?": 0}, "?"))

    assert encode(Model, "a" * MAX_CHARACTERS, 100, False) == [0]
    with pytest.raises(ApiError, match="limit of 1048576 characters"):
        encode(Model, "a" * (MAX_CHARACTERS + 1), 100, False)
