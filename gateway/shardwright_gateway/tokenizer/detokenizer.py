"""Incremental detokenization: turning tokens into deltas of text that hold only whole characters.

The tokenizers library has `DecodeStream` for this. As of 0.23 it does not serve, for three reasons:

- If a prompt of token ids ends inside a character, its first delta repeats the prompt's text.
- It has no way to end a stream, so if the last token holds whole characters and the start of another, all are lost.
- It holds back invalid bytes without limit and decodes all of them again for each token. A model that writes nothing
  else would stream nothing, and would take quadratic time on the event loop.
"""

from collections.abc import Callable

_REPLACEMENT = "\ufffd"  # what a decoder writes for bytes that are not a whole character
_CONTEXT_TOKENS = 4
_MAX_CHARACTER_BYTES = 4
_MAX_HELD_TOKENS = 16  # beyond this it is not a character arriving but garbage, and is let through


class Detokenizer:
    """The decoder of one answer. It decodes a short tail each time, as a token's text can depend on the one before."""

    def __init__(self, decode: Callable[[list[int]], str], prompt: list[int]) -> None:
        """`prompt` has the tokens that the answer continues, if it continues any."""
        self._decode = decode
        # Begin on a whole character: some decoders spoil a whole run of bytes for one stray.
        tails = [prompt[-length:] for length in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + _MAX_CHARACTER_BYTES)]
        self._window = next((tail for tail in tails if not decode(tail).startswith(_REPLACEMENT)), tails[0])
        # The window begins with tokens that are there only as context, and whose text is not to be returned again.
        self._context_tokens = len(self._window)
        self._context_characters = len(decode(self._window).rstrip(_REPLACEMENT))

    def add(self, token: int) -> str:
        """Returns the text that this token completes, which may be empty."""
        self._window.append(token)
        text = self._decode(self._window)
        if text.endswith(_REPLACEMENT) and len(self._window) - self._context_tokens < _MAX_HELD_TOKENS:
            return ""
        delta = text[self._context_characters :]
        if delta:
            self._window = self._window[self._context_tokens :]
            self._context_tokens = len(self._window)
            self._context_characters = len(self._decode(self._window))
        return delta

    def finish(self) -> str:
        """Returns what was held back, without a character that the answer's end cut in two."""
        return self._decode(self._window)[self._context_characters :].rstrip(_REPLACEMENT)
