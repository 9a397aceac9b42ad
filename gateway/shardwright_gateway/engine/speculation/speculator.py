"""The scheduler's part in speculative decoding: the draft tokens of each step, and the order to the drafter."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from itertools import takewhile
from typing import NamedTuple, Self

from shardwright.api.plan import ReplicaPlan
from shardwright.protocol.drafts import MAX_DRAFT_TOKENS, MAX_DRAFTS_IN_FLIGHT, Draft, DraftParams
from shardwright.protocol.frames import StepResult
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.engine.speculation.grammar_proposer import GrammarProposer
from shardwright_gateway.engine.speculation.model_proposer import DrafterRecord, ModelProposer
from shardwright_gateway.engine.speculation.ngram_proposer import NgramProposer, new_ngram_rates
from shardwright_gateway.engine.speculation.policy import (
    MIN_CHANCE_AHEAD,
    DraftingDepth,
    DraftingPolicy,
    best_length,
    min_chance_to_continue,
)
from shardwright_gateway.engine.speculation.proposer import NO_PROPOSAL, Proposal, Proposer
from shardwright_gateway.engine.speculation.state import DraftCounts, SpeculationState
from shardwright_gateway.engine.speculation.timings import TripTimings

_SURE_COPY = 0.5  # a full step of n-gram drafts that is this likely to be right leaves the drafter nothing to add


class DrafterKind(Enum):
    """What a pipeline's last shard can draft with."""

    NONE = auto()
    DRAFT_MODEL = auto()
    MTP = auto()  # it has to be told every token, since it has a KV cache in the model's own pages


@dataclass(frozen=True)
class SpeculationTerms:
    """What the workers of one session allow."""

    drafter: DrafterKind = DrafterKind.NONE
    recurrent_drafts: int = 0  # by how many tokens recurrent layers can go back
    takes_masks: bool = True  # whether a step can have a grammar's mask for each of its rows

    @classmethod
    def of(cls, plan: ReplicaPlan, has_older_workers: bool) -> Self:
        if has_older_workers:
            return cls(takes_masks=False)
        drafter = DrafterKind.DRAFT_MODEL if plan.draft else DrafterKind.MTP if plan.mtp else DrafterKind.NONE
        return cls(drafter, max(plan.capacity.draft_tokens - 1, 0))


class EntryDrafts(NamedTuple):
    """What speculative decoding adds to a batch entry."""

    tokens: list[int]
    masks: list[bytes] | None = None  # under a grammar, one for each row that is sampled
    depth: DraftingDepth | None = None  # for the drafter, if it is to hear of the entry


