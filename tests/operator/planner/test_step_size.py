"""The step that a plan gets, and what a GPU's worker takes of the device and of host RAM."""

from dataclasses import replace

import pytest

from shardwright.api.capacity import CPU_STEP_TOKENS
from shardwright.api.plan import Plan, ReplicaPlan
from shardwright.api.status import GpuFinding, Status
from shardwright.errors import NoFitError
from shardwright.protocol.wire import MAX_BODY_BYTES
from shardwright.quantity import GIB, MIB
from shardwright_operator.planner.cost.memory import GPU_RUNTIME_BYTES
from shardwright_operator.planner.cost.step_size import GPU_STEP_TOKENS
from shardwright_operator.planner.inventory.claims import GPU_WORKER_HOST_BYTES, read_claims
from shardwright_operator.planner.inventory.findings import corrected
from shardwright_operator.planner.overlap import overlap
from shardwright_operator.planner.planner import make_plan
from tests.operator.planner.test_splits import speeds
from tests.support.manifests import gpu_node, node
from tests.support.planning import layout, make_spec, profile, request, sizes

LARGE, LEAST = GPU_STEP_TOKENS
TABLE = 2 * GIB
MODEL = profile([GIB] * 16, TABLE, TABLE).model_copy(update={"working_bytes_per_token": MIB, "tied": sizes(TABLE)})


def on_gpu(layers, step, is_last=True):
    """Returns a GPU shard's memory in MiB. The mask has 1.25 cells for each token of the context."""
    lm_head = TABLE if is_last else 0
    return (layers * GIB + lm_head + GPU_RUNTIME_BYTES + step * (MIB + 2 * 5120)) // MIB


def ask(nodes, model=MODEL, current=None, **spec):
    return request(model, nodes, make_spec(cacheTokens=4096, **spec), overhead=None, current=current)


@pytest.mark.parametrize(("mib", "step"), [(on_gpu(16, LARGE), LARGE), (on_gpu(16, LARGE) - 1, LEAST)])
def test_the_larger_step_takes_only_memory_that_is_left(mib, step):
    plan = make_plan(ask([gpu_node("a", mib), gpu_node("b", 8192)], minimum="Int4", strategy="Pack"))
    assert (plan.step_tokens, plan.precision, layout(plan)) == (step, "Full", [("a", 0, 16)])
    assert plan.shards[0].memory_bytes == on_gpu(16, step) * MIB


def test_a_gpu_never_gets_less_than_the_least_step():
    plan = make_plan(ask([gpu_node("a", on_gpu(16, LEAST) - 1)], minimum="Int8"))
    assert (plan.step_tokens, plan.precision) == (LARGE, "Int8")


def test_cpus_keep_their_small_step_and_hold_a_tied_table_once():
    plan = make_plan(ask([node("a", "200Gi")]))
    assert (plan.step_tokens, plan.shards[0].host_memory_bytes) == (CPU_STEP_TOKENS, None)
    assert 16 * GIB + TABLE < plan.shards[0].memory_bytes < 16.3 * GIB + TABLE
    assert "stepTokens" not in plan.to_json()


@pytest.mark.parametrize(("cpu", "step"), [("12Gi", LARGE), ("8500Mi", CPU_STEP_TOKENS)])
def test_a_cpu_among_gpus_is_counted_for_their_step_if_it_has_room(cpu, step):
    by_hand = [{"node": "a", "layerStart": 0, "layerEnd": 10}, {"node": "b", "layerStart": 10, "layerEnd": 16}]
    plan = make_plan(ask([gpu_node("a", 16384), node("b", cpu)], shards=by_hand))
    assert plan.step_tokens == step
    assert plan.shards[1].memory_bytes > 6 * GIB + TABLE + step * MIB


@pytest.mark.parametrize(("slower", "step"), [(0.9, LARGE), (0.1, LEAST)])
def test_a_cut_moves_for_the_larger_step_only_if_tokens_hardly_slow_down(slower, step):
    asked = ask([gpu_node("a", on_gpu(12, LEAST, is_last=False)), gpu_node("b", 12288)])
    measured = asked.measurements.model_copy(update={"speeds": speeds(a=1e12, b=slower * 1e12)})
    asked = replace(asked, measurements=measured)
    plan = make_plan(asked)
    assert plan.step_tokens == step
    assert all(shard.memory_bytes <= shard.budget_bytes for shard in plan.shards)
    assert make_plan(replace(asked, current=plan)) == plan


def test_a_group_gets_the_larger_step_too():
    model = profile([GIB] * 16, TABLE, TABLE, kv_heads=8)
    plan = make_plan(ask([gpu_node("a", 12288, count=2)], model, parallelism={"mode": "Tensor"}, shardCount=2))
    assert plan.step_tokens == LARGE
    assert all(9 * GIB < shard.memory_bytes - GPU_RUNTIME_BYTES < 9.1 * GIB for shard in plan.shards)


