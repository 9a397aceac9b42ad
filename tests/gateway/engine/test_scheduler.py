"""The scheduler against a worker with real pages, whose model is a function of all that those pages hold."""

import random
from collections import defaultdict, deque

import numpy as np
import pytest

from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.protocol.frames import NO_ROOM, PAGE_TOKENS, Release, SharePrefix, Step, StepResult
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_gateway.engine.scheduler import Scheduler, Sequence
from shardwright_worker.kv_cache.allocator import BlockTable, PageAllocator

CACHE = 1024


def stubborn(tokens):
    """Mostly it repeats itself, so that guesses are often right, and then wrong."""
    return tokens[-5] if len(tokens) > 5 and hash(tuple(tokens)) % 10 else hash(tuple(tokens)) % 1000


def expected(prompt, length, following=stubborn):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(following(tokens))
    return tokens


class Rig:
    """Pages raise if more are asked for than there are, or if a shared one is written."""

    def __init__(self, shards=3, slots=None, rewinds=True, cache=CACHE, following=stubborn, row_cost=0.02):
        self.now, self.steps, self.ended, self.refusing = 0, [], [], lambda: False
        self._shape, self._rewinds, self._following = (cache, shards, slots), rewinds, following
        self._row_cost = row_cost
        self.scheduler = Scheduler(lambda: self.now * 1e-9)  # so fast that no step is ever cut short
        self.scheduler.max_concurrency, self.scheduler.prefix_reuse, self.scheduler.speculation = 8, True, True
        self.restart()

    def restart(self):
        cache, _, slots = self._shape
        self.pages, self.cells, self._leases = (
            PageAllocator(cache, slots),
            np.zeros(cache, int),
            defaultdict(BlockTable),
        )
        self.link = deque()
        self.scheduler.restart(*self._shape)

    def ask(self, prompt, more, scope=b""):
        limits = len(prompt) + more, SamplingParams(), frozenset()
        self.scheduler.waiting.append(Sequence(list(prompt), *limits, self.ended.append, scope, self._rewinds))
        return self.scheduler.waiting[-1]

    def turn(self):
        """Returns whether there was anything to do."""
        self.link.extend(self.scheduler.frames())
        if not self.link:
            return False
        match frame := self.link.popleft():
            case Release(request, True):
                self.pages.keep(self._leases[request])
            case Release(request):
                self.pages.release(self._leases.pop(request, BlockTable()))
            case SharePrefix(request, source, _) if self._leases[source].fault:
                self._leases[request].fault = NO_ROOM
            case SharePrefix(request, source, count):
                self.pages.share(self._leases[request], self._leases[source], count)
            case Step():
                assert len(frame.data) <= CPU_STEP_TOKENS
                self.steps.append(frame)
                self.now += 1 + self._row_cost * len(frame.data)
                self.scheduler.take(StepResult(tuple(self._run(p, frame.data[rows, 0]) for p, rows in frame.rows())))
                self.scheduler.crowded = False
        return True

    def finish(self):
        while self.turn():
            pass

    def rows(self):
        return sum(len(step.data) for step in self.steps)

    def _run(self, part, ids):
        lease = self._leases[part.request]
        if lease.fault or self.refusing():  # another gateway has the pages
            lease.fault = NO_ROOM
            return (NO_ROOM,)
        assert not self._shape[2] or lease.reach - part.position <= CPU_STEP_TOKENS * self._rewinds
        self.pages.seat(lease, part.position, part.tokens)
        cells = self.pages.cells(lease)[: lease.length]
        self.cells[cells[part.position :]] = ids
        seen = self.cells[cells].tolist()
        return tuple(self._following(seen[: len(seen) - back]) for back in reversed(range(part.wanted)))


def words(count, seed=0):
    return random.Random(seed).choices(range(1000), k=count)


