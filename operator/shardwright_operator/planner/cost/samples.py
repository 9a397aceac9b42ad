"""Measured figures as short series of samples, whose spread tells a real difference from noise.

Each new sample is a write to status and a run of the planner. So a figure is left alone once it is steady.
"""

from statistics import median_low

from shardwright.api.status import Samples

_ENOUGH_SAMPLES = 8
_FIRST_INTERVAL_SECONDS = 3  # it doubles with each sample, so that they span minutes and not one slow moment
_LONGEST_INTERVAL_SECONDS = 30
_NOTABLE_FACTOR = 1.25
_NOTABLE_MICROSECONDS = 500
_NOISY_BYTES_PER_SECOND = 500e6 / 8  # above this, a probe is so short that a network card's batching halves the figure
_DOUBT_FACTOR = 2  # by which a figure may be off while it has too few samples


def with_speed(samples: Samples | None, speed: int, now: float) -> Samples:
    values = samples.values if samples else []
    is_unsettled = len(values) < _ENOUGH_SAMPLES or max(speed, *values) > _NOTABLE_FACTOR * min(speed, *values)
    return _with_sample(samples, speed, now, is_unsettled)


def with_round_trip(samples: Samples | None, microseconds: int, now: float) -> Samples:
    """Links are measured all the time, even while a model is idle, so only a notable change is a new sample."""
    if _is_lone(samples):
        return _with_sample(samples, microseconds, now, is_wanted=True, may_repeat=True)
    shorter, longer = sorted([min(samples.values) if samples else 0, microseconds])
    is_notable = longer > _NOTABLE_FACTOR * shorter and longer - shorter > _NOTABLE_MICROSECONDS
    return _with_sample(samples, microseconds, now, is_notable)


def with_bandwidth(samples: Samples | None, bytes_per_second: int, now: float) -> Samples:
    """A worker has already smoothed its trials, so a figure that it repeats is news until all samples are near it."""
    values = samples.values if samples else []
    is_notable = any(_is_notable_bandwidth(value, bytes_per_second) for value in values)
    return _with_sample(samples, bytes_per_second, now, is_notable, may_repeat=True)


def _is_notable_bandwidth(a: int, b: int) -> bool:
    slower, faster = sorted([a, b])
    return faster > _DOUBT_FACTOR * slower and slower < _NOISY_BYTES_PER_SECOND


def typical(samples: Samples) -> int:
    return median_low(samples.values)


def bounds(value: int, samples: Samples | None) -> tuple[float, float]:
    """Returns the least and the most that a figure may really be."""
    if samples is None:
        return value, value
    doubt = _DOUBT_FACTOR if len(samples.values) < _ENOUGH_SAMPLES else 1
    return min(samples.values) / doubt, max(samples.values) * doubt


def round_trip_bounds(microseconds: int, samples: Samples | None) -> tuple[float, float]:
    """A link's first sample dates from the load, when workers and links are busy, so the link may be far quicker."""
    least, most = bounds(microseconds, samples)
    return 0 if _is_lone(samples) else least, most


def _is_lone(samples: Samples | None) -> bool:
    return samples is not None and len(samples.values) == 1


def _with_sample(samples: Samples | None, value: int, now: float, is_wanted: bool, may_repeat: bool = False) -> Samples:
    if samples is None:
        return Samples(values=[value], at=int(now))
    interval = min(_FIRST_INTERVAL_SECONDS * 2 ** (len(samples.values) - 1), _LONGEST_INTERVAL_SECONDS)
    is_repeated = value == samples.values[-1] and not may_repeat  # as by a worker that has been idle since
    if not is_wanted or is_repeated or now - samples.at < interval:
        return samples
    return Samples(values=[*samples.values, value][-_ENOUGH_SAMPLES:], at=int(now))
