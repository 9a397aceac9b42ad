"""A tokenizer built from a GGUF's header, against the one that the GGUF was made from."""

import functools
import re
import string

import pytest
from gguf import Keys, TokenType
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers
from transformers import GemmaTokenizer, GPT2Tokenizer, LlamaTokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from transformers.tokenization_utils_base import generate_merges

from shardwright.errors import ModelError, UnsupportedModelError
from shardwright_gateway.tokenizer.gguf.families import FAMILIES
from shardwright_gateway.tokenizer.gguf.vocabulary import special_tokens, stop_ids, tokenizer_from_gguf
from tests.support.models import download
from tests.support.vocabularies import (
    SAMPLES,
    UNSEEN,
    byte_pairs,
    changed,
    header,
    header_of_sentencepiece,
    header_of_tokenizer,
    train_sentencepiece,
)

NAME = "hf://some/model.gguf"
PLAIN = [*SAMPLES, UNSEEN, "an unmerged word"]
DEEPSEEK_END = "<\uff5cend▁of▁sentence\uff5c>"
DEEPSEEK_SPLITS = (
    r"\p{N}{1,3}",
    "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+",
    f"[{re.escape(string.punctuation)}][A-Za-z]+"
    r"|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
)
GEMMA_USER_DEFINED = (*("▁" * count for count in range(2, 32)), "\n", "\n\n", "\t", "\t\t", "<table>", "<td>")
GEMMA_MARKERS = ("<start_of_turn>", "<end_of_turn>")


def build(metadata):
    return tokenizer_from_gguf(NAME, metadata)


def encode(tokenizer, text, add_special_tokens=False):
    return tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids


def trained_byte_level(pre):
    vocab, merges = byte_pairs()
    classes = {"qwen2": Qwen2Tokenizer, "deepseek-r1-qwen": Qwen2Tokenizer, "qwen35": Qwen3_5Tokenizer}
    original = classes.get(pre, GPT2Tokenizer)(vocab=dict(vocab), merges=merges).backend_tokenizer
    if pre in ("deepseek-v3", "joyai-llm"):
        splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in DEEPSEEK_SPLITS]
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        original.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    elif pre not in (*classes, "gpt-2", "refact"):  # these families have no class, only a tokenizer.json
        # Pixtral's tokenizer is Tekken, as llama.cpp has it too. This table gives it Llama 3's pattern.
        pattern = GGUF_PRE_TOKENIZER_SPLITS[
            {"glm4": "llama-bpe", "glm5": "llama-bpe", "pixtral": "tekken"}.get(pre, pre)
        ]
        split = pre_tokenizers.Split(Regex(pattern), "isolated")
        as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        original.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
        original.model.ignore_merges = pre not in ("dbrx", "smaug-bpe", "minimax-m2")
    if pre == "minimax-m2":
        original.normalizer = normalizers.NFC()
    strips = {"lstrip": pre == "dbrx", "rstrip": pre == "dbrx"}
    original.add_special_tokens([AddedToken(token, **strips) for token in ("<|endoftext|>", DEEPSEEK_END)])
    original.add_tokens([AddedToken("<think>", normalized=False, **strips)])
    architecture = "phi3" if pre == "dbrx" else "llama"
    return original, header_of_tokenizer(original, architecture, pre=pre, add_bos_token=False)


def smollm():
    original = Tokenizer.from_file(str(download() / "tokenizer.json"))
    return original, header_of_tokenizer(original, pre="smollm", bos_token_id=1, eos_token_id=2)


def in_transformers(tokenizer_class, processor, specials, **options):
    vocab = {processor.id_to_piece(at): at for at in range(len(processor))}
    merges = generate_merges(vocab, {token: processor.get_score(at) for token, at in vocab.items()})
    named = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<unk>", "mask_token": "<unk>"}
    original = tokenizer_class(vocab=vocab, merges=merges, add_bos_token=True, **named, **options).backend_tokenizer
    original.add_special_tokens(list(specials))
    return original


def mistral(controls, legacy=False, **keys):
    processor = train_sentencepiece(control_symbols=controls)
    original = in_transformers(LlamaTokenizer, processor, controls, legacy=legacy)
    return original, header_of_sentencepiece(processor, **keys)


