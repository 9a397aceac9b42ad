"""How many tokens a step may carry and still be short, going by how long the last steps took.

The plan's step is what memory allows. On a slow device, at a long context or over a slow link, so many tokens would
keep running streams waiting, or outlast `timeouts.requestSeconds`, and a healthy worker would be taken for frozen.
"""

from collections.abc import Sequence
from typing import NamedTuple

LONGEST_SECONDS = 10.0  # whatever the timeout, since a new request waits behind the steps in flight
BESIDE_STREAMS_SECONDS = 2.0  # the most that prefill should add to the gap between a stream's tokens
_TIMEOUT_SHARE = 1 / 3
_UNMEASURED_SECONDS = 1.0  # what a token is taken to cost before any step has come back
_LEAST_BESIDE_STREAMS = 4  # fewer tokens take hardly less time, since the weights are read for any number
_LEAST_OVERLAPPING = 256  # with fewer tokens a GPU loses more speed than overlapping gains
_QUICK_SECONDS = 0.25  # a step so short may be all fixed cost
# Attention costs as much as the weights at about this position in a small model, and later in a large one.
_DOUBLING_POSITION = 4096


class Departure(NamedTuple):
    """A step, as it left."""

    at: float
    tokens: int
    positions: int  # the sum of its tokens'
    has_prefill: bool


class _Measurement(NamedTuple):
    tokens: int
    seconds_per_token: float
    position: float  # the mean

    def expected_at(self, position: float) -> float:
        """The seconds for a token there. It errs on the long side."""
        return self.seconds_per_token * max((_DOUBLING_POSITION + position) / (_DOUBLING_POSITION + self.position), 1)


class StepBudget:
    """For one session. A step's time grows at most in proportion to its tokens, so estimates err on the long side."""

    def __init__(self, step_tokens: int, depth: int) -> None:
        """`depth` is how many steps the pipeline works on at once."""
        self._step_tokens, self._depth = step_tokens, depth
        self._last: _Measurement | None = None

    @property
    def is_measured(self) -> bool:
        return self._last is not None

    def note(self, steps: Sequence[Departure], now: float) -> None:
        """The last of `steps` has come back, and the others were in flight when it left.

        A step's own trip includes its waiting behind those, so the time since the first left is set against them all.
        """
        tokens, seconds = sum(step.tokens for step in steps), now - steps[0].at
        new, last = _Measurement(tokens, seconds / tokens, sum(step.positions for step in steps) / tokens), self._last
        # Few tokens are always dear, so decode, or a quick end of a prompt, is no sign that many have become so.
        is_telling = steps[-1].has_prefill and (seconds > _QUICK_SECONDS or (last and tokens >= last.tokens))
        if last is None or is_telling or new.seconds_per_token <= last.expected_at(new.position):
            self._last = new

    def tokens(self, timeout_seconds: float, position: int = 0) -> int:
        """The most for one step, of a request that has come to `position`."""
        return self._within(min(timeout_seconds * _TIMEOUT_SHARE, LONGEST_SECONDS), position)

    def beside_streams(self, timeout_seconds: float, position: int) -> int:
        """The most prefill for a step while streams run. Each of their tokens waits for all the steps in flight."""
        short = max(self._within(BESIDE_STREAMS_SECONDS / self._depth, position), _LEAST_BESIDE_STREAMS)
        return min(short, self.tokens(timeout_seconds, position), self._step_tokens // 2)

    def _within(self, seconds: float, position: int) -> int:
        """A power of two, since workers keep a graph for each size."""
        each = self._last.expected_at(position) if self._last else _UNMEASURED_SECONDS
        if each * self._step_tokens <= seconds:
            return self._step_tokens
        return _power_of_two(int(seconds / each))


def overlapping_chunk(prefill_tokens: int, depth: int) -> int:
    """The most tokens for a step if so many are to keep every shard busy for two thirds of their time or more."""
    if depth == 1:
        return prefill_tokens
    return max(_power_of_two(prefill_tokens // (2 * (depth - 1))), _LEAST_OVERLAPPING)


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)
