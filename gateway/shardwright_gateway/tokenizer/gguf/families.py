"""How each family cuts text before BPE. A GGUF holds only a name for that, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _by_word(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_BLANKS}"


def _by_case(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_BLANKS}"


@dataclass(frozen=True)
class TokenizerFamily:
    byte_level: bool = True  # or else SentencePiece's alphabet: characters, and bytes for those that it lacks
    pattern: str | None = None  # None: GPT-2's, which the tokenizers library has built in
    lone_digits: bool = False
    nfc: bool = False
    ignore_merges: bool = False  # a word that is a token is taken whole
    add_bos: bool = False  # where the header does not say


SENTENCEPIECE = TokenizerFamily(byte_level=False, add_bos=True)
_LLAMA3 = TokenizerFamily(pattern=_by_word(_THREE_DIGITS), ignore_merges=True, add_bos=True)
_QWEN2 = TokenizerFamily(pattern=_by_word(_DIGIT), nfc=True)

FAMILIES = {
    "dbrx": TokenizerFamily(pattern=_by_word(_THREE_DIGITS)),  # Phi-4
    "deepseek-r1-qwen": _QWEN2,
    "gemma4": SENTENCEPIECE,
    "gpt-2": TokenizerFamily(),
    "gpt-4o": TokenizerFamily(
        pattern=_by_case(_THREE_DIGITS, f"{_CONTRACTION}?"), ignore_merges=True
    ),  # gpt-oss, Phi-4-mini
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "qwen2": _QWEN2,
    "qwen35": TokenizerFamily(pattern=_by_word(_DIGIT, r"\p{L}\p{M}"), nfc=True),
    "smaug-bpe": TokenizerFamily(pattern=_by_word(_THREE_DIGITS)),  # Llama 3, saved without ignore_merges
    "smollm": TokenizerFamily(lone_digits=True),
    "tekken": TokenizerFamily(pattern=_by_case(_DIGIT), ignore_merges=True, add_bos=True),
}
