"""The room that plans make for a draft model, an MTP layer and rollback memory, and when those give way."""

from dataclasses import replace

import pytest

from shardwright.api.plan import ModelRef
from shardwright.quantity import GIB, MIB
from shardwright_operator.planner.cost.speculation import DraftModel
from shardwright_operator.planner.planner import make_plan
from tests.support.large_models import BF16, Q4_K_M, dense_32b, shaped
from tests.support.manifests import node
from tests.support.planning import by_default, cards, gave_way, layout

DENSE = dense_32b(Q4_K_M)
DRAFT = DraftModel(
    ModelRef(source="hf://owner/small", commit="d"), shaped(BF16, 28, 1024, 16, 8, 3072, 151_936, 40_960)
)
RECURRENT = DENSE.layers[0].model_copy(
    update={
        "cache_bytes_per_token": 0,
        "int8_cache_bytes_per_token": 0,
        "state_bytes": 3 * MIB,
        "draft_bytes_per_token": 40_000,
    }
)
HYBRID = DENSE.model_copy(
    update={"layers": [RECURRENT, RECURRENT, RECURRENT, DENSE.layers[0]] * 16, "mtp": DENSE.layers[0]}
)


def drafted(nodes, draft=DRAFT, model=None, **fields):
    model = {"draft": {"source": DRAFT.ref.source}, **(model or {})}
    return replace(by_default(DENSE, nodes, model=model, **fields), draft=draft)


def after(plan, request):
    return make_plan(replace(request, current=plan, served_seq_len=plan.max_seq_len))


def needs(plan):
    return [shard.memory_bytes for shard in plan.without_kv_stores().shards]


@pytest.mark.parametrize("mode", ["Pipeline", "Tensor"])
def test_only_the_shard_that_samples_holds_the_draft(mode):
    fields = {"placement": {"strategy": "Even", "shardCount": 2}, "cacheTokens": 8192, "parallelism": {"mode": mode}}
    model = DENSE.model_copy(update={"layers": [splittable(layer) for layer in DENSE.layers]})
    request = replace(drafted(cards(24, 24), **fields), profile=model)
    plan, plain = make_plan(request), make_plan(replace(request, draft=None))
    more = {shard.worker: a - b for shard, a, b in zip(plan.shards, needs(plan), needs(plain), strict=True) if a != b}
    assert more == {plan.drafting_shard.worker: plan.draft.memory_bytes}
    weights = sum(layer.weights["Int8"] for layer in DRAFT.profile.layers) + DRAFT.profile.head["Int8"]
    cache = 2 * 4096 * 28 * 4096
    assert weights + cache < plan.draft.memory_bytes < weights + cache + 100 * MIB
    assert after(plan, request).epoch == 1


def splittable(layer):
    halves = layer.heads.model_copy(update={"units": 8, "weights": {at: n // 2 for at, n in layer.weights.items()}})
    return layer.model_copy(update={"heads": halves, "feed": [halves]})


def test_the_context_gives_way_to_a_named_draft():
    plan, plain = make_plan(drafted(cards(26))), make_plan(by_default(DENSE, cards(26)))
    assert plan.draft
    assert plan.max_seq_len < plain.max_seq_len
    assert after(plan, drafted(cards(26))).epoch == 1


def test_a_draft_never_lowers_the_precision_of_the_weights_or_of_the_kv_cache():
    reasons = set()
    for gib in (22, 22.5, 23, 24, 26, 30, 31, 32):
        fields = {"model": {"maxSeqLen": 8192}} if gib < 26 else {}
        plan, plain = make_plan(drafted(cards(gib), **fields)), make_plan(by_default(DENSE, cards(gib), **fields))
        assert (plan.precision, plan.cache_precision) == (plain.precision, plain.cache_precision)
        if not plan.draft:
            assert plan.max_seq_len == plain.max_seq_len
            reasons.add(plan.concessions[0].message.partition("since it would lower the precision of ")[2])
    assert reasons >= {"the weights", "the KV cache"}


@pytest.mark.parametrize("others", [[], [node("cpu", "256Gi")]])
def test_a_draft_never_keeps_a_model_from_fitting_on_its_gpus(others):
    plan = make_plan(drafted([*cards(22), *others]))
    assert (layout(plan), plan.draft, gave_way(plan)[0]) == ([("a", 0, 64)], None, "Speculation")
    assert "the draft model is left out; add about" in str(plan.concessions[0])


def test_after_a_loss_the_draft_goes_before_the_context_and_the_weights_and_then_comes_back():
    nodes, fields = cards(24, 16), {"model": {"maxSeqLen": 8192}}
    first = make_plan(drafted(nodes, **fields))
    alone = after(first, drafted(nodes[:1], **fields))
    assert (bool(first.draft), alone.draft, alone.precision) == (True, None, "Full")
    assert after(alone, drafted(nodes[:1], **fields)).epoch == alone.epoch
    back = after(alone, drafted(nodes, **fields))
    assert (back.epoch, bool(back.draft)) == (alone.epoch + 1, True)


def test_a_draft_that_becomes_readable_joins_the_running_model():
    plan = make_plan(drafted(cards(24, 16, 12), draft=None))
    joined = after(plan, drafted(cards(24, 16, 12)))
    assert (plan.draft, plan.concessions, joined.reason) == (None, None, "the draft model can run")
    assert joined.max_seq_len == plan.max_seq_len


def test_the_mtp_layer_and_rollback_memory_are_counted():
    on, off = (make_plan(by_default(HYBRID, cards(40), cacheTokens=8192, speculation=each)) for each in (True, False))
    assert (on.mtp, on.draft_tokens, off.mtp, off.draft_tokens, off.concessions) == (True, 16, None, None, None)
    mtp = HYBRID.mtp.weights["Full"] + 8192 * 4096 + on.step_tokens * HYBRID.link_bytes_per_token
    assert needs(on)[0] - needs(off)[0] == mtp + 48 * 40_000 * (8 * 16 + 1)


def test_they_give_way_before_anything_else():
    kept = set()
    for gib in (24, 25.5, 25.8, 26.1, 26.4, 27):
        on, off = (make_plan(by_default(HYBRID, cards(gib), speculation=each)) for each in (True, False))
        assert [kind for kind in gave_way(on) if kind != "Speculation"] == gave_way(off)
        assert (on.max_seq_len, ("Speculation" in gave_way(on))) == (off.max_seq_len, not on.mtp)
        assert after(on, by_default(HYBRID, cards(gib))).epoch == 1
        kept.add((on.mtp, on.draft_tokens))
    assert kept == {(None, None), (None, 16), (True, 16)}


def test_a_draft_never_costs_a_node_for_lack_of_host_ram():
    plain = make_plan(by_default(DENSE, cards(40))).without_kv_stores()
    nodes = cards(40, memory=plain.shards[0].host_memory_bytes + GIB // 64)
    plan = make_plan(drafted(nodes))
    assert (layout(plan), plan.draft) == (layout(plain), None)