def gemma(version):
    markers = GEMMA_MARKERS if version == 3 else ("<|turn>", "<turn|>", "<|channel>", '<|"|>')
    processor = train_sentencepiece(add_dummy_prefix=False, user_defined_symbols=GEMMA_USER_DEFINED + markers)
    original = in_transformers(GemmaTokenizer, processor, markers)
    if version == 3:
        original.add_tokens([AddedToken(token, normalized=False) for token in GEMMA_USER_DEFINED])
        return original, header_of_sentencepiece(processor, "gemma3", GEMMA_USER_DEFINED, add_space_prefix=False)
    metadata = header_of_tokenizer(original, "gemma4", model="gemma4", bos_token_id=1, add_space_prefix=False)
    for shown in markers[2:]:
        metadata[Keys.Tokenizer.TOKEN_TYPE][original.token_to_id(shown)] = int(TokenType.USER_DEFINED)
    return original, metadata


SCHEME = "metaspace.prepend_scheme"
ORIGINALS = {pre: functools.partial(trained_byte_level, pre) for pre in FAMILIES} | {
    "smollm": smollm,
    "mistral": lambda: mistral(("[INST]", "[/INST]")),
    "prefix-first": lambda: mistral(("<|user|>",), **{SCHEME: "first"}),
    "prefix-always": lambda: mistral(("[INST]",), legacy=True, **{SCHEME: "always"}),
    "gemma3": lambda: gemma(3),
    "gemma4": lambda: gemma(4),
}


def texts(markers=()):
    bits = [*markers, *" \n\r\t/'sSaZ19.▁é\u0301", "  ", "'ll", *" ".join(SAMPLES).split()]
    return st.lists(st.sampled_from(bits) | st.characters(codec="utf-8"), max_size=20).map("".join)


@pytest.mark.parametrize("family", ORIGINALS)
def test_ids_and_text_are_those_of_the_original(family):
    original, metadata = ORIGINALS[family]()
    ours = build(metadata)
    markers = [token.content for token in original.get_added_tokens_decoder().values()]

    def check(text):
        for add_special_tokens in (False, True):
            ids = encode(ours, text, add_special_tokens)
            assert ids == encode(original, text, add_special_tokens)
        for part in (ids, ids[2:], ids[:-1]):  # an answer is decoded in parts, which may cut a character
            assert ours.decode(part) == original.decode(part)

    for text in PLAIN + [f"{marker}Hello{marker} world \n{marker}\n {marker}{marker}" for marker in markers]:
        check(text)
    settings(derandomize=True, max_examples=40, deadline=None)(given(texts(markers))(check))()
    padding = list(range(original.get_vocab_size(), len(metadata[Keys.Tokenizer.LIST])))
    assert ours.decode(padding) == ""


@pytest.mark.parametrize(
    ("options", "keys"),
    [
        ({}, {}),
        ({}, {"pre": None}),
        ({"byte_fallback": False}, {}),
        ({"add_dummy_prefix": False}, {"add_space_prefix": False}),
        ({"add_dummy_prefix": False}, {SCHEME: "never"}),
    ],
)
def test_ids_are_those_of_sentencepiece(options, keys):
    processor = train_sentencepiece(**options)
    ours = build(changed(header_of_sentencepiece(processor), **keys))

    def check(text):
        ids = encode(ours, text)
        assert ids == processor.encode(text)
        assert processor.unk_id() in ids or ours.decode(ids) == processor.decode(ids)

    for text in PLAIN:
        check(text)
    settings(derandomize=True, max_examples=40, deadline=None)(given(texts())(check))()


def test_tokens_that_lost_their_scores_merge_in_order():
    processor = train_sentencepiece(allow_whitespace_only_pieces=False)
    ours = build(changed(header_of_sentencepiece(processor), scores=[-1000.0] * len(processor)))
    assert [encode(ours, text) for text in PLAIN] == processor.encode(PLAIN)


@pytest.mark.parametrize(("architecture", "after"), [("llama", "\n Hello"), ("phi3", "Hello")])
def test_llama_2_and_phi_3_begin_anew_after_a_special_token(architecture, after):
    processor = train_sentencepiece(control_symbols=("<|user|>",))
    ours = build(header_of_sentencepiece(processor, architecture))
    expected = [1, *processor.encode(" a "), processor.piece_to_id("<|user|>"), *processor.encode(after)]
    assert encode(ours, "<s> a <|user|>\n Hello") == expected


