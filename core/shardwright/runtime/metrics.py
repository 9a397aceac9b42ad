"""The Prometheus helpers that the operator, gateways and workers share."""

from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise

from prometheus_client import CollectorRegistry, disable_created_metrics, generate_latest
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardwright.protocol.control import GATEWAY, Assignment, LinkReport

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"


def exposition(registry: CollectorRegistry) -> bytes:
    """Render a registry in Prometheus' text format."""
    disable_created_metrics()  # type: ignore[no-untyped-call]  # they would double every counter's series
    return generate_latest(registry)


class RoundTripMetric(Collector):
    """A collector for the round-trip time of the link that a member sends on, in the newest plan that it is part of."""

    def __init__(
        self, member: str, assignment: Callable[[], Assignment | None], links: Callable[[], Mapping[str, LinkReport]]
    ) -> None:
        self._member = member
        self._assignment = assignment
        self._links = links

    def collect(self) -> Iterator[Metric]:
        gauge = GaugeMetricFamily(
            "shardwright_link_round_trip_seconds", "The least time there and back lately.", labels=["from", "to"]
        )
        if next_hop := self._next_hop():
            peer, labels = next_hop
            link = self._links().get(peer)
            if link and link.round_trip_microseconds:
                gauge.add_metric(labels, link.round_trip_microseconds / 1e6)
        yield gauge

    def _next_hop(self) -> tuple[str, list[str]] | None:
        """Return the member that this one sends to, and the labels of the link's two ends."""
        assignment = self._assignment()
        if assignment is None:
            return None
        next_hop = None
        for plan in assignment.plans:
            route = [(GATEWAY, GATEWAY), *((shard.worker, shard.name) for shard in plan.shards), (GATEWAY, GATEWAY)]
            for (sender, sender_label), (receiver, receiver_label) in pairwise(route):
                if sender == self._member:
                    next_hop = receiver, [sender_label, receiver_label]
        return next_hop
