"""Speculative decoding by n-gram lookup: the draft tokens are those that followed the same text the last time.

A step with draft tokens takes longer, so they are proposed only where enough of them are likely to be accepted.
"""

import math
from collections import defaultdict, deque

from shardwright_gateway.engine.ngram_index import NgramIndex

MAX_DRAFT_TOKENS = 15
_LONGEST_MATCH = 12  # longer ones are no surer
_RATE_SMOOTHING = 32  # an acceptance rate follows about this many of the latest tokens
_STEP_ROWS = (1, 2, 4, 8, MAX_DRAFT_TOKENS + 1)  # few sizes, since each needs a cached graph and a measurement
_TIMINGS_KEPT = 5  # for each size
_STALE_STEPS = 500  # after this many steps a timing is forgotten
_ASSUMED_COST_EXPONENT = 0.2  # the time of a size with no timing is taken to grow as this power of its rows
_MIN_SPEEDUP = 1.05


class AcceptanceRates:
    """Running estimates of how often a draft token is right, by the length of the match that comes before it."""

    def __init__(self) -> None:
        self._rates = [min(0.15 + 0.1 * matched, 0.9) for matched in range(_LONGEST_MATCH + 1)]

    def record(self, matched: int, was_right: bool) -> None:
        matched = min(matched, _LONGEST_MATCH)
        outcome = 1.0 if was_right else 0.0
        self._rates[matched] += (outcome - self._rates[matched]) / _RATE_SMOOTHING

    def after(self, matched: int) -> float:
        return self._rates[min(matched, _LONGEST_MATCH)]


class NgramProposer:
    """The source of one sequence's draft tokens. It knows where the sequence's last tokens occurred before."""

    def __init__(self, acceptance_rates: AcceptanceRates) -> None:
        self.matched = 0  # the length of the current match
        self._acceptance_rates = acceptance_rates
        self._index = NgramIndex()
        self._seen = 0  # how many tokens
        self._match_end = 0  # the position of the token that followed the match

    def update(self, tokens: list[int]) -> None:
        """Takes in the new tokens. Each counts towards the acceptance rates, whether or not it was proposed."""
        for position in range(self._seen, len(tokens)):
            if not self.matched:
                break
            was_right = tokens[self._match_end] == tokens[position]
            self._acceptance_rates.record(self.matched, was_right)
            self.matched = self.matched + 1 if was_right else 0
            self._match_end += 1
        self._seen = len(tokens)
        length, end = self._index.longest_match(tokens)
        if length > self.matched:
            self.matched = length
            self._match_end = end

    def propose(self, tokens: list[int], count: int) -> list[int]:
        continuation = tokens[self._match_end : self._match_end + count]
        return (continuation * count)[:count]  # one that runs into the end of the text repeats


class DraftLengthPolicy:
    """The choice of how many draft tokens to propose, from how long steps of each size take around the pipeline."""

    def __init__(self) -> None:
        self.acceptance_rates = AcceptanceRates()
        self._steps = 0
        self._timings: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_TIMINGS_KEPT))  # by rows
        self._last_timed: dict[int, int] = {}  # by rows, the number of the step

    def record(self, rows: int, seconds: float) -> None:
        """Takes the time of a step that held one sequence's decode, with or without draft tokens."""
        self._steps += 1
        if rows in _STEP_ROWS:
            if self._steps - self._last_timed.get(rows, 0) > _STALE_STEPS:
                self._timings[rows].clear()
            self._timings[rows].append(seconds)
            self._last_timed[rows] = self._steps

    def best_length(self, matched: int) -> int:
        """Returns the number of draft tokens that gives the most tokens a second, which may be 0."""
        if not matched:
            return 0
        known_seconds = self._known_seconds()
        if not known_seconds:
            return 0
        speeds = {}
        expected_tokens = 0.0
        all_accepted = 1.0  # the probability that all draft tokens before this row are
        for rows in range(1, MAX_DRAFT_TOKENS + 2):
            expected_tokens += all_accepted
            all_accepted *= self.acceptance_rates.after(matched + rows - 1)
            if rows in _STEP_ROWS:
                # A size that was not measured lately is hoped to be cheap, so that it gets measured.
                nearest = max((size for size in known_seconds if size <= rows), default=min(known_seconds))
                seconds = known_seconds[nearest] * math.pow(rows / nearest, _ASSUMED_COST_EXPONENT)
                margin = _MIN_SPEEDUP if rows > 1 else 1
                speeds[rows] = expected_tokens / seconds / margin
        return max(speeds, key=speeds.__getitem__) - 1

    def _known_seconds(self) -> dict[int, float]:
        """Returns each size's shortest recent time. It takes two or more, because a first step also builds graphs."""
        return {
            rows: min(self._timings[rows])
            for rows, step in self._last_timed.items()
            if self._steps - step <= _STALE_STEPS and len(self._timings[rows]) > 1
        }
