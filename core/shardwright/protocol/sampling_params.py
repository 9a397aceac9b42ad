"""What shapes a request's logits before a token is drawn. It rides in a step, and only the last worker opens it."""

import struct
import zlib
from dataclasses import dataclass

import numpy as np

MAX_TOP_LOGPROBS = 20
NO_LOGPROBS = -1
_MAX_MASK_BYTES = 2**20
_HEAD = struct.Struct("<IIIHbfff")  # prompt, start, tokens, biases, alternatives, the three penalties


@dataclass(frozen=True)
class SamplingParams:
    temperature: float = 0.0
    top_p: float = 1.0
    seed: int = 0
    top_k: int = 0
    min_p: float = 0.0


@dataclass(frozen=True)
class Penalties:
    presence: float = 0.0
    frequency: float = 0.0
    repetition: float = 1.0


@dataclass(frozen=True)
class LogitsParams:
    prompt: int  # its length; a token within it is scored, not drawn
    start: int = 0
    tokens: tuple[int, ...] = ()  # the request's from `start` on; the worker remembers those before
    penalties: Penalties = Penalties()
    bias: tuple[tuple[int, float], ...] = ()
    top_logprobs: int = NO_LOGPROBS  # how many of the likeliest tokens are scored beside the chosen one
    allowed: bytes = b""  # a bit for each id, if not all are

    def pack(self) -> bytes:
        p, counts = self.penalties, (len(self.tokens), len(self.bias), self.top_logprobs)
        head = _HEAD.pack(self.prompt, self.start, *counts, p.presence, p.frequency, p.repetition)
        bias = b"".join([struct.pack("<If", *pair) for pair in self.bias])
        mask = zlib.compress(self.allowed, 1) if self.allowed else b""
        return b"".join([head, np.array(self.tokens, "<u4").tobytes(), bias, mask])

    @classmethod
    def unpack(cls, data: bytes) -> "LogitsParams":
        """Raises ValueError if it is damaged."""
        try:
            prompt, start, count, biases, top_logprobs, *penalties = _HEAD.unpack_from(data)
            tokens = tuple(np.frombuffer(data, "<u4", count, _HEAD.size).tolist())
            at = _HEAD.size + 4 * count
            bias = tuple(struct.iter_unpack("<If", data[at : at + 8 * biases]))
            allowed = zlib.decompressobj().decompress(data[at + 8 * biases :], _MAX_MASK_BYTES)
        except (struct.error, zlib.error) as error:
            raise ValueError(error) from None
        if not (NO_LOGPROBS <= top_logprobs <= MAX_TOP_LOGPROBS and penalties[2] > 0):
            raise ValueError("a setting is out of range")
        return cls(prompt, start, tokens, Penalties(*penalties), bias, top_logprobs, allowed)
