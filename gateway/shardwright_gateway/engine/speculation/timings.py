"""How long a decode step of each size takes around the pipeline, and how much of that is spent on links."""

import math
from collections import defaultdict, deque

from shardwright.protocol.drafts import MAX_DRAFT_TOKENS

STEP_ROWS = (1, 2, 3, 4, 5, 6, 8, 12, MAX_DRAFT_TOKENS + 1)  # few, since each needs a cached graph and a measurement
_TIMINGS_KEPT = 5  # of each kind
_MIN_TIMINGS = 3  # a size's first step builds graphs, and one more slow step must not rule it and all larger ones out
_STALE_STEPS = 500  # after this many steps a timing is forgotten
_ASSUMED_COST_EXPONENT = 0.2  # computing a size with no timing is taken to grow as this power of its rows


class TripTimings:
    """The latest timings of one session. Each figure is the shortest of a few, since others include some waiting."""

    def __init__(self) -> None:
        self.seconds: dict[int, float] = {}  # of a trip, for each of STEP_ROWS, once any size has been measured
        self._steps = 0
        self._trips: dict[int, deque[float]] = defaultdict(_latest)  # by rows
        self._last_timed: dict[int, int] = {}  # by rows, the number of the step
        self._links = _latest()
        self._draft_tokens = _latest()

    @property
    def link_seconds(self) -> float:
        """This is the part of a trip in which no shard works on the step. It is 0 until that is known."""
        return min(self._links, default=0.0)

    @property
    def draft_token_seconds(self) -> float | None:
        return min(self._draft_tokens, default=None)

    def record_trip(self, rows: int, seconds: float) -> None:
        """Takes the time of a step that held one sequence's decode, without that of any drafting."""
        self._steps += 1
        if rows in STEP_ROWS:
            if self._steps - self._last_timed.get(rows, 0) > _STALE_STEPS:
                self._trips[rows].clear()
            self._trips[rows].append(seconds)
            self._last_timed[rows] = self._steps
        self._estimate()

    def record_links(self, seconds: float) -> None:
        self._links.append(max(seconds, 0.0))

    def record_draft_token(self, seconds: float) -> None:
        self._draft_tokens.append(seconds)

    def _estimate(self) -> None:
        known = {
            rows: min(self._trips[rows])
            for rows, step in self._last_timed.items()
            if self._steps - step <= _STALE_STEPS and len(self._trips[rows]) >= _MIN_TIMINGS
        }
        self.seconds = {}
        for rows in STEP_ROWS if known else ():
            # A size that was not measured lately is hoped to be cheap, so that it gets measured.
            nearest = max((size for size in known if size <= rows), default=min(known))
            links = min(self.link_seconds, known[nearest])
            self.seconds[rows] = links + (known[nearest] - links) * math.pow(rows / nearest, _ASSUMED_COST_EXPONENT)


def _latest() -> deque[float]:
    return deque(maxlen=_TIMINGS_KEPT)
