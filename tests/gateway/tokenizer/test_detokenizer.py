"""The detokenizer and the stop filter, which decide what text is safe to send."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from tokenizers import models as vocabularies

from shardwright_gateway.tokenizer.detokenizer import Detokenizer
from shardwright_gateway.tokenizer.stop_filter import StopFilter
from tests.support import models


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(models.download() / "tokenizer.json"))


def stream(tokenizer, ids, before=()):
    detokenizer = Detokenizer(tokenizer.decode, list(before))
    return [*map(detokenizer.add, ids), detokenizer.finish()]


def test_characters_that_span_tokens_arrive_whole(tokenizer):
    text = "龘 and 🦙🦙, 你好"
    ids = tokenizer.encode(text).ids
    assert "\ufffd" in tokenizer.decode(ids[:1])
    assert "".join(stream(tokenizer, ids)) == text
    for length in range(len(ids)):
        assert text.startswith("".join(stream(tokenizer, ids[:length])))


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cs"])), st.integers(0, 8))
def test_deltas_add_up_to_the_text_wherever_the_prompt_ends(tokenizer, text, split):
    ids = tokenizer.encode(text + ".").ids
    before = tokenizer.decode(ids[:split])
    if "\ufffd" not in before:
        assert before + "".join(stream(tokenizer, ids[split:], ids[:split])) == tokenizer.decode(ids)


def test_a_tokenizer_that_drops_a_leading_space_keeps_it_after_a_prompt():
    words = Tokenizer(vocabularies.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    words.decoder = decoders.Metaspace()
    assert stream(words, [1, 0], before=[0]) == [" two", " one", ""]
    assert stream(words, [1, 0]) == ["two", " one", ""]


def test_the_start_of_a_stop_string_is_held_back():
    stops = StopFilter(["five six"])
    assert [stops.add(delta) for delta in ("four", " five", " five", " six")] == ["four", " ", "five ", ""]
    assert stops.stopped


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_stop_string_cuts_where_it_first_occurs(deltas, stop):
    stops, sent = StopFilter([stop, ""]), ""
    for delta in deltas:
        sent += "" if stops.stopped else stops.add(delta)
    assert sent + stops.finish() == "".join(deltas).partition(stop)[0]


@pytest.mark.parametrize("prompt", ["😀\n", "饕餮"])
def test_a_tokenizer_that_falls_back_to_bytes_continues_any_prompt(prompt):
    octets = Tokenizer(vocabularies.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    octets.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert "".join(stream(octets, "魑 ok".encode(), prompt.encode())) == "魑 ok"


# The library's DecodeStream fails the next three, which is why we have a detokenizer of our own.


def test_a_prompt_that_ends_inside_a_character_is_not_repeated(tokenizer):
    ids = tokenizer.encode("龘 and").ids
    assert "".join(stream(tokenizer, ids[1:], tokenizer.encode("Hello ").ids + ids[:1])) == "龘 and"


def test_whole_characters_in_the_last_token_are_kept_though_it_ends_inside_another(tokenizer):
    space_and_lead_byte = tokenizer.token_to_id("Ġâ")
    assert tokenizer.decode([space_and_lead_byte]) == " \ufffd"
    assert stream(tokenizer, [space_and_lead_byte]) == ["", " "]


def test_invalid_bytes_are_not_held_back_for_long(tokenizer):
    deltas = stream(tokenizer, tokenizer.encode("龘").ids[:1] * 40)
    assert any(deltas[:16])