def tiny(*controls, **keys):
    tokens = ["a", "b", "ab", *controls]
    usual = {"model": "gpt2", "pre": "qwen2", "merges": ["a b"], "token_type": [1, 1, 1] + [3] * len(controls)}
    return changed(header(tokens=tokens, **usual), **keys)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, [2]),
        ({"pre": "llama-bpe"}, [3, 2]),
        ({"pre": "llama-bpe", "add_bos_token": False}, [2]),
        ({"add_eos_token": True}, [2, 4]),
        ({"add_bos_token": True, "add_eos_token": True}, [3, 2, 4]),
    ],
)
def test_bos_and_eos_are_added_as_the_header_says(keys, expected):
    ours = build(tiny("$B:1 x", "</s>", bos_token_id=3, eos_token_id=4, **keys))
    assert (encode(ours, "ab", True), encode(ours, "ab"), ours.decode(expected)) == (expected, [2], "ab")


def test_a_bos_token_that_the_header_does_not_name_is_known_by_its_text_if_only_one_can_be_meant():
    metadata = tiny("</s>", "<s>", pre="llama-bpe")
    assert (encode(build(metadata), "ab", True), special_tokens(metadata)) == ([4, 2], {"bos_token": "<s>"})
    with pytest.raises(ModelError, match="bos_token_id is missing"):
        build(tiny("<bos>", "<s>", pre="llama-bpe"))


def test_the_header_can_ask_for_nfc():
    original, metadata = trained_byte_level("gpt-2")
    assert encode(build(changed(metadata, **{"normalizer.nfc": True})), "e\u0301") == encode(original, "é")


def test_special_tokens_have_the_names_that_templates_use():
    metadata = tiny("<s>", "</s>", "<unk>", bos_token_id=3, eos_token_id=4, unknown_token_id=5)
    expected = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    assert special_tokens(changed(metadata, padding_token_id=2**32 - 1)) == expected


@pytest.mark.parametrize(
    ("stops", "others"),
    [
        (["<|end_of_text|>", "<|eot_id|>", "<|eom_id|>"], ["<|start_header_id|>"]),
        (["<|endoftext|>", "<|im_end|>"], ["<|im_start|>"]),
        (["<|endoftext|>", "<|end|>"], ["<|user|>"]),
        (["<|return|>", "<|call|>", "<|endoftext|>"], ["<|end|>", "<|channel|>"]),
        (["<eos>", "<turn|>", "<|tool_response>"], ["<|turn>"]),
        ([DEEPSEEK_END], ["<|EOT|>"]),
    ],
)
def test_every_stop_token_stops_though_the_header_names_one(stops, others):
    assert stop_ids(tiny(*stops, *others, eos_token_id=3)) == set(range(3, 3 + len(stops)))


