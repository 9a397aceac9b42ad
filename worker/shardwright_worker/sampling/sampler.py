"""Sampling the next token, by temperature, top-k, min-p and top-p."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.frames import NOT_FINITE
from shardwright.protocol.sampling_params import SamplingParams

GREEDY_BELOW = 1e-5
_GROUP_SIZE = 256  # ids; a group is sampled first and then an id in it, which takes far less noise
_TRIES = 4
_LANES = 1024  # of the first pass over a row for its top k
_MASK = 2**64 - 1
_GOLDEN, _MIX_1, _MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's
Probabilities = NDArray[np.float32]


class Logits(NamedTuple):
    """One token's logits: those of the whole vocabulary, or the largest few in any order, with their ids."""

    values: NDArray[np.float32]
    ids: NDArray[np.int32] | None = None


def needs_only(count: int, sampling: SamplingParams) -> bool:
    """Return whether so many of the largest logits give the same token as all would."""
    return sampling.temperature < GREEDY_BELOW or 0 < sampling.top_k <= count


def sample(logits: Logits, sampling: SamplingParams, position: int) -> int:
    """Sample a token. The noise depends only on the seed and the position.

    So a token that is replayed, or verified in speculative decoding, comes out as it would have.
    """
    values, ids = logits
    best = int(values.argmax())  # a NaN wins
    if not math.isfinite(values[best]):
        return NOT_FINITE
    if sampling.temperature < GREEDY_BELOW:
        return best if ids is None else int(ids[values == values[best]].min())
    if ids is not None:
        return _sample_top_k(values, ids, sampling, position)
    if 0 < sampling.top_k < len(values):
        candidates = _candidates(values, sampling.top_k)
        return _sample_top_k(values[candidates], candidates, sampling, position)
    return _sample_all(values - values[best], sampling, position)


def _candidates(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """Return the ids of the `count` largest and of a few more, without sorting or partitioning the row."""
    lanes = max(_LANES, 4 * count)
    peaks = logits[: len(logits) // lanes * lanes].reshape(-1, lanes).max(axis=0) if len(logits) > lanes else logits
    # So many lanes reach this, so the top k all do. What a grammar forbids is left out even if fewer remain.
    floor = max(np.partition(peaks, -count)[-count], np.finfo(np.float32).min)
    return np.flatnonzero(logits >= floor)


def _sample_top_k(
    values: NDArray[np.float32], ids: NDArray[np.integer], sampling: SamplingParams, position: int
) -> int:
    order = np.lexsort((ids, -values))[: sampling.top_k]
    values = values[order]
    ids = ids[order]
    probabilities = np.exp((values - values[0]) / sampling.temperature, dtype=np.float64)
    count = int(np.count_nonzero(probabilities >= sampling.min_p)) if sampling.min_p else len(probabilities)
    if sampling.top_p < 1:
        totals = probabilities[:count].cumsum()
        count = int(totals.searchsorted(sampling.top_p * totals[-1])) + 1
    return int(ids[(probabilities[:count] / _noise(ids[:count], sampling.seed, position)).argmax()])


def _noise(ids: NDArray[np.integer], seed: int, position: int) -> NDArray[np.float64]:
    """Return exponential noise that is tied to each id, so that rounding which reorders two does not swap theirs."""
    start = _splitmix64((_splitmix64(seed * _GOLDEN & _MASK) + (position + 1) * _GOLDEN) & _MASK)
    bits = _splitmix64(ids.astype(np.uint64) * _GOLDEN + start)
    noise: NDArray[np.float64] = -np.log(((bits >> 12) + 0.5) * 2.0**-52)
    return noise


def _splitmix64(bits: Any) -> Any:
    """Mix the bits of an int, or of an array of uint64."""
    bits = (bits ^ bits >> 30) * _MIX_1 & _MASK
    bits = (bits ^ bits >> 27) * _MIX_2 & _MASK
    return bits ^ bits >> 31


def _sample_all(probabilities: Probabilities, sampling: SamplingParams, position: int) -> int:
    """Sample from the whole vocabulary. `probabilities` begins as the logits, less the largest."""
    probabilities /= np.float32(sampling.temperature)
    np.exp(probabilities, out=probabilities)
    if sampling.min_p:
        probabilities[probabilities < sampling.min_p] = 0
    random = np.random.default_rng([sampling.seed, position])
    if sampling.top_p == 1:
        return _sample_in_two_levels(probabilities, random)
    # Rejection sampling until a token is within top_p is exact too, and spares sorting.
    wanted = sampling.top_p * float(probabilities.sum())
    for _ in range(_TRIES):
        token = _sample_in_two_levels(probabilities, random)
        own = probabilities[token]
        likelier = (probabilities * (probabilities > own)).sum()  # a product is faster than indexing by a mask
        equal_and_earlier = own * np.count_nonzero(probabilities[:token] == own)
        if likelier + equal_and_earlier < wanted:
            return token
    return _sample_in_two_levels(_nucleus(probabilities, sampling.top_p), random)


def _sample_in_two_levels(probabilities: Probabilities, random: np.random.Generator) -> int:
    group_start = (
        _gumbel_max(np.add.reduceat(probabilities, np.arange(0, len(probabilities), _GROUP_SIZE)), random) * _GROUP_SIZE
    )
    return group_start + _gumbel_max(probabilities[group_start : group_start + _GROUP_SIZE], random)


def _gumbel_max(probabilities: Probabilities, random: np.random.Generator) -> int:
    """Sample by the Gumbel-max trick, in its exponential form. Unlike a running sum it shrugs off rounding."""
    return int((probabilities / np.maximum(random.standard_exponential(len(probabilities)), 1e-30)).argmax())


def _nucleus(probabilities: Probabilities, top_p: float) -> Probabilities:
    total = float(probabilities.sum(dtype=np.float64))
    # Tokens below this add up to less than what top_p cuts off, so they need not be sorted.
    ids = np.flatnonzero(probabilities >= min((1 - top_p) * total / len(probabilities), 1))
    ids = ids[np.argsort(-probabilities[ids], kind="stable")]
    ids = ids[: np.searchsorted(probabilities[ids].cumsum(dtype=np.float64), top_p * total) + 1]
    kept = np.zeros_like(probabilities)
    kept[ids] = probabilities[ids]
    return kept
