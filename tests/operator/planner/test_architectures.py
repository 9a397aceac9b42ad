"""What experts, windows, recurrent state and shared caches mean for a plan."""

import pytest

from shardwright.api.spec import Precision
from shardwright.errors import NoFitError, SpecError
from shardwright.quantity import GIB, MIB
from shardwright_operator.planner.cost.step_size import GPU_STEP_TOKENS
from shardwright_operator.planner.planner import make_plan
from tests.support.manifests import gpu_node
from tests.support.planning import layout, make_spec, profile, request, sizes

NODES = [gpu_node(name, 8192, memory="1Gi") for name in "abcd"]


def model(changed=range(8), cache_per_token=0, context=4096, **changes):
    plain = profile([GIB] * 8, cache_per_token=cache_per_token, context=context)
    layers = [layer.model_copy(update=changes if index in changed else {}) for index, layer in enumerate(plain.layers)]
    return plain.model_copy(update={"layers": layers})


SHARING = model(changed=range(3, 8), can_start_shard=False)  # layers 2 to 7 share a cache


def total(profile, **fields):
    plan = make_plan(request(profile, NODES, make_spec(cacheTokens=profile.max_seq_len, **fields)))
    return sum(shard.memory_bytes for shard in plan.shards) - 8 * GIB


@pytest.mark.parametrize("strategy", ["Fastest", "Pack", "Even", "Proportional"])
def test_layers_that_share_a_cache_stay_together(strategy):
    plan = make_plan(request(SHARING, NODES, make_spec(strategy=strategy, shardCount=3)))
    assert [span for _, *span in layout(plan)] == [[0, 1], [1, 2], [2, 8]]


def test_a_cut_between_them_is_refused():
    by_hand = [{"name": "a", "layerStart": 0, "layerEnd": 4}, {"name": "b", "layerStart": 4, "layerEnd": 8}]
    with pytest.raises(SpecError, match="cuts at layer 4, but layers 2-8 share a cache"):
        make_plan(request(SHARING, NODES, make_spec(shards=by_hand)))
    with pytest.raises(SpecError, match="ask for 3 at most"):
        make_plan(request(SHARING, NODES, make_spec(shardCount=4)))
    with pytest.raises(NoFitError, match="whole layers leave gaps"):
        make_plan(request(SHARING, [gpu_node(name, 5000, memory="600Mi") for name in "abcd"]))


def test_each_request_gets_a_sliding_window_cache_unless_pages_take_less():
    long = {"cache_per_token": 1024, "context": 131072}
    assert total(model(**long)) == 8 * 128 * MIB
    assert total(model(window=1024, **long), maxConcurrency=4) == 8 * 4 * (1024 + GPU_STEP_TOKENS[0]) * 1024
    assert total(model(window=896, **long), maxConcurrency=1000) == 8 * 128 * MIB


def test_recurrent_state_is_counted_for_each_request():
    recurrent = model(state_bytes=100 * MIB)
    assert total(recurrent, maxConcurrency=3) == 8 * 300 * MIB
    with pytest.raises(NoFitError, match=r"lower spec\.maxConcurrency to 16"):
        total(recurrent, maxConcurrency=64)


@pytest.mark.parametrize(("changes", "replanned"), [({}, False), ({"state_bytes": MIB}, True)])
def test_concurrency_shapes_a_plan_only_where_it_takes_memory(changes, replanned):
    first = make_plan(request(model(**changes), NODES))
    second = make_plan(request(model(**changes), NODES, make_spec(maxConcurrency=2), current=first))
    assert (second.epoch, second.slots) == ((2, 2) if replanned else (1, None))


def test_idle_experts_take_memory_but_no_time():
    counted = request(model(idle=sizes(GIB * 3 // 4)), NODES).limits.footprint
    assert (counted.memory[Precision.FULL][0, 8], counted.bytes_read[Precision.FULL][0, 8]) == (8 * GIB, 2 * GIB)


@pytest.mark.parametrize(("asked", "expected"), [(0, 4096), (8192, 8192)])
def test_a_context_that_is_in_doubt_is_planned_only_if_the_spec_names_it(asked, expected):
    doubted = model(context=8192).model_copy(update={"default_seq_len": 4096})
    assert make_plan(request(doubted, NODES, make_spec(model={"maxSeqLen": asked}))).max_seq_len == expected
