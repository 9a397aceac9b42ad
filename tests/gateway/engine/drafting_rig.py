"""The scheduler's rig with a real drafter, and with a clock that follows steps through shards and links."""

from collections import deque
from dataclasses import replace

import numpy as np

from shardwright.protocol.drafts import Draft
from shardwright.protocol.frames import Release, Step, StepResult
from shardwright_gateway.engine.speculation.speculator import DrafterKind, SpeculationTerms
from shardwright_worker.drafting.drafter import Drafter
from shardwright_worker.sampling.draft_source import DraftSource
from shardwright_worker.sampling.sampler import Logits
from tests.gateway.engine.restoring_rig import RestoringRig

VOCABULARY = 1000
RECURRENT_DRAFTS = 15


def novel(tokens):
    """Picks the next token of a text that has nothing to copy."""
    return hash((len(tokens), *tokens[-4:])) % VOCABULARY


class Guesser(DraftSource):
    """It knows the next token with the given probability, and is no surer of it when it does."""

    keeps_drafts = True

    def __init__(self, following, accuracy):
        self.accuracy = accuracy
        self.calls = 0
        self.chunks_to_prefill = 0  # before it can draft. Each takes as long as 20 calls
        self._following = following

    def catch_up(self, query):
        if not self.chunks_to_prefill:
            return False
        self.chunks_to_prefill -= 1
        self.calls += 20
        return True

    def next_logits(self, query):
        if self.chunks_to_prefill:
            return None
        self.calls += 1
        is_wrong = hash((*query.tokens[-3:], len(query.tokens))) % 997 >= 997 * self.accuracy
        token = (self._following(query.tokens) + is_wrong) % VOCABULARY
        return Logits(np.zeros(1, np.float32), np.array([token], np.int32))

    def release(self, request):
        pass


class DraftingRig(RestoringRig):
    """Times are in milliseconds. A shard takes `shard_ms` for one row, and a twentieth more for each other."""

    def __init__(self, *arguments, accuracy=0.8, link_ms=0.1, shard_ms=10, draft_ms=1, following=novel, **options):
        self.guesser = Guesser(following, accuracy)
        self.kind = options.pop("kind", DrafterKind.DRAFT_MODEL)
        self.most_in_flight = 0
        self._costs = link_ms, shard_ms, draft_ms
        super().__init__(*arguments, following=following, **options)
        self.scheduler._clock = lambda: self.now / 1000

    def restart(self):
        super().restart()
        self.scheduler.restart(*self._shape, False, SpeculationTerms(self.kind, RECURRENT_DRAFTS))
        if not self._can_rewind:
            self._check_rewinds()

    def deliver(self):
        """The worker takes frames at once, and what it answers arrives when it would have."""
        self.link.extend(self.scheduler.schedule())
        if self.link and isinstance(self.link[0], Step):
            self._run_step(self.link.popleft())
            return True
        if self.link and isinstance(self.link[0], Release):
            self._drafter.release(self.link[0].request)
        if super().deliver():
            return True
        if not self._answers:
            return False
        self.now, frame = self._answers.popleft()
        if isinstance(frame, Draft):
            self.scheduler.take_draft(frame)
        else:
            self.scheduler.update_from_result(frame)
            self.scheduler.is_cache_full = False
        return True

    def _connect(self, runner):
        super()._connect(runner)
        self._drafter = Drafter(lambda: self.guesser, VOCABULARY)
        self._answers = deque()
        self._free_at = [0] * self._shape[1]

    def _check_rewinds(self):
        """Recurrent layers go back only over drafts, and no further than any step or snapshot has settled."""
        runner, settled = self.runner, {}
        runner._max_rewind = RECURRENT_DRAFTS
        allocate, can_snapshot = runner.allocate, runner.transfer.can_snapshot

        def checked(table, position, tokens, drafts=0, following=()):
            assert drafts <= RECURRENT_DRAFTS
            assert position >= settled.get(table, 0)
            paged = allocate(table, position, tokens)
            settled[table] = position + tokens - drafts
            return paged

        def seal(table, frame, seal=self._keeper.seal):
            is_passed = frame.tokens < settled.get(table, 0)
            runner.transfer.can_snapshot = lambda *lengths: not is_passed and can_snapshot(*lengths)
            seal(table, frame)
            settled[table] = max(settled.get(table, 0), frame.tokens * (not table.fault))

        runner.allocate, self._keeper.seal = checked, seal

    def _run_step(self, step):
        link_ms, shard_ms, draft_ms = self._costs
        self.steps.append(step)
        tokens = tuple(self._run(entry, step.data[rows, 0]) for entry, rows in step.rows())
        at, each = self.now, shard_ms * (0.95 + 0.05 * len(step.data))
        for shard, free_at in enumerate(self._free_at):
            at = self._free_at[shard] = max(at + link_ms, free_at) + each
        calls = self.guesser.calls
        result = self._drafter.add_drafts(step, StepResult(tokens, busy_seconds=each * len(self._free_at) / 1000))
        drafting = (self.guesser.calls - calls) * draft_ms
        drafts = tuple(replace(draft, token_seconds=draft_ms / 1000) for draft in result.drafts)
        self._answers.append(
            (at + drafting + link_ms, replace(result, drafts=drafts, drafting_seconds=drafting / 1000))
        )
        for draft in self._drafter.draft_ahead():
            sent_at = at + (self.guesser.calls - calls) * draft_ms
            self._answers.append((sent_at + link_ms, replace(draft, token_seconds=draft_ms / 1000)))
        self._free_at[-1] = at + (self.guesser.calls - calls) * draft_ms
        self.most_in_flight = max(self.most_in_flight, sum(not isinstance(each, Draft) for _, each in self._answers))
