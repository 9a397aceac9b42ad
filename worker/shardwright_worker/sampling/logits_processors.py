"""Logits processors: penalties, logit bias and the mask of structured output. Logprobs are computed here too."""

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.frames import NOT_FINITE, BatchEntry, LinkError, TokenLogprobs
from shardwright.protocol.sampling_params import NO_LOGPROBS, LogitsParams, Penalties, SamplingParams
from shardwright_worker.sampling.sampler import Logits, sample

LogitsRow = NDArray[np.float32]


class LogitsProcessor:
    """The logits processors of one request. It remembers its tokens, so a step brings only the new ones."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size = vocab_size
        self._tokens = np.empty(0, np.int64)
        self._params = LogitsParams(0)
        self._masks: dict[int, bytes] = {}  # by the position that each is for, if the entry has drafts

    def update(self, entry: BatchEntry) -> None:
        """Take in the settings and the new tokens that a batch entry brings."""
        try:
            self._params = params = LogitsParams.unpack(entry.logits_params)
        except ValueError:
            raise LinkError("a step's logits parameters are damaged") from None
        ids = [*params.tokens, *(token for token, _ in params.bias)]
        end = entry.position + entry.tokens
        has_gap = params.start > len(self._tokens) or params.start + len(params.tokens) < end
        self._tokens = np.concatenate([self._tokens[: params.start], np.array(params.tokens, np.int64)])
        if has_gap or len(self._tokens) < params.prompt or max(ids, default=0) >= self._vocab_size:
            raise LinkError("a step's logits parameters do not suit their request")
        self._masks = {}
        if entry.drafts and params.allowed:
            size, rest = divmod(len(params.allowed), entry.wanted)
            if rest:
                raise LinkError("a step with draft tokens lacks a mask for each row")
            first = end - entry.wanted + 1
            self._masks = {first + row: params.allowed[row * size : (row + 1) * size] for row in range(entry.wanted)}

    def choose(self, logits: LogitsRow, sampling: SamplingParams, position: int) -> tuple[int, TokenLogprobs | None]:
        """Return a token, and its logprobs if they are wanted. Those are from before any processing or temperature."""
        params = self._params
        best = logits.max()
        if not np.isfinite(best):
            return NOT_FINITE, None
        if position < params.prompt:
            token = int(self._tokens[position])
        else:
            token = sample(Logits(self._process(logits, position)), sampling, position)
        if token < 0 or params.top_logprobs == NO_LOGPROBS:
            return token, None
        logprobs = logits - best
        logprobs -= np.log(np.exp(logprobs).sum())
        count = min(params.top_logprobs, len(logits))
        likeliest = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
        top_logprobs = sorted(((other, float(logprobs[other])) for other in likeliest), key=lambda pair: -pair[1])
        return token, TokenLogprobs(float(logprobs[token]), tuple(top_logprobs))

    def _process(self, original: LogitsRow, position: int) -> LogitsRow:
        params = self._params
        logits = original.copy()
        for token, bias in params.bias:
            logits[token] += bias
        penalties = params.penalties
        if penalties != Penalties():
            seen = self._tokens[:position]
            before = logits[seen]
            logits[seen] = np.where(before > 0, before / penalties.repetition, before * penalties.repetition)
            generated, counts = np.unique(seen[params.prompt :], return_counts=True)
            logits[generated] -= penalties.presence + penalties.frequency * counts
        if allowed := self._masks.get(position, params.allowed):
            bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little")
            logits[bits == 0] = -np.inf
        return logits
