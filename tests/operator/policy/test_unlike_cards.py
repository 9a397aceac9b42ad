"""Nodes with several GPUs that their labels do not describe."""

import pytest

from shardwright.quantity import GIB
from tests.operator.policy.world import Machine, World


def run_within_cards(world, seconds):
    """No worker may so much as begin to load more than the card that it was really given."""
    for _ in range(seconds):
        world.tick()
        for plan in world.status.plans:
            for shard in plan.shards:
                if shard.worker in world.card_of and plan.epoch in world.processes[shard.worker].loaded_at:
                    assert shard.memory_bytes <= world.machines[shard.node].cards[world.card_of[shard.worker]] * GIB


def budgets(world):
    return sorted(shard.budget_bytes / GIB for shard in world.status.plan.shards)


@pytest.mark.parametrize("cards", [(24, 12), (12, 24)])
@pytest.mark.parametrize("label", [24, 12])
def test_each_card_counts_at_its_own_size_whichever_the_label_gives(label, cards):
    world = World({"a": Machine(label, cards=cards, host="8Gi")}, layers=30, minimum="Full")
    run_within_cards(world, 40)
    assert (world.status.holds("Ready"), budgets(world), world.status.measuring) == (True, [12, 24], None)
    assert not [event for event in world.events if event.startswith(("DoesNotFit", "GpuMemoryShort"))]

    world.image = "an upgrade"
    run_within_cards(world, 40)
    assert (world.status.holds("Ready"), budgets(world), world.status.plan.pods_digest) == (
        True,
        [12, 24],
        "an upgrade",
    )


@pytest.mark.parametrize("cards", [(12, 24), (8, 12, 24), (12, 24, 8)])
@pytest.mark.parametrize("label", [24, 12])
def test_a_model_gets_the_one_card_that_it_needs_though_new_pods_get_another_first(label, cards):
    world = World({"a": Machine(label, cards=cards, host="8Gi")}, layers=20, minimum="Full", shardCount=1)
    for change in ({}, {"replicas": 0}, {"replicas": 1}):
        world.spec_fields |= change
        run_within_cards(world, 40)
        assert len(world.processes) == world.spec_fields.get("replicas", 1)
    assert (world.status.holds("Ready"), budgets(world)) == (True, [24])
    settled = world.status
    world.restart_operator()
    run_within_cards(world, 100)
    assert world.status == settled


def test_units_that_turn_out_to_be_one_card_divide_it():
    world = World({"a": Machine(24, cards=(24, 24), shares_one_card=True, host="8Gi")}, layers=30)
    world.run(40)
    assert (world.status.holds("Ready"), budgets(world), world.status.precision) == (True, [12, 12], "Int8")


def test_a_finding_raises_a_label_that_is_too_low():
    world = World({"a": Machine(8, cards=(24,))})
    run_within_cards(world, 30)
    assert (budgets(world), world.status.precision) == ([24], "Full")


def test_one_card_s_failure_leaves_the_others_in_use_and_it_comes_back():
    world = World({"a": Machine(8, cards=(8, 8, 8), host="8Gi")}, layers=18)
    world.run(30)
    world.machines["a"].broken_card = 1
    (broken,) = (worker for worker, card in world.card_of.items() if card == 1)
    world.run(30)
    assert [(entry.worker, entry.card_only) for entry in world.status.suspects] == [(broken, True)]
    assert (world.status.holds("Ready"), world.nodes_in_use) == (True, ["a", "a"])
    world.machines["a"].broken_card = None
    world.run(60)
    assert (world.nodes_in_use, world.status.precision) == (["a", "a", "a"], "Full")


def test_a_card_that_is_broken_from_the_start_is_not_given_a_shard_again():
    world = World({"a": Machine(8, cards=(8, 8, 8), broken_card=0, host="8Gi")}, layers=12)
    world.run(60)
    assert world.status.holds("Ready")
    assert sorted(world.card_of[shard.worker] for shard in world.status.plan.shards) == [1, 2]


def test_a_node_that_goes_down_is_quarantined_whole():
    world = World({"a": Machine(8, cards=(8, 8), host="8Gi"), "b": Machine(7)})
    world.run(30)
    world.machines["a"].down_since = world.now
    world.run(20)
    assert ([entry.place for entry in world.status.suspects], world.nodes_in_use) == (["a"], ["b"])


@pytest.mark.parametrize("cards", [(12, 11), (11, 12)])
@pytest.mark.parametrize("label", [12, 11])
def test_a_first_plan_waits_for_the_sizes_and_so_leaves_the_larger_card_free(label, cards):
    world = World({"a": Machine(label, cards=cards, host="8Gi")}, layers=4)
    run_within_cards(world, 30)
    assert (world.status.plan.epoch, budgets(world), len(world.processes)) == (1, [11], 1)
