"""The gateway's state as Prometheus metrics, read when they are scraped."""

from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardwright.control import GATEWAY
from shardwright_gateway.gateway import Gateway

_TOKEN_COUNTS = {
    "reused": "Tokens of prompts that were not computed again.",
    "guessed": "Tokens that speculation tried.",
    "accepted": "Guessed tokens that were right.",
}


class GatewayMetrics(Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway

    def collect(self) -> Iterator[Metric]:
        pipelines, serving, plan = self._gateway.pipelines.values(), self._gateway.serving(), self._gateway.plan()
        running, waiting = self._gateway.load()
        yield GaugeMetricFamily("shardwright_epoch", "The epoch that serves, or 0.", serving.epoch if serving else 0)
        yield GaugeMetricFamily("shardwright_requests_running", "Requests that hold cache.", running)
        yield GaugeMetricFamily("shardwright_requests_waiting", "Requests in the queue.", waiting)
        resumed = sum(pipeline.resumed for pipeline in pipelines)
        yield CounterMetricFamily("shardwright_requests_resumed", "Replays after a fault or a switch.", resumed)
        for name, meaning in _TOKEN_COUNTS.items():
            count = sum(getattr(pipeline.scheduler, name) for pipeline in pipelines)
            yield CounterMetricFamily(f"shardwright_tokens_{name}", meaning, count)
        cache = GaugeMetricFamily("shardwright_cache_tokens", "The attention cache, by use.", labels=["use"])
        for use, tokens in self._gateway.cache().items():
            cache.add_metric([use], tokens)
        yield cache
        ratios = GaugeMetricFamily(
            "shardwright_link_delivery_ratio",
            "The share of packets that a link delivers at the first try.",
            labels=["from", "to", "precision"],
        )
        shards = plan.shards if plan else []
        for shard, to in zip(shards, [*(shard.name for shard in shards[1:]), GATEWAY], strict=False):
            if shard.delivery_ratio is not None:
                ratios.add_metric([shard.name, to, shard.link], shard.delivery_ratio)
        yield ratios


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()
    gateway.meter.registry.register(GatewayMetrics(gateway))

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(gateway.meter.registry), media_type="text/plain; version=0.0.4")

    return router
