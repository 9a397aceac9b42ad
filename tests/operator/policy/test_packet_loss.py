"""Lossy links: lowering their precision, and routing around their nodes."""

import pytest

from shardwright.api.spec import Quantization
from shardwright.quantity import GIB
from shardwright_operator.policy.link_quality import precision_for
from tests.operator.policy.world import Machine, World, serving_world
from tests.support.planning import profile

PINNED = {"shards": [{"node": name} for name in "abc"]}


def links(world):
    return [shard.link for shard in world.status.plan.shards]


@pytest.mark.parametrize(
    ("ratio", "precision"), [(0.98, "Full"), (0.95, "Full"), (0.90, "Int8"), (0.80, "Int8"), (0.75, "Int4")]
)
def test_thresholds_belong_to_the_better_side(ratio, precision):
    assert precision_for(ratio, Quantization()) == precision


@pytest.mark.parametrize(("loss", "precision"), [(0.02, "Full"), (0.10, "Int8"), (0.25, "Int4")])
def test_a_link_that_must_stay_is_requantized_and_restored(loss, precision):
    world = serving_world(**PINNED)
    world.machines["c"].loss = loss
    world.run(30)
    assert links(world) == ["Full", precision, "Full"]  # judged link by link
    assert world.status.holds("Degraded") == (precision != "Full")
    assert world.status.holds("Ready")
    world.machines["c"].loss = 0
    world.run(60)
    assert (links(world), world.status.holds("Degraded")) == (["Full"] * 3, False)


def test_a_link_is_never_worse_than_the_minimum():
    world = serving_world(minimum="Int8", **PINNED)
    world.machines["b"].loss = 0.4
    world.run(30)
    assert links(world) == ["Int8", "Int8", "Full"]


@pytest.mark.parametrize("lossy", "abc")
def test_a_lossy_node_is_routed_around_even_at_the_price_of_precision(lossy):
    world = serving_world((6, 6, 6))
    world.machines[lossy].loss = 0.1
    world.run(30)
    assert world.nodes_in_use == sorted(set("abc") - {lossy})
    assert (world.status.precision, links(world)) == ("Int8", ["Full", "Full"])
    world.run(600, step=5)
    assert world.status.plan.epoch == 2
    world.machines[lossy].loss = 0
    world.run(60)
    assert (world.nodes_in_use, world.status.precision) == (["a", "b", "c"], "Full")


@pytest.mark.parametrize("seed", range(8))
def test_the_figure_that_a_node_is_left_out_for_is_not_above_the_threshold(seed):
    world = serving_world(seed=seed)
    world.machines["b"].loss = 0.1
    world.run(20)
    (entry,) = world.status.suspects
    assert entry.node == "b"
    assert 0.9 <= float(entry.reason.split()[2]) <= 0.95


@pytest.mark.parametrize("spec", [PINNED, {}], ids=["pinned", "free"])
@pytest.mark.parametrize(("loss", "flaps"), [(0.1, True), (0.25, True), (0.4, True), (0.05, False), (0.2, False)])
@pytest.mark.slow
def test_loss_that_comes_and_goes_or_sits_on_a_threshold_changes_little(spec, loss, flaps):
    for seed in range(3):
        world = serving_world(seed=seed, **spec)
        for period in range(30):
            world.machines["b"].loss = 0 if flaps and period % 2 else loss
            world.run(10)
        assert 1 <= world.status.plan.epoch - 1 <= 2


def test_in_a_tensor_group_both_ends_of_a_lossy_link_send_less_until_a_spare_comes():
    spec = {"parallelism": {"mode": "Tensor"}, "shardCount": 2, "minimum": "Int8"}
    world = World({name: Machine(5) for name in "ab"}, **spec)
    world.profile = profile([GIB] * 12, kv_heads=8)
    world.run(30)
    world.machines["b"].loss = 0.1
    world.run(40)
    shards = world.status.plan.shards
    assert [(shard.rank, shard.link) for shard in shards] == [(0, "Int8"), (1, "Int8")]
    assert all(0.88 < shard.delivery_ratio < 0.92 for shard in shards)
    world.machines["c"] = Machine(5)
    world.run(30)
    assert (world.nodes_in_use, {shard.link for shard in world.open[0].shards}) == (["a", "c"], {"Full"})


def test_a_lossy_link_between_groups_does_not_round_the_all_reduces_within_them():
    world = World({name: Machine(8, gpu=False) for name in "ab"}, parallelism={"mode": "Hybrid"}, shardCount=4)
    world.spec_fields["minimum"] = "Int8"
    world.profile = profile([GIB] * 20, kv_heads=8)
    world.run(30)
    world.machines["b"].loss = 0.1
    world.run(40)
    shards = world.open[0].shards
    assert [shard.link for shard in shards] == ["Int8", "Full", "Full", "Full"]
    assert {shard.group_link for shard in shards} == {"Full"}
