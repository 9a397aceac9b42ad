"""The scheduler's record of each running sequence, and the batch that it builds from them for one step."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from shardwright.protocol.frames import BatchEntry, Step
from shardwright_gateway.engine.block_table import RequestBlocks
from shardwright_gateway.engine.restoring.sealing import Sealer
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.engine.speculation.speculator import EntryDrafts, draft_params
from shardwright_gateway.engine.speculation.state import SpeculationState
from shardwright_gateway.engine.step_budget import SentStep


@dataclass(eq=False)
class RunningSequence:
    """A sequence from when it is admitted until it finishes or is preempted."""

    sequence: Sequence
    blocks: RequestBlocks
    speculation: SpeculationState
    prefill_tokens: int  # how many tokens it began with that were not cached
    sealer: Sealer | None = None
    is_restored: bool = False  # it began with pages from the workers' KV stores
    protected_tokens: int = 0  # that would outlive the loss of any one worker
    last_step: int = 0  # the number of the last step that it was in
    known_to_sampler: int = 0  # how many of its tokens the last worker's logits processor has, if it has a guide

    def __post_init__(self) -> None:
        self.first_position = self.blocks.sent

    @property
    def unsent(self) -> int:
        """This is above 1 during prefill. In decode it is 0 while a token is being sampled, and 1 once it has come."""
        return len(self.sequence.tokens) - self.blocks.sent

    @property
    def is_decoding(self) -> bool:
        return self.unsent <= 1 and not self.sequence.pooler

    @property
    def max_chunk(self) -> int:
        """This is how many tokens its next step may have. Checkpoints and snapshots are saved between two steps."""
        planned = self.blocks.planned
        tokens = planned[0].position - self.blocks.sent if planned else self.unsent
        return self.sealer.limit_chunk(tokens) if self.sealer else tokens


class BatchMember(NamedTuple):
    """A sequence as it was when it joined a step."""

    running: RunningSequence
    rejections: int
    is_decode: bool

    @property
    def is_stale(self) -> bool:
        """This is true if its entry continued drafts that have turned out to be wrong."""
        return self.rejections != self.running.speculation.rejections


@dataclass
class ScheduledBatch:
    """The contents of one step, which the scheduler keeps until the step's result comes back."""

    number: int
    began: float
    members: list[BatchMember] = field(default_factory=list)
    entries: list[BatchEntry] = field(default_factory=list)  # in the same order
    token_ids: list[int] = field(default_factory=list)
    sent_steps: list[SentStep] = field(default_factory=list)  # those in flight when it left, and then its own
    is_continuation: bool = False  # it has only draft tokens, which follow those of an earlier step
    follows_continuation: bool = False  # such a step was in flight when it left

    def add(self, running: RunningSequence, count: int, drafts: EntryDrafts) -> None:
        """Adds the sequence's next `count` unsent tokens, followed by the newest of its pending draft tokens."""
        sequence = running.sequence
        blocks = running.blocks
        pending = running.speculation.pending
        position = blocks.sent + len(pending) - len(drafts.tokens)
        rows = count + len(drafts.tokens)
        # Nothing is sampled after a chunk of prefill that is not the last.
        wanted = min(count, 1) + len(drafts.tokens) if count == running.unsent else 0
        if sequence.pooler:
            wanted = sequence.pooler.wanted(blocks.sent, count)
        logits_params = b""
        if guide := sequence.guide:
            next_logprob = guide.next_prompt_logprob
            if next_logprob is not None:
                wanted = max(wanted, min(count, blocks.sent + count + 1 - next_logprob))
            if wanted:
                known = running.known_to_sampler
                logits_params = guide.pack_logits_params(known, sequence.tokens[known:] + pending, drafts.masks)
                running.known_to_sampler = len(sequence.tokens)
        self.token_ids += sequence.tokens[blocks.sent : blocks.sent + count] + drafts.tokens
        blocks.advance(count, position + rows)
        order = None
        if drafts.depth and not sequence.pooler:
            order = draft_params(sequence.tokens, running.speculation, position, blocks.sent, drafts.depth)
        self.entries.append(
            BatchEntry(blocks.request, position, rows, wanted, sequence.sampling, 0, logits_params, len(pending), order)
        )
        self.members.append(BatchMember(running, running.speculation.rejections, count <= 1 and not running.unsent))
        running.last_step = self.number

    def to_step(self, leads: bool, trails: bool) -> Step:
        token_ids = np.array(self.token_ids, np.int32)[:, None]
        return Step(tuple(self.entries), token_ids, leads and trails, leads=leads, trails=trails)
