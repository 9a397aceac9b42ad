"""Drafting from a grammar: where a schema or a tool call leaves no choice, the next tokens are known."""

from shardwright_gateway.engine.speculation.proposer import NO_PROPOSAL, Proposal, Proposer
from shardwright_gateway.structured_output.guide import Guide

_CHANCE = 0.95  # a grammar fixes only the bytes, which the model may now and then divide into other tokens


class GrammarProposer(Proposer):
    """The proposer of the tokens that its sequence's grammar forces, such as the name of the next property."""

    name = "grammar"

    def __init__(self, guide: Guide) -> None:
        self._guide = guide

    def propose(self, tokens: list[int], pending: list[int], count: int) -> Proposal:
        forced = self._guide.forced_tokens()
        if forced[: len(pending)] != pending:
            return NO_PROPOSAL
        following = forced[len(pending) :][:count]
        return Proposal(following, [_CHANCE] * len(following))
