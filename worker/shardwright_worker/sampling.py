"""Choosing the next token."""

import numpy as np
from numpy.typing import NDArray

from shardwright.wire import NOT_FINITE, Sampling

GREEDY_BELOW = 1e-5
_HEAT = 256  # ids that race each other, after their heats have raced
_TRIES = 4
Odds = NDArray[np.float32]


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    """The draw depends only on the seed and the position, so a replayed or guessed token comes out as it would have."""
    best = int(logits.argmax())  # a NaN wins
    if not np.isfinite(logits[best]):
        return NOT_FINITE
    if sampling.temperature < GREEDY_BELOW:
        return best
    odds = logits - logits[best]
    odds /= np.float32(sampling.temperature)
    np.exp(odds, out=odds)
    if sampling.min_p:
        odds[odds < sampling.min_p] = 0
    if 0 < sampling.top_k < len(odds):
        ids = np.flatnonzero(odds)  # partitioning is slow where many are equal
        if len(ids) > sampling.top_k:
            odds[odds < np.partition(odds[ids], -sampling.top_k)[-sampling.top_k]] = 0
    random = np.random.default_rng([sampling.seed, position])
    if sampling.top_p == 1:
        return _draw(odds, random)
    # Drawing again until a token is within top_p is fair too, and spares sorting.
    wanted = sampling.top_p * float(odds.sum())
    for _ in range(_TRIES):
        token = _draw(odds, random)
        if (odds * (odds > odds[token])).sum() + odds[token] * np.count_nonzero(odds[:token] == odds[token]) < wanted:
            return token
    return _draw(_nucleus(odds, sampling.top_p), random)


def _draw(odds: Odds, random: np.random.Generator) -> int:
    heat = _race(np.add.reduceat(odds, np.arange(0, len(odds), _HEAT)), random) * _HEAT
    return heat + _race(odds[heat : heat + _HEAT], random)


def _race(odds: Odds, random: np.random.Generator) -> int:
    """The best odds over exponential noise is a fair draw, and unlike a running sum it shrugs off rounding."""
    return int((odds / np.maximum(random.standard_exponential(len(odds)), 1e-30)).argmax())


def _nucleus(odds: Odds, top_p: float) -> Odds:
    total = float(odds.sum(dtype=np.float64))
    # Tokens below this add up to less than what top_p cuts off, so they need not be sorted.
    ids = np.flatnonzero(odds >= min((1 - top_p) * total / len(odds), 1))
    ids = ids[np.argsort(-odds[ids], kind="stable")]
    ids = ids[: np.searchsorted(odds[ids].cumsum(dtype=np.float64), top_p * total) + 1]
    kept = np.zeros_like(odds)
    kept[ids] = odds[ids]
    return kept
