from collections import Counter

import numpy as np
import pytest

from shardwright.protocol.frames import NOT_FINITE
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_worker.sampling.sampler import Logits, sample

PROBABILITIES = np.array([0.05, 0.5, 0.15, 0.3])
LOGITS = Logits(np.log(PROBABILITIES).astype(np.float32))
MANY = np.random.default_rng(0).normal(0, 3, 5000).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [
        (1, 1, PROBABILITIES),
        (0.5, 1, PROBABILITIES**2),
        (1, 0.7, [0, 0.5, 0, 0.3]),
        (1, 0, [0, 1, 0, 0]),
        (0, 1, [0, 1, 0, 0]),
    ],
)
def test_tokens_come_as_often_as_they_should(temperature, top_p, expected):
    counts = Counter(sample(LOGITS, SamplingParams(temperature, top_p, 1), position) for position in range(4000))
    assert [counts[token] / 4000 for token in range(4)] == pytest.approx(np.divide(expected, sum(expected)), abs=0.025)


@pytest.mark.parametrize(
    ("narrowing", "expected"),
    [
        ({"top_k": 2}, {1, 3}),
        ({"min_p": 0.2}, {1, 2, 3}),
        ({"top_k": 2, "top_p": 0.6}, {1}),
        ({"top_k": 9}, {0, 1, 2, 3}),
    ],
)
def test_top_k_and_min_p_come_before_top_p(narrowing, expected):
    assert {sample(LOGITS, SamplingParams(1, **narrowing), position) for position in range(300)} == expected


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(20, 0.9, 0), (64, 1, 0), (2000, 0.95, 0), (40, 0.8, 0.1), (0, 0.9, 0), (0, 1, 0)]
)
def test_the_distribution_over_thousands_of_tokens(top_k, top_p, min_p):
    order, samples = np.argsort(-MANY), 4000
    expected = np.exp(MANY[order].astype(np.float64) / 0.9)[: top_k or None]
    expected = expected[expected >= min_p * expected[0]]
    expected = expected[expected.cumsum() - expected < top_p * expected.sum()]
    expected *= samples / expected.sum()
    tokens = [
        sample(Logits(MANY), SamplingParams(0.9, top_p, 7, top_k, min_p), position) for position in range(samples)
    ]
    counts = np.bincount(tokens, minlength=len(MANY))[order]
    assert not counts[len(expected) :].any()
    # Pearson's test, with rare tokens pooled. The bound is four standard deviations above its mean.
    bins = np.unique(expected.cumsum() // 50, return_inverse=True)[1]
    seen, due = np.bincount(bins, counts[: len(expected)]), np.bincount(bins, expected)
    assert ((seen - due) ** 2 / due).sum() < len(due) + 4 * (2 * len(due)) ** 0.5


@pytest.mark.parametrize("sampling", [SamplingParams(), SamplingParams(1, 0.95, 5, 20), SamplingParams(3, 1, 5, 64)])
def test_the_top_k_from_a_device_give_the_token_that_all_logits_do(sampling):
    """So an answer goes on the same when its last shard moves between a GPU and a CPU."""
    ids = np.random.default_rng(0).permutation(np.argsort(-MANY)[:64]).astype(np.int32)
    for position in range(200):
        assert sample(Logits(MANY[ids], ids), sampling, position) == sample(Logits(MANY), sampling, position)


def test_rounding_that_swaps_two_tokens_in_the_order_changes_few_samples():
    a, b = (Logits(np.array([1, 1 + error, 0, -9], np.float32)) for error in (1e-4, -1e-4))
    assert all(
        sample(a, SamplingParams(1, top_k=3), at) == sample(b, SamplingParams(1, top_k=3), at) for at in range(200)
    )


def test_top_k_samples_nothing_that_a_grammar_forbids():
    logits = np.full(5000, -np.inf, np.float32)
    logits[[7, 4999]] = 0
    assert {sample(Logits(logits), SamplingParams(1, top_k=20), position) for position in range(50)} == {7, 4999}


def test_the_sample_depends_on_seed_and_position_alone():
    def samples(seed):
        return [sample(LOGITS, SamplingParams(1, 1, seed), position) for position in range(40)]

    assert samples(1) == samples(1) != samples(2)


def test_a_broken_output_is_reported():
    assert sample(Logits(np.array([1, np.nan], np.float32)), SamplingParams(), 0) == NOT_FINITE
