"""Plans that keep experts in the RAM beside a GPU."""

from dataclasses import replace

import pytest

from shardwright.api.plan import Plan
from shardwright.api.status import Measurements, RoundTrip, Status
from shardwright.errors import NoFitError
from shardwright.quantity import GIB
from shardwright_operator.kube.workers import memory_requests
from shardwright_operator.planner.explain.estimate import estimate
from shardwright_operator.planner.inventory.claims import read_claims
from shardwright_operator.planner.overlap import bytes_to_fetch
from shardwright_operator.planner.planner import make_plan
from tests.support.large_models import Q4_K_M, Q8_0, experts_30b, experts_235b
from tests.support.manifests import gpu_node, node
from tests.support.planning import by_default, cards, gave_way, without_caches

MODEL = experts_30b(Q8_0)
LAYER_EXPERTS = MODEL.layers[0].experts["Full"]


def test_a_card_keeps_as_many_experts_as_fit_and_its_pod_requests_ram_for_the_rest():
    asked = by_default(MODEL, cards(24))
    plan = make_plan(asked)
    (shard,) = plan.shards
    assert (shard.resource, shard.weights, plan.max_seq_len >= 32768) == ("nvidia.com/gpu", "Full", True)
    assert 0 <= 0.9 * shard.budget_bytes - shard.memory_bytes < LAYER_EXPERTS
    assert shard.host_memory_bytes > shard.experts_in_ram * LAYER_EXPERTS + asked.gpu_host_bytes
    status = Status(plan=Plan.joined([plan]))
    assert memory_requests(status, asked.inventory)[shard.worker] >= shard.host_memory_bytes
    neighbour = read_claims([], [{"metadata": {"name": "this"}, "status": status.to_json()}], ("default", "other"))
    assert neighbour["a"].total["memory"] >= shard.host_memory_bytes


def test_never_is_obeyed():
    plan = make_plan(by_default(MODEL, cards(24), placement={"expertsInRam": "Never"}))
    assert (plan.precision, plan.shards[0].experts_in_ram) == ("Int4", None)
    with pytest.raises(NoFitError, match=r"set spec\.placement\.expertsInRam to Auto"):
        make_plan(by_default(MODEL, cards(12), placement={"expertsInRam": "Never"}))


def test_a_refusal_counts_the_ram():
    with pytest.raises(NoFitError, match=r"offers 21\.6 GiB and 5[0-9.]+ GiB of RAM for experts"):
        make_plan(by_default(experts_235b(Q4_K_M), cards(24), placement={"shardCount": 1}))
    with pytest.raises(NoFitError, match=r"offers 7[0-9.]+ GiB after"):
        make_plan(by_default(experts_235b(Q4_K_M), cards(24)))


def test_a_model_larger_than_all_cards_spreads_its_experts_over_their_nodes_and_not_to_a_cpu_node():
    plan = make_plan(by_default(experts_235b(Q4_K_M), [*cards(24, 16, 12), node("cpu", "256Gi")]))
    assert (sorted(shard.node for shard in plan.shards), plan.precision) == (["a", "b", "c"], "Full")
    assert all(shard.host_memory_bytes <= shard.host_request_bytes <= 0.9 * 64 * GIB for shard in plan.shards)


@pytest.mark.parametrize(("microseconds", "nodes"), [(300, 2), (200_000, 1)])
def test_ram_is_weighed_against_another_node_by_the_time_for_a_token(microseconds, nodes):
    measured = Measurements(round_trips=[RoundTrip(nodes=["a", "b"], microseconds=microseconds)])
    plan = make_plan(replace(by_default(MODEL, cards(24, 24), model={"maxSeqLen": 16384}), measurements=measured))
    assert (len(plan.shards), bool(plan.shards[0].experts_in_ram)) == (nodes, nodes == 1)
    assert nodes == 2 or "faster than more nodes" in plan.concessions[0].message


