"""Choosing the next token."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.protocol.frames import NOT_FINITE
from shardwright.protocol.sampling_params import SamplingParams

GREEDY_BELOW = 1e-5
_HEAT = 256  # ids that race each other, after their heats have raced
_TRIES = 4
_LANES = 1024  # of the first pass over a row for its top k
_MASK = 2**64 - 1
_GOLDEN, _MIX_1, _MIX_2 = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's
Probabilities = NDArray[np.float32]


class Logits(NamedTuple):
    """Those of the whole vocabulary, or the largest few in any order, with their ids."""

    values: NDArray[np.float32]
    ids: NDArray[np.int32] | None = None


def needs_only(count: int, sampling: SamplingParams) -> bool:
    """Whether so many of the largest logits give the same token as all would."""
    return sampling.temperature < GREEDY_BELOW or 0 < sampling.top_k <= count


def sample(logits: Logits, sampling: SamplingParams, position: int) -> int:
    """The draw depends only on the seed and the position, so a replayed or guessed token comes out as it would have."""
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
    """The ids of the `count` largest and of a few more, without sorting or partitioning the row."""
    lanes = max(_LANES, 4 * count)
    peaks = logits[: len(logits) // lanes * lanes].reshape(-1, lanes).max(axis=0) if len(logits) > lanes else logits
    # So many lanes reach this, so the top k all do. What a grammar forbids is left out even if fewer remain.
    floor = max(np.partition(peaks, -count)[-count], np.finfo(np.float32).min)
    return np.flatnonzero(logits >= floor)


def _sample_top_k(
    values: NDArray[np.float32], ids: NDArray[np.integer], sampling: SamplingParams, position: int
) -> int:
    order = np.lexsort((ids, -values))[: sampling.top_k]
    values, ids = values[order], ids[order]
    odds = np.exp((values - values[0]) / sampling.temperature, dtype=np.float64)
    count = int(np.count_nonzero(odds >= sampling.min_p)) if sampling.min_p else len(odds)
    if sampling.top_p < 1:
        totals = odds[:count].cumsum()
        count = int(totals.searchsorted(sampling.top_p * totals[-1])) + 1
    return int(ids[(odds[:count] / _noise(ids[:count], sampling.seed, position)).argmax()])


def _noise(ids: NDArray[np.integer], seed: int, position: int) -> NDArray[np.float64]:
    """Exponential, and tied to each id, so that rounding which swaps two in the order does not swap their luck."""
    start = _mixed((_mixed(seed * _GOLDEN & _MASK) + (position + 1) * _GOLDEN) & _MASK)
    bits = _mixed(ids.astype(np.uint64) * _GOLDEN + start)
    noise: NDArray[np.float64] = -np.log(((bits >> 12) + 0.5) * 2.0**-52)
    return noise


def _mixed(bits: Any) -> Any:
    """Of an int, or of an array of uint64."""
    bits = (bits ^ bits >> 30) * _MIX_1 & _MASK
    bits = (bits ^ bits >> 27) * _MIX_2 & _MASK
    return bits ^ bits >> 31


def _sample_all(odds: Probabilities, sampling: SamplingParams, position: int) -> int:
    """`odds` begins as the logits, less the largest."""
    odds /= np.float32(sampling.temperature)
    np.exp(odds, out=odds)
    if sampling.min_p:
        odds[odds < sampling.min_p] = 0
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


def _draw(odds: Probabilities, random: np.random.Generator) -> int:
    heat = _race(np.add.reduceat(odds, np.arange(0, len(odds), _HEAT)), random) * _HEAT
    return heat + _race(odds[heat : heat + _HEAT], random)


def _race(odds: Probabilities, random: np.random.Generator) -> int:
    """The best odds over exponential noise is a fair draw, and unlike a running sum it shrugs off rounding."""
    return int((odds / np.maximum(random.standard_exponential(len(odds)), 1e-30)).argmax())


def _nucleus(odds: Probabilities, top_p: float) -> Probabilities:
    total = float(odds.sum(dtype=np.float64))
    # Tokens below this add up to less than what top_p cuts off, so they need not be sorted.
    ids = np.flatnonzero(odds >= min((1 - top_p) * total / len(odds), 1))
    ids = ids[np.argsort(-odds[ids], kind="stable")]
    ids = ids[: np.searchsorted(odds[ids].cumsum(dtype=np.float64), top_p * total) + 1]
    kept = np.zeros_like(odds)
    kept[ids] = odds[ids]
    return kept