class Speculator:
    """The speculative decoding of one session, with what it has measured of that session's pipeline."""

    def __init__(self, terms: SpeculationTerms, step_tokens: int, counts: DraftCounts) -> None:
        self._terms = terms
        # A sliding-window cache can go back by less than a step.
        self._max_pending = min(MAX_DRAFTS_IN_FLIGHT, step_tokens // 2)
        self._counts = counts
        self._timings = TripTimings()
        self._ngram_rates = new_ngram_rates()
        # Sampled drafts are accepted at other rates than greedy ones, and a drafter may pay for only one kind.
        self._records = {is_greedy: DrafterRecord() for is_greedy in (False, True)}
        self._policies = {record: DraftingPolicy(self._timings) for record in self._records.values()}

    @property
    def no_drafts(self) -> EntryDrafts:
        """This is for an entry that does not speculate."""
        return EntryDrafts([], depth=DraftingDepth() if self._terms.drafter is DrafterKind.MTP else None)

    def new_state(self, sequence: Sequence) -> SpeculationState:
        model = ModelProposer(self._records[sequence.sampling.temperature == 0])
        proposers: list[Proposer] = [NgramProposer(self._ngram_rates), model]
        if sequence.guide and sequence.guide.matcher:
            proposers.append(GrammarProposer(sequence.guide))
        return SpeculationState(proposers, model, self._counts)

    def draft(self, sequence: Sequence, state: SpeculationState, room: int, grow: Callable[[int], bool]) -> EntryDrafts:
        """Chooses up to `room` tokens to follow a sequence's newest. `grow` finds pages for a length, if it can."""
        room = min(room, self._limit(sequence))
        if room <= 0:
            return self.no_drafts
        chosen = self._choose(sequence, state, min(room, MAX_DRAFT_TOKENS), grow, min_chance=None)
        return chosen or EntryDrafts([], depth=self._depth(state))

    def continue_draft(
        self, sequence: Sequence, state: SpeculationState, room: int, grow: Callable[[int], bool], steps_in_flight: int
    ) -> EntryDrafts | None:
        """Chooses the tokens of a step to send behind those of a sequence that are in flight, if that is worth it."""
        min_chance = min_chance_to_continue(self._timings, steps_in_flight)
        if state.chance < min_chance:
            return None
        room = min(room, self._limit(sequence)) - len(state.pending)
        return self._choose(sequence, state, min(room, MAX_DRAFT_TOKENS + 1), grow, min_chance) if room > 0 else None

    def record_trip(self, rows: int, seconds: float, result: StepResult, was_alone: bool) -> None:
        """Takes the time of a step that held one sequence's decode. It `was_alone` if none was in flight before it."""
        # The draft model's prefill delays only steps without drafts. If those seemed slow, any drafter would pay.
        if result.was_delayed:
            return
        seconds -= result.drafting_seconds
        if was_alone and result.busy_seconds:
            self._timings.record_links(seconds - result.busy_seconds)
        if seconds > 0:
            self._timings.record_trip(rows, seconds)

    def take_draft(self, sequence: Sequence, state: SpeculationState, draft: Draft) -> None:
        if draft.token_seconds:
            self._timings.record_draft_token(draft.token_seconds)
        state.model.take(draft, sequence.tokens)

    def _limit(self, sequence: Sequence) -> int:
        """Returns how many of a sequence's drafts may be in flight."""
        guide = sequence.guide
        if guide and guide.token_mask and not (guide.matcher and self._terms.takes_masks):
            return 0
        return self._max_pending if sequence.can_rewind else min(self._max_pending, self._terms.recurrent_drafts)

    def _choose(
        self,
        sequence: Sequence,
        state: SpeculationState,
        room: int,
        grow: Callable[[int], bool],
        min_chance: float | None,
    ) -> EntryDrafts | None:
        """Takes the best of the proposals. With `min_chance` it is for a step that has nothing but drafts."""
        pending = state.pending
        proposals = {each: each.propose(sequence.tokens, pending, room) for each in state.proposers}
        lookahead = None
        if sequence.guide and any(proposal.tokens for proposal in proposals.values()):
            lookahead = sequence.guide.look_ahead()
        best, best_speed, name = NO_PROPOSAL, 0.0, ""
        for proposer, proposal in proposals.items():
            # Nothing is sampled after a stop token, so it needs no row.
            usable = len(list(takewhile(lambda token: token not in sequence.stop_ids, proposal.tokens)))
            if lookahead and usable:
                usable = min(usable, lookahead.count_allowed(pending + proposal.tokens) - len(pending))
            count, speed = self._rate(proposal.first(max(usable, 0)), state, min_chance)
            if count and speed > best_speed:
                best, best_speed, name = proposal.first(count), speed, proposer.name
        if not best.tokens:
            return None
        masks = None
        if lookahead:
            masks = lookahead.masks(pending + best.tokens, first=0 if min_chance is None else len(pending) + 1)
            if masks is None:
                return None
        if not grow(len(sequence.tokens) + len(pending) + len(best.tokens)):
            return None
        state.add(best, name)
        is_copying = name == NgramProposer.name and len(best.tokens) >= MAX_DRAFT_TOKENS
        if is_copying and math.prod(best.chances) >= _SURE_COPY:
            return EntryDrafts(best.tokens, masks, self.no_drafts.depth)
        return EntryDrafts(best.tokens, masks, self._depth(state))

    def _rate(self, proposal: Proposal, state: SpeculationState, min_chance: float | None) -> tuple[int, float]:
        """Returns how many of the tokens to take, and the speed that they promise."""
        if min_chance is None:
            return best_length(self._timings, proposal.chances)
        if not proposal.tokens or state.chance * proposal.chances[0] < min_chance:
            return 0, 0.0
        count, speed = best_length(self._timings, proposal.chances[1:])
        return 1 + count, speed * proposal.chances[0]

    def _depth(self, state: SpeculationState) -> DraftingDepth | None:
        if self._terms.drafter is DrafterKind.NONE:
            return None
        record = state.model.record
        return self._policies[record].next_depth(record.mean) or self.no_drafts.depth


def draft_params(
    tokens: list[int], state: SpeculationState, position: int, settled: int, depth: DraftingDepth
) -> DraftParams:
    """Returns an entry's order to the drafter. The request has `settled` tokens before its drafts, or to be sent."""
    start = min(state.known_to_drafter, position)
    end = min(settled + 1, len(tokens))
    state.known_to_drafter = end
    record = state.model.record
    return DraftParams(
        start,
        (*tokens[start:end], *state.pending),
        depth.count,
        depth.ahead,
        depth.min_chance,
        MIN_CHANCE_AHEAD,
        record.mean,
        tuple(record.by_confidence.rates),
    )
