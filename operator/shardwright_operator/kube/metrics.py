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
_MODEL_LABELS = ["namespace", "model"]


class OperatorMetrics(Collector):
    """The Prometheus collector for leadership, and for each model's conditions, plans and failed reconciles."""

    def __init__(self, manager: Manager) -> None:
        self._manager = manager

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("shardwright_leader", "1 in the replica that acts.", self._manager.is_running)
        if not self._manager.is_running:  # or sums over replicas would count twice
            return
        conditions = GaugeMetricFamily(
            "shardwright_condition",
            "1 for each condition as it is.",
            labels=[*_MODEL_LABELS, "condition", "status", "reason"],
        )
        changes = CounterMetricFamily(
            "shardwright_plan_changes", "New epochs, by cause.", labels=[*_MODEL_LABELS, "cause"]
        )
        failures = CounterMetricFamily("shardwright_turns_failed", "Reconciles that failed.", labels=_MODEL_LABELS)
        reconcilers = self._manager.reconcilers()
        for cluster, reconciler in reconcilers:
            model = [cluster["metadata"]["namespace"], cluster["metadata"]["name"]]
            # These are the stored ones, since a reconciler decides nothing for a refused spec or a newer status.
            for condition in cluster.get("status", {}).get("conditions", []):
                conditions.add_metric([*model, condition["type"], condition["status"], condition["reason"]], 1)
            for cause in PlanCause:
                changes.add_metric([*model, cause], reconciler.plan_changes[cause])
            failures.add_metric(model, reconciler.failed_reconciles)
        yield GaugeMetricFamily("shardwright_models", "How many InferenceClusters there are.", len(reconcilers))
        yield from (conditions, changes, failures)


@asynccontextmanager
async def serve_metrics(manager: Manager, host: str | None = None, port: int = METRICS_PORT) -> AsyncIterator[int]:
    """Serve /metrics for the length of the block, and yield its port."""
    registry = CollectorRegistry()
    registry.register(OperatorMetrics(manager))
    ProcessCollector(registry=registry)

    async def metrics(_: web.Request) -> web.Response:
        return web.Response(body=exposition(registry), headers={"Content-Type": CONTENT_TYPE})

    async with serve([web.get("/metrics", metrics)], host, port) as bound_port:
        yield bound_port
