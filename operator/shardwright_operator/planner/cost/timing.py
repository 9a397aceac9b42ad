"""The time model: how fast devices and links are, as measured where they have been and as estimated elsewhere."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean, median

from shardwright.api.plan import CPU, ReplicaPlan
from shardwright.api.status import DeviceSpeed, Measurements, RoundTrip
from shardwright.protocol.control import WorkerReport
from shardwright_operator.planner.inventory.nodes import DevicePool, Inventory

_HANDOVER_SECONDS = 200e-6  # waking the next worker, beside the link's own delay
# Estimates of round trips, in seconds.
_SAME_NODE = 0.1e-3
_SAME_ZONE = 0.5e-3
_SAME_REGION = 2e-3
_BETWEEN_REGIONS = 40e-3
_NOTABLE_FACTOR = 1.25  # smaller changes are noise, and not worth a write to status
_NOTABLE_MICROSECONDS = 500


class Timing:
    """The speed of each device pool, and the delay between any two."""

    def __init__(self, inventory: Inventory, measurements: Measurements) -> None:
        self._speeds = {(item.node, item.resource): item.bytes_per_second for item in measurements.speeds}
        self._round_trips = {tuple(item.nodes): item.microseconds / 1e6 for item in measurements.round_trips}
        # An untried device is taken to miss its estimate as its kind does. Otherwise each would look better than
        # those in use, and the model would tour them all.
        measured_over_estimated = defaultdict(list)
        for pool in inventory.pools:
            if measured := self._speeds.get((pool.node, pool.resource)):
                measured_over_estimated[pool.resource == CPU].append(measured / pool.speed)
        self._correction = {is_cpu: median(ratios) for is_cpu, ratios in measured_over_estimated.items()}
        between_nodes = [seconds for nodes, seconds in self._round_trips.items() if nodes[0] != nodes[-1]]
        self._usual_round_trip = min(between_nodes, default=_SAME_ZONE)

    def speed(self, pool: DevicePool) -> float:
        """Returns the bytes of weights that a device goes through in a second of decode."""
        estimate = pool.speed * self._correction.get(pool.resource == CPU, 1.0)
        return self._speeds.get((pool.node, pool.resource)) or estimate

    def hop_seconds(self, a: DevicePool, b: DevicePool) -> float:
        """Returns the time to hand a step from one shard to the next."""
        return _HANDOVER_SECONDS + self.round_trip_seconds(a, b) / 2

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


def update_measurements(
    stored: Measurements, plan: ReplicaPlan, reports: Mapping[str, WorkerReport], nodes: set[str]
) -> Measurements:
    """Folds what the workers of `plan` report into what is stored, and forgets all but these nodes."""
    reported_speeds, reported_trips = defaultdict(list), defaultdict(list)
    for shard in plan.shards:
        report = reports.get(shard.worker)
        if report is None or shard.node not in nodes:
            continue
        if report.bytes_per_second:
            reported_speeds[shard.node, shard.resource].append(report.bytes_per_second)
        for name, link in report.links.items():
            peer = plan.shard(name)
            if peer and peer.node in nodes and link.round_trip_microseconds:
                reported_trips[tuple(sorted((shard.node, peer.node)))].append(link.round_trip_microseconds)

    speeds = {(item.node, item.resource): item.bytes_per_second for item in stored.speeds if item.node in nodes}
    # Speeds are stored all together or not at all: only their ratios matter.
    if sum(map(len, reported_speeds.values())) == len(plan.shards):
        fresh = {pool: int(fmean(values)) for pool, values in reported_speeds.items()}
        if any(_is_notable(speeds.get(pool), speed) for pool, speed in fresh.items()):
            speeds |= fresh
    trips = {tuple(item.nodes): item.microseconds for item in stored.round_trips if nodes.issuperset(item.nodes)}
    for pair, values in reported_trips.items():
        if _is_notable(trips.get(pair), min(values), least_difference=_NOTABLE_MICROSECONDS):
            trips[pair] = min(values)
    return Measurements(
        speeds=[
            DeviceSpeed(node=node, resource=resource, bytes_per_second=speed)
            for (node, resource), speed in sorted(speeds.items())
        ],
        round_trips=[RoundTrip(nodes=list(pair), microseconds=value) for pair, value in sorted(trips.items())],
    )


def _is_notable(old: int | None, new: int, least_difference: int = 0) -> bool:
    if old is None:
        return True
    return max(old, new) > _NOTABLE_FACTOR * min(old, new) and abs(old - new) > least_difference