@pytest.mark.parametrize(("width", "step"), [(8192, 1024), (16384, 512), (40_000, 256)])
def test_a_step_s_activations_fit_in_a_frame(width, step):
    plan = make_plan(ask([gpu_node("a", 81920)], MODEL.model_copy(update={"link_bytes_per_token": 4 * width})))
    assert plan.step_tokens == min(step, LARGE)
    assert plan.step_tokens * 4 * width < MAX_BODY_BYTES


def test_room_for_a_larger_step_is_no_reason_for_a_new_plan_but_a_lack_of_room_is():
    tight = [gpu_node("a", on_gpu(16, LEAST))]
    roomy = [gpu_node("a", 81920)]
    small, large = make_plan(ask(tight)), make_plan(ask(roomy))
    assert make_plan(ask(roomy, current=small)) == small
    shrunk = make_plan(ask(tight, current=large))
    assert (shrunk.epoch, shrunk.step_tokens) == (2, LEAST)
    assert make_plan(ask(tight, current=shrunk)) == shrunk


def test_a_stored_plan_with_no_step_and_no_host_memory_is_kept():
    nodes = [gpu_node("a", 81920)]
    stored = make_plan(ask(nodes)).to_json()
    del stored["stepTokens"], stored["pipelines"][0]["shards"][0]["hostMemoryBytes"]
    plan = ReplicaPlan.model_validate(stored)
    assert plan.step_tokens == CPU_STEP_TOKENS
    assert make_plan(ask(nodes, current=plan)) == plan


def test_plans_with_different_steps_share_weights_and_runtime_but_no_buffers():
    old = make_plan(ask([gpu_node("a", on_gpu(16, LEAST))]))
    asked = ask([gpu_node("a", 81920)])
    assert overlap(old, old, asked).shards[0].shared_bytes == old.shards[0].memory_bytes
    assert overlap(old, make_plan(asked), asked).shards[0].shared_bytes == 16 * GIB + TABLE + GPU_RUNTIME_BYTES


def test_every_gpu_worker_claims_host_ram_for_the_embeddings_since_any_may_become_the_first():
    plan = make_plan(ask([gpu_node(name, 16384) for name in "ab"]))
    first, last = plan.shards
    assert first.memory_bytes == on_gpu(len(first.layers), LARGE, is_last=False) * MIB
    assert (
        first.host_memory_bytes
        == last.host_memory_bytes
        == GPU_WORKER_HOST_BYTES + TABLE + LARGE * 2 * 5120 + last.kv_store_bytes
    )
    cluster = {"metadata": {"name": "this"}, "status": Status(plan=Plan.joined([plan])).to_json()}
    assert read_claims([], [cluster], ("default", "other"))[last.node].total["memory"] == last.host_memory_bytes


def test_a_node_offers_only_the_gpus_whose_workers_its_ram_can_hold():
    assert len(make_plan(ask([gpu_node("a", 16384, count=4, memory="6Gi")])).shards) == 2
    with pytest.raises(NoFitError, match=r"1 node offers 16\.0 GiB"):
        make_plan(ask([gpu_node("a", 16384, count=4, memory="5Gi")]))
    with pytest.raises(NoFitError, match=r"has 2\.0 GiB of memory free, and a GPU worker of this model asks 2\.5 GiB"):
        make_plan(ask([gpu_node("a", 81920, memory="2Gi")]))


def test_a_shard_in_a_gpu_node_s_spare_memory_leaves_the_gpu_worker_its_share():
    on_device, on_cpu = sorted(
        make_plan(ask([gpu_node("a", 81920, memory="32Gi")], shardCount=2)).shards, key=lambda s: s.resource == "memory"
    )
    assert on_cpu.budget_bytes == 32 * GIB - on_device.host_memory_bytes + on_device.kv_store_bytes


def test_a_shard_is_counted_for_the_device_that_its_worker_finds():
    asked = ask([gpu_node("a", 81920)])
    plan = make_plan(asked)
    for found, step, device in [(False, CPU_STEP_TOKENS, "the CPU"), (True, LARGE, "its GPU")]:
        gpu = GpuFinding(worker="a-00000", node="a", resource="nvidia.com/gpu", pods_digest="", found=found)
        as_found = replace(asked, inventory=corrected(asked.inventory, [gpu], 0))
        plan = make_plan(replace(as_found, current=plan))
        assert (plan.step_tokens, plan.reason) == (step, f"the worker on a computes on {device}")
        assert make_plan(replace(as_found, current=plan)) == plan
