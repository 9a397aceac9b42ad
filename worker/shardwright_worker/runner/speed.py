"""Measuring how fast a shard decodes for one request, whether or not it ever has only one.

A step of several tokens says little about a step of one: how much longer it takes depends on the device, the types of
the weights and the experts that the tokens choose. So where no step has a single token, one token is now and then
run ahead of the rest of its step, and timed.
"""

import threading
from collections import Counter, deque
from collections.abc import Collection
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from shardwright.api.spec import Precision
from shardwright.model.checkpoint import Checkpoint
from shardwright.model.storage import weights_of

# A round of steps gives one measurement. On a busy shard it costs one more step, which is no longer than the others.
ROUND_STEPS = 48
FIRST_ROUND_STEPS = 16  # until there is a speed to report
MIN_ROUNDS = 6
KEPT_ROUNDS = 20


class DecodeBytes:
    """The bytes that a shard reads to decode one token."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        layers: range,
        precision: Precision,
        cache_precision: Precision,
        experts_in_ram: Collection[int],
    ) -> None:
        self.in_ram = 0  # of the experts in host RAM
        self._weights = 0
        self._lm_head = sum(weight.size(precision) for weight in weights_of(checkpoint.lm_head))
        self._kv_by_window = Counter[int | None]()
        for index in layers:
            layer = checkpoint.layer_profile(index)
            in_ram = 0
            if index in experts_in_ram and layer.experts and layer.idle:
                in_ram = layer.experts[precision] - layer.idle[precision]
            self.in_ram += in_ram
            self._weights += layer.work(precision) - in_ram
            self._kv_by_window[layer.window] += layer.cache_bytes(cache_precision)

    def on_device(self, position: int, with_lm_head: bool) -> int:
        """Return those of weights and of the KV cache, for a token at this position."""
        total = self._weights + self._lm_head if with_lm_head else self._weights
        for window, bytes_per_token in self._kv_by_window.items():
            total += bytes_per_token * min(position, window or position)
        return total


class LoneToken(NamedTuple):
    """What decoding one token by itself took, on the device and for the experts in host RAM."""

    device_bytes: int
    device_seconds: float
    host_bytes: int = 0
    host_seconds: float = 0


@dataclass
class StepTiming:
    """The order to run a step's first token by itself, and then what that took."""

    token: LoneToken | None = None


class SpeedMeter:
    """A shard's decoding speed, from the last rounds of steps. All of its sessions share it."""

    def __init__(self) -> None:
        self.bytes_per_second: int | None = None
        self.host_bytes_per_second: int | None = None
        self._lock = threading.Lock()
        self._steps = 0  # in this round
        self._tokens: list[LoneToken] = []
        self._rounds: deque[LoneToken] = deque(maxlen=KEPT_ROUNDS)  # the sums of their tokens

    @property
    def needs_lone_token(self) -> bool:
        """Whether the round lacks nothing but a token that ran by itself."""
        return not self._tokens and self._steps + 1 >= self._round_steps

    @property
    def _round_steps(self) -> int:
        return ROUND_STEPS if self.bytes_per_second else FIRST_ROUND_STEPS

    def record_step(self, token: LoneToken | None) -> None:
        """Count a step, with its lone token if it had one."""
        with self._lock:
            self._steps += 1
            if token:
                self._tokens.append(token)
            if self._tokens and self._steps >= self._round_steps:
                self._end_round()

    def _end_round(self) -> None:
        self._rounds.append(LoneToken(*map(sum, zip(*self._tokens, strict=True))))
        self._tokens.clear()
        self._steps = 0
        rounds = self._rounds
        if len(rounds) < MIN_ROUNDS:
            return
        if rounds[0].host_bytes:
            self.host_bytes_per_second = _speed([each.host_seconds / each.host_bytes for each in rounds])
        self.bytes_per_second = _speed([each.device_seconds / each.device_bytes for each in rounds])


def _speed(seconds_per_byte: list[float]) -> int:
    """Return the speed of the middle half. That is as steady as a median, and follows a change without a jump."""
    quarter = (len(seconds_per_byte) + 2) // 4
    return int(1 / fmean(sorted(seconds_per_byte)[quarter:-quarter]))
