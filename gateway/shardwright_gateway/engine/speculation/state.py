"""One running sequence's proposers, and its draft tokens that are on their way to be verified."""

import math
from collections import Counter, deque
from dataclasses import dataclass, field
from typing import NamedTuple

from shardwright_gateway.engine.speculation.model_proposer import ModelProposer
from shardwright_gateway.engine.speculation.proposer import Proposal, Proposer


@dataclass
class DraftCounts:
    """Totals of draft tokens by the name of their proposer, for the metrics."""

    proposed: Counter[str] = field(default_factory=Counter)
    accepted: Counter[str] = field(default_factory=Counter)


class _PendingToken(NamedTuple):
    token: int
    chance: float
    proposer: str


class SpeculationState:
    """The drafts of one running sequence. They may be spread over several steps, each of which follows the last."""

    def __init__(self, proposers: list[Proposer], model: ModelProposer, counts: DraftCounts) -> None:
        self.proposers = proposers
        self.model = model
        self.rejections = 0  # a step that left before the latest one holds only wrong drafts
        self.known_to_drafter = 0  # how many of its tokens the last shard's drafter has
        self._counts = counts
        self._pending: deque[_PendingToken] = deque()

    @property
    def pending(self) -> list[int]:
        return [each.token for each in self._pending]

    @property
    def chance(self) -> float:
        """This is the probability that all pending tokens are right."""
        return math.prod(each.chance for each in self._pending)

    def add(self, proposal: Proposal, proposer: str) -> None:
        self._pending += (_PendingToken(*pair, proposer) for pair in zip(*proposal, strict=True))
        self._counts.proposed[proposer] += len(proposal.tokens)

    def verify(self, token: int) -> bool:
        """Returns whether the sequence's new token is the first pending one. If not, none of them counts any more."""
        if not self._pending:
            return False
        if self._pending[0].token == token:
            self._counts.accepted[self._pending.popleft().proposer] += 1
            return True
        self._pending.clear()
        self.rejections += 1
        return False
