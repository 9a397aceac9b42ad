"""Drafting for a session's requests: following their accepted tokens, and sampling drafts from a draft source."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from shardwright.protocol.drafts import CONFIDENCE_LEVELS, MAX_DRAFTS_IN_FLIGHT, Draft, DraftParams
from shardwright.protocol.frames import BatchEntry, LinkError, Step, StepResult
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_worker.runner.lm_head import TOP_K
from shardwright_worker.sampling.draft_source import DraftQuery, DraftSource
from shardwright_worker.sampling.sampler import GREEDY_BELOW, Logits, needs_only, sample

_NEGLIGIBLE_LOGIT = 8  # so far below the best, a token hardly adds to the softmax's sum


@dataclass
class _Text:
    """A request's accepted tokens, and then the drafter's own."""

    tokens: list[int] = field(default_factory=list)
    confidence: list[int] = field(default_factory=list)  # of each draft

    @property
    def accepted(self) -> int:
        return len(self.tokens) - len(self.confidence)

    def accept(self, tokens: tuple[int, ...]) -> None:
        """The drafts beyond these tokens stay, if those before were right."""
        accepted = self.accepted
        if tuple(self.tokens[accepted : accepted + len(tokens)]) == tokens:
            del self.confidence[: len(tokens)]
        else:
            self.tokens[accepted:] = tokens
            self.confidence.clear()

    def drop_drafts(self) -> None:
        del self.tokens[self.accepted :]
        self.confidence.clear()


class _Order(NamedTuple):
    request: int
    params: DraftParams
    sampling: SamplingParams
    alone: bool


class Drafter:
    """One session's drafting on the last shard. Its drafts are only proposals, which later steps verify."""

    def __init__(self, find_source: Callable[[], DraftSource | None], vocab_size: int) -> None:
        """A source may appear in the middle of a session, or go, since a draft model is loaded after its shard."""
        self._find_source = find_source
        self._vocab_size = vocab_size
        self._texts: dict[int, _Text] = defaultdict(_Text)
        self._orders: list[_Order] = []  # of the latest step
        self._has_caught_up = False  # since that step

    def add_drafts(self, step: Step, result: StepResult) -> StepResult:
        """Return the result of the step that has just run, with the drafts that the gateway wants to wait for."""
        if self._has_caught_up:
            self._has_caught_up = False
            result = replace(result, was_delayed=True)
        self._orders = [
            _Order(entry.request, entry.draft_params, entry.sampling, step.alone)
            for entry, sampled in zip(step.entries, result.tokens, strict=True)
            if entry.draft_params and self._follow(entry, entry.draft_params, sampled)
        ]
        source = self._find_source()
        if not (source and self._orders):
            return result
        began = time.monotonic()
        drafts = []
        for order in self._orders:
            if not source.keeps_drafts:
                self._texts[order.request].drop_drafts()
            if draft := self._extend(source, order, order.params.count, order.params.min_chance, at_least=1):
                drafts.append(draft)
        return replace(result, drafts=tuple(drafts), drafting_seconds=time.monotonic() - began)

    def draft_ahead(self) -> Iterator[Draft]:
        """Use the time in which the result and the next step cross the links. Yield each draft that has grown."""
        orders, self._orders = self._orders, []
        if source := self._find_source():
            for order in orders:
                self._has_caught_up |= source.catch_up(self._query(order))
                length = min(len(self._texts[order.request].confidence) + order.params.ahead, MAX_DRAFTS_IN_FLIGHT)
                if draft := self._extend(source, order, length, order.params.min_chance_ahead, at_least=0):
                    yield draft

    def release(self, request: int) -> None:
        self._texts.pop(request, None)
        if source := self._find_source():
            source.release(request)

    def release_all(self) -> None:
        for request in list(self._texts):
            self.release(request)

    def _follow(self, entry: BatchEntry, params: DraftParams, sampled: tuple[int, ...]) -> bool:
        """Take in what the entry shows to be accepted. Returns whether that ends with a token that it has sampled."""
        text = self._texts[entry.request]
        if params.start > text.accepted or max(params.tokens, default=0) >= self._vocab_size:
            raise LinkError("a step's draft parameters do not suit their request")
        text.accept(params.tokens[text.accepted - params.start : len(params.tokens) - entry.drafts])
        if min(sampled, default=0) < 0:  # only now, since the gateway will not send these tokens again
            return False
        end = entry.position + entry.tokens
        own_drafts = min(entry.drafts, entry.tokens - 1)  # after its first token
        # This fails in the middle of a prompt, and for a step that continues drafts which have turned out wrong.
        first = end - own_drafts - 1
        if len(sampled) <= own_drafts or text.accepted != first + 1:
            return False
        if text.tokens[first] != params.tokens[first - params.start]:
            return False
        chosen = sampled[-own_drafts - 1 :]
        drafts = params.tokens[first + 1 - params.start :]
        right = next((index for index in range(own_drafts) if drafts[index] != chosen[index]), own_drafts)
        text.accept(chosen[: right + 1])
        return True

    def _extend(
        self, source: DraftSource, order: _Order, length: int, min_chance: float, at_least: int
    ) -> Draft | None:
        """Draft up to `length` tokens beyond the accepted ones. Returns them all, if any is new."""
        text, params = self._texts[order.request], order.params
        chance = math.prod(params.acceptance[level] for level in text.confidence)
        times = []
        while len(text.confidence) < length:
            if len(text.confidence) >= at_least and chance * params.mean_acceptance < min_chance:
                break
            began = time.monotonic()
            logits = source.next_logits(self._query(order))
            # With the seed and the position of the model's own sampling, it has the same noise. So the two mostly
            # choose the same token when their probabilities are alike.
            token = sample(logits, order.sampling, len(text.tokens)) if logits else -1
            if not (logits and 0 <= token < self._vocab_size):
                break
            text.tokens.append(token)
            text.confidence.append(_confidence(logits, token, order.sampling))
            chance *= params.acceptance[text.confidence[-1]]
            times.append(time.monotonic() - began)
        if not times:
            return None
        drafts = tuple(text.tokens[text.accepted :])
        return Draft(order.request, text.accepted, drafts, tuple(text.confidence), sum(times) / len(times))

    def _query(self, order: _Order) -> DraftQuery:
        text = self._texts[order.request]
        return DraftQuery(order.request, text.tokens, text.accepted, not needs_only(TOP_K, order.sampling), order.alone)


def _confidence(logits: Logits, token: int, sampling: SamplingParams) -> int:
    """Return the token's probability as a level. The gateway measures how often each level is accepted."""
    values, ids = logits
    temperature = 1 if sampling.temperature < GREEDY_BELOW else sampling.temperature
    best = values.max()
    own = values[token] if ids is None else values[ids == token][0]
    total = np.exp((values[values >= best - _NEGLIGIBLE_LOGIT * temperature] - best) / temperature).sum()
    probability = math.exp((own - best) / temperature) / total
    return min(int(probability * CONFIDENCE_LEVELS), CONFIDENCE_LEVELS - 1)
