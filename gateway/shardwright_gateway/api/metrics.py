"""The /metrics route, and the Prometheus metrics that are read from the gateway's state when they are scraped."""

from collections import Counter
from collections.abc import Iterator

from fastapi import APIRouter, Response
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardwright.protocol.control import GATEWAY
from shardwright.runtime.metrics import CONTENT_TYPE, exposition
from shardwright_gateway.engine.replica import Replica
from shardwright_gateway.engine.speculation.grammar_proposer import GrammarProposer
from shardwright_gateway.engine.speculation.model_proposer import ModelProposer
from shardwright_gateway.engine.speculation.ngram_proposer import NgramProposer
from shardwright_gateway.gateway import Gateway

_COUNTERS = {
    "requests_resumed": "Replays after a fault or a switch.",
    "tokens_reused": "Tokens of prompts that were not computed again.",
    "tokens_guessed": "Draft tokens that speculative decoding proposed.",
    "tokens_accepted": "Draft tokens that were accepted.",
    "decode_steps": "Trips of an answer through the pipeline. With draft tokens, a trip can give several tokens.",
}
_PROPOSERS = (NgramProposer.name, ModelProposer.name, GrammarProposer.name)


def routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()
    gateway.meter.registry.register(GatewayMetrics(gateway))

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(exposition(gateway.meter.registry), media_type=CONTENT_TYPE)

    return router


class GatewayMetrics(Collector):
    """The collector of what serves, of the queue, of the KV cache and of the links' delivery ratios."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._replicas: set[Replica] = set()  # at the last scrape
        self._counts_of_closed = Counter[str]()

    def collect(self) -> Iterator[Metric]:
        serving = self._gateway.serving_plans()
        newest_epoch = serving[-1].epoch if serving else 0
        is_scaled_to_zero = self._gateway.is_scaled_to_zero
        running, waiting = self._gateway.request_counts()
        yield GaugeMetricFamily("shardwright_epoch", "The newest epoch that serves, or 0.", newest_epoch)
        yield GaugeMetricFamily("shardwright_replicas_serving", "Pipelines that take requests.", len(serving))
        yield GaugeMetricFamily(
            "shardwright_scaled_to_zero", "1 while it has no workers on purpose.", is_scaled_to_zero
        )
        yield GaugeMetricFamily("shardwright_requests_running", "Requests that hold KV cache.", running)
        yield GaugeMetricFamily("shardwright_requests_waiting", "Requests in the queue.", waiting)
        totals = self._totals()
        for name, meaning in _COUNTERS.items():
            yield CounterMetricFamily(f"shardwright_{name}", meaning, totals[name])
        yield _drafts_by_proposer(totals)
        yield self._kv_cache()
        yield from self._recovery()
        yield self._delivery_ratios()

    def _totals(self) -> Counter[str]:
        """Adds up the counters. Replicas that have closed still count, or the fall would read as a restart."""
        current = set(self._gateway.replicas)
        for closed in self._replicas - current:
            self._counts_of_closed += _counts(closed)
        self._replicas = current
        return sum(map(_counts, current), self._counts_of_closed)

    def _kv_cache(self) -> Metric:
        family = GaugeMetricFamily("shardwright_cache_tokens", "The KV cache, by use.", labels=["use"])
        for use, tokens in self._gateway.kv_cache_tokens().items():
            family.add_metric([use], tokens)
        return family

    def _recovery(self) -> Iterator[Metric]:
        recoveries, protection = self._gateway.recoveries, self._gateway.protection()
        yield CounterMetricFamily(
            "shardwright_tokens_recomputed",
            "Tokens that were computed again after a fault or a switch.",
            recoveries.recomputed_tokens,
        )
        yield CounterMetricFamily(
            "shardwright_tokens_restored",
            "Tokens that did not have to be computed again after a fault or a switch.",
            recoveries.restored_tokens,
        )
        yield GaugeMetricFamily(
            "shardwright_running_tokens", "Tokens that were computed for running requests.", protection.running_tokens
        )
        yield GaugeMetricFamily(
            "shardwright_protected_tokens",
            "Running tokens that would outlive the loss of any one worker.",
            protection.protected_tokens,
        )

    def _delivery_ratios(self) -> Metric:
        family = GaugeMetricFamily(
            "shardwright_link_delivery_ratio",
            "The share of packets that a link delivers at the first try.",
            labels=["replica", "from", "to", "precision"],
        )
        plan = self._gateway.plan()
        if plan is None:
            return family
        for replica_plan in plan.split():
            for shard in replica_plan.shards:
                if shard.delivery_ratio is not None:
                    receiver = next((other.name for other in replica_plan.receivers(shard)), GATEWAY)
                    labels = [str(replica_plan.replica), shard.name, receiver, shard.link]
                    family.add_metric(labels, shard.delivery_ratio)
        return family


def _drafts_by_proposer(totals: Counter[str]) -> Metric:
    family = CounterMetricFamily(
        "shardwright_draft_tokens", "Draft tokens, by where they came from.", labels=["proposer", "outcome"]
    )
    for proposer in _PROPOSERS:
        for outcome in ("proposed", "accepted"):
            family.add_metric([proposer, outcome], totals[f"{outcome} {proposer}"])
    return family


def _counts(replica: Replica) -> Counter[str]:
    scheduler = replica.scheduler
    drafts = scheduler.draft_counts
    by_proposer = Counter({f"proposed {name}": count for name, count in drafts.proposed.items()})
    by_proposer.update({f"accepted {name}": count for name, count in drafts.accepted.items()})
    return by_proposer + Counter(
        decode_steps=scheduler.decode_steps,
        requests_resumed=replica.resumed,
        tokens_reused=scheduler.prefix_cache_tokens,
        tokens_guessed=drafts.proposed.total(),
        tokens_accepted=drafts.accepted.total(),
    )
