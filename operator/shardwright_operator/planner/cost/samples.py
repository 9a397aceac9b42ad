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
_DOUBT_FACTOR = 2  # by which a figure may be off while it has too few samples


def with_speed(samples: Samples | None, speed: int, now: float) -> Samples:
    values = samples.values if samples else []
    is_unsettled = len(values) < _ENOUGH_SAMPLES or max(speed, *values) > _NOTABLE_FACTOR * min(speed, *values)
    return _with_sample(samples, speed, now, is_unsettled)


def with_round_trip(samples: Samples | None, microseconds: int, now: float) -> Samples:
    """Links are measured all the time, even while a model is idle, so only a notable change is a new sample."""
    shorter, longer = sorted([min(samples.values) if samples else 0, microseconds])
    is_notable = longer > _NOTABLE_FACTOR * shorter and longer - shorter > _NOTABLE_MICROSECONDS
    return _with_sample(samples, microseconds, now, is_notable)


def typical(samples: Samples) -> int:
    return median_low(samples.values)


def bounds(value: int, samples: Samples | None) -> tuple[float, float]:
    """Returns the least and the most that a figure may really be."""
    if samples is None:
        return value, value
    doubt = _DOUBT_FACTOR if len(samples.values) < _ENOUGH_SAMPLES else 1
    return min(samples.values) / doubt, max(samples.values) * doubt


def _with_sample(samples: Samples | None, value: int, now: float, is_wanted: bool) -> Samples:
    if samples is None:
        return Samples(values=[value], at=int(now))
    interval = min(_FIRST_INTERVAL_SECONDS * 2 ** (len(samples.values) - 1), _LONGEST_INTERVAL_SECONDS)
    is_repeated = value == samples.values[-1]  # as by a worker that has been idle since
    if not is_wanted or is_repeated or now - samples.at < interval:
        return samples
    return Samples(values=[*samples.values, value][-_ENOUGH_SAMPLES:], at=int(now))
