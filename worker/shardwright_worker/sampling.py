"""Choosing the next token."""

import numpy as np
from numpy.typing import NDArray

from shardwright.wire import NOT_FINITE, Sampling

_GREEDY_BELOW = 1e-5


def sample(logits: NDArray[np.float32], sampling: Sampling, position: int) -> int:
    """The draw depends only on the seed and the position, so a replayed request goes on as it would have."""
    best = int(logits.argmax())  # a NaN wins
    if not np.isfinite(logits[best]):
        return NOT_FINITE
    if sampling.temperature < _GREEDY_BELOW:
        return best
    odds = np.exp((logits - logits[best]) / np.float32(sampling.temperature))
    # The best odds over exponential noise is a fair draw, and unlike a running sum it shrugs off a replay's rounding.
    noise = np.random.default_rng([sampling.seed, position]).standard_exponential(len(odds), np.float32)
    scores = odds / np.maximum(noise, np.float32(1e-30))
    if sampling.top_p == 1:
        return int(scores.argmax())
    total = float(odds.sum(dtype=np.float64))
    # Tokens below this add up to less than what top_p cuts off, so they need not be sorted.
    ids = np.flatnonzero(odds >= min((1 - sampling.top_p) * total / len(odds), 1))
    ids = ids[np.argsort(-odds[ids], kind="stable")]
    ids = ids[: np.searchsorted(odds[ids].cumsum(dtype=np.float64), sampling.top_p * total) + 1]
    return int(ids[scores[ids].argmax()])
