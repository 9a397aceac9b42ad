"""Drafting by the pipeline's last shard, which has a draft model or the model's own MTP layer."""

from shardwright.protocol.drafts import CONFIDENCE_LEVELS, Draft
from shardwright_gateway.engine.speculation.proposer import NO_PROPOSAL, AcceptanceRates, Proposal, Proposer


class DrafterRecord:
    """How often the last shard's drafts have been right, for one way of sampling."""

    def __init__(self) -> None:
        self.by_confidence = AcceptanceRates(
            0.3 + 0.65 * level / CONFIDENCE_LEVELS for level in range(CONFIDENCE_LEVELS)
        )
        self._overall = AcceptanceRates([0.7], smoothing=64)

    @property
    def mean(self) -> float:
        return self._overall.at(0)

    def record(self, confidence: int, was_right: bool) -> None:
        self.by_confidence.record(confidence, was_right)
        self._overall.record(0, was_right)


class ModelProposer(Proposer):
    """The proposer that keeps the last shard's newest draft for its sequence, for as long as the text follows it."""

    name = "model"

    def __init__(self, record: DrafterRecord) -> None:
        self.record = record
        self._position = 0  # of the first of these tokens
        self._tokens: list[int] = []
        self._confidence: list[int] = []

    def take(self, draft: Draft, tokens: list[int]) -> None:
        self._update(tokens)
        if draft.position == len(tokens):
            self._position, self._tokens, self._confidence = draft.position, list(draft.tokens), list(draft.confidence)

    def propose(self, tokens: list[int], pending: list[int], count: int) -> Proposal:
        self._update(tokens)
        if self._tokens[: len(pending)] != pending:
            return NO_PROPOSAL
        wanted = slice(len(pending), len(pending) + count)
        return Proposal(self._tokens[wanted], list(map(self.record.by_confidence.at, self._confidence[wanted])))

    def _update(self, tokens: list[int]) -> None:
        """Takes in the new tokens. Each counts towards the acceptance rates, whether or not it was proposed."""
        while self._tokens and self._position < len(tokens):
            was_right = self._tokens.pop(0) == tokens[self._position]
            self.record.record(self._confidence.pop(0), was_right)
            self._position += 1
            if not was_right:
                self._tokens, self._confidence = [], []
