"""The index of n-grams against a search of the whole text."""

import random

import pytest

from shardwright_gateway.engine.speculation.ngram_index import NGRAM_LENGTHS, NgramIndex


def searched(text):
    for length in reversed(NGRAM_LENGTHS):
        if (at := text.rfind(text[-length:], 0, -1)) >= 0:
            return length, at + length
    return 0, 0


@pytest.mark.parametrize("vocabulary", [3, 40, 262_144])
def test_it_finds_nearly_every_longest_match_and_no_false_one(vocabulary):
    rng = random.Random(0)
    index = NgramIndex()
    tokens, text = [], ""  # the same, with a character for each token
    exact = []
    while len(tokens) < 9000:
        count = rng.choices([1, 5, 200], [200, 20, 1])[0]
        start = rng.randrange(len(tokens) + 1)
        new = (rng.random() < 0.5 and tokens[start : start + count]) or rng.choices(range(vocabulary), k=count)
        tokens, text = tokens + new, text + "".join(map(chr, new))
        length, end = index.longest_match(tokens)
        assert end < len(tokens)
        assert tokens[end - length : end] == tokens[len(tokens) - length :]
        exact.append((length, end) == searched(text))
    assert sum(exact) > 0.93 * len(exact)
