"""Folding what workers report of their speed and their links into the measurements that status stores."""

from collections import defaultdict
from collections.abc import Mapping
from statistics import fmean

from shardwright.api.plan import CPU, ReplicaPlan
from shardwright.api.status import DeviceSpeed, Measurements, RoundTrip
from shardwright.protocol.control import WorkerReport
from shardwright_operator.planner.cost.samples import typical, with_bandwidth, with_round_trip, with_speed


def update_measurements(
    stored: Measurements, plan: ReplicaPlan, reports: Mapping[str, WorkerReport], nodes: set[str], now: float
) -> Measurements:
    """Folds what the workers of `plan` report into what is stored, and forgets all but these nodes."""
    reporting = [(shard, reports[shard.worker]) for shard in plan.shards if shard.worker in reports]
    reporting = [(shard, report) for shard, report in reporting if shard.node in nodes]
    reported_speeds, reported_trips, reported_bandwidths = defaultdict(list), defaultdict(list), defaultdict(list)
    # Speeds are stored all together or not at all, since it is their ratios that move layers.
    is_complete = sum(bool(report.bytes_per_second) for _, report in reporting) == len(plan.shards)
    for shard, report in reporting:
        if is_complete and report.bytes_per_second:
            slot = "" if shard.resource == CPU else shard.slot
            reported_speeds[shard.node, shard.resource, slot].append(report.bytes_per_second)
        if is_complete and report.host_bytes_per_second:
            reported_speeds[shard.node, CPU, ""].append(report.host_bytes_per_second)
        for name, link in report.links.items():
            peer = plan.shard(name)
            if peer and peer.node in nodes and link.round_trip_microseconds:
                pair = tuple(sorted((shard.node, peer.node)))
                reported_trips[pair].append(link.round_trip_microseconds)
                if peer.node != shard.node and link.bytes_per_second:
                    reported_bandwidths[pair].append(link.bytes_per_second)

    speeds = {(item.node, item.resource, item.slot or ""): item for item in stored.speeds if item.node in nodes}
    for key, values in reported_speeds.items():
        node, resource, slot = key
        samples = with_speed(speeds[key].samples if key in speeds else None, int(fmean(values)), now)
        speeds[key] = DeviceSpeed(
            node=node, resource=resource, slot=slot or None, bytes_per_second=typical(samples), samples=samples
        )
    trips = {tuple(item.nodes): item for item in stored.round_trips if nodes.issuperset(item.nodes)}
    for pair, values in reported_trips.items():
        samples = with_round_trip(trips[pair].samples if pair in trips else None, min(values), now)
        bandwidths = trips[pair].bandwidth_samples if pair in trips else None
        if len(reported_bandwidths[pair]) > 1:  # from both ends, so that the first figure is the slower direction's
            bandwidths = with_bandwidth(bandwidths, min(reported_bandwidths[pair]), now)
        trips[pair] = RoundTrip(
            nodes=list(pair),
            microseconds=typical(samples),
            samples=samples,
            bytes_per_second=typical(bandwidths) if bandwidths else None,
            bandwidth_samples=bandwidths,
        )
    return Measurements(
        speeds=[speeds[key] for key in sorted(speeds)], round_trips=[trips[pair] for pair in sorted(trips)]
    )
