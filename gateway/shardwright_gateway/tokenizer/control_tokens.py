"""Control tokens, and the escaping that keeps a client's text from becoming one.

Before a template sees a client's text, `ESCAPE` is put inside each spelling of a control token. Neither the template's
logic nor the tokenizer then finds the spelling. The tokenizer's normalizer takes `ESCAPE` out again, after added tokens
have been matched, so the rest is cut into words and tokens as any text is, and an escape too many does no harm.
"""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

from tokenizers import AddedToken, Encoding, Tokenizer, normalizers

from shardwright_gateway.tokenizer.marks import ESCAPE, MARK_START

_HEAD_CHARACTERS = 8  # a spelling is known by its head, so that Gemma's 6,000 <unusedN> make ten patterns
_NOTHING = "(?!)"  # a pattern that never matches
_MARKER = re.compile(r"<\S+>|\[\S+\]|\uff5c\w+\uff5c")  # the last is the token in DeepSeek V4's tags
_HTML_TAG = re.compile(
    r"</?(a|b|bbox|blockquote|body|br|caption|code|div|em|footer|h[1-6]|html|i|iframe|img|li|ol|p|pre|s|span|strong"
    r"|sub|sup|table|tbody|td|tfoot|th|thead|tr|u|ul)>"
)


class ControlTokens:
    """A view of a tokenizer for chats, in which only the template writes control tokens."""

    def __init__(self, tokenizer: Tokenizer, literals: Collection[str] = ()) -> None:
        """`literals` are the strings in the chat template."""
        added = tokenizer.get_added_tokens_decoder()
        controls = {token_id: token for token_id, token in added.items() if _is_control(token)}
        self.ids = frozenset(controls)
        self._escaping = _escaping_tokenizer(tokenizer, self.ids)
        self._usual = self._escaping if _could_normalize_to_one(tokenizer, controls.values()) else tokenizer

        spellings = {token.content for token in controls.values()}
        ordinary = {token.content for token in added.values()} - spellings
        # A template may look for a tag that is no token, such as <tool_response>.
        tags = {text for text in literals if _MARKER.fullmatch(text)} - ordinary
        heads = _heads(spellings | tags, ordinary)
        self._first_characters = _first_characters(heads)
        self._unfinished = {head[:end] for head in heads for end in range(1, len(head))}
        self._longest = max(map(len, heads), default=0)
        begun = {end for text in literals for end in self._unfinished_ends(text)}
        self._continuations = _continuations(begun, spellings)

    def escape(self, value: Any) -> Any:
        """Escapes each string in a JSON value, keys included."""
        if isinstance(value, str):
            return self._escape_text(value)
        if isinstance(value, list):
            return [self.escape(item) for item in value]
        if isinstance(value, dict):
            return {self._escape_text(key): self.escape(item) for key, item in value.items()}
        return value

    def encode(self, text: str) -> tuple[list[int], list[int]]:
        """Returns the tokens of a rendered chat, and where in the text each one ends."""
        is_escaped = ESCAPE in text
        tokenizer = self._escaping if is_escaped else self._usual
        # The batch form lets other threads run meanwhile.
        encoding = tokenizer.encode_batch([text], add_special_tokens=False)[0]
        if is_escaped:
            return self._spell_out(text, encoding)
        return encoding.ids, [end for _, end in encoding.offsets]

    def count(self, text: str) -> int:
        return len(self._escaping.encode_batch_fast([text], add_special_tokens=False)[0])

    def _escape_text(self, text: str) -> str:
        text = text.replace(MARK_START, MARK_START + ESCAPE)
        text = self._first_characters.sub(rf"\g<0>{ESCAPE}", text)
        # What stands next to this text could complete a spelling, and a template may trim the space between them.
        length = len(text.rstrip())
        if self._unfinished_ends(text[:length]):
            text = text[:length] + ESCAPE + text[length:]
        if found := self._continuations.match(text):
            text = text[: found.end()] + ESCAPE + text[found.end() :]
        return text

    def _unfinished_ends(self, text: str) -> set[str]:
        if self._unfinished.isdisjoint(text[-self._longest :]):  # as for nearly all: no head begins among these
            return set()
        return {text[-length:] for length in range(1, self._longest)} & self._unfinished

    def _spell_out(self, text: str, encoding: Encoding) -> tuple[list[int], list[int]]:
        """Takes apart any control token that the vocabulary itself made of escaped text, as a Unigram model does."""
        ids: list[int] = []
        ends: list[int] = []
        model = self._escaping.model
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token in self.ids and ESCAPE in text[start:end]:
                pieces = [piece.id for character in model.id_to_token(token) for piece in model.tokenize(character)]
                ids += pieces
                ends += [end] * len(pieces)
            else:
                ids.append(token)
                ends.append(end)
        return ids, ends


