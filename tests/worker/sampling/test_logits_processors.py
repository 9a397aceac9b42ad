"""Penalties, biases, masks and logprobs, from the gateway's scheduler to the last worker's choice."""

import random
from collections import defaultdict
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwright.protocol.frames import BatchEntry, LinkError, Step, StepResult
from shardwright.protocol.sampling_params import LogitsParams, Penalties, SamplingParams
from shardwright_gateway.engine.scheduler import Scheduler
from shardwright_gateway.engine.sequence import Sequence
from shardwright_gateway.structured_output.guide import Guide
from shardwright_worker.sampling.logits_processors import LogitsProcessor
from tests.support.engine import through_link

LOGITS = np.array([2, 1.5, -1, -1.2], np.float32)


def choose(prompt, answer, **settings):
    processor, length = LogitsProcessor(4), len(prompt) + len(answer)
    processor.update(
        BatchEntry(1, 0, length, 1, logits_params=LogitsParams(len(prompt), 0, (*prompt, *answer), **settings).pack())
    )
    return processor.choose(LOGITS, SamplingParams(), length)


@pytest.mark.parametrize(
    ("prompt", "answer", "settings", "expected"),
    [
        ([0], [], {"penalties": Penalties(presence=2, frequency=2)}, 0),  # these count only the answer
        ([3], [0], {"penalties": Penalties(presence=0.6)}, 1),
        ([3], [0, 0], {"penalties": Penalties(presence=0.3)}, 0),
        ([3], [0, 0], {"penalties": Penalties(frequency=0.3)}, 1),
        ([0], [], {"penalties": Penalties(repetition=1.5)}, 1),
        ([0, 0, 0], [], {"penalties": Penalties(repetition=1.3)}, 0),
        ([2], [], {"penalties": Penalties(repetition=1.3), "allowed": bytes([0b1100])}, 3),
        ([0], [], {"bias": ((3, 4),)}, 3),
        ([0], [], {"bias": ((0, 100), (2, -100)), "allowed": bytes([0b0100])}, 2),
    ],
)
def test_what_is_chosen(prompt, answer, settings, expected):
    assert choose(prompt, answer, **settings)[0] == expected


def test_a_logprob_is_the_model_s_own():
    _, (logprob, others) = choose([0], [], bias=((3, 50),), top_logprobs=2)
    expected = LOGITS - np.log(np.exp(LOGITS).sum())
    assert [logprob, *np.ravel(others)] == pytest.approx([expected[3], 0, expected[0], 1, expected[1]])


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 60), st.binary(max_size=4), st.integers(0, 99))
def test_damaged_logits_params_are_a_link_error_and_nothing_worse(at, noise, length):
    data = LogitsParams(1, 0, (1, 2), Penalties(1, 1, 2), ((1, 1),), 2, b"\x07").pack()
    processor = LogitsProcessor(4)
    token = None
    with suppress(LinkError), np.errstate(all="ignore"):
        processor.update(BatchEntry(1, 0, 2, 1, logits_params=(data[:at] + noise + data[at + len(noise) :])[:length]))
        token, _ = processor.choose(LOGITS, SamplingParams(), 2)
    assert token is None or token < 4


def generate(draw, faults):
    """The model's logits depend on the position alone, so all else comes from what the worker was told."""
    scheduler, logits_params = Scheduler(), LogitsParams(300, penalties=Penalties(0.1, 0.01, 1.1), top_logprobs=1)
    scheduler.max_concurrency, scheduler.prefix_reuse, scheduler.speculation = 4, faults, faults
    asked = [
        Sequence([0, 1, 2] * 100, 400, SamplingParams(), frozenset(), guide=Guide(logits_params, at))
        for at in (1, 300, 1)
    ]
    scheduler.waiting.extend(asked)
    while scheduler.sequences:
        scheduler.restart(768, 3)
        processors, link = defaultdict(lambda: LogitsProcessor(8)), []
        while (link := link + scheduler.schedule()) and not (faults and draw.random() < 0.03):
            if isinstance(step := through_link(link.pop(0)), Step):
                scheduler.update_from_result(through_link(run(step, processors)))
    return [(sequence.tokens, sequence.guide.logprobs) for sequence in asked], scheduler.draft_counts.proposed.total()


def run(step, processors):
    tokens, scores = [], {}
    for index, entry in enumerate(step.entries):
        processor, end = processors[entry.request], entry.position + entry.tokens
        if entry.wanted:
            processor.update(entry)
        positions = range(end - entry.wanted + 1, end + 1)
        chosen = [
            processor.choose(np.roll(np.arange(8, dtype=np.float32), at % 5), SamplingParams(), at) for at in positions
        ]
        tokens.append(tuple(token for token, _ in chosen))
        scores[index] = [score for _, score in chosen]
    return StepResult(tuple(tokens), scores)


@pytest.mark.parametrize("seed", range(5))
def test_faults_draft_tokens_reuse_and_a_full_cache_change_no_token_and_no_logprob(seed):
    (expected, _), (found, proposed_draft_tokens) = generate(None, False), generate(random.Random(seed), True)
    assert [len(scores) for _, scores in expected] == [399, 100, 399]
    assert found == expected
    assert proposed_draft_tokens
