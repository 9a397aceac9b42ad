"""What the metrics of the operator, gateways and workers have in common."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardwright.protocol.control import GATEWAY, Assignment, LinkReport

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(registry: CollectorRegistry) -> bytes:
    disable_created_metrics()  # type: ignore[no-untyped-call]  # they would double every counter's series
    return generate_latest(registry)


class RoundTripMetric(Collector):
    """Of the link that a member sends on, in the newest plan that it is part of."""

    def __init__(
        self, member: str, assignment: Callable[[], Assignment | None], links: Callable[[], Mapping[str, LinkReport]]
    ) -> None:
        self._member, self._assignment, self._links = member, assignment, links

    def collect(self) -> Iterator[Metric]:
        trips = GaugeMetricFamily(
            "shardwright_link_round_trip_seconds", "The least time there and back lately.", labels=["from", "to"]
        )
        assignment, hops = self._assignment(), dict[str, tuple[str, list[str]]]()
        for plan in assignment.plans if assignment else []:
            route = [(GATEWAY, GATEWAY), *((shard.worker, shard.name) for shard in plan.shards), (GATEWAY, GATEWAY)]
            hops |= {member: (peer, [start, end]) for (member, start), (peer, end) in pairwise(route)}
        if self._member in hops:
            peer, ends = hops[self._member]
            if (link := self._links().get(peer)) and link.round_trip_microseconds:
                trips.add_metric(ends, link.round_trip_microseconds / 1e6)
        yield trips
