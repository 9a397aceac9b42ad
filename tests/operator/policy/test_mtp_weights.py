"""The MTP layer's weights through the operator's decisions: a model that could serve without them never waits."""

from tests.operator.policy.world import Machine, World, even_profile

LAYERS = 12
WITH_MTP = even_profile(LAYERS).model_copy(update={"mtp": even_profile(LAYERS).layers[0]})


def started(**spec):
    world = World({name: Machine(12, host="2Gi") for name in "abc"}, shardCount=2, **spec)
    world.profile = WITH_MTP
    world.run(20)
    assert world.serving == 1
    return world


def nodes_with_mtp(world):
    return [name for name, machine in world.machines.items() if any(entry[-1] == LAYERS for entry in machine.cache)]


def serves_throughout(world, seconds):
    for _ in range(seconds):
        world.tick()
        assert world.serving


def test_a_running_model_takes_the_layer_up_only_once_its_node_has_it():
    world = started(speculation=False)
    assert (world.hub.served, nodes_with_mtp(world)) == (LAYERS, [])
    world.hub.is_down = True
    world.spec_fields["speculation"] = True
    serves_throughout(world, 15)
    plan = world.status.plan
    assert (plan.epoch, plan.awaited_mtp.node) == (1, plan.shards[-1].node)
    assert not any(map(world.status.holds, ["Stalled", "Reconciling", "Degraded"]))
    world.hub.is_down = False
    world.run(15)
    assert (world.serving, world.status.plan.mtp, world.status.plan.awaited_mtp) == (2, True, None)
    assert world.hub.served == LAYERS + 1


def test_a_failover_does_not_wait_for_the_layer_which_comes_back_later():
    world = started()
    last = world.status.plan.shards[-1].node
    assert (world.status.plan.mtp, nodes_with_mtp(world)) == (True, [last])
    world.hub.is_down = True
    world.machines[last].down_since = world.now
    world.run(30)
    assert (world.serving, world.status.plan.mtp) == (2, None)
    assert "the MTP layer is left out until its node has the weights" in str(world.status.plan.concessions[0])
    world.hub.is_down = False
    world.run(20)
    assert (world.serving, world.status.plan.mtp) == (3, True)


def test_a_failover_keeps_the_layer_where_the_last_shard_survives():
    world = started()
    world.hub.is_down = True
    world.machines[world.status.plan.shards[0].node].down_since = world.now
    world.run(30)
    assert (world.serving, world.status.plan.mtp) == (2, True)


def test_an_upgrade_from_a_version_without_mtp_needs_no_source():
    world = World({name: Machine(12, host="2Gi") for name in "ab"}, shardCount=2)
    world.run(20)
    world.hub.is_down, world.profile, world.image = True, WITH_MTP, "second"
    world.run(30)
    assert (world.serving, world.status.plan.pods_digest, world.status.plan.mtp) == (2, "second", None)


def test_turning_speculation_off_replaces_a_plan_that_has_the_layer():
    world = started()
    world.spec_fields["speculation"] = False
    world.run(20)
    plan = world.status.plan
    assert (world.serving, plan.mtp, plan.reason) == (2, None, "speculative decoding was turned off")