def test_survivors_take_a_lost_shard_into_ram_in_their_own_pods_and_give_it_back():
    nodes, fields = cards(24, 16, 12), {"model": {"maxSeqLen": 65536}}
    first = make_plan(by_default(MODEL, nodes, **fields))
    assert (gave_way(first), len(first.shards)) == ([], 3)
    asked = by_default(MODEL, nodes[1:], current=first, **fields)
    second = make_plan(asked)
    assert ("Experts" in gave_way(second), second.precision) == (True, "Full")
    for shard in second.shards:
        assert shard.host_memory_bytes <= first.shard(shard.worker).host_request_bytes
    lost = next(shard for shard in first.shards if shard.node == "a")
    assert bytes_to_fetch(first, second, asked).total() < lost.memory_bytes
    third = make_plan(by_default(MODEL, nodes, current=second, **fields))
    assert (third.epoch, gave_way(third)) == (3, [])


def test_a_worker_that_outgrows_its_request_gets_a_new_pod():
    first = make_plan(by_default(MODEL, cards(48)))
    (before,), (after,) = first.shards, make_plan(by_default(MODEL, cards(16), current=first)).shards
    assert (before.host_request_bytes, before.slot) == (None, after.slot)
    assert after.worker != before.worker
    assert after.host_request_bytes >= after.host_memory_bytes


def test_a_plan_changes_when_other_pods_take_the_ram_of_its_experts():
    first = make_plan(by_default(MODEL, cards(24)))
    second = make_plan(by_default(MODEL, cards(24, memory="8Gi"), current=first))
    assert "of RAM for experts" in second.reason
    assert second.shards[0].host_memory_bytes <= 8 * GIB


def test_a_node_s_ram_is_not_given_both_to_experts_and_to_a_cpu_shard():
    plan = make_plan(by_default(MODEL, cards(12, memory="40Gi"), placement={"shardCount": 2}))
    assert sum(shard.host_memory_bytes or shard.memory_bytes for shard in plan.shards) <= 40 * GIB


def test_the_estimate_counts_the_experts_in_ram_and_what_each_node_fetches():
    def estimated(*gib):
        asked = by_default(MODEL, cards(*gib))
        return estimate(asked, make_plan(asked))

    on_gpus, with_ram = estimated(24, 24), estimated(24)
    assert with_ram.decode_tokens_per_second < on_gpus.decode_tokens_per_second / 2
    assert with_ram.prompt_tokens_per_second < on_gpus.prompt_tokens_per_second
    stored = sum(layer.weights["Full"] for layer in MODEL.layers) + 2 * MODEL.head["Full"]
    assert (sum(on_gpus.fetch_bytes.values()), with_ram.fetch_bytes, on_gpus.measured) == (stored, {"a": stored}, False)


def test_a_node_that_returns_is_used_again_though_some_experts_stay_in_ram():
    nodes = cards(24, 12)
    first = make_plan(by_default(MODEL, nodes))
    second = make_plan(by_default(MODEL, nodes[1:], served=first.max_seq_len, current=first))
    third = make_plan(by_default(MODEL, nodes, served=first.max_seq_len, current=second))
    assert (len(third.shards), third.max_seq_len) == (2, first.max_seq_len)


def test_a_distant_node_that_would_gain_little_does_not_stop_the_model():
    first = make_plan(by_default(MODEL, cards(24)))
    far = gpu_node("far", 24576, labels={"topology.kubernetes.io/region": "far"})
    assert make_plan(without_caches(by_default(MODEL, [*cards(24), far], current=first))).epoch == 1


def test_a_card_that_comes_free_neither_stops_the_model_nor_overbooks_the_ram():
    model = experts_235b(Q4_K_M)
    first = make_plan(by_default(model, [gpu_node("a", 24576, memory="160Gi")]))
    asked = by_default(model, [gpu_node("a", 24576, count=2, memory="160Gi")], current=first)
    assert make_plan(asked).epoch == 1
    forced = make_plan(replace(asked, current=first.model_copy(update={"spec_digest": "another"})))
    assert (len(forced.shards), sum(shard.host_request_bytes for shard in forced.shards) <= 160 * GIB) == (2, True)
