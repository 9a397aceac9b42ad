"""A scheduler with a worker that has real pages and slots, whose model is a function of all that those hold."""

import random
import threading
from collections import deque
from types import SimpleNamespace

import numpy as np

from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.protocol.frames import MUST_WAIT, NO_ROOM, Reserve, Step, StepResult
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_gateway.engine.scheduler import Scheduler
from shardwright_gateway.engine.sequence import Sequence
from shardwright_worker.kv_cache.allocator import PageAllocator
from shardwright_worker.runner.batch import BatchRunner

CACHE = 1024
KINDS = {"paged": (None, True), "sliding window": (4, True), "recurrent": (4, False)}


def stubborn(tokens):
    """Picks the next token. It mostly repeats itself, so that draft tokens are often right, and then wrong."""
    return tokens[-5] if len(tokens) > 5 and hash(tuple(tokens)) % 10 else hash(tuple(tokens)) % 1000


def expected(prompt, length, following=stubborn):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(following(tokens))
    return tokens


class TokenRunner:
    """A model runner without tensors. Its cells hold token ids, and each slot holds every token that it has seen."""

    is_first, is_last, mtp = True, False, None
    model = SimpleNamespace(vocab_size=0, pooling=None)

    def __init__(self, cache, slots, checkpoints, can_rewind):
        self.pages = PageAllocator(cache, slots, checkpoints)
        self.step_lock = threading.RLock()
        self.copies = 0
        self._max_rewind = (CPU_STEP_TOKENS if can_rewind else 0) if slots else cache
        self._cells = np.zeros(cache, int)
        self._slots = {}

    def allocate(self, table, position, tokens, drafts=0, following=()):
        assert table.max_length - position <= self._max_rewind
        return self.pages.allocate(table, position, tokens)

    def settle(self, slot, tokens):
        return True

    def copy_slot(self, order, communicator):
        self._slots[order.target] = self._slots[order.source][: order.tokens]
        self.copies += 1

    def write(self, entry, ids):
        """Returns all of the request's tokens, on which its pages and its slot must agree."""
        table = entry.table
        cells = self.pages.cells(table)[: table.length]
        self._cells[cells[entry.position :]] = ids
        seen = self._cells[cells].tolist()
        if self.pages.slots:
            before = self._slots[table.slot] if entry.position else []
            assert before[: entry.position] == seen[: entry.position]
            assert len(before) - entry.position <= self._max_rewind
            self._slots[table.slot] = seen
        return seen


class Rig:
    """A scheduler and one worker, whose pages raise if too many are asked for or if a shared one is written."""

    def __init__(
        self, shards=3, slots=None, can_rewind=True, cache=CACHE, following=stubborn, row_cost=0.02, checkpoints=0
    ):
        self.now = 0
        self.steps = []
        self.notices = []
        self.ended = []
        self.refusing = lambda: False
        self.shares_cache = False
        self.computed = 0  # tokens
        self._shape = cache, shards, slots, CPU_STEP_TOKENS, checkpoints
        self._can_rewind = can_rewind
        self._following = following
        self._row_cost = row_cost
        self.scheduler = Scheduler(lambda: self.now * 1e-9)  # so fast that no step is ever cut short
        self.scheduler.max_concurrency = 8
        self.scheduler.prefix_reuse = True
        self.scheduler.speculation = True
        self.restart()

    @property
    def pages(self):
        return self.runner.pages

    def restart(self, has_older_workers=False):
        cache, _, slots, _, checkpoints = self._shape
        self._connect(TokenRunner(cache, slots, checkpoints, self._can_rewind))
        self.scheduler.restart(*self._shape, has_older_workers)

    def ask(self, prompt, more, scope=b"", ends=()):
        limits = len(prompt) + more, SamplingParams(), frozenset()
        sequence = Sequence(list(prompt), *limits, self.ended.append, scope, self._can_rewind, tuple(ends))
        self.scheduler.waiting.append(sequence)
        return sequence

    def deliver(self):
        """Gives the worker its next frame, and returns whether there was one."""
        self.link.extend(self.scheduler.schedule())
        if not self.link:
            return False
        frame = self.link.popleft()
        if isinstance(frame, Step):
            assert len(frame.data) <= CPU_STEP_TOKENS
            self.steps.append(frame)
            self.now += 1 + self._row_cost * len(frame.data)
            self.scheduler.update_from_result(
                StepResult(tuple(self._run(entry, frame.data[rows, 0]) for entry, rows in frame.rows()))
            )
            if self.scheduler.is_cache_full:  # a replica schedules after each result, and clears this only later
                self.link.extend(self.scheduler.schedule())
            self.scheduler.is_cache_full = False
        else:
            self.notices.append(frame)
            self._requests.apply(frame)
            if isinstance(frame, Reserve):
                assert self.shares_cache or self._requests._tables[frame.request].fault != MUST_WAIT
        return True

    def finish(self):
        while self.deliver():
            pass

    def rows(self):
        return sum(len(step.data) for step in self.steps)

    def another(self):
        """Returns a second gateway's rig, on the same worker."""
        cache, shards, slots, _, checkpoints = self._shape
        other = Rig(shards, slots, self._can_rewind, cache, checkpoints=checkpoints)
        other._connect(self.runner)
        self.shares_cache = other.shares_cache = True
        return other

    def _connect(self, runner):
        self.runner = runner
        self._requests = BatchRunner(runner)
        self._has_refused = False
        self.link = deque()

    def _run(self, entry, ids):
        table = self._requests._tables[entry.request]
        if self.refusing():  # another gateway has the pages
            table.fault = table.fault or NO_ROOM
            self._has_refused = True
        had_fault = table.fault
        paged = self._requests._allocate(entry)
        if paged is None:
            assert self.shares_cache or (had_fault and self._has_refused)
            return (table.fault,)
        self.computed += entry.tokens
        seen = self.runner.write(paged, ids)
        return tuple(self._following(seen[: len(seen) - back]) for back in reversed(range(entry.wanted)))


def words(count, seed=0):
    return random.Random(seed).choices(range(1000), k=count)
