"""What all sources of draft tokens have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import NamedTuple


class Proposal(NamedTuple):
    """Draft tokens, each with the chance that it is right if all before it are."""

    tokens: list[int]
    chances: list[float]

    def first(self, count: int) -> "Proposal":
        return Proposal(self.tokens[:count], self.chances[:count])


NO_PROPOSAL = Proposal([], [])


class Proposer(ABC):
    """A source of one sequence's draft tokens."""

    name: str  # in the metrics

    @abstractmethod
    def propose(self, tokens: list[int], pending: list[int], count: int) -> Proposal:
        """Returns up to `count` tokens to follow the sequence's `tokens` and the `pending` drafts, which are in flight.

        `tokens` may only grow from one call to the next.
        """


class AcceptanceRates:
    """Running estimates of how often a draft token is right, for each level of a proposer's confidence in it."""

    def __init__(self, priors: Iterable[float], smoothing: int = 32) -> None:
        """A rate follows about `smoothing` of the latest tokens."""
        self.rates = list(priors)
        self._smoothing = smoothing

    def record(self, level: int, was_right: bool) -> None:
        level = min(level, len(self.rates) - 1)
        self.rates[level] += (was_right - self.rates[level]) / self._smoothing

    def at(self, level: int) -> float:
        return self.rates[min(level, len(self.rates) - 1)]
