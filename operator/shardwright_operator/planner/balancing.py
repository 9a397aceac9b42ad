"""Adapting the layout with the least time for one token to prefill and throughput, which the busiest stage limits.

The search can only minimise a sum. So it is repeated under an ever lower limit on what any device or link may take for
a prompt's token, and the whole workload chooses among the results.
"""

from dataclasses import replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from shardwright.api.spec import Precision
from shardwright_operator.planner.inventory.devices import PlannedDevice
from shardwright_operator.planner.search import Layout, LayoutSearch
from shardwright_operator.planner.strategies import SplitTask, of_first_layers
from shardwright_operator.planner.tensor_parallel.grouping import GroupPlanner, processor_of

WORTH_ANOTHER_DEVICE = 0.15  # it is one more that can fail, and one less for other models
_LEAST_GAIN = 0.05  # prefill is only estimated, so a small gain is not worth slower decoding, which is measured
_TIGHTENING = 0.9
_MOST_SEARCHES = 16
_MOST_SHARDS = 8  # with more, the pipeline is so deep that a prompt's token takes little beside an output token
_DEVICES_TO_REORDER = 5
_FORBIDDEN_SECONDS = 1e6


def balanced(planner: GroupPlanner, layout: Layout, may_add_devices: bool) -> Layout:
    """Returns the layout that serves the workload best, of those that give up no more than this one."""
    task = planner.task
    # A model that fits one device needs no link, and leaves the other devices to other models.
    if not 1 < len(layout.shards) <= _MOST_SHARDS:
        return layout
    devices = _candidates(task, layout)
    times = planner.times(layout.shards)
    if times.decode > (1 - _LEAST_GAIN) * times.total:
        return layout
    per_moved_byte = task.seconds_per_moved_byte(times.total) if task.has_weights else 0

    def cost(candidate: Layout) -> float:
        added = max(len(candidate.shards) - len(layout.shards), 0)
        seconds = planner.times(candidate.shards).total / (1 - WORTH_ANOTHER_DEVICE) ** added
        if not added and candidate is not layout:
            seconds /= 1 - _LEAST_GAIN
        return seconds + per_moved_byte * task.bytes_to_load(candidate)

    search = _LimitedSearch(replace(task, devices=devices), per_moved_byte)
    most_shards = len(devices) if may_add_devices else len(layout.shards)
    candidates = [layout]
    limit = float("inf")
    for _ in range(_MOST_SEARCHES):
        limit = _TIGHTENING * min(limit, max(stage.prefill for stage in planner.stages(candidates[-1].shards)))
        found = search.best_within(limit)
        if found is None or found.precision_loss > layout.precision_loss or len(found.shards) > most_shards:
            break
        candidates.append(found)
    if not _has_experts_in_ram(layout):  # with some there already, a few more cost only the time that is counted
        candidates = [each for each in candidates if not _has_experts_in_ram(each)]
    return min(candidates, key=cost)


def _candidates(task: SplitTask, layout: Layout) -> list[PlannedDevice]:
    """Returns the layout's devices, and the most promising idle GPUs. A CPU's cores are other pods' too."""
    used = layout.devices
    if task.pinned or not all(device.pool.is_gpu for device in used):
        return used
    busy = set(map(processor_of, used))

    def promise(device: PlannedDevice) -> tuple[bool, float, float, int]:
        has_weights = device.name in task.running or device.node in task.cached.nodes
        nearest = min(task.hop_seconds(device, other) for other in used)
        return not has_weights, round(nearest, 3), -task.timing.speed(device.pool), device.budget

    idle = (device for device in task.devices if device.pool.is_gpu and processor_of(device) not in busy)
    return used + sorted(idle, key=promise)[: max(_DEVICES_TO_REORDER - len(used), 0)]


def _has_experts_in_ram(layout: Layout) -> bool:
    return any(shard.experts_in_ram for shard in layout.shards)


class _LimitedSearch:
    """Searches for the least time for one token, where no stage may take more than a limit for a prompt's token."""

    def __init__(self, task: SplitTask, seconds_per_moved_byte: float) -> None:
        self._task = task

        @cache
        def tables(device: PlannedDevice, precision: Precision) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
            seconds = task.decode_seconds(device, precision)
            if seconds_per_moved_byte:
                seconds += seconds_per_moved_byte * task.missing_bytes(device, precision)
            return seconds, _prefill_seconds(task, device, precision)

        self._tables = tables

    def best_within(self, limit: float) -> Layout | None:
        task = self._task

        def objective(device: PlannedDevice, precision: Precision) -> NDArray[np.float64]:
            seconds, prefill = self._tables(device, precision)
            return np.where(prefill <= limit, seconds, np.inf)

        def hop_seconds(a: PlannedDevice, b: PlannedDevice) -> float:
            return task.hop_seconds(a, b) if task.sending_seconds(a, b) <= limit else _FORBIDDEN_SECONDS

        search = LayoutSearch(task.limits, objective, hop_seconds, objective_counts_experts=True)
        if task.pinned or len(task.devices) > _DEVICES_TO_REORDER:
            return search.in_order(task.devices)
        return search.any_order([task.devices], task.shard_count)


def _prefill_seconds(task: SplitTask, device: PlannedDevice, precision: Precision) -> NDArray[np.float64]:
    table = task.workload.prefill_seconds(device.pool.is_gpu, precision, task.timing.speed(device.pool))
    if (in_ram := task.limits.experts_in_ram(device, precision)) is not None:
        copied = of_first_layers(task.limits.footprint.experts[precision], in_ram)
        table += copied * task.workload.seconds_per_expert_byte
    return table
