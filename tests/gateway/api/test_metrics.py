"""The metrics that are read from the gateway's state."""

import asyncio

from shardwright.api.plan import ModelRef
from shardwright.protocol.control import Assignment
from shardwright_gateway.api.metrics import GatewayMetrics
from shardwright_gateway.engine.session import Caller
from shardwright_gateway.gateway import Gateway
from shardwright_operator.planner.planner import make_plan
from tests.support.manifests import node
from tests.support.planning import profile, request


def test_counters_do_not_fall_when_a_model_is_replaced(tmp_path):
    plan = make_plan(request(profile([1000]), [node("a")]))

    async def run():
        gateway = Gateway(Caller("uid", None), lambda _: 0)
        metrics, seen = GatewayMetrics(gateway), []
        for name in "aba":
            model = ModelRef(source=f"file://{tmp_path}/{name}")
            gateway.assign(Assignment(name="test", model=model, plans=[plan.model_copy(update={"model": model})]))
            gateway.replicas[0].resumed += 1
            values = {sample.name: sample.value for family in metrics.collect() for sample in family.samples}
            seen.append(values["shardwright_requests_resumed_total"])
            gateway.replicas[0].resumed += 10  # after the last scrape that it lives to see
        return seen

    assert asyncio.run(run()) == [1, 12, 23]
