"""What answers have taken: counts and times, noted as they happen."""

from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Histogram

from shardwright_gateway.metrics.recent import Recent

RequestOutcome = Literal["stop", "length", "abandoned", "error"]
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Meter:
    def __init__(self) -> None:
        self.recent = Recent()
        self.registry = registry = CollectorRegistry()
        self._first = Histogram(
            "shardwright_first_token_seconds", "From a request to its first token.", registry=registry, buckets=_BUCKETS
        )
        self._gaps = Histogram(
            "shardwright_token_gap_seconds", "Between two tokens of an answer.", registry=registry, buckets=_BUCKETS
        )
        self._answers = Counter("shardwright_answers", "Answers, by how they ended.", ["outcome"], registry=registry)
        self._tokens = Counter("shardwright_tokens", "Of answers that ended.", ["of"], registry=registry)

    def token(self, seconds: float, is_first: bool) -> None:
        """`seconds` since the request came, or since its last token."""
        (self._first if is_first else self._gaps).observe(seconds)
        self.recent.token(seconds, is_first)

    def ended(self, outcome: RequestOutcome, prompt_tokens: int, completion_tokens: int, seconds: float) -> None:
        self._answers.labels(outcome).inc()
        self._tokens.labels("prompt").inc(prompt_tokens)
        self._tokens.labels("completion").inc(completion_tokens)
        self.recent.ended(failed=outcome == "error")
