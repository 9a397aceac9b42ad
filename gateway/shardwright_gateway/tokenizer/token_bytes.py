"""Tokens as text and as bytes."""

import re

from tokenizers import Tokenizer

from shardwright_gateway.tokenizer.gguf.merges import SPACE

# Byte-level vocabularies write a visible byte as itself, and number the others from 256.
_VISIBLE = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
_BYTES = {chr(byte): byte for byte in _VISIBLE}
_BYTES |= {chr(256 + at): byte for at, byte in enumerate(sorted(set(range(256)) - set(_VISIBLE)))}
_ONE_BYTE = re.compile(r"<0x([0-9A-F]{2})>")


class TokenBytes:
    def __init__(self, tokenizer: Tokenizer, markers: str = "") -> None:
        """The special tokens that occur in `markers` mean something in a chat's answer."""
        self._tokenizer = tokenizer
        self._added = tokenizer.get_added_tokens_decoder()
        self._hidden = {at for at, token in self._added.items() if token.special and token.content not in markers}
        self._is_byte_level = bool(tokenizer.decoder) and tokenizer.decoder.decode(["a", "Ġa"]) == "a a"

    def plain(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids))

    def whole(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def marked(self, ids: list[int]) -> str:
        return self.whole([token for token in ids if token not in self._hidden])

    def bytes_of(self, token: int) -> bytes:
        text: str = self._tokenizer.id_to_token(token) or ""
        if self._is_byte_level:
            is_literal = token in self._added or not _BYTES.keys() >= set(text)
            return text.encode() if is_literal else bytes(map(_BYTES.__getitem__, text))
        return bytes.fromhex(one[1]) if (one := _ONE_BYTE.fullmatch(text)) else text.replace(SPACE, " ").encode()

    def name(self, token: int) -> str:
        """As OpenAI writes it, also if it is only a part of a character."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
