from collections import Counter

import numpy as np
import pytest

from shardwright.wire import NOT_FINITE, Sampling
from shardwright_worker.sampling import sample

ODDS = np.array([0.05, 0.5, 0.15, 0.3])
LOGITS = np.log(ODDS).astype(np.float32)


@pytest.mark.parametrize(
    ("temperature", "top_p", "expected"),
    [(1, 1, ODDS), (0.5, 1, ODDS**2), (1, 0.7, [0, 0.5, 0, 0.3]), (1, 0, [0, 1, 0, 0]), (0, 1, [0, 1, 0, 0])],
)
def test_tokens_come_as_often_as_they_should(temperature, top_p, expected):
    counts = Counter(sample(LOGITS, Sampling(temperature, top_p, 1), position) for position in range(4000))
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
    assert {sample(LOGITS, Sampling(1, **narrowing), position) for position in range(300)} == expected


def test_the_draw_depends_on_seed_and_position_alone():
    def draws(seed):
        return [sample(LOGITS, Sampling(1, 1, seed), position) for position in range(40)]

    assert draws(1) == draws(1) != draws(2)


def test_a_broken_output_is_reported():
    assert sample(np.array([1, np.nan], np.float32), Sampling(), 0) == NOT_FINITE
