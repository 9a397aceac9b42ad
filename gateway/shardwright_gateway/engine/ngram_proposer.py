"""Speculation: guessing that the text goes on as it did the last time, where that is likely enough to pay."""

import math
from collections import defaultdict, deque

from shardwright_gateway.engine.ngram_index import NgramIndex

MAX_GUESSES = 15
_LONGEST_MATCH = 12  # longer ones are no surer
_ROWS = (1, 2, 4, 8, MAX_GUESSES + 1)  # few sizes, since each needs a graph and a measurement
_MEMORY_STEPS = 500
_MARGIN = 1.05


class AcceptanceRates:
    """How often the next token was the same as the last time, by how many before it were."""

    def __init__(self) -> None:
        self._hits = [min(0.15 + 0.1 * matched, 0.9) for matched in range(_LONGEST_MATCH + 1)]

    def note(self, matched: int, hit: bool) -> None:
        matched = min(matched, _LONGEST_MATCH)
        self._hits[matched] += (hit - self._hits[matched]) / 32

    def of(self, matched: int) -> float:
        return self._hits[min(matched, _LONGEST_MATCH)]


class NgramProposer:
    """Follows one request's tokens, and knows where their end has occurred before."""

    def __init__(self, odds: AcceptanceRates) -> None:
        self.matched = 0
        self._odds = odds
        self._index = NgramIndex()
        self._followed = self._next = 0

    def follow(self, tokens: list[int]) -> None:
        for at in range(self._followed, len(tokens)):
            if not self.matched:
                break
            self._odds.note(self.matched, hit := tokens[self._next] == tokens[at])
            self.matched, self._next = (self.matched + 1) * hit, self._next + 1
        self._followed = len(tokens)
        length, end = self._index.longest_match(tokens)
        if length > self.matched:
            self.matched, self._next = length, end

    def guesses(self, tokens: list[int], count: int) -> list[int]:
        found = tokens[self._next : self._next + count]
        return (found * count)[:count]  # a stretch that runs into the end repeats


class TripTimes:
    """How long one trip around the pipeline takes with so many rows, and from that how many to guess."""

    def __init__(self) -> None:
        self.odds = AcceptanceRates()
        self._steps = 0
        self._trips: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=5))
        self._noted: dict[int, int] = {}

    def note(self, rows: int, seconds: float) -> None:
        self._steps += 1
        if rows in _ROWS:
            if self._steps - self._noted.get(rows, 0) > _MEMORY_STEPS:
                self._trips[rows].clear()
            self._trips[rows].append(seconds)
            self._noted[rows] = self._steps

    def worth(self, matched: int) -> int:
        """The number of guesses that gives the most tokens a second, which may be none."""
        if not matched:
            return 0
        # The least, and of two or more, because a first trip also builds graphs.
        fresh = (rows for rows, step in self._noted.items() if self._steps - step <= _MEMORY_STEPS)
        known = {rows: min(self._trips[rows]) for rows in fresh if len(self._trips[rows]) > 1}
        if not known:
            return 0
        speeds, expected, chance = {}, 0.0, 1.0
        for rows in range(1, MAX_GUESSES + 2):
            expected, chance = expected + chance, chance * self.odds.of(matched + rows - 1)
            if rows in _ROWS:
                # A size that was not measured lately is hoped to be cheap, so that it gets measured.
                near = max((size for size in known if size <= rows), default=min(known))
                speeds[rows] = expected / known[near] / math.pow(rows / near, 0.2) / (_MARGIN if rows > 1 else 1)
        return max(speeds, key=speeds.__getitem__) - 1