@pytest.mark.parametrize("seed", range(30))
def test_every_answer_is_whole_through_a_full_cache_faults_and_hang_ups(seed):
    draw, wanted = random.Random(seed), {}
    rig = Rig(draw.randint(1, 3), *[(None, True), (4, True), (4, False)][seed % 3])
    rig.refusing, scheduler, texts = lambda: draw.random() < 0.002, rig.scheduler, [words(500, seed)]
    while rig.turn() or len(texts) < 20:
        if len(texts) < 20 and draw.random() < 0.05:
            prompt = draw.choice(texts)[: draw.choice([800, draw.randrange(800)])] + words(draw.randint(1, 100), seed)
            sequence = rig.ask(prompt, draw.randint(1, 120), draw.choice([b"", b"", b"other"]))
            texts.append(expected(prompt, sequence.max_length))
            wanted[sequence] = texts[-1]
        if draw.random() < 0.002:
            rig.restart()
        if draw.random() < 0.002 and scheduler.sequences:
            scheduler.remove(gone := draw.choice(scheduler.sequences))
            del wanted[gone]
        assert len(scheduler.running) <= 8
    rig.finish()
    assert {sequence: sequence.tokens for sequence in wanted} == wanted
    assert rig.ended.count(None) == len(wanted)
    scheduler.prefix_reuse = False
    rig.finish()
    assert rig.pages.lent == scheduler.pool.held == 0


def test_streams_are_spread_over_a_step_for_each_shard():
    rig = Rig(shards=2)
    for seed in range(8):
        rig.ask(words(4, seed), 50)
    for _ in range(20):
        rig.turn()
    rig.link.extend(rig.scheduler.frames())
    assert [len(step.entries) for step in rig.link] == [4, 4]


def test_a_long_prompt_goes_in_small_chunks_between_a_stream_s_tokens():
    rig = Rig(shards=2, cache=4096)
    rig.scheduler.speculation = False
    stream = rig.ask(words(4), 500)
    rig.turn()
    long = rig.ask(words(2000, 1), 1)
    while len(long.tokens) == 2000:
        rig.turn()
    assert len(stream.tokens) - 4 >= len(rig.steps) // 2 >= 15
    assert max(len(step.data) for step in rig.steps) <= 65


def test_a_long_request_is_not_starved_by_short_ones_that_keep_coming():
    rig = Rig()
    for seed in range(8):
        rig.ask(words(100, seed), 10)
    long = rig.ask(words(900, 9), 100)
    for seed in range(10, 400):
        rig.ask(words(100, seed), 10)
        rig.turn()
    assert len(long.tokens) == 1000


@pytest.mark.parametrize("slots", [None, 4])
def test_a_next_turn_is_not_computed_again_but_for_another_key_it_is(slots):
    rig = Rig(slots=slots)
    first = rig.ask(words(300), 30, b"one")
    rig.finish()
    for scope, least, most in ((b"two", 0, 0), (b"one", 330 - PAGE_TOKENS, 329)):
        rig.steps.clear()
        second = rig.ask(first.tokens + words(20, 1), 1, scope)
        rig.finish()
        assert least <= second.reused == 350 - rig.rows() <= most


def test_a_system_prompt_that_arrives_eight_times_at_once_is_computed_once():
    rig = Rig()
    asked = [rig.ask(words(320) + words(10, seed), 1) for seed in range(1, 9)]
    rig.finish()
    assert rig.rows() == 320 + 8 * 10
    assert all(sequence.tokens == expected(sequence.tokens[:330], 331) for sequence in asked)


def test_guesses_save_trips_where_the_text_repeats():
    rig = Rig(following=lambda tokens: tokens[-50])
    sequence = rig.ask(words(50), 400)
    rig.finish()
    assert sequence.tokens == words(50) * 9
    assert len(rig.steps) < 400 / 6


@pytest.mark.parametrize(
    "hopeless",
    [
        {"following": lambda tokens: hash(tuple(tokens)) % 9, "row_cost": 0.2},
        {"following": lambda tokens: tokens[-50], "row_cost": 1e6},
    ],
    ids=["guesses are wrong", "rows cost as much as trips"],
)
def test_guessing_stops_where_it_does_not_pay(hopeless):
    rig = Rig(**hopeless)
    rig.ask(words(50), 450)
    rig.finish()
    assert sum(len(step.data) > 1 for step in rig.steps[-150:]) < 15


@pytest.mark.parametrize("slots", [None, 2])
def test_what_an_idle_gateway_keeps_gives_way_to_another(slots):
    idle, busy = Rig(slots=slots), Rig(slots=slots)
    busy.pages, busy.cells = idle.pages, idle.cells
    for rig, seed in ((idle, 0), (idle, 1), (busy, 2), (busy, 3), (idle, 0), (idle, 1)):
        sequence = rig.ask(words(500, seed), 10)
        rig.finish()
        assert sequence.tokens == expected(words(500, seed), 510)