def _is_control(token: AddedToken) -> bool:
    """Qwen's <tool_call> is not flagged special, and neither are Gemma's HTML tags, which are ordinary text."""
    if len(token.content.strip()) < 2:
        return False
    return bool(token.special or (_MARKER.fullmatch(token.content) and not _HTML_TAG.fullmatch(token.content)))


def _escaping_tokenizer(tokenizer: Tokenizer, control_ids: Collection[int]) -> Tokenizer:
    """Returns a tokenizer that removes escapes. It shares the vocabulary and the merges, and copies neither."""
    escaping = Tokenizer(tokenizer.model)
    usual_steps = [] if tokenizer.normalizer is None else [tokenizer.normalizer]
    escaping.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *usual_steps])
    escaping.pre_tokenizer = tokenizer.pre_tokenizer
    added = []
    for token_id, token in sorted(tokenizer.get_added_tokens_decoder().items()):  # in order, to get the same ids
        normalized = token.normalized and token_id not in control_ids
        options = {name: getattr(token, name) for name in ("single_word", "lstrip", "rstrip", "special")}
        added.append(AddedToken(token.content, normalized=normalized, **options))
    escaping.add_tokens(added)
    return escaping


def _could_normalize_to_one(tokenizer: Tokenizer, controls: Collection[AddedToken]) -> bool:
    """Says whether a look-alike could become a control token, as a full-width bracket does under NFKC.

    That is left alone where the normalizer changes the spellings too, since the template's tokens then depend on it.
    """
    spellings = [token.content for token in controls if token.normalized]
    if tokenizer.normalizer is None or not spellings:
        return False
    return all(tokenizer.normalizer.normalize_str(spelling) == spelling for spelling in spellings)


def _heads(spellings: set[str], ordinary: set[str]) -> set[str]:
    """Cuts each spelling short, unless an ordinary added token begins in the same way."""
    taken = {text[:_HEAD_CHARACTERS] for text in ordinary}
    heads = set()
    for spelling in spellings:
        head = spelling.strip()[:_HEAD_CHARACTERS]
        heads.add(spelling.strip() if head in taken else head)
    return heads


def _first_characters(heads: set[str]) -> re.Pattern[str]:
    """Matches the first character of each head, also where heads overlap."""
    tails = defaultdict(list)
    for head in sorted(heads):
        tails[head[0]].append(re.escape(head[1:]))
    return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in tails.items()) or _NOTHING)


def _continuations(begun: set[str], spellings: set[str]) -> re.Pattern[str]:
    """Matches the white space before a text that goes on with a spelling which the template has begun.

    Qwen3-Coder's template writes a schema's keys as '<' ~ key ~ '>'. The match has to be narrow, since an escape in an
    ordinary key would hide that key from the template.
    """
    patterns = set()
    for start in begun:
        for rest in (spelling.removeprefix(start) for spelling in spellings if spelling.startswith(start)):
            if len(rest) > _HEAD_CHARACTERS + 1:
                patterns.add(re.escape(rest[:_HEAD_CHARACTERS]))
            elif rest:
                unclosed = rest.rstrip("|>]") or rest
                patterns.add(rf"{re.escape(rest)}|{re.escape(unclosed)}\|?\s*\Z")
    return re.compile(rf"\s*+(?={'|'.join(sorted(patterns)) or _NOTHING})")
