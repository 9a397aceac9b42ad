"""Speculative decoding with a drafter: that it changes no token, and when it saves time on a simulated pipeline."""

import random

import pytest

from shardwright.protocol.frames import PAGE_TOKENS
from shardwright_gateway.engine.speculation import policy
from shardwright_gateway.engine.speculation.speculator import DrafterKind
from tests.gateway.engine.drafting_rig import DraftingRig, novel
from tests.gateway.engine.rig import KINDS, expected, stubborn, words


def answered(tokens=600, speculation=True, **options):
    rig = DraftingRig(2, **options)
    rig.scheduler.speculation = speculation
    sequence = rig.ask(words(50), tokens)
    rig.finish()
    assert sequence.tokens == expected(words(50), 50 + tokens, rig._following)
    return rig


def speedup(**options):
    return answered(speculation=False, **options).now / answered(**options).now


@pytest.mark.parametrize("seed", range(12))
def test_every_answer_is_whole_with_drafts_in_flight_through_faults_and_hang_ups(seed):
    rng = random.Random(seed)
    following, kind = [novel, stubborn][seed % 2], [DrafterKind.DRAFT_MODEL, DrafterKind.MTP][seed % 4 // 2]
    slots, can_rewind = list(KINDS.values())[seed % 3]
    rig = DraftingRig(3, slots, can_rewind, checkpoints=2, following=following, kind=kind, accuracy=0.9, link_ms=50)
    rig.refusing = lambda: rng.random() < 0.003
    scheduler, wanted, texts = rig.scheduler, {}, [words(300, seed)]
    while rig.deliver() or len(texts) < 10:
        if len(texts) < 10 and rng.random() < (0.01 if scheduler.load else 1):
            prompt = rng.choice(texts)[: rng.choice([700, rng.randrange(700)])] + words(rng.randint(1, 50), seed)
            sequence = rig.ask(prompt, rng.randint(1, 200))
            texts.append(expected(prompt, sequence.max_length, following))
            wanted[sequence] = texts[-1]
        if rng.random() < 0.002:
            rig.restart()
        if rng.random() < 0.002 and scheduler.sequences:
            scheduler.remove(gone := rng.choice(scheduler.sequences))
            del wanted[gone]
    continuations = sum(entry.drafts >= entry.tokens for step in rig.steps for entry in step.entries)
    assert continuations > 5
    assert {sequence: sequence.tokens for sequence in wanted} == wanted
    scheduler.prefix_reuse = False
    rig.finish()
    assert rig.pages.used_pages == scheduler.block_manager.used_pages == 0


def test_a_drafter_speeds_up_a_text_that_has_nothing_to_copy():
    assert speedup(accuracy=0.75) > 2
    assert speedup(kind=DrafterKind.NONE) == pytest.approx(1, abs=0.02)


def test_a_better_drafter_is_followed_further():
    poor, good = (answered(accuracy=accuracy) for accuracy in (0.5, 0.95))
    assert poor.rows() / len(poor.steps) < 5 < 8 < good.rows() / len(good.steps)


@pytest.mark.parametrize("hopeless", [{"accuracy": 0.02}, {"draft_ms": 25}], ids=["it is wrong", "it is slow"])
def test_a_drafter_that_does_not_pay_is_turned_off(hopeless):
    assert speedup(tokens=900, **hopeless) > 0.9
    assert answered(tokens=900, **hopeless).guesser.calls < 900 / 3


def test_steps_that_wait_behind_the_draft_model_s_prefill_do_not_make_a_slow_drafter_seem_to_pay():
    rig = DraftingRig(2, draft_ms=25)
    rig.guesser.chunks_to_prefill = 5
    rig.ask(words(50), 400)
    rig.finish()
    assert rig.guesser.calls - 5 * 20 < 400 / 3


def test_a_drafter_that_was_turned_off_comes_back_when_the_text_suits_it():
    rig = answered(accuracy=0.02, tokens=300)
    rig.guesser.accuracy = 0.9
    rig.steps.clear()
    rig.ask(words(50, 1), 900)
    rig.finish()
    assert len(rig.steps) < 900 / 2


@pytest.mark.parametrize(
    ("text", "least"),
    [({"accuracy": 0.97}, 1.2), ({"following": lambda tokens: tokens[-50]}, 2), ({"accuracy": 0.6}, 0.98)],
    ids=["a good drafter", "copying", "a poor drafter"],
)
def test_on_slow_links_several_steps_of_drafts_are_in_flight_where_that_pays(monkeypatch, text, least):
    overlapped = answered(link_ms=40, shard_ms=5, tokens=900, **text)
    monkeypatch.setattr(policy, "MAX_STEPS_IN_FLIGHT", 1)
    assert answered(link_ms=40, shard_ms=5, tokens=900, **text).now / overlapped.now > least


def test_on_fast_links_a_step_waits_for_the_one_before():
    assert answered(accuracy=0.97).most_in_flight == 1


def test_a_recurrent_model_s_next_turn_goes_on_from_an_answer_that_ended_among_drafts():
    rig = DraftingRig(2, 4, False)
    first = rig.ask(words(100), 300)
    rig.run_until(lambda: len(first.tokens) >= 300)
    rig.run_until(lambda: rig.scheduler.running[first].speculation.pending)
    rig.scheduler.remove(first)
    second = rig.ask(first.tokens + words(10, 1), 5)
    rig.finish()
    assert second.cached_tokens >= len(first.tokens) - 1
    assert second.tokens == expected(second.tokens[:-5], len(second.tokens), novel)


def test_a_recurrent_model_has_a_snapshot_of_each_page_that_drafts_have_filled():
    rig = DraftingRig(2, 4, False, accuracy=0.95)
    sequence = rig.ask(words(50), 900)
    for length in (200, 400, 600):
        rig.run_until(lambda length=length: len(sequence.tokens) >= length and not rig.link)
        rig.restart()
    rig.finish()
    assert sequence.tokens == expected(words(50), 950, novel)
    assert [each.recomputed_tokens < PAGE_TOKENS + 16 for each in rig.resumptions] == [True] * 3
