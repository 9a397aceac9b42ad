"""The pre-tokenizer of each family, which cuts text before BPE. A GGUF holds only its name, in `tokenizer.ggml.pre`."""

from dataclasses import dataclass

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORD_PREFIX = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_DIGIT = r"\p{N}"
_THREE_DIGITS = r"\p{N}{1,3}"


def _word_pattern(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTION}|{_WORD_PREFIX}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_WHITE_SPACE}"


def _cased_word_pattern(digits: str, ending: str = "") -> str:
    words = f"{_WORD_PREFIX}{_UPPER}*{_LOWER}+{ending}|{_WORD_PREFIX}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_WHITE_SPACE}"


@dataclass(frozen=True)
class TokenizerFamily:
    """The settings of a tokenizer that a GGUF's header implies and does not state."""

    byte_level: bool = True  # or else SentencePiece's alphabet: characters, and bytes for those that it lacks
    pattern: str | None = None  # None: GPT-2's, which the tokenizers library has built in
    isolated: tuple[str, ...] = ()  # patterns whose matches are cut out first, one pattern after another
    individual_digits: bool = False
    nfc: bool = False
    ignore_merges: bool = False  # a word that is a token is taken whole
    add_bos: bool = False  # where the header does not say


SENTENCEPIECE = TokenizerFamily(byte_level=False, add_bos=True)
_LLAMA3 = TokenizerFamily(pattern=_word_pattern(_THREE_DIGITS), ignore_merges=True, add_bos=True)
_GPT_4O = TokenizerFamily(pattern=_cased_word_pattern(_THREE_DIGITS, f"{_CONTRACTION}?"), ignore_merges=True)
_TEKKEN = TokenizerFamily(pattern=_cased_word_pattern(_DIGIT), ignore_merges=True, add_bos=True)
_QWEN2 = TokenizerFamily(pattern=_word_pattern(_DIGIT), nfc=True)
_GLM = TokenizerFamily(pattern=_word_pattern(_THREE_DIGITS), ignore_merges=True)
_DEEPSEEK_V3 = TokenizerFamily(
    isolated=(_THREE_DIGITS, "[\u4e00-\u9fa5\u3040-\u30ff]+"),  # the second is Chinese characters and kana
    pattern=r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*|" + _WHITE_SPACE,
)

FAMILIES = {
    "dbrx": TokenizerFamily(pattern=_word_pattern(_THREE_DIGITS)),  # Phi-4, Granite 4
    "deepseek-r1-qwen": _QWEN2,
    "deepseek-v3": _DEEPSEEK_V3,
    "gemma4": SENTENCEPIECE,
    "glm4": _GLM,
    "glm5": _GLM,
    "gpt-2": TokenizerFamily(),
    "gpt-4o": _GPT_4O,  # gpt-oss, Phi-4-mini
    "joyai-llm": _DEEPSEEK_V3,  # DeepSeek V4
    "llama-bpe": _LLAMA3,
    "llama-v3": _LLAMA3,
    "llama3": _LLAMA3,
    "minimax-m2": TokenizerFamily(pattern=_GPT_4O.pattern, nfc=True),
    "pixtral": _TEKKEN,  # Nemotron
    "qwen2": _QWEN2,
    "qwen35": TokenizerFamily(pattern=_word_pattern(_DIGIT, r"\p{L}\p{M}"), nfc=True),
    "refact": TokenizerFamily(),  # as in the tokenizer.json of Granite 3.3; llama.cpp splits off each digit
    "smaug-bpe": TokenizerFamily(pattern=_word_pattern(_THREE_DIGITS)),  # Llama 3, saved without ignore_merges
    "smollm": TokenizerFamily(individual_digits=True),
    "tekken": _TEKKEN,
}
