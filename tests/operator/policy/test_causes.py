"""What the reconciler counts and tells of its decisions."""

import asyncio
from contextlib import nullcontext

import pytest

from shardwright.protocol.control import GATEWAY
from shardwright_operator.members.monitor import Monitor
from shardwright_operator.platform import Snapshot
from shardwright_operator.policy.causes import cause_of
from shardwright_operator.reconciler import Reconciler
from tests.operator.policy.world import Machine, World, serving_world


def causes(world, seconds):
    found = []
    for _ in range(seconds):
        old = world.status.plan
        world.tick()
        if world.status.plan.epoch != old.epoch:
            found.append(cause_of(old, world.status.plan, world.status.suspects, world.spec_and_inventory()[1]))
    return found


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"down_since": 1030}, "failure"), ({"cordoned": True}, "node_left"), ({"loss": 0.3}, "packet_loss")],
)
def test_a_node_is_dropped_and_comes_back(change, cause):
    world = serving_world()
    well = world.machines["c"]
    world.machines["c"] = Machine(8, **change)
    assert causes(world, 30) == [cause]
    world.machines["c"] = well
    assert causes(world, 60) == ["rebalance"]


def test_edits_and_links():
    world = serving_world(shards=[{"node": name} for name in "abc"])
    world.spec_fields["cacheTokens"] = 8192
    assert causes(world, 10) == ["spec"]
    world.image = "second"
    assert causes(world, 20) == ["pods"]
    world.machines["c"].loss = 0.1
    assert causes(world, 30) == ["link_precision"]
    plan = world.status.plan
    other = plan.model_copy(update={"model": plan.model.model_copy(update={"commit": "new"})})
    assert cause_of(plan, other, [], world.spec_and_inventory()[1]) == "model"


class Replay:
    """A platform that shows a reconciler the same world at every reconcile. What the reconciler does has no effect."""

    def __init__(self, world):
        self.world = world
        self.status = world.status
        self.events = []
        self.reconciled = asyncio.Semaphore(0)

    async def observe(self, fresh):
        spec, inventory = self.world.spec_and_inventory()
        return Snapshot("test", "uid", spec, 1, self.status, inventory, {}, "", self.world.image)

    async def track(self, uid, instances):
        return {name: self.world.probe_result(name) for name in [GATEWAY, *self.world.processes]}

    def planning_lock(self):
        return nullcontext()

    async def record(self, decision):
        self.status = decision.status
        self.events += [event.reason for event in decision.events]

    async def apply(self, snapshot, decision, assignment):
        self.reconciled.release()


def three_reconciles(world, monkeypatch):
    async def run():
        running = asyncio.create_task(reconciler.run())
        for _ in range(3):
            await platform.reconciled.acquire()
            reconciler.wake()
        running.cancel()
        await asyncio.wait([running])

    platform = Replay(world)
    reconciler = Reconciler(platform)
    monkeypatch.setattr(Monitor, "track", platform.track)
    asyncio.run(run())
    return reconciler, platform.events


def test_a_new_plan_is_counted_once(monkeypatch):
    reconciler, events = three_reconciles(World({"a": Machine(16)}), monkeypatch)
    assert (reconciler.plan_changes, events) == ({"first": 1}, ["Planned"])


def test_a_frozen_worker_that_is_slow_to_end_is_told_of_once(monkeypatch):
    world = serving_world()
    world.processes[world.worker_on("a")].frozen_since = world.now
    world.now += 5
    assert three_reconciles(world, monkeypatch)[1].count("WorkerRestarted") == 1
