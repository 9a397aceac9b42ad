"""The choice of how far to speculate. Accepted tokens must repay the time of drafting and of a longer step."""

from typing import NamedTuple

from shardwright.protocol.drafts import MAX_DRAFT_TOKENS
from shardwright_gateway.engine.speculation.timings import TripTimings

MAX_STEPS_IN_FLIGHT = 4  # of one sequence
MIN_CHANCE_AHEAD = 0.1  # of being right, for tokens that follow drafts in flight
_MIN_SPEEDUP = 1.05
_TRIAL_STEPS = 16  # for which a drafter that has not paid is tried again
_FIRST_PAUSE, _LONGEST_PAUSE = 64, 2048  # steps between two trials


class DraftLength(NamedTuple):
    """A number of draft tokens for a step, and the tokens a second that it is expected to give."""

    tokens: int
    speed: float


class DraftingDepth(NamedTuple):
    """How far the last shard should draft, in the terms of DraftParams."""

    count: int = 0  # type: ignore[assignment]
    min_chance: float = 0.0
    ahead: int = 0


def best_length(timings: TripTimings, chances: list[float], token_seconds: float = 0.0) -> DraftLength:
    """Returns the fastest number of tokens to verify, which may be 0. Each has yet to cost `token_seconds` to draft."""
    best = DraftLength(0, 0.0)
    expected_tokens = 0.0
    all_accepted = 1.0  # the probability that all draft tokens before this row are
    for count, chance in enumerate([1.0, *chances]):
        all_accepted *= chance
        expected_tokens += all_accepted
        if seconds := timings.seconds.get(count + 1):
            speed = expected_tokens / (seconds + count * token_seconds) / (_MIN_SPEEDUP if count else 1)
            if speed > best.speed:
                best = DraftLength(count, speed)
    return best


def min_chance_to_continue(timings: TripTimings, steps_in_flight: int) -> float:
    """Returns how likely the drafts in flight must all be right for another step to be worth sending behind them.

    If they are, that step has saved its time on the links. If not, the step that corrects them may wait behind it,
    and the more surely the fuller the pipeline is. Shards are taken to compete, as they do when they share a machine.
    """
    links = timings.link_seconds
    if not (links and timings.seconds) or steps_in_flight >= MAX_STEPS_IN_FLIGHT:
        return float("inf")
    busy = max(timings.seconds[4] - links, 0.0)
    delay = busy * steps_in_flight * min((steps_in_flight + 1) * busy / links, 1)
    # However sure the drafts are, small steps gain nothing over large ones while the links are a small part of a trip.
    return max(delay / (delay + links), MIN_CHANCE_AHEAD) if links > busy / 4 else float("inf")


class DraftingPolicy:
    """The choice of the drafter's depth. One that does not pay is turned off, and tried again ever more rarely."""

    def __init__(self, timings: TripTimings) -> None:
        self._timings = timings
        self._pause = _FIRST_PAUSE
        self._unpaid_steps = 0  # in this round of a trial and a pause

    def next_depth(self, mean_acceptance: float) -> DraftingDepth | None:
        """Returns the depth for a step, or None if the drafter should not even follow the text."""
        timings = self._timings
        token_seconds = timings.draft_token_seconds
        if not timings.seconds:
            return DraftingDepth()
        if token_seconds is None:
            return DraftingDepth(count=1)
        tokens, speed = best_length(timings, [mean_acceptance] * MAX_DRAFT_TOKENS, token_seconds)
        if not tokens:
            return self._next_trial()
        self._pause, self._unpaid_steps = _FIRST_PAUSE, 0
        row_seconds = max(timings.seconds[tokens + 1] - timings.seconds[1], 0) / tokens
        # What is drafted ahead must be done before the next step has crossed the links.
        ahead = min(int(timings.link_seconds / 2 / token_seconds), MAX_DRAFT_TOKENS)
        # Where the drafter is sure it goes on, until a token is worth less than the time that it would take.
        return DraftingDepth(MAX_DRAFT_TOKENS, speed * (token_seconds + row_seconds), ahead)

    def _next_trial(self) -> DraftingDepth | None:
        self._unpaid_steps += 1
        if self._unpaid_steps > _TRIAL_STEPS + self._pause:
            self._pause, self._unpaid_steps = min(2 * self._pause, _LONGEST_PAUSE), 0
        return DraftingDepth(count=1) if self._unpaid_steps <= _TRIAL_STEPS else None
