"""The metrics of answers, which are recorded as they happen: time to first token, gaps between tokens, and counts."""

from typing import Literal

from prometheus_client import CollectorRegistry, Counter, Histogram

from shardwright_gateway.metrics.recent import RecentActivity

RequestOutcome = Literal["stop", "length", "abandoned", "error"]
_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Meter:
    """The recorder of tokens and answers, for Prometheus and for /status. It owns the gateway's registry."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self.recent = RecentActivity()
        self._first_token_seconds = Histogram(
            "shardwright_first_token_seconds", "From a request to its first token.", registry=registry, buckets=_BUCKETS
        )
        self._token_gap_seconds = Histogram(
            "shardwright_token_gap_seconds", "Between two tokens of an answer.", registry=registry, buckets=_BUCKETS
        )
        self._answers = Counter("shardwright_answers", "Answers, by how they ended.", ["outcome"], registry=registry)
        self._tokens = Counter("shardwright_tokens", "Tokens of answers that ended.", ["of"], registry=registry)

    def record_token(self, seconds: float, is_first: bool) -> None:
        """`seconds` is the time since the request came, or since its last token."""
        histogram = self._first_token_seconds if is_first else self._token_gap_seconds
        histogram.observe(seconds)
        self.recent.record_token(seconds, is_first)

    def record_answer(self, outcome: RequestOutcome, prompt_tokens: int, completion_tokens: int) -> None:
        self._answers.labels(outcome).inc()
        self._tokens.labels("prompt").inc(prompt_tokens)
        self._tokens.labels("completion").inc(completion_tokens)
        self.recent.record_answer(failed=outcome == "error")
