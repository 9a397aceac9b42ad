"""The last minute of tokens and answers, for those who watch without Prometheus."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable

from shardwright.records import Json

WINDOW_SECONDS = 60
RATE_SECONDS = 3
MAX_TIMES = 2048  # of each kind, since they are sorted whenever someone looks
_Latencies = deque[tuple[float, float]]  # when, and how long


class RecentActivity:
    """A sliding window of counts and latencies, which /status shows."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._counts_by_second: deque[tuple[int, Counter[str]]] = deque(maxlen=WINDOW_SECONDS + 1)
        self._first_token_times: _Latencies = deque(maxlen=MAX_TIMES)
        self._token_gaps: _Latencies = deque(maxlen=MAX_TIMES)

    def record_token(self, seconds: float, is_first: bool) -> None:
        now = self._clock()
        self._counts_at(now)["tokens"] += 1
        latencies = self._first_token_times if is_first else self._token_gaps
        latencies.append((now, seconds))

    def record_answer(self, failed: bool) -> None:
        counts = self._counts_at(self._clock())
        counts["answers"] += 1
        if failed:
            counts["errors"] += 1

    def _counts_at(self, now: float) -> Counter[str]:
        if not self._counts_by_second or self._counts_by_second[-1][0] != int(now):
            self._counts_by_second.append((int(now), Counter()))
        return self._counts_by_second[-1][1]

    def to_json(self) -> Json:
        now = int(self._clock())
        start = now - WINDOW_SECONDS
        counts = {second: counted for second, counted in self._counts_by_second if second >= start}
        # The second under way is left out, or the rate would always seem to be falling.
        tokens = [counts[second]["tokens"] if second in counts else 0 for second in range(start, now)]
        return {
            "tokensPerSecond": round(sum(tokens[-RATE_SECONDS:]) / RATE_SECONDS, 1),
            "tokensBySecond": tokens,
            "firstTokenSeconds": _percentiles(self._first_token_times, start),
            "tokenGapSeconds": _percentiles(self._token_gaps, start),
            "answers": sum(counted["answers"] for counted in counts.values()),
            "errors": sum(counted["errors"] for counted in counts.values()),
        }


def _percentiles(times: _Latencies, start: float) -> Json | None:
    ordered = sorted(seconds for when, seconds in times if when >= start)
    if not ordered:
        return None
    shares = {"median": 0.5, "p95": 0.95}
    return {name: round(ordered[math.ceil(share * len(ordered)) - 1], 6) for name, share in shares.items()}
