"""The operator's metrics. They are read when scraped, so those of a deleted InferenceCluster go with it."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager

from aiohttp import web
from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from shardwright.runtime.metrics import CONTENT_TYPE, exposition
from shardwright_operator.http_server import serve
from shardwright_operator.kube.manager import Manager
from shardwright_operator.policy.causes import PlanCause

METRICS_PORT = 8081
_MODEL = ["namespace", "model"]


class OperatorMetrics(Collector):
    def __init__(self, supervisor: Manager) -> None:
        self._supervisor = supervisor

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("shardwright_leader", "1 in the replica that acts.", self._supervisor.is_running)
        if not self._supervisor.is_running:  # or sums over replicas would count twice
            return
        conditions = GaugeMetricFamily(
            "shardwright_condition", "1 for each condition as it is.", labels=[*_MODEL, "condition", "status", "reason"]
        )
        changes = CounterMetricFamily("shardwright_plan_changes", "New epochs, by cause.", labels=[*_MODEL, "cause"])
        failures = CounterMetricFamily("shardwright_turns_failed", "Turns of the loop that failed.", labels=_MODEL)
        supervised = self._supervisor.supervised()
        for cluster, loop in supervised:
            model = [cluster["metadata"]["namespace"], cluster["metadata"]["name"]]
            # As stored, since a loop decides nothing for a spec that is refused or a status of a later version.
            for item in cluster.get("status", {}).get("conditions", []):
                conditions.add_metric([*model, item["type"], item["status"], item["reason"]], 1)
            for cause in PlanCause:
                changes.add_metric([*model, cause], loop.plan_changes[cause])
            failures.add_metric(model, loop.failed_turns)
        yield GaugeMetricFamily("shardwright_models", "How many InferenceClusters there are.", len(supervised))
        yield from (conditions, changes, failures)


@asynccontextmanager
async def export(supervisor: Manager, host: str | None = None, port: int = METRICS_PORT) -> AsyncIterator[int]:
    """Serves /metrics meanwhile, and gives its port."""
    registry = CollectorRegistry()
    registry.register(OperatorMetrics(supervisor))
    ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=exposition(registry), headers={"Content-Type": CONTENT_TYPE})

    async with serve([web.get("/metrics", metrics)], host, port) as bound:
        yield bound
