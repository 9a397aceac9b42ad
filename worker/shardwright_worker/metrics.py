"""How long a worker's steps take."""

from prometheus_client import CollectorRegistry, Histogram

from shardwright.protocol.frames import Step

_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)


class StepTimes:
    def __init__(self, registry: CollectorRegistry | None = None) -> None:
        times = Histogram(
            "shardwright_step_seconds", "A step on this shard.", ["kind"], registry=registry, buckets=_BUCKETS
        )
        # Apart, since a chunk of a prompt takes many times as long as the streams' next tokens.
        self._prompt, self._stream = times.labels("prompt"), times.labels("stream")

    def note(self, step: Step, seconds: float) -> None:
        is_prompt = any(part.tokens > part.wanted for part in step.entries)
        (self._prompt if is_prompt else self._stream).observe(seconds)
