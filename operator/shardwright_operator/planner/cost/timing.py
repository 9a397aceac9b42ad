"""The time model: how fast devices and links are, as measured where they have been and as estimated elsewhere."""

from collections import defaultdict
from collections.abc import Callable, Collection
from statistics import median

from shardwright.api.plan import CPU
from shardwright.api.status import DeviceSpeed, Measurements, RoundTrip, Samples
from shardwright_operator.planner.cost.samples import bounds, round_trip_bounds
from shardwright_operator.planner.inventory.pools import DevicePool, Inventory

SLOW_LINE_BYTES_PER_SECOND = 100e6 / 8  # a source's speed is not measured, so a home's internet line is assumed
EXPERT_HANDOVER_SECONDS = 100e-6  # for a layer whose experts are in host RAM: to the CPU and back
DEFAULT_LINK_BYTES_PER_SECOND = 1e9 / 8  # until a link has been measured
_SAME_NODE_BYTES_PER_SECOND = 10e9 / 8
_HANDOVER_SECONDS = 200e-6  # waking the next worker, beside the link's own delay
# Estimates of round trips, in seconds.
_SAME_NODE = 0.1e-3
_SAME_ZONE = 0.5e-3
_SAME_REGION = 2e-3
_BETWEEN_REGIONS = 40e-3


class Timing:
    """The speed of each device pool, and the delay and bandwidth between any two."""

    def __init__(
        self,
        inventory: Inventory,
        measurements: Measurements,
        speed_of: Callable[[DeviceSpeed], float] = lambda item: item.bytes_per_second,
        microseconds_of: Callable[[RoundTrip], float] = lambda item: item.microseconds,
        bandwidth_of: Callable[[int, Samples | None], float] = lambda value, samples: value,
    ) -> None:
        self._speeds = {(item.node, item.resource, item.slot): speed_of(item) for item in measurements.speeds}
        self._round_trips = {tuple(item.nodes): microseconds_of(item) / 1e6 for item in measurements.round_trips}
        # An untried device is taken to miss its estimate as its kind does. Otherwise each would look better than
        # those in use, and the model would tour them all.
        measured_over_estimated = defaultdict(list)
        for pool in inventory.pools if self._speeds else ():
            if measured := self._measured(pool):
                measured_over_estimated[pool.is_gpu].append(measured / pool.speed)
        self._correction = {is_gpu: median(ratios) for is_gpu, ratios in measured_over_estimated.items()}
        between_nodes = [seconds for nodes, seconds in self._round_trips.items() if nodes[0] != nodes[-1]]
        self._usual_round_trip = min(between_nodes, default=_SAME_ZONE)
        self._bandwidths = {
            tuple(item.nodes): bandwidth_of(item.bytes_per_second, item.bandwidth_samples)
            for item in measurements.round_trips
            if item.bytes_per_second
        }
        self._best_bandwidth_of: dict[str, float] = {}
        for nodes, bandwidth in self._bandwidths.items():
            for node in nodes:
                self._best_bandwidth_of[node] = max(bandwidth, self._best_bandwidth_of.get(node, 0))
        self._usual_bandwidth = max(self._bandwidths.values(), default=DEFAULT_LINK_BYTES_PER_SECOND)

    @classmethod
    def at_extreme(cls, inventory: Inventory, measurements: Measurements, fastest: bool) -> "Timing":
        """Returns the timing with every figure at the best or at the worst that noise allows."""
        return cls(
            inventory,
            measurements,
            lambda item: bounds(item.bytes_per_second, item.samples)[1 if fastest else 0],
            lambda item: round_trip_bounds(item.microseconds, item.samples)[0 if fastest else 1],
            lambda value, samples: bounds(value, samples)[1 if fastest else 0],
        )

    def speed(self, pool: DevicePool) -> float:
        """Returns the bytes of weights that a device goes through in a second of decode."""
        return self._measured(pool) or pool.speed * self._correction.get(pool.is_gpu, 1.0)

    def host_speed(self, pool: DevicePool) -> float:
        """Returns the same for the CPU beside a GPU."""
        return self._speeds.get((pool.node, CPU, None)) or pool.host_speed * self._correction.get(False, 1.0)

    def has_measured(self, pools: Collection[DevicePool]) -> bool:
        return all(map(self._measured, pools))

    def hop_seconds(self, a: DevicePool, b: DevicePool) -> float:
        """Returns the time to hand a step from one shard to the next, without that of its bytes."""
        return _HANDOVER_SECONDS + self.round_trip_seconds(a, b) / 2

    def bandwidth(self, a: DevicePool, b: DevicePool) -> float:
        """Returns a link's bytes per second. An untried one is no faster than the best that either node has shown."""
        if a.node == b.node:
            return max(_SAME_NODE_BYTES_PER_SECOND, self._usual_bandwidth)
        if measured := self.measured_bandwidth(a, b):
            return measured
        usual = self._usual_bandwidth
        return min(self._best_bandwidth_of.get(a.node, usual), self._best_bandwidth_of.get(b.node, usual))

    def measured_bandwidth(self, a: DevicePool, b: DevicePool) -> float | None:
        return self._bandwidths.get((a.node, b.node) if a.node < b.node else (b.node, a.node))

    def round_trip_seconds(self, a: DevicePool, b: DevicePool) -> float:
        measured = self._round_trips.get((a.node, b.node) if a.node < b.node else (b.node, a.node))
        if measured is not None:
            return measured
        if a.node == b.node:
            return min(_SAME_NODE, self._usual_round_trip)
        if a.location == b.location:
            return self._usual_round_trip
        is_same_region = a.location[0] == b.location[0]
        return max(_SAME_REGION if is_same_region else _BETWEEN_REGIONS, self._usual_round_trip)

    def _measured(self, pool: DevicePool) -> float | None:
        of_its_own = self._speeds.get((pool.node, pool.resource, pool.slot))
        return of_its_own or self._speeds.get((pool.node, pool.resource, None))
