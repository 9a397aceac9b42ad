"""The work that a plan is judged by: one request's decoding, the prefill of a long prompt, and many requests at once.

A token of one request passes through the stages in turn, so their times add up. The steps of a prompt, and the batches
of many requests, keep all stages at work together, so there the busiest device or link sets the pace.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.api.spec import Precision
from shardwright.model.profile import LayerProfile, ModelProfile

LONG_PROMPT_TOKENS = 32768
# An agent adds files and the results of tools to its context, which are about ten times as long as what it writes.
PROMPT_TOKENS_PER_OUTPUT_TOKEN = 10
_SHARE_UNDER_LOAD = 0.25  # of the output tokens, which are taken to be generated while all streams run
_MOST_STREAMS = 8
_TOKENS_UNDER_LOAD = 100_000  # in the contexts of all streams together
# A prefill is bound by arithmetic, which is taken to go with the speed of decoding: operations for each byte of that.
_GPU_OPERATIONS_PER_BYTE = 80
_CPU_OPERATIONS_PER_BYTE = 10
_EXPERTS_SLOWDOWN = 3  # each expert gets few of a step's tokens, so its products are less efficient
_QUERY_HEADS_PER_KV_HEAD = 6  # profiles do not have this; published models have 4 to 8
_PCIE_BYTES_PER_SECOND = 12e9

SecondsByLayers = NDArray[np.float64]  # indexed by [layer_start, layer_end]


class StageTimes(NamedTuple):
    """The seconds that one device or link of a pipeline takes for one token."""

    resource: Hashable  # stages with the same one take turns on it
    decode: float  # of one request with a short context
    prefill: float
    kv_reading: float = 0.0  # what a long context adds to each request's decoding
    batching: float = 0.0  # what each request after the first adds to a batch
    is_link: bool = False  # its `decode` is mostly delay, during which it carries other steps


class PipelineTimes(NamedTuple):
    """The seconds that a whole pipeline takes for one token."""

    decode: float
    prefill: float
    under_load: float  # between two tokens of a request, while all streams run

    @property
    def weighted(self) -> "PipelineTimes":
        """What each contributes to the time for an output token."""
        return PipelineTimes(
            (1 - _SHARE_UNDER_LOAD) * self.decode,
            PROMPT_TOKENS_PER_OUTPUT_TOKEN * self.prefill,
            _SHARE_UNDER_LOAD * self.under_load,
        )

    @property
    def total(self) -> float:
        """The time for an output token, with its share of the prompts. Fastest minimises this."""
        return sum(self.weighted)


class Workload:
    """How much one model computes, reads and sends for a token, at one context length and concurrency."""

    def __init__(self, profile: ModelProfile, context: int, max_concurrency: int, step_tokens: int) -> None:
        self.prompt_tokens = min(context, LONG_PROMPT_TOKENS)
        self.streams = min(max_concurrency, _MOST_STREAMS)
        self.stream_tokens = min(context, _TOKENS_UNDER_LOAD) // self.streams
        self.link_bytes = profile.link_bytes_per_token
        self._profile = profile
        self._step_tokens = step_tokens
        self._products: dict[tuple[bool, Precision], SecondsByLayers] = {}
        self._kv_bytes = _over_ranges(_kv_bytes(layer, self.stream_tokens) for layer in profile.layers)
        # A cached value takes two bytes, and two operations for each query head. The mean token is in mid-prompt.
        attended = (_kv_bytes(layer, self.prompt_tokens // 2) for layer in profile.layers)
        self._attention = _QUERY_HEADS_PER_KV_HEAD * _over_ranges(attended)

    def kv_reading_seconds(self, speed: float) -> SecondsByLayers:
        return self._kv_bytes / speed

    def product_seconds(self, gpu: bool, precision: Precision, speed: float) -> SecondsByLayers:
        """Returns the time of one more token in a step's matrix products."""
        if (gpu, precision) not in self._products:
            operations = (_operations(layer, gpu, precision) for layer in self._profile.layers)
            self._products[gpu, precision] = _over_ranges(operations)
        return self._products[gpu, precision] / _operations_per_second(gpu, speed)

    def prefill_seconds(self, gpu: bool, precision: Precision, speed: float) -> SecondsByLayers:
        return self.product_seconds(gpu, precision, speed) + self._attention / _operations_per_second(gpu, speed)

    @property
    def seconds_per_expert_byte(self) -> float:
        """Each step of a prefill copies the experts that are in host RAM to the GPU."""
        return 1 / _PCIE_BYTES_PER_SECOND / self._step_tokens

    def times(self, stages: Sequence[StageTimes]) -> PipelineTimes:
        decode = sum(stage.decode for stage in stages)
        # The first step of a prompt passes through all stages, and each of the others follows at the slowest's pace.
        first_step = min(self._step_tokens / self.prompt_tokens, 1)
        prefill = first_step * sum(stage.prefill for stage in stages)
        prefill += (1 - first_step) * _busiest(stages, (stage.prefill for stage in stages))
        if self.streams == 1:
            return PipelineTimes(decode, prefill, decode)
        batches = min(self.streams, sum(not stage.is_link for stage in stages)) or 1
        size = self.streams / batches
        steps = [stage.decode + size * stage.kv_reading + (size - 1) * stage.batching for stage in stages]
        busy = (size * each.batching if each.is_link else step for each, step in zip(stages, steps, strict=True))
        return PipelineTimes(decode, prefill, max(sum(steps), batches * _busiest(stages, busy)))


def _busiest(stages: Sequence[StageTimes], seconds: Iterable[float]) -> float:
    by_resource = defaultdict[Hashable, float](float)
    for stage, each in zip(stages, seconds, strict=True):
        by_resource[stage.resource] += each
    return max(by_resource.values(), default=0)


def _operations_per_second(gpu: bool, speed: float) -> float:
    return speed * (_GPU_OPERATIONS_PER_BYTE if gpu else _CPU_OPERATIONS_PER_BYTE)


def _operations(layer: LayerProfile, gpu: bool, precision: Precision) -> float:
    work = layer.work(precision) + (_EXPERTS_SLOWDOWN - 1) * layer.expert_work(precision) * gpu
    return 2 * layer.parameters * work / max(layer.weights[precision], 1)


def _kv_bytes(layer: LayerProfile, tokens: int) -> int:
    """Returns what a layer reads of a request with so many tokens."""
    return layer.cache_bytes_per_token * min(tokens, layer.window or tokens)


def _over_ranges(per_layer: Iterable[float]) -> SecondsByLayers:
    cumulative = np.array([0, *accumulate(per_layer)], dtype=np.float64)
    table: SecondsByLayers = cumulative - cumulative[:, None]
    return table
