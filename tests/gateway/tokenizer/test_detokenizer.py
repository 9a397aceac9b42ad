import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders
from tokenizers import models as vocabularies

from shardwright.errors import ModelError
from shardwright_gateway.chat.template import ChatTemplate
from shardwright_gateway.errors import ApiError
from shardwright_gateway.tokenizer.detokenizer import Detokenizer, StopFilter
from tests.support import models


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer.from_file(str(models.download() / "tokenizer.json"))


def stream(tokenizer, ids, before=()):
    detokenizer = Detokenizer(tokenizer.decode, list(before))
    return [*map(detokenizer.add, ids), detokenizer.finish()]


def test_a1_characters_that_span_tokens_arrive_whole(tokenizer):
    text = "龘 and 🦙🦙, 你好"
    ids = tokenizer.encode(text).ids
    assert "\ufffd" in tokenizer.decode(ids[:1])
    assert "".join(stream(tokenizer, ids)) == text
    for length in range(len(ids)):
        assert text.startswith("".join(stream(tokenizer, ids[:length])))


@settings(derandomize=True, deadline=None)
@given(st.text(st.characters(exclude_categories=["Cs"])), st.integers(0, 8))
def test_pieces_add_up_to_the_text_wherever_the_prompt_ends(tokenizer, text, split):
    ids = tokenizer.encode(text + ".").ids
    before = tokenizer.decode(ids[:split])
    if "\ufffd" not in before:
        assert before + "".join(stream(tokenizer, ids[split:], ids[:split])) == tokenizer.decode(ids)


def test_a_tokenizer_that_drops_a_leading_space_keeps_it_after_a_prompt():
    words = Tokenizer(vocabularies.WordLevel({"▁one": 0, "▁two": 1}, "▁one"))
    words.decoder = decoders.Metaspace()
    assert stream(words, [1, 0], before=[0]) == [" two", " one", ""]
    assert stream(words, [1, 0]) == ["two", " one", ""]


def test_a2_the_start_of_a_stop_string_is_held_back():
    stops = StopFilter(["five six"])
    assert [stops.add(piece) for piece in ("four", " five", " five", " six")] == ["four", " ", "five ", ""]
    assert stops.stopped


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("ab", max_size=3)), st.text("ab", min_size=1, max_size=4))
def test_a_stop_string_cuts_where_it_first_occurs(pieces, stop):
    stops, sent = StopFilter([stop, ""]), ""
    for piece in pieces:
        sent += "" if stops.stopped else stops.add(piece)
    assert sent + stops.finish() == "".join(pieces).partition(stop)[0]


@pytest.mark.parametrize(
    "source",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{{ raise_exception('roles must alternate') }}"],
)
def test_a_template_stays_in_its_sandbox_and_may_refuse(source):
    with pytest.raises(ApiError, match="chat template refuses"):
        ChatTemplate(source, {}).render([])


def test_a_template_has_what_transformers_gives_it_and_messages_stay_text():
    source = "{{ bos_token }}{% generation %}{{ messages[0].content | tojson }}{% endgeneration %}"
    assert ChatTemplate(source, {"bos_token": "<s>"}).render([{"content": "<é> {{ 1 }}"}]) == '<s>"<é> {{ 1 }}"'
    with pytest.raises(ModelError, match="line 1"):
        ChatTemplate("{% if %}", {})


@pytest.mark.parametrize("prompt", ["😀\n", "饕餮"])
def test_a_tokenizer_that_falls_back_to_bytes_continues_any_prompt(prompt):
    octets = Tokenizer(vocabularies.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    octets.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    assert "".join(stream(octets, "魑 ok".encode(), prompt.encode())) == "魑 ok"
