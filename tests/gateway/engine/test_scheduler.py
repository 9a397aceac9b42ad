"""The scheduler against a worker with real pages, whose model is a function of all that those pages hold."""

import random

import pytest

from shardwright.protocol.frames import PAGE_TOKENS, Step
from tests.gateway.engine.rig import KINDS, Rig, expected, words


@pytest.mark.parametrize("seed", range(30))
def test_every_answer_is_whole_through_a_full_cache_faults_and_hang_ups(seed):
    rng = random.Random(seed)
    wanted = {}
    rig = Rig(rng.randint(1, 3), *list(KINDS.values())[seed % 3], checkpoints=rng.choice([0, 2, 8]))
    rig.refusing = lambda: rng.random() < 0.002
    scheduler = rig.scheduler
    texts = [words(500, seed)]
    while rig.deliver() or len(texts) < 20:
        if len(texts) < 20 and rng.random() < 0.05:
            prompt = rng.choice(texts)[: rng.choice([800, rng.randrange(800)])] + words(rng.randint(1, 100), seed)
            ends = sorted(rng.choices(range(len(prompt)), k=rng.randrange(4)))
            sequence = rig.ask(prompt, rng.randint(1, 120), rng.choice([b"", b"", b"other"]), ends)
            texts.append(expected(prompt, sequence.max_length))
            wanted[sequence] = texts[-1]
        if rng.random() < 0.002:
            rig.restart()
        if rng.random() < 0.002 and scheduler.sequences:
            gone = rng.choice(scheduler.sequences)
            scheduler.remove(gone)
            del wanted[gone]
        assert len(scheduler.running) <= 8
    rig.finish()
    assert {sequence: sequence.tokens for sequence in wanted} == wanted
    assert rig.ended.count(None) == len(wanted)
    scheduler.prefix_reuse = False
    rig.finish()
    assert rig.pages.used_pages == scheduler.block_manager.used_pages == 0


def test_decode_is_spread_over_a_step_for_each_shard():
    rig = Rig(shards=2)
    for seed in range(8):
        rig.ask(words(4, seed), 50)
    for _ in range(20):
        rig.deliver()
    rig.link.extend(rig.scheduler.schedule())
    assert [len(step.entries) for step in rig.link] == [4, 4]
    assert not any(step.alone or step.trails for step in rig.link)


def test_the_chunks_at_the_ends_of_a_prompt_may_take_the_cores_of_idle_shards():
    rig = Rig(shards=2)
    rig.ask(words(200), 1)  # so that steps have been timed
    rig.finish()
    rig.ask(words(300, seed=1), 1)
    steps = [frame for frame in rig.scheduler.schedule() if isinstance(frame, Step)]
    assert [(step.leads, step.trails) for step in steps] == [(True, False), (False, False), (False, True)]
    assert not any(step.alone for step in steps)


def test_a_long_prefill_goes_in_small_chunks_between_decode_steps():
    rig = Rig(shards=2, cache=4096)
    rig.scheduler.speculation = False
    decoding = rig.ask(words(4), 500)
    rig.deliver()
    long = rig.ask(words(2000, 1), 1)
    while len(long.tokens) == 2000:
        rig.deliver()
    assert len(decoding.tokens) - 4 >= len(rig.steps) // 2 >= 15
    assert max(len(step.data) for step in rig.steps) <= 65


def test_a_long_request_is_not_starved_by_short_ones_that_keep_coming():
    rig = Rig()
    for seed in range(8):
        rig.ask(words(100, seed), 10)
    long = rig.ask(words(900, 9), 100)
    for seed in range(10, 400):
        rig.ask(words(100, seed), 10)
        rig.deliver()
    assert len(long.tokens) == 1000


@pytest.mark.parametrize("slots", [None, 4])
def test_the_start_of_a_continued_chat_is_not_computed_again_but_for_another_key_it_is(slots):
    rig = Rig(slots=slots)
    first = rig.ask(words(300), 30, b"one")
    rig.finish()
    for scope, least, most in ((b"two", 0, 0), (b"one", 330 - PAGE_TOKENS, 329)):
        rig.steps.clear()
        second = rig.ask(first.tokens + words(20, 1), 1, scope)
        rig.finish()
        assert least <= second.cached_tokens == 350 - rig.rows() <= most


def test_a_system_prompt_that_arrives_eight_times_at_once_is_computed_once():
    rig = Rig()
    asked = [rig.ask(words(320) + words(10, seed), 1) for seed in range(1, 9)]
    rig.finish()
    assert rig.rows() == 320 + 8 * 10
    assert all(sequence.tokens == expected(sequence.tokens[:330], 331) for sequence in asked)


def test_draft_tokens_save_steps_where_the_text_repeats():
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
    ids=["draft tokens are wrong", "rows cost as much as steps"],
)
def test_speculative_decoding_stops_where_it_does_not_pay(hopeless):
    rig = Rig(**hopeless)
    rig.ask(words(50), 450)
    rig.finish()
    assert sum(len(step.data) > 1 for step in rig.steps[-150:]) < 15


@pytest.mark.parametrize("slots", [None, 2])
def test_an_idle_gateway_s_prefix_cache_is_evicted_for_another(slots):
    idle = Rig(slots=slots)
    busy = idle.another()
    for rig, seed in ((idle, 0), (idle, 1), (busy, 2), (busy, 3), (idle, 0), (idle, 1)):
        sequence = rig.ask(words(500, seed), 10)
        rig.finish()
        assert sequence.tokens == expected(words(500, seed), 510)
