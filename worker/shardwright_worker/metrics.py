"""How long a worker's steps take."""

from prometheus_client import CollectorRegistry, Histogram

from shardwright.protocol.frames import Step

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class StepTimes:
    """The histogram of step times, for prefill and for decode."""

    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        times = Histogram(
            "shardwright_step_seconds", "A step on this shard.", ["kind"], registry=registry, buckets=_BUCKETS
        )
        # Apart, since a prefill chunk takes many times as long as a decode step.
        self._prefill = times.labels("prompt")
        self._decode = times.labels("stream")

    def observe(self, step: Step, seconds: float) -> None:
        is_prefill = any(entry.tokens > entry.wanted for entry in step.entries)
        (self._prefill if is_prefill else self._decode).observe(seconds)
