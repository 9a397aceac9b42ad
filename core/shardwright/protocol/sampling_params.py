"""How a request's next token is chosen. These settings travel in each step, and only the last worker uses them."""

import struct
import zlib
from dataclasses import dataclass
from typing import Self

import numpy as np

MAX_TOP_LOGPROBS = 20
NO_LOGPROBS = -1
_MAX_MASK_BYTES = 2**20
_HEAD = struct.Struct("<IIIHbfff")  # prompt, start, tokens, biases, top logprobs, the three penalties
_BIAS = struct.Struct("<If")


@dataclass(frozen=True)
class SamplingParams:
    """The sampler's settings, which every request has."""

    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0
    min_p: float = 0.0


@dataclass(frozen=True)
class Penalties:
    """What is held against a token for having occurred before."""

    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0


@dataclass(frozen=True)
class LogitsParams:
    """The logits processor's input, for a request with penalties, a bias, logprobs or structured output."""

    prompt: int  # its length; a token within it gets a logprob, and is not sampled
    start: int = 0
    tokens: tuple[int, ...] = ()  # the request's from `start` on; the worker remembers those before
    penalties: Penalties = Penalties()
    bias: tuple[tuple[int, float], ...] = ()
    top_logprobs: int = NO_LOGPROBS  # how many of the likeliest tokens are reported beside the chosen one
    allowed: bytes = b""  # a bit for each id, if not all are. An entry with drafts has such a mask for each row

    def pack(self) -> bytes:
        counts = (len(self.tokens), len(self.bias), self.top_logprobs)
        penalties = (self.penalties.presence, self.penalties.frequency, self.penalties.repetition)
        head = _HEAD.pack(self.prompt, self.start, *counts, *penalties)
        tokens = np.array(self.tokens, "<u4").tobytes()
        bias = b"".join([_BIAS.pack(*pair) for pair in self.bias])
        mask = zlib.compress(self.allowed, 1) if self.allowed else b""
        return b"".join([head, tokens, bias, mask])

    @classmethod
    def unpack(cls, data: bytes) -> Self:
        """Reads what `pack` wrote. Raises ValueError if it is damaged."""
        try:
            prompt, start, token_count, bias_count, top_logprobs, *factors = _HEAD.unpack_from(data)
            tokens = tuple(np.frombuffer(data, "<u4", token_count, _HEAD.size).tolist())
            bias_start = _HEAD.size + 4 * token_count
            mask_start = bias_start + _BIAS.size * bias_count
            bias = tuple(_BIAS.iter_unpack(data[bias_start:mask_start]))
            allowed = zlib.decompressobj().decompress(data[mask_start:], _MAX_MASK_BYTES)
        except (struct.error, zlib.error) as error:
            raise ValueError(error) from None
        penalties = Penalties(*factors)
        if not (NO_LOGPROBS <= top_logprobs <= MAX_TOP_LOGPROBS and penalties.repetition > 0):
            raise ValueError("a setting is out of range")
        return cls(prompt, start, tokens, penalties, bias, top_logprobs, allowed)
