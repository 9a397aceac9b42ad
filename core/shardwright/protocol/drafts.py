"""What a gateway asks of the draft model or the MTP layers on a pipeline's last shard, and what they answer."""

import struct
from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_DRAFT_TOKENS = 15  # in one step
MAX_DRAFTS_IN_FLIGHT = 48  # tokens of one request, over all its steps
CONFIDENCE_LEVELS = 8
_PARAMS = struct.Struct(f"<IBBfff{CONFIDENCE_LEVELS}f")
_DRAFT = struct.Struct("<QIBf")  # request, position, tokens, seconds for each


@dataclass(frozen=True)
class DraftParams:
    """A batch entry's order to the drafter. It drafts from where the entry's last accepted token leaves the text."""

    start: int  # at most the entry's position. The worker remembers the tokens before it
    tokens: tuple[int, ...]  # the request's, from `start` to the entry's end and, within a prompt, one further
    count: int = 0  # the most draft tokens that the step's result waits for
    ahead: int = 0  # the most that are added after the result has left, and sent in a Draft frame
    # A token is drafted only if it and all before it are at least this likely to be accepted.
    min_chance: float = 0.0
    min_chance_ahead: float = 0.0
    mean_acceptance: float = 1.0  # of a token that has yet to be drafted
    acceptance: tuple[float, ...] = (1.0,) * CONFIDENCE_LEVELS  # of a drafted one, by the drafter's confidence in it

    def pack(self) -> bytes:
        chances = self.min_chance, self.min_chance_ahead, self.mean_acceptance, *self.acceptance
        return _PARAMS.pack(self.start, self.count, self.ahead, *chances) + np.array(self.tokens, "<u4").tobytes()

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Raises ValueError or struct.error if it is damaged."""
        start, count, ahead, min_chance, min_chance_ahead, mean, *acceptance = _PARAMS.unpack_from(data)
        if max(count, ahead) > MAX_DRAFT_TOKENS:
            raise ValueError
        tokens = tuple(np.frombuffer(data, "<u4", offset=_PARAMS.size).tolist())
        return cls(start, tokens, count, ahead, min_chance, min_chance_ahead, mean, tuple(acceptance))


@dataclass(frozen=True)
class Draft:
    """The tokens that a drafter expects after a request's last accepted one. It replaces the request's earlier draft.

    It travels within a step's result, or after it as a frame of its own.
    """

    request: int
    position: int  # of its first token
    tokens: tuple[int, ...]
    confidence: tuple[int, ...]  # for each token, below CONFIDENCE_LEVELS
    token_seconds: float = 0.0  # what drafting a token took this time, or 0 if that was not measured

    def pack(self) -> bytes:
        head = _DRAFT.pack(self.request, self.position, len(self.tokens), self.token_seconds)
        return head + struct.pack(f"<{len(self.tokens)}I", *self.tokens) + bytes(self.confidence)

    @classmethod
    def unpack_from(cls, data: bytes, offset: int = 0) -> tuple[Self, int]:
        """Returns a draft and the offset of its end. Raises ValueError or struct.error if it is damaged."""
        request, position, count, seconds = _DRAFT.unpack_from(data, offset)
        layout = struct.Struct(f"<{count}I{count}B")
        numbers = layout.unpack_from(data, offset + _DRAFT.size)
        if max(numbers[count:], default=0) >= CONFIDENCE_LEVELS or not 0 <= seconds < float("inf"):
            raise ValueError
        return cls(request, position, numbers[:count], numbers[count:], seconds), offset + _DRAFT.size + layout.size
