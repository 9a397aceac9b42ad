import random
from collections import defaultdict, deque

import pytest

from shardwright.wire import NO_ROOM, NO_TOKEN, Release, Result, Sampling
from shardwright_gateway.scheduler import Scheduler, Sequence
from shardwright_worker.cache import Lease, Pages

CACHE = 512


def following(tokens):
    return hash(tuple(tokens)) % 1000


def expected(prompt, length):
    tokens = list(prompt)
    while len(tokens) < length:
        tokens.append(following(tokens))
    return tokens


@pytest.mark.parametrize("seed", range(20))
def test_every_answer_is_whole_through_a_full_cache_faults_and_hang_ups(seed):
    """The worker here has real pages, which raise if more are asked for than there are."""
    draw, scheduler, wanted, ended = random.Random(seed), Scheduler(), {}, []
    scheduler.max_concurrency, refused = 6, set()
    for _ in range(12):
        prompt = [draw.randrange(1000) for _ in range(draw.randint(1, 300))]
        sequence = Sequence(list(prompt), draw.randint(len(prompt) + 1, CACHE), Sampling(), frozenset(), ended.append)
        wanted[sequence] = expected(prompt, sequence.max_length)
        scheduler.waiting.append(sequence)
    for turn in range(20_000):
        if turn == 0 or draw.random() < 0.002:
            pages, leases, seen, link = Pages(CACHE), defaultdict(Lease), defaultdict(list), deque()
            scheduler.restart(CACHE, 3)
        if draw.random() < 0.001 and scheduler.sequences:
            scheduler.remove(gone := draw.choice(scheduler.sequences))
            del wanted[gone]
        link.extend(scheduler.frames())
        assert len(scheduler.running) <= 6
        if not link:
            break
        if isinstance(frame := link.popleft(), Release):
            pages.release(leases.pop(frame.request, Lease()))
            continue
        if frame.request in refused or draw.random() < 0.002:  # another gateway has the pages
            refused.add(frame.request)
            scheduler.take(Result(frame.request, NO_ROOM))
            scheduler.crowded = False
            continue
        assert frame.position == leases[frame.request].length
        pages.grow(leases[frame.request], len(frame.data))
        seen[frame.request] += frame.data.ravel().tolist()
        scheduler.take(Result(frame.request, following(seen[frame.request]) if frame.sampling else NO_TOKEN))
    assert {sequence: sequence.tokens for sequence in wanted} == wanted
    assert ended.count(None) == len(wanted)
    assert pages.lent == 0
