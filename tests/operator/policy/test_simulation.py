"""Random sequences of faults. SIMULATED_RUNS sets how many."""

import os
import random
from collections import Counter

import pytest

from shardwright.errors import NoFitError
from shardwright.quantity import GIB
from shardwright_operator.planner.inventory.findings import corrected
from shardwright_operator.planner.planner import make_plan
from shardwright_operator.planner.request import PlanRequest
from tests.operator.policy.world import Machine, World
from tests.support.planning import MODEL, profile

RUNS = int(os.environ.get("SIMULATED_RUNS", 100))
BATCH = 100


def inject_fault(world, rng, scales):
    machine = rng.choice(list(world.machines.values()))
    worker = rng.choice(list(world.processes)) if world.processes else None
    match rng.randrange(15 if scales else 11):
        case 0:
            machine.down_since = None if machine.down_since else world.now
        case 1:
            machine.cordoned = not machine.cordoned
        case 2:
            machine.loss = 0 if machine.loss else rng.choice([0.02, 0.1, 0.25])
        case 3:
            machine.crashing = not machine.crashing
        case 4:
            machine.gib = rng.randint(2, 10)
        case 5 if worker:
            world.kill(worker)
        case 6 if worker:
            world.processes[worker].frozen_since = world.now
        case 7:
            world.spec_fields["strategy"] = rng.choice(["Fastest", "Pack", "Even", "Proportional"])
        case 8:
            world.image = str(world.now)
        case 9:
            machine.taken = 0 if machine.taken else rng.choice([0.5, 1.5])
        case 11 | 12:
            world.spec_fields["replicas"] = rng.randint(0, 3)
        case 13:
            world.revision = str(world.now)
        case 14:
            world.answering = set() if world.answering else set(world.connected)
        case _:
            world.restart_operator()


def checked_tick(world, seconds):
    before = world.status
    world.tick(seconds)
    status = world.status
    layers = list(range(len(world.profile.layers)))
    new = [plan for plan in status.plans if plan.epoch > before.epoch]
    assert [plan.epoch for plan in new] == list(range(before.epoch + 1, status.epoch + 1))
    for plan in new:
        assert [layer for first, *_ in plan.groups for layer in first.layers] == layers
        for name in {shard.node for shard in plan.shards}:
            check_budget(world, name)
    owners = {(shard.node, plan.replica) for plan in status.plans for shard in plan.shards}
    assert len(owners) == len(dict(owners)), "two replicas share a node"
    newest = {plan.replica: plan for plan in status.plans}
    for old in before.previous_plan.split() if before.previous_plan else []:
        # A plan that still works is given up only for one that is loaded everywhere.
        if old.epoch in [plan.epoch for plan in world.open] and old.epoch not in [p.epoch for p in status.plans]:
            assert newest[old.replica].epoch > before.epoch
    if status.holds("Ready") and world.serving is None:
        pytest.fail("Ready, though nothing serves")


def check_budget(world, name):
    """With both epochs loaded. A worker holds a layer once for each precision, and a cache for each range."""
    machine = world.machines[name]
    weights = set()
    caches = set()
    for shard in (shard for plan in world.status.plans for shard in plan.shards if shard.node == name):
        shares = (shard.slice.heads, shard.slice.feed) if shard.slice else ()
        least = min(((share.end - share.start) / share.of for share in shares), default=1)
        weights |= {(shard.worker, layer, shard.weights, least) for layer in shard.layers}
        caches.add((shard.worker, shard.layers, shard.weights, least))
    held = sum(world.profile.layers[layer].weights[precision] * share for _, layer, precision, share in weights)
    held += sum(len(layers) * GIB // 16 * share for _, layers, _, share in caches)
    assert held <= machine.gib * GIB
    assert not machine.gpu or len({worker for worker, *_ in weights}) == 1


def simulate(seed):
    rng = random.Random(seed)
    scales = seed % 5 == 0
    names = "abcdef"[: rng.randint(2, 6 if scales else 4)]
    machines = {name: Machine(rng.randint(2, 10), rng.random() < 0.7) for name in names}
    count = {"shardCount": rng.randint(1, min(len(machines), 4))} if rng.random() < 0.5 else {}
    count |= {"replicas": 2} if scales else {}
    world = World(machines, rng.randint(4, 12), seed, minimum=rng.choice(["Full", "Int4"]), **count)
    if seed % 7 == 0:
        world.profile = profile([GIB] * len(world.profile.layers), cache_per_token=GIB // 65536, kv_heads=8)
        is_even = count.get("shardCount", 2) % 2 == 0
        world.spec_fields["parallelism"] = {"mode": rng.choice(["Tensor", "Hybrid"]) if is_even else "Tensor"}
    for _ in range(rng.randint(3, 8)):
        for _ in range(rng.randint(1, 4)):
            checked_tick(world, rng.choice([1, 3, 8]))
        inject_fault(world, rng, scales)
    # What is broken now stays broken.
    quiet = 0
    world.answering = set()
    for _ in range(80):
        before = world.status
        checked_tick(world, 40)
        waiting = any(entry.left_out and entry.good_since for entry in world.status.suspects)
        waiting |= any(gpu.larger_since for gpu in world.status.gpus or [])
        same = (before.conditions, before.epoch) == (world.status.conditions, world.status.epoch)
        quiet = quiet + 1 if same and not waiting else 0
        if quiet == 4:
            break
    else:
        pytest.fail("it never settles")
    spec, inventory = world.spec_and_inventory([name for name, m in machines.items() if m.down_since or m.crashing])
    inventory = corrected(inventory, world.status.gpus or [], 0)
    if not spec.replicas:
        assert (world.processes, world.status.condition("Ready").reason) == ({}, "ScaledToZero")
        return "off"
    try:
        make_plan(PlanRequest(spec, MODEL, world.profile, inventory))
    except NoFitError:
        assert world.status.holds("Stalled") or world.status.holds("Ready")
        return "nothing fits"
    assert world.open
    assert not world.status.holds("Reconciling")
    is_short = world.status.condition("Degraded").reason == "ReplicasMissing" or world.status.holds("Stalled")
    if is_short and spec.replicas > 1:
        return "some serve"
    assert {plan.epoch for plan in world.open} == {plan.epoch for plan in world.status.plans}
    assert len(world.open) == spec.replicas
    assert [c.type for c in world.status.conditions if c.status == "True" and c.type != "Degraded"] == ["Ready"]
    return "serving"


@pytest.mark.parametrize("first", range(0, RUNS, BATCH))
def test_random_faults_end_in_a_settled_plan(first):
    outcomes = Counter()
    for seed in range(first, first + BATCH):
        try:
            outcomes[simulate(seed)] += 1
        except BaseException as error:
            error.add_note(f"seed {seed}")
            raise
    assert outcomes["serving"] > BATCH / 3
    assert outcomes["nothing fits"]
