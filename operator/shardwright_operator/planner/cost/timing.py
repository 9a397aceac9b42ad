"""How long a token takes on devices and links: as measured where it has been, as estimated elsewhere."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean, median

from shardwright.api.plan import CPU, ReplicaPlan
from shardwright.api.status import DeviceSpeed, Measurements, RoundTrip
from shardwright.protocol.control import WorkerReport
from shardwright_operator.planner.inventory.nodes import DevicePool, Inventory

_HANDOVER_SECONDS = 200e-6  # waking the next worker, beside the link's own delay
_SAME_NODE, _SAME_ZONE, _SAME_REGION, _FAR = 0.1e-3, 0.5e-3, 2e-3, 40e-3  # round trips
_NOTABLE = 1.25  # smaller changes are noise, and not worth a write to status
_NOTABLE_MICROSECONDS = 500


class Timing:
    def __init__(self, inventory: Inventory, measurements: Measurements) -> None:
        self._speeds = {(item.node, item.resource): item.bytes_per_second for item in measurements.speeds}
        self._trips = {tuple(item.nodes): item.microseconds / 1e6 for item in measurements.round_trips}
        # An untried device is taken to miss its estimate as its kind does. Otherwise each would look better than
        # those in use, and the model would tour them all.
        misses = defaultdict(list)
        for pool in inventory.pools:
            if measured := self._speeds.get((pool.node, pool.resource)):
                misses[pool.resource == CPU].append(measured / pool.speed)
        self._correction = {kind: median(ratios) for kind, ratios in misses.items()}
        apart = [seconds for nodes, seconds in self._trips.items() if nodes[0] != nodes[-1]]
        self._usual_trip = min(apart, default=_SAME_ZONE)

    def speed(self, pool: DevicePool) -> float:
        estimate = pool.speed * self._correction.get(pool.resource == CPU, 1.0)
        return self._speeds.get((pool.node, pool.resource)) or estimate

    def hop(self, a: DevicePool, b: DevicePool) -> float:
        return _HANDOVER_SECONDS + self.trip(a, b) / 2

    def trip(self, a: DevicePool, b: DevicePool) -> float:
        trip = self._trips.get((a.node, b.node) if a.node < b.node else (b.node, a.node))
        if trip is None and a.node == b.node:
            trip = min(_SAME_NODE, self._usual_trip)
        elif trip is None:
            distance = 0 if a.place == b.place else _SAME_REGION if a.place[0] == b.place[0] else _FAR
            trip = max(distance, self._usual_trip)
        return trip


def record(old: Measurements, plan: ReplicaPlan, reports: Mapping[str, WorkerReport], nodes: set[str]) -> Measurements:
    """Fold what the workers of `plan` report into what is stored, and forget nodes that are gone."""
    speeds = {(item.node, item.resource): item.bytes_per_second for item in old.speeds if item.node in nodes}
    trips = {tuple(item.nodes): item.microseconds for item in old.round_trips if nodes.issuperset(item.nodes)}
    seen_speeds, seen_trips = defaultdict(list), defaultdict(list)
    working = [(s, reports[s.worker]) for s in plan.shards if s.worker in reports and s.node in nodes]
    for shard, report in working:
        if report.bytes_per_second:
            seen_speeds[shard.node, shard.resource].append(report.bytes_per_second)
        for name, link in report.links.items():
            if (peer := plan.shard(name)) and peer.node in nodes and link.round_trip_microseconds:
                seen_trips[tuple(sorted((shard.node, peer.node)))].append(link.round_trip_microseconds)
    # Speeds are stored all together or not at all: only their ratios matter.
    if sum(map(len, seen_speeds.values())) == len(plan.shards):
        fresh = {key: int(fmean(values)) for key, values in seen_speeds.items()}
        if any(_differs(speeds.get(key), value, 0) for key, value in fresh.items()):
            speeds |= fresh
    for pair, values in seen_trips.items():
        if _differs(trips.get(pair), min(values), _NOTABLE_MICROSECONDS):
            trips[pair] = min(values)
    return Measurements(
        speeds=[
            DeviceSpeed(node=key[0], resource=key[1], bytes_per_second=value) for key, value in sorted(speeds.items())
        ],
        round_trips=[RoundTrip(nodes=list(pair), microseconds=value) for pair, value in sorted(trips.items())],
    )


def _differs(old: int | None, new: int, least: int) -> bool:
    return old is None or (max(old, new) > _NOTABLE * min(old, new) and abs(old - new) > least)
