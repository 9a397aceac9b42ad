"""Turning tokens into text that is safe to send: whole characters, and nothing of a stop string."""

from collections.abc import Callable

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4
_MOST_HELD_TOKENS = 16  # beyond this it is not a character arriving but garbage, and is let through


class Detokenizer:
    """Decodes a short tail each time, because a token's text can depend on the one before it."""

    def __init__(self, decode: Callable[[list[int]], str], before: list[int]) -> None:
        self._decode = decode
        # Begin on a whole character: some decoders spoil a whole run of bytes for one stray.
        tails = [before[-length:] for length in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4)]
        self._ids = next((tail for tail in tails if not decode(tail).startswith(_INCOMPLETE)), tails[0])
        self._context = len(self._ids)
        self._given = len(decode(self._ids).rstrip(_INCOMPLETE))

    def add(self, token: int) -> str:
        self._ids.append(token)
        text = self._decode(self._ids)
        if text.endswith(_INCOMPLETE) and len(self._ids) - self._context < _MOST_HELD_TOKENS:
            return ""
        new = text[self._given :]
        if new:
            self._ids = self._ids[self._context :]
            self._context, self._given = len(self._ids), len(self._decode(self._ids))
        return new

    def finish(self) -> str:
        """What is held, without a character that the answer's end cut in two."""
        return self._decode(self._ids)[self._given :].rstrip(_INCOMPLETE)


class StopFilter:
    def __init__(self, stops: list[str]) -> None:
        self.stopped, self.rest = False, ""  # and what followed the stop string
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def add(self, text: str) -> str:
        text = self._held + text
        if found := [(at, len(stop)) for stop in self._stops if (at := text.find(stop)) >= 0]:
            at, length = min(found)
            self.stopped, self.rest, self._held = True, text[at + length :], ""
            return text[:at]
        may_begin = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        at = next(may_begin, len(text))
        self._held = text[at:]
        return text[:at]

    def finish(self) -> str:
        return self._held
