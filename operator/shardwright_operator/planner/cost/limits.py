"""The rule for which ranges of layers fit on a device."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from shardwright.api.spec import Precision
from shardwright_operator.planner.cost.memory import Footprint, RangeTable
from shardwright_operator.planner.inventory.devices import PlannedDevice, after_headroom
from shardwright_operator.planner.inventory.pools import DevicePool

_NO_FIT = -1


@dataclass(frozen=True)
class MemoryLimits:
    """What fits on a device, at each precision that a plan may have."""

    footprint: Footprint  # on a CPU, which holds every weight in one memory
    gpu_footprint: Footprint
    precisions: Sequence[Precision]  # best first
    headroom_percent: int
    precisions_with_experts_in_ram: Sequence[Precision]
    gpu_host_bytes: int  # what a GPU's worker takes of host RAM without any experts
    avoids_cpus: bool  # whether a layer on a CPU is worse than any loss of precision

    @property
    def lowest_precision(self) -> Precision:
        return self.precisions[-1]

    def footprint_on(self, pool: DevicePool) -> Footprint:
        return self.gpu_footprint if pool.is_gpu else self.footprint

    def may_hold(self, devices: Sequence[PlannedDevice]) -> bool:
        """Returns False if the sum of their memory rules these devices out, which saves a search."""
        sizes = self.gpu_footprint
        least = sizes.weights[self.lowest_precision][0, -1] + sizes.cache_bytes
        offered = 0
        for device in devices:
            available = after_headroom(device.budget, self.headroom_percent)
            offered += max(available - self.footprint_on(device.pool).overhead, 0)
            if self.precisions_with_experts_in_ram:
                offered += self.ram_for_experts(device)
        return bool(least <= offered)

    def table_bytes(self, precision: Precision) -> int:
        """Returns the size of the model's lookup tables, which a GPU's worker holds in host RAM."""
        return int(self.gpu_footprint.tables_in_ram[precision][0, -1])

    def ram_for_experts(self, device: PlannedDevice) -> int:
        """Returns the RAM that a GPU's worker has for weights. A lookup table, if its shard has one, comes first."""
        return max(after_headroom(device.ram_budget, self.headroom_percent) - self.gpu_host_bytes, 0)

    def fits(self, device: PlannedDevice, precision: Precision) -> NDArray[np.bool_]:
        """Tells, for each range, whether the device can hold it."""
        return self._placement(device, precision) > _NO_FIT

    def experts_in_ram(self, device: PlannedDevice, precision: Precision) -> RangeTable | None:
        """Returns, for each range that fits, how many of its first layers must keep their experts in host RAM."""
        if precision not in self.precisions_with_experts_in_ram or not device.ram_budget:
            return None
        return self._placement(device, precision).clip(0)

    def range_lengths(self) -> RangeTable:
        boundaries = np.arange(self.footprint.layer_count + 1, dtype=np.int64)
        lengths: RangeTable = boundaries[None, :] - boundaries[:, None]
        return lengths

    def range_fractions(self) -> NDArray[np.float64]:
        """Returns, for each range, its fraction of the model's layers."""
        return self.range_lengths() / self.footprint.layer_count

    @cached_property
    def _placements(self) -> dict[Hashable, RangeTable]:
        """A large inventory has many devices of each size."""
        return {}

    def _placement(self, device: PlannedDevice, precision: Precision) -> RangeTable:
        ram = self.ram_for_experts(device) if precision in self.precisions_with_experts_in_ram else 0
        for_tables = self._ram_for_tables(device, precision)
        key = device.pool.is_gpu, device.budget, ram, precision, for_tables
        if key not in self._placements:
            sizes = self.footprint_on(device.pool)
            excess = sizes.memory[precision] - after_headroom(device.budget, self.headroom_percent)
            tables, allowed = sizes.tables_in_ram[precision], self.footprint.allowed
            if for_tables is None:
                excess = excess + tables
            else:
                allowed = allowed & (tables <= for_tables)
            layers = np.where(excess <= 0, 0, _fewest_layers_to_move(sizes, precision, excess, ram) if ram else _NO_FIT)
            self._placements[key] = np.where(allowed, layers, _NO_FIT)
        return self._placements[key]

    def _ram_for_tables(self, device: PlannedDevice, precision: Precision) -> int | None:
        """Returns how much of the lookup tables fits beside a GPU, or None if they take the device's own memory."""
        if device.pool.shares_host_memory:
            return None
        return min(self.ram_for_experts(device), self.table_bytes(precision))


def _fewest_layers_to_move(sizes: Footprint, precision: Precision, excess: RangeTable, ram: int) -> RangeTable:
    """Returns, for each range, the fewest first layers whose experts take so many bytes off the GPU."""
    before = sizes.experts[precision][0]  # the experts' bytes before each boundary
    boundaries = np.arange(len(before))
    until = np.searchsorted(before, before[:, None] + excess + sizes.expert_staging[precision])
    moved = before[until.clip(max=len(before) - 1)] - before[:, None]
    is_possible = (until <= boundaries[None, :]) & (moved + sizes.working + sizes.tables_in_ram[precision] <= ram)
    layers: RangeTable = np.where(is_possible, until - boundaries[:, None], _NO_FIT)
    return layers
