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
    ids = None
    if sampling.top_p < 1:
        total = float(odds.sum(dtype=np.float64))
        # Tokens below this add up to less than what top_p cuts off, so they need not be sorted.
        ids = np.flatnonzero(odds >= min((1 - sampling.top_p) * total / len(odds), 1))
        ids = ids[np.argsort(-odds[ids], kind="stable")]
        ids = np.sort(ids[: np.searchsorted(odds[ids].cumsum(dtype=np.float64), sampling.top_p * total) + 1])
        odds = odds[ids]
    sums = odds.cumsum(dtype=np.float64)
    draw = np.random.default_rng([sampling.seed, position]).random() * sums[-1]
    index = min(int(np.searchsorted(sums, draw, side="right")), len(sums) - 1)
    return index if ids is None else int(ids[index])
