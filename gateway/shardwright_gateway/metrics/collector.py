"""The gateway's state as Prometheus metrics, read when they are scraped."""

from collections import Counter
from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardwright.protocol.control import GATEWAY
from shardwright.runtime.metrics import CONTENT_TYPE, exposition
from shardwright_gateway.engine.replica import Replica
from shardwright_gateway.gateway import Gateway

_COUNTERS = {
    "requests_resumed": "Replays after a fault or a switch.",
    "tokens_reused": "Tokens of prompts that were not computed again.",
    "tokens_guessed": "Tokens that speculation tried.",
    "tokens_accepted": "Guessed tokens that were right.",
}


def _counts(pipeline: Replica) -> Counter[str]:
    scheduler = pipeline.scheduler
    return Counter(
        requests_resumed=pipeline.resumed,
        tokens_reused=scheduler.reused,
        tokens_guessed=scheduler.guessed,
        tokens_accepted=scheduler.accepted,
    )


class GatewayMetrics(Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._pipelines: set[Replica] = set()
        self._of_closed = Counter[str]()

    def _totals(self) -> Counter[str]:
        """A pipeline closes when its model is replaced, and a counter that fell would read as a restart."""
        before, self._pipelines = self._pipelines, set(self._gateway.pipelines)
        self._of_closed = sum(map(_counts, before - self._pipelines), self._of_closed)
        return sum(map(_counts, self._pipelines), self._of_closed)

    def collect(self) -> Iterator[Metric]:
        totals, serving, plan = self._totals(), self._gateway.serving(), self._gateway.plan()
        running, waiting = self._gateway.load()
        newest, resting = serving[-1].epoch if serving else 0, self._gateway.is_scaled_to_zero
        yield GaugeMetricFamily("shardwright_epoch", "The newest epoch that serves, or 0.", newest)
        yield GaugeMetricFamily("shardwright_replicas_serving", "Pipelines that take requests.", len(serving))
        yield GaugeMetricFamily("shardwright_scaled_to_zero", "1 while it has no workers on purpose.", resting)
        yield GaugeMetricFamily("shardwright_requests_running", "Requests that hold cache.", running)
        yield GaugeMetricFamily("shardwright_requests_waiting", "Requests in the queue.", waiting)
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"shardwright_{name}", meaning, totals[name])
        cache = GaugeMetricFamily("shardwright_cache_tokens", "The attention cache, by use.", labels=["use"])
        for use, tokens in self._gateway.cache().items():
            cache.add_metric([use], tokens)
        yield cache
        ratios = GaugeMetricFamily(
            "shardwright_link_delivery_ratio",
            "The share of packets that a link delivers at the first try.",
            labels=["replica", "from", "to", "precision"],
        )
        for part in plan.split() if plan else []:
            for shard in (shard for shard in part.shards if shard.delivery_ratio is not None):
                to = next((other.name for other in part.receivers(shard)), GATEWAY)
                ratios.add_metric([str(part.replica), shard.name, to, shard.link], shard.delivery_ratio or 0)
        yield ratios


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()
    gateway.meter.registry.register(GatewayMetrics(gateway))

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(exposition(gateway.meter.registry), media_type=CONTENT_TYPE)

    return router
