"""The last minute of tokens and answers, for those who watch without Prometheus."""

import math
import time
from collections import Counter, deque
from collections.abc import Callable

from shardwright.records import Json

WINDOW_SECONDS = 60
RATE_SECONDS = 3
MAX_TIMES = 2048  # of each kind; they are sorted whenever someone looks
_Times = deque[tuple[float, float]]  # when, and how long


class Recent:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._seconds: deque[tuple[int, Counter[str]]] = deque(maxlen=WINDOW_SECONDS + 1)
        self._firsts: _Times = deque(maxlen=MAX_TIMES)
        self._gaps: _Times = deque(maxlen=MAX_TIMES)

    def token(self, seconds: float, is_first: bool) -> None:
        now = self._clock()
        self._counts(now)["tokens"] += 1
        (self._firsts if is_first else self._gaps).append((now, seconds))

    def ended(self, failed: bool) -> None:
        counts = self._counts(self._clock())
        counts["answers"] += 1
        counts["errors"] += failed

    def _counts(self, now: float) -> Counter[str]:
        if not self._seconds or self._seconds[-1][0] != int(now):
            self._seconds.append((int(now), Counter()))
        return self._seconds[-1][1]

    def to_json(self) -> Json:
        now = int(self._clock())
        start = now - WINDOW_SECONDS
        counts = {second: counted for second, counted in self._seconds if second >= start}
        # The second under way is left out, or the rate would always seem to be falling.
        tokens = [counts[second]["tokens"] if second in counts else 0 for second in range(start, now)]
        return {
            "tokensPerSecond": round(sum(tokens[-RATE_SECONDS:]) / RATE_SECONDS, 1),
            "tokensBySecond": tokens,
            "firstTokenSeconds": _spread(self._firsts, start),
            "tokenGapSeconds": _spread(self._gaps, start),
            "answers": sum(counted["answers"] for counted in counts.values()),
            "errors": sum(counted["errors"] for counted in counts.values()),
        }


def _spread(times: _Times, start: float) -> Json | None:
    ordered = sorted(seconds for at, seconds in times if at >= start)
    if not ordered:
        return None
    shares = {"median": 0.5, "p95": 0.95}
    return {name: round(ordered[math.ceil(share * len(ordered)) - 1], 6) for name, share in shares.items()}
