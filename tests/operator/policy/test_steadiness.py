"""Measured speeds move layers only for a real and lasting gain."""

import random

import pytest

from shardwright.quantity import MIB
from tests.operator.policy.world import Machine, World
from tests.support.planning import profile


def four_nodes(speed_of):
    """The layers are so small that no download stands in a move's way."""
    world = World({name: Machine(8, gpu=False, speed=speed_of(name)) for name in "abcd"}, shardCount=4)
    world.profile = profile([10 * MIB] * 24)
    return world


@pytest.mark.parametrize("spell", [1, 10, 45])
@pytest.mark.parametrize("seed", range(2))
def test_equal_nodes_with_noisy_timings_keep_one_plan(seed, spell):
    """Each node is up to three times slower than it could be, for `spell` seconds at a time."""

    def speed_of(name):
        def speed():
            slowdown = random.Random(f"{seed}{name}{world.now // spell}").uniform(1, 3)
            return 1e9 / slowdown * world.random.uniform(0.95, 1.05)

        return speed

    world = four_nodes(speed_of)
    world.run(300, step=3)
    assert all(len(speed.samples.values) == 8 for speed in world.status.measurements.speeds)
    assert world.status.plan.epoch == 1


def test_a_node_that_is_slow_through_its_noise_gives_up_layers_once():
    world = four_nodes(lambda name: lambda: (3e8 if name == "c" else 1e9) * world.random.uniform(0.9, 1.1))
    world.run(300, step=3)
    assert world.status.plan.epoch == 2
    # With 0.3 of the others' speed, two of the 24 layers take it no longer than theirs do, which suits prefill.
    assert [len(shard.layers) for shard in world.status.plan.shards if shard.node == "c"] == [2]


def test_steady_speeds_stop_causing_writes_and_a_lasting_change_is_still_seen():
    speeds = dict.fromkeys("abcd", 1e9)
    world = four_nodes(lambda name: lambda: speeds[name] * world.random.uniform(0.95, 1.05))
    world.run(180, step=3)
    settled = world.status
    world.run(200, step=10)
    assert world.status == settled
    speeds["b"] = 2e8
    world.run(300, step=10)
    assert world.status.plan.epoch == 2
