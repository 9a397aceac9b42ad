"""Finding the cheapest way to lay a model's layers over devices, by dynamic programming.

A cost is one integer. From its high digits down: shards at Int4, layers at Int4, shards at Int8, layers at Int8, and
what the strategy minimises. So no strategy trades precision for its own aim.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from shardwright.api.slices import Slice
from shardwright.api.spec import MAX_SHARDS, Precision
from shardwright_operator.planner.cost.memory import Footprint, RangeTable
from shardwright_operator.planner.inventory.devices import PlannedDevice, usable
from shardwright_operator.planner.inventory.nodes import DevicePool

EXACT_DEVICES = 8  # up to here, every choice and order is covered
NEVER = 2**61
_RESOLUTION = 1e7

Aim = Callable[
    [PlannedDevice, Precision], NDArray[np.float64] | float
]  # for each range; infinite where it is not allowed
Hop = Callable[[PlannedDevice, PlannedDevice], float]


@dataclass(frozen=True)
class Cut:
    device: PlannedDevice
    start: int
    end: int
    precision: Precision
    rank: int | None = None
    slice: Slice | None = None


@dataclass(frozen=True)
class Layout:
    cuts: tuple[Cut, ...]
    loss: int  # of precision; 0 if every shard has the preferred one
    cost: int

    @property
    def devices(self) -> list[PlannedDevice]:
        return [cut.device for cut in self.cuts]


def cheapest(*layouts: Layout | None) -> Layout | None:
    return min(filter(None, layouts), key=lambda layout: layout.cost, default=None)


@dataclass(frozen=True)
class MemoryLimits:
    footprint: Footprint  # on a CPU, which holds every weight in one memory
    gpu_footprint: Footprint
    precisions: Sequence[Precision]  # best first
    headroom_percent: int

    def on(self, pool: DevicePool) -> Footprint:
        return self.gpu_footprint if pool.is_gpu else self.footprint

    def may_hold(self, devices: Sequence[PlannedDevice]) -> bool:
        """False if the weights alone rule these devices out, which saves a search."""
        least = self.gpu_footprint.weights[self.precisions[-1]][0, -1]
        return bool(least <= sum(device.budget for device in devices))

    def fits(self, device: PlannedDevice, precision: Precision) -> NDArray[np.bool_]:
        room = usable(device.budget, self.headroom_percent)
        return self.footprint.allowed & (self.on(device.pool).memory[precision] <= room)

    def widths(self) -> RangeTable:
        edges = np.arange(self.footprint.layer_count + 1, dtype=np.int64)
        table: RangeTable = edges[None, :] - edges[:, None]
        return table


class Search:
    def __init__(self, limits: MemoryLimits, aim: Aim, hop: Hop = lambda a, b: 0.0) -> None:
        self._limits, self._aim, self._hop_seconds = limits, aim, hop
        self._layers = limits.footprint.layer_count
        digit = (MAX_SHARDS + 1) * (self._layers + 1)
        self._unit = NEVER // (digit * digit + 1)
        self._cap = self._unit // (2 * MAX_SHARDS + 1)
        lowered = limits.widths().clip(0) + self._layers + 1
        self._losses = [lowered * (self._unit * weight) for weight in (0, 1, digit)[: len(limits.precisions)]]
        self._tables: dict[PlannedDevice, RangeTable] = {}
        self._start = np.full(self._layers + 1, NEVER, dtype=np.int64)
        self._start[0] = 0

    def _table(self, device: PlannedDevice) -> RangeTable:
        """What each range costs on a device, at the best precision that fits."""
        if device not in self._tables:
            table = np.full_like(self._losses[0], NEVER)
            for precision, loss in zip(self._limits.precisions, self._losses, strict=True):
                aim = self._aim(device, precision)
                cost = loss + np.clip(aim * _RESOLUTION, 0, self._cap).astype(np.int64)
                np.copyto(table, cost, where=(table == NEVER) & self._limits.fits(device, precision) & np.isfinite(aim))
            self._tables[device] = table
        return self._tables[device]

    def _hop(self, a: PlannedDevice, b: PlannedDevice) -> int:
        return min(int(self._hop_seconds(a, b) * _RESOLUTION), self._cap)

    def _extend(self, reached: RangeTable, device: PlannedDevice) -> RangeTable:
        """From the cost of reaching each cut, to that of reaching each with one more shard on `device`."""
        extended: RangeTable = np.minimum((reached[..., :, None] + self._table(device)).min(axis=-2), NEVER)
        return extended

    def sequence(self, order: Sequence[PlannedDevice]) -> Layout | None:
        """The best cuts for exactly these devices, in this order."""
        reached = [self._start]
        for device in order:
            reached.append(self._extend(reached[-1], device))
        total = int(reached[-1][-1])
        if total == NEVER or len(order) > MAX_SHARDS:
            return None
        cuts, end = [], self._layers
        for device, before in zip(order[::-1], reached[-2::-1], strict=True):
            # Of equal cuts take the latest, so that spare layers go to the earlier shards.
            start = self._layers - int((before + self._table(device)[:, end])[::-1].argmin())
            precision = next(p for p in self._limits.precisions if self._limits.fits(device, p)[start, end])
            cuts.append(Cut(device, start, end, precision))
            end = start
        return Layout(tuple(cuts[::-1]), total // self._unit, total + sum(self._hop(*pair) for pair in pairwise(order)))

    def subsequence(self, order: Sequence[PlannedDevice], count: int | None) -> Layout | None:
        """The best layout that keeps this order but may skip devices. With `count`, it has that many shards."""
        size = len(order)
        # best[i, k, e]: device i holds shard k, which ends at e. Without a count, k stays 0.
        best = np.full((size, count or 1, self._layers + 1), NEVER, dtype=np.int64)
        hops = [np.array([self._hop(a, b) for a in order[:i]], dtype=np.int64) for i, b in enumerate(order)]
        shift = 1 if count else 0

        def arriving(i: int) -> RangeTable:
            reached = np.full(best.shape[1:], NEVER, dtype=np.int64)
            before = best[:i, : best.shape[1] - shift] + hops[i][:, None, None]
            reached[shift:] = before.min(axis=0, initial=NEVER)
            reached[0, 0] = 0
            return reached

        for i, device in enumerate(order):
            possible = slice(max(0, count - size + i), i + 1) if count else slice(None)
            best[i, possible] = self._extend(arriving(i)[possible], device)
        if not size or best[:, -1, -1].min() == NEVER:
            return None
        i, k, end = int(best[:, -1, -1].argmin()), best.shape[1] - 1, self._layers
        chosen = [order[i]]
        while end := int((arriving(i)[k] + self._table(order[i])[:, end]).argmin()):
            k -= shift
            i = int((best[:i, k, end] + hops[i]).argmin())
            chosen.append(order[i])
        return self.sequence(chosen[::-1])

    def any_order(self, rankings: Sequence[Sequence[PlannedDevice]], count: int | None) -> Layout | None:
        """The best layout on any of the devices, of which each ranking lists some, most promising first.

        Exact for a few devices. For more, it searches the heads of the rankings and then perfects what it found.
        """
        devices = list(dict.fromkeys(device for ranking in rankings for device in ranking))
        if len(devices) <= EXACT_DEVICES:
            return self._exact(devices, count)
        heads = list(dict.fromkeys(device for ranking in rankings for device in ranking[: count or MAX_SHARDS]))
        found = self.subsequence(sorted(heads, key=lambda device: device.pool.place), count)
        if found is None or found.loss:
            largest = sorted(devices, key=lambda device: -device.budget)[: count or MAX_SHARDS]
            tight = (self.subsequence(self._with_best_ends(largest, p), count) for p in self._limits.precisions)
            found = cheapest(found, *tight)
        if found is None or len(found.cuts) <= EXACT_DEVICES:
            few = list(dict.fromkeys([*(found.devices if found else largest), *heads]))[:EXACT_DEVICES]
            found = cheapest(found, self._exact(few, count))
        return found

    def _with_best_ends(self, devices: list[PlannedDevice], precision: Precision) -> list[PlannedDevice]:
        """Put first and last the devices that lose the fewest layers to the embeddings and the head."""
        if len(devices) < 2:
            return devices
        held = [self._limits.widths() * self._limits.fits(device, precision) for device in devices]
        middle = np.array([table[1:, :-1].max() for table in held])
        first, last = (np.array([end.max() or -self._layers for end in ends]) for ends in _ends(held))
        lost = (middle - first)[:, None] + (middle - last)[None, :]
        np.fill_diagonal(lost, NEVER)
        a, b = divmod(int(lost.argmin()), len(devices))
        return [devices[a], *(device for i, device in enumerate(devices) if i not in (a, b)), devices[b]]

    def _exact(self, devices: list[PlannedDevice], count: int | None) -> Layout | None:
        size = len(devices)
        hops = np.array([[self._hop(a, b) for b in devices] for a in devices], dtype=np.int64)
        # best[used, i, e]: the devices in the bit set `used` hold the layers up to e, and i holds the last of them.
        best = np.full((2**size, size, self._layers + 1), NEVER, dtype=np.int64)

        def arriving(used: int, i: int) -> RangeTable:
            return (best[used] + hops[:, i, None]).min(axis=0, initial=NEVER) if used else self._start

        for used in range(2**size):
            if used.bit_count() < (count or size) and (not used or best[used].min() < NEVER):
                for i in (i for i in range(size) if not used >> i & 1):
                    best[used | 1 << i, i] = self._extend(arriving(used, i), devices[i])
        # Of equal layouts take the first devices, in their order.
        endings = [
            (int(best[used, i, -1]), used, -i)
            for used in range(2**size)
            if count in (None, used.bit_count())
            for i in range(size)
        ]
        total, used, i = min(endings, default=(NEVER, 0, 0))
        if total == NEVER:
            return None
        i, end = -i, self._layers
        chosen = [devices[i]]
        while used := used ^ 1 << i:
            end = int((arriving(used, i) + self._table(devices[i])[:, end]).argmin())
            i = size - 1 - int((best[used, :, end] + hops[:, i])[::-1].argmin())
            chosen.append(devices[i])
        return self.sequence(chosen[::-1])


def _ends(tables: list[RangeTable]) -> tuple[list[RangeTable], list[RangeTable]]:
    return [table[0] for table in tables], [table[:, -1] for table in tables]
