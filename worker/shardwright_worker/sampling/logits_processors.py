"""Choosing and scoring the tokens of a request that is steered: by penalties, a bias or a grammar."""

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.frames import NOT_FINITE, LinkError, Part, Sampling, Score
from shardwright.protocol.sampling_params import NO_SCORES, Penalties, Steering
from shardwright_worker.sampling.sampler import Logits, sample

Row = NDArray[np.float32]


class Chooser:
    """It remembers the request's tokens, so that a step brings only the new ones."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tokens = np.empty(0, np.int64)
        self._steering = Steering(0)

    def follow(self, part: Part) -> None:
        try:
            self._steering = steering = Steering.unpack(part.steering)
        except ValueError:
            raise LinkError("a step's steering is damaged") from None
        ids, end = [*steering.tokens, *(token for token, _ in steering.bias)], part.position + part.tokens
        has_gap = steering.start > len(self._tokens) or steering.start + len(steering.tokens) < end
        self._tokens = np.concatenate([self._tokens[: steering.start], np.array(steering.tokens, np.int64)])
        if has_gap or len(self._tokens) < steering.prompt or max(ids, default=0) >= self._vocab_size:
            raise LinkError("a step's steering does not suit its request")

    def choose(self, logits: Row, sampling: Sampling, position: int) -> tuple[int, Score | None]:
        """The score is the model's own, before any steering or temperature."""
        steering, best = self._steering, logits.max()
        if not np.isfinite(best):
            return NOT_FINITE, None
        if position < steering.prompt:
            token = int(self._tokens[position])
        else:
            token = sample(Logits(self._steer(logits, position)), sampling, position)
        if token < 0 or steering.alternatives == NO_SCORES:
            return token, None
        logprobs = logits - best
        logprobs -= np.log(np.exp(logprobs).sum())
        count = min(steering.alternatives, len(logits))
        likeliest = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        others = sorted(((other, float(logprobs[other])) for other in likeliest), key=lambda pair: -pair[1])
        return token, Score(float(logprobs[token]), tuple(others))

    def _steer(self, given: Row, position: int) -> Row:
        steering, logits = self._steering, given.copy()
        for token, bias in steering.bias:
            logits[token] += bias
        if (penalties := steering.penalties) != Penalties():
            seen = self._tokens[:position]
            before = logits[seen]
            logits[seen] = np.where(before > 0, before / penalties.repetition, before * penalties.repetition)
            written, counts = np.unique(seen[steering.prompt :], return_counts=True)
            logits[written] -= penalties.presence + penalties.frequency * counts
        if steering.allowed:
            bits = np.unpackbits(np.frombuffer(steering.allowed, np.uint8), count=len(logits), bitorder="little")
            logits[bits == 0] = -np.inf
        return logits