def test_named_ends_stop_and_gemmas_html_tag_does_not():
    metadata = tiny("<1>", "<2>", "</s>", "<end_of_turn>", model="llama", token_type=[1, 1, 1, 3, 3, 4, 1])
    assert stop_ids(changed(metadata, eot_token_id=3, eom_token_id=4)) == {3, 4, 6}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"pre": "falcon"}, "unsupported pre-tokenizer 'falcon'.*qwen2"),
        ({"pre": "default"}, "unsupported pre-tokenizer 'default'"),
        ({"pre": None}, "no pre-tokenizer"),
        ({"model": "llama"}, "unsupported pre-tokenizer 'qwen2'"),
        ({"model": "bert"}, "unsupported tokenizer 'bert'"),
        ({"model": None, "tokens": None}, "no tokenizer.ggml.model"),
        ({"normalizer.lowercase": True}, "normalizer.lowercase"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(keys, said):
    with pytest.raises(UnsupportedModelError, match=f"{NAME} has .*{said}.*safetensors"):
        build(tiny(**keys))


def test_a_unigram_model_is_refused():
    with pytest.raises(UnsupportedModelError, match="Unigram"):
        build(header_of_sentencepiece(train_sentencepiece(model_type="unigram")))


def scored(tokens, kind=TokenType.NORMAL):
    count = len(tokens)
    return {"model": "llama", "pre": None, "tokens": tokens, "token_type": [int(kind)] * count, "scores": [0.0] * count}


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"tokens": None}, "tokens: Field required"),
        ({"tokens": ["a", 1, "ab"]}, "tokens.1: Input should be a valid string"),
        ({"tokens": ["a", "b", "\ud800"]}, "tokens.2"),
        ({"tokens": ["a", "b", "a"]}, "tokens 0 and 2 are both 'a'"),
        ({"token_type": [1, 1]}, "token_type has 2 entries for 3 tokens"),
        ({"eos_token_id": 3}, "eos_token_id is 3, but there are 3 tokens"),
        ({"add_bos_token": True}, "bos_token_id is missing"),
        ({"merges": None}, "merges is missing"),
        ({"merges": ["a b", "ab ab"]}, "merge 1, 'ab ab'"),
        ({"model": "llama", "pre": None}, "scores is missing"),
        (scored(["a"]) | {SCHEME: "twice"}, "'twice'"),
        (scored(["a" * 1025]), "at most 1024 characters"),
        (scored(["a"] * (2**20 + 1)), "at most 1048576 items"),
        (scored(["a" * 1024] * 8193), "limit is 8388608"),
        (scored(["a" * count for count in range(1, 1025)]), "33554432 characters"),
        (scored([f"{number:01000}" for number in range(525)], TokenType.CONTROL), "limit is 524288"),
    ],
)
def test_a_damaged_header_is_refused_with_the_cause(keys, said):
    with pytest.raises(ModelError, match=f"{NAME} cannot be read: .*{said}.*again"):
        build(tiny(**keys))


WORDS = st.sampled_from(
    ["", " ", "  ", "\n", "▁", "▁▁", "a", "b", "ab", "a b", "ab ab", "<s>", "<0x41>", "[PAD0]", "\udc80"]
)
NAMES = st.sampled_from(["gpt2", "llama", "gemma4", "first", "always", *FAMILIES])
SCALARS = st.integers(-1, 9) | WORDS | st.booleans() | NAMES | st.floats() | st.sampled_from([2**32 - 1, 2**64 - 1])
KEYS = sorted({key for key in vars(Keys.Tokenizer).values() if str(key).startswith("tokenizer.ggml.")})


@st.composite
def damaged_headers(draw):
    metadata = header(
        draw(st.sampled_from(["llama", "phi3"])),
        tokens=["<unk>", "<s>", "</s>", "a", "b", "ab", "▁", "▁a", "\n"],
        token_type=[2, 3, 3, 1, 1, 1, 1, 1, 4],
        scores=[0.0, 0.0, 0.0, -3.0, -4.0, -1.0, -5.0, -2.0, 0.0],
        merges=["a b", "▁ a"],
        bos_token_id=1,
        eos_token_id=2,
        **draw(st.sampled_from([{"model": "llama"}, {"model": "gemma4"}, {"model": "gpt2", "pre": "dbrx"}])),
    )
    for _ in range(draw(st.integers(1, 3))):
        key = draw(st.sampled_from(sorted(metadata)) | st.sampled_from([*KEYS, f"tokenizer.ggml.{SCHEME}"]))
        old, how = metadata.pop(key, None), draw(st.sampled_from(["entry", "entry", "whole", "gone"]))
        if how == "entry" and old and isinstance(old, list):
            like = {str: WORDS, int: st.integers(1, 6)}.get(type(old[0]), st.floats())
            old[draw(st.integers(0, len(old) - 1))] = draw(like | SCALARS)
            metadata[key] = old
        elif how != "gone":
            metadata[key] = draw(SCALARS | st.lists(SCALARS | st.lists(SCALARS, max_size=1), max_size=3))
    return metadata


@settings(derandomize=True, max_examples=500, deadline=None)
@given(damaged_headers())
def test_any_header_gives_a_model_error_or_a_tokenizer_that_works(metadata):
    def use(metadata):
        ours, count = build(metadata), len(metadata[Keys.Tokenizer.LIST])
        for text in ("", " ", "ab a  b<s> \n\n </s>\n▁é<unk>"):
            assert all(0 <= at < count for at in encode(ours, text, True))
        for ids in ([], *([at] for at in range(count + 1)), list(range(count))):
            ours.decode(ids)

    for read in (use, special_tokens, stop_ids):
        try:
            read(metadata)
        except ModelError as error:
            str(error).encode()  # it goes into a status
