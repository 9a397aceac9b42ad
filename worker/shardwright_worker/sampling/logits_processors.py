"""Choosing and scoring the tokens of a request that is steered: by penalties, a bias or a grammar."""

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.frames import NOT_FINITE, BatchEntry, LinkError, TokenLogprobs
from shardwright.protocol.sampling_params import NO_LOGPROBS, LogitsParams, Penalties, SamplingParams
from shardwright_worker.sampling.sampler import Logits, sample

Row = NDArray[np.float32]


class LogitsProcessor:
    """It remembers the request's tokens, so that a step brings only the new ones."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tokens = np.empty(0, np.int64)
        self._steering = LogitsParams(0)

    def follow(self, part: BatchEntry) -> None:
        try:
            self._steering = logits_params = LogitsParams.unpack(part.logits_params)
        except ValueError:
            raise LinkError("a step's steering is damaged") from None
        ids, end = [*logits_params.tokens, *(token for token, _ in logits_params.bias)], part.position + part.tokens
        has_gap = logits_params.start > len(self._tokens) or logits_params.start + len(logits_params.tokens) < end
        self._tokens = np.concatenate([self._tokens[: logits_params.start], np.array(logits_params.tokens, np.int64)])
        if has_gap or len(self._tokens) < logits_params.prompt or max(ids, default=0) >= self._vocab_size:
            raise LinkError("a step's steering does not suit its request")

    def choose(self, logits: Row, sampling: SamplingParams, position: int) -> tuple[int, TokenLogprobs | None]:
        """The score is the model's own, before any steering or temperature."""
        logits_params, best = self._steering, logits.max()
        if not np.isfinite(best):
            return NOT_FINITE, None
        if position < logits_params.prompt:
            token = int(self._tokens[position])
        else:
            token = sample(Logits(self._steer(logits, position)), sampling, position)
        if token < 0 or logits_params.top_logprobs == NO_LOGPROBS:
            return token, None
        logprobs = logits - best
        logprobs -= np.log(np.exp(logprobs).sum())
        count = min(logits_params.top_logprobs, len(logits))
        likeliest = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        others = sorted(((other, float(logprobs[other])) for other in likeliest), key=lambda pair: -pair[1])
        return token, TokenLogprobs(float(logprobs[token]), tuple(others))

    def _steer(self, given: Row, position: int) -> Row:
        logits_params, logits = self._steering, given.copy()
        for token, bias in logits_params.bias:
            logits[token] += bias
        if (penalties := logits_params.penalties) != Penalties():
            seen = self._tokens[:position]
            before = logits[seen]
            logits[seen] = np.where(before > 0, before / penalties.repetition, before * penalties.repetition)
            written, counts = np.unique(seen[logits_params.prompt :], return_counts=True)
            logits[written] -= penalties.presence + penalties.frequency * counts
        if logits_params.allowed:
            bits = np.unpackbits(np.frombuffer(logits_params.allowed, np.uint8), count=len(logits), bitorder="little")
            logits[bits == 0] = -np.inf
        return logits
