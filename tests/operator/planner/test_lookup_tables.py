"""Plans for a model whose first shard holds a large lookup table in host RAM, as Qwen3.8-Flash-Next's does."""

import pytest

from shardwright.api.spec import Precision
from shardwright.errors import NoFitError, SpecError
from shardwright.quantity import GIB
from shardwright_operator.planner.planner import make_plan
from tests.support.large_models import Q4_K_M, experts_30b
from tests.support.manifests import gpu_node, node
from tests.support.planning import by_default

TABLE = 27 * GIB
PLAIN = experts_30b(Q4_K_M)
_SECOND = {
    "weights": {precision: size + TABLE for precision, size in PLAIN.layers[1].weights.items()},
    "lookup_table": dict.fromkeys(Precision, TABLE),
    "reads_token_ids": True,
    "can_start_shard": False,
}
MODEL = PLAIN.model_copy(
    update={"layers": [PLAIN.layers[0], PLAIN.layers[1].model_copy(update=_SECOND), *PLAIN.layers[2:]]}
)
SHORT = {"model": {"maxSeqLen": 8192}}
ON_GPUS = SHORT | {"placement": {"expertsInRam": "Never"}}


def card(name, gib, ram, count=1):
    return gpu_node(name, gib * 1024, count, memory=f"{ram}Gi")


def test_it_takes_nothing_of_a_gpu_and_is_not_read_for_each_token():
    (with_table,), (plain,) = (make_plan(by_default(it, [card("a", 24, 64)], **SHORT)).shards for it in (MODEL, PLAIN))
    assert (with_table.memory_bytes, with_table.experts_in_ram) == (plain.memory_bytes, None)
    assert with_table.host_request_bytes >= with_table.host_memory_bytes >= TABLE + GIB // 2
    assert MODEL.layers[1].work(Precision.FULL) == PLAIN.layers[1].work(Precision.FULL)


@pytest.mark.parametrize("rich", ["a", "b"])
def test_the_node_that_has_the_ram_comes_first_and_the_others_need_none_for_it(rich):
    nodes = [card(name, 12, 64 if name == rich else 8) for name in "ab"]
    first, second = make_plan(by_default(MODEL, nodes, **ON_GPUS)).shards
    assert (first.node, first.host_memory_bytes > TABLE, second.host_memory_bytes < 8 * GIB) == (rich, True, True)


def test_it_may_take_more_than_one_gpu_s_share_of_a_node_s_ram():
    asked = by_default(MODEL, [card("a", 8, 48, count=4)], **ON_GPUS)
    plan = make_plan(asked)
    assert {shard.resource for shard in plan.shards} == {"nvidia.com/gpu"}
    assert sum(shard.host_request_bytes or shard.host_memory_bytes for shard in plan.shards) <= 48 * GIB
    assert all(shard.kv_store_bytes for shard in plan.shards)
    assert make_plan(by_default(MODEL, [card("a", 8, 48, count=4)], current=plan, **ON_GPUS)).epoch == plan.epoch


def test_experts_have_only_the_ram_that_it_leaves():
    fields = SHORT | {"placement": {"shardCount": 1}}
    (shard,) = make_plan(by_default(MODEL, [card("a", 8, 64)], **fields)).shards
    experts = shard.experts_in_ram * MODEL.layers[0].experts[shard.weights]
    assert TABLE < TABLE + experts < shard.host_memory_bytes <= 0.9 * 64 * GIB
    with pytest.raises(
        NoFitError, match=r"needs 4\d\.\d GiB .* and 27\.0 GiB of RAM for its lookup table and .* short"
    ):
        make_plan(by_default(MODEL, [card("a", 8, 40)], **fields))


def test_a_survivor_takes_it_over_in_its_own_pod():
    nodes = [card(name, 12, 64) for name in "abc"]
    plan = make_plan(by_default(MODEL, nodes, **ON_GPUS))
    lost = plan.shards[0].node
    left = [each for each in nodes if each["metadata"]["name"] != lost]
    after = make_plan(by_default(MODEL, left, current=plan, **ON_GPUS))
    assert plan.shards[1].host_request_bytes > TABLE
    assert plan.shards[1].worker in {shard.worker for shard in after.shards}
    assert all(shard.host_memory_bytes <= shard.host_request_bytes for shard in after.shards)


def test_a_cpu_node_holds_it_if_no_gpu_s_node_can():
    first, second = make_plan(by_default(MODEL, [card("a", 24, 16), node("cpu", "64Gi")], **SHORT)).shards
    assert (first.node, first.layer_end, first.memory_bytes > TABLE, second.node) == ("cpu", 2, True, "a")


def test_a_refusal_names_it():
    with pytest.raises(NoFitError, match=r"must hold a lookup table of 27\.0 GiB in RAM, and none has more than 1\d\."):
        make_plan(by_default(MODEL, [card("a", 24, 16), card("b", 24, 16)], **SHORT))


def test_no_cut_may_come_before_its_layer():
    shards = [{"name": "one", "layerStart": 0, "layerEnd": 1}, {"name": "two", "layerStart": 1, "layerEnd": 48}]
    with pytest.raises(SpecError, match="layers 0-2 must be in the first shard, which alone has the tokens' ids"):
        make_plan(by_default(MODEL, [card("a", 24, 64), card("b", 24, 64)], shards=shards))
