"""Small tokenizers of each kind, and the GGUF keys that llama.cpp's converter writes for them."""

# ruff: noqa: RUF001 (look-alike characters are the point)

import functools
import io
import json

from gguf import TokenType
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer
from tokenizers import Tokenizer, pre_tokenizers, trainers
from tokenizers.models import BPE

SAMPLES = [
    "",
    " ",
    "Hello world",
    " Hello  world! ",
    "I'm sure they'Re HERE, but DON'T ask; we've, he'll, she'd, it's O'Neil's. 'tis ’tis",
    "camelCaseName HTTPServer snake_case ǅungla ʰa",
    "1 22 333 4444 55555 1234567890 3.14159 1,000,000 v2x86 ٣٤٥٦ ४५६७ ½²Ⅷ",
    "def f(x):\n\tif x >= 10:\n\t\treturn {'a': [x ** 2]}  # why?\n\n\n        pass\r\n",
    'int main() {\n    /* a */\n//b\n    puts("a/b\\n");\n}\n/\n<table><td>1</td></table>',
    "Съешь ещё этих булок. Γειά σου Κόσμε. Zażółć gęślą jaźń. Cửa Việt, İstanbul, Straße",
    "你好，世界。今日は良い天気ですね、カタカナ。안녕하세요 세계",
    "مَرْحَبًا بالعالم שָׁלוֹם עולם नमस्ते दुनिया สวัสดีชาวโลก வணக்கம் ሰላም",
    "re\u0301sume\u0301 résumé \u1112\u1161\u11ab \u212b ﬁ a\u0300\u0301b !\u0301",
    "🙂🙂 👩\u200d👩\u200d👧 🇳🇴 ❤\ufe0f 👍🏽 𝔘𝔫𝔦 \U0010ffff",
    "a\u00a0b\u2003c\u3000d\u200be\u2028f\x85g\x0b\x0c\ufeff\x00\x1f\x7f\ufffd",
    " \n \n\n \t\n  \r\n\r x  \n",
    "a▁b ▁▁ <0x41> [PAD7] Ġa",
    *(f"a{' ' * count}b{' ' * count}" for count in (3, 7, 17, 35, 70)),
]
UNSEEN = "ᚠᚢᚦ 🦙 ⠓⠑"  # in no training text, so that it falls back to bytes


def header(architecture="llama", **keys):
    return {"general.architecture": architecture} | {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def changed(metadata, **keys):
    """Returns the header with these tokenizer keys set. None takes a key out."""
    merged = metadata | header(metadata["general.architecture"], **keys)
    return {key: value for key, value in merged.items() if value is not None}


@functools.cache
def byte_pairs():
    """Trains a vocabulary and merges on text that is not cut into words, so that a wrong cut changes the ids."""
    tokenizer = Tokenizer(BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=1000, initial_alphabet=alphabet, max_token_length=12, show_progress=False)
    tokenizer.train_from_iterator(SAMPLES, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    vocab = model["vocab"] | {"Ġunmerged": len(model["vocab"])}  # only ignore_merges reaches it
    return vocab, [tuple(pair) for pair in model["merges"]]


def header_of_tokenizer(tokenizer, architecture="llama", **keys):
    added = tokenizer.get_added_tokens_decoder()
    tokens = [tokenizer.id_to_token(token_id) for token_id in range(tokenizer.get_vocab_size())]
    kinds = [TokenType.NORMAL] * len(tokens)
    for token_id, token in added.items():
        kinds[token_id] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    return header(
        architecture,
        tokens=[*tokens, f"[PAD{len(tokens)}]"],
        token_type=[*map(int, kinds), int(TokenType.UNUSED)],
        merges=[" ".join(pair) for pair in json.loads(tokenizer.to_str())["model"]["merges"]],
        **{"model": "gpt2"} | keys,
    )


@functools.cache
def train_sentencepiece(**options):
    model = io.BytesIO()
    usual = {"model_type": "bpe", "byte_fallback": True, "split_digits": True, "allow_whitespace_only_pieces": True}
    SentencePieceTrainer.train(
        sentence_iterator=iter(SAMPLES),
        model_writer=model,
        vocab_size=800,
        hard_vocab_limit=False,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
        **usual | {key: list(value) if isinstance(value, tuple) else value for key, value in options.items()},
    )
    return SentencePieceProcessor(model_proto=model.getvalue())


def header_of_sentencepiece(processor, architecture="llama", user_defined=(), **keys):
    tests = {
        TokenType.UNKNOWN: processor.is_unknown,
        TokenType.CONTROL: processor.is_control,
        TokenType.BYTE: processor.is_byte,
    }
    rows = []
    for token_id in range(len(processor)):
        token = processor.id_to_piece(token_id)
        if token in user_defined:
            rows.append((token.replace("▁", " "), -1000.0, int(TokenType.USER_DEFINED)))
        else:
            kind = next((kind for kind, test in tests.items() if test(token_id)), TokenType.NORMAL)
            rows.append((token, processor.get_score(token_id), int(kind)))
    tokens, scores, kinds = map(list, zip(*rows, strict=True))
    usual = {"model": "llama", "pre": "default", "unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return header(architecture, tokens=tokens, scores=scores, token_type=kinds, **usual | keys)
