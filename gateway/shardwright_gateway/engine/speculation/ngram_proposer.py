"""Drafting by n-gram lookup: the draft tokens are those that followed the same text the last time."""

from itertools import cycle, islice

from shardwright_gateway.engine.speculation.ngram_index import NgramIndex
from shardwright_gateway.engine.speculation.proposer import NO_PROPOSAL, AcceptanceRates, Proposal, Proposer

_LONGEST_MATCH = 12  # longer ones are no surer


def new_ngram_rates() -> AcceptanceRates:
    """Returns rates by the length of the match that comes before a token."""
    return AcceptanceRates(min(0.15 + 0.1 * matched, 0.9) for matched in range(_LONGEST_MATCH + 1))


class NgramProposer(Proposer):
    """The proposer that knows where its sequence's last tokens occurred before."""

    name = "ngram"

    def __init__(self, rates: AcceptanceRates) -> None:
        self._rates = rates
        self._index = NgramIndex()
        self._seen = 0  # how many tokens
        self._matched = 0  # the length of the current match
        self._match_end = 0  # the position of the token that followed the match

    def propose(self, tokens: list[int], pending: list[int], count: int) -> Proposal:
        if len(tokens) > self._seen:
            self._update(tokens)
        if not self._matched:
            return NO_PROPOSAL
        total = len(pending) + count
        # A continuation that runs into the end of the text repeats.
        following = list(islice(cycle(tokens[self._match_end : self._match_end + total]), total))
        if following[: len(pending)] != pending:
            return NO_PROPOSAL
        chances = [self._rates.at(self._matched + index) for index in range(len(pending), total)]
        return Proposal(following[len(pending) :], chances)

    def _update(self, tokens: list[int]) -> None:
        """Takes in the new tokens. Each counts towards the acceptance rates, whether or not it was proposed."""
        for position in range(self._seen, len(tokens)):
            if not self._matched:
                break
            was_right = tokens[self._match_end] == tokens[position]
            self._rates.record(self._matched, was_right)
            self._matched = self._matched + 1 if was_right else 0
            self._match_end += 1
        self._seen = len(tokens)
        length, end = self._index.longest_match(tokens)
        if length > self._matched:
            self._matched = length
            self._match_end = end
