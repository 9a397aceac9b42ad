"""Plans that differ because of prefill, throughput or bandwidth, and the measurements of bandwidth."""

from dataclasses import replace

import pytest

from shardwright.api.status import DeviceSpeed, Measurements, RoundTrip, Samples
from shardwright.protocol.control import LinkReport, WorkerReport
from shardwright_operator.planner.cost import workload
from shardwright_operator.planner.cost.measurements import update_measurements
from shardwright_operator.planner.explain.estimate import estimate
from shardwright_operator.planner.planner import make_plan
from tests.support.large_models import BF16, Q4_K_M, dense_32b, experts_30b, small_with_many_kv_heads
from tests.support.planning import by_default, cards, layout

GIGABIT, WIFI = int(1e9 / 8), int(50e6 / 8)
DENSE = dense_32b(Q4_K_M)


def link(nodes, *bandwidths, microseconds=500):
    samples = Samples(values=list(bandwidths), at=0)
    return RoundTrip(
        nodes=list(nodes), microseconds=microseconds, bytes_per_second=bandwidths[-1], bandwidth_samples=samples
    )


def measured(request, *links, **speeds):
    listed = [
        DeviceSpeed(node=node, resource="nvidia.com/gpu", bytes_per_second=int(at)) for node, at in speeds.items()
    ]
    return replace(request, measurements=Measurements(speeds=listed, round_trips=list(links)))


def nodes_of(plan):
    return sorted(shard.node for shard in plan.shards)


def test_prefill_moves_layers_to_a_slightly_slower_card(monkeypatch):
    request = by_default(DENSE, cards(24, 16), maxConcurrency=1, model={"maxSeqLen": 16384})
    request = measured(request, a=600e9, b=540e9)
    plan = make_plan(request)
    monkeypatch.setattr(workload, "PROMPT_TOKENS_PER_OUTPUT_TOKEN", 0)
    for_latency = make_plan(replace(request))
    before, after = estimate(request, for_latency), estimate(request, plan)
    assert after.long_prompt_seconds < 0.65 * before.long_prompt_seconds
    assert 0.95 * before.decode_tokens_per_second < after.decode_tokens_per_second < before.decode_tokens_per_second


def test_prefill_keeps_experts_out_of_ram_where_a_distant_card_decodes_more_slowly(monkeypatch):
    request = by_default(experts_30b(BF16 / 2), cards(24, 24), maxConcurrency=1, model={"maxSeqLen": 16384})
    request = measured(request, link("ab", GIGABIT, microseconds=80_000))
    assert nodes_of(make_plan(request)) == ["a", "b"]
    monkeypatch.setattr(workload, "PROMPT_TOKENS_PER_OUTPUT_TOKEN", 0)
    assert len(make_plan(replace(request)).shards) == 1


def test_throughput_evens_out_the_shards_only_if_several_requests_may_run():
    fields = {"placement": {"shardCount": 2}, "cacheTokens": 32768}
    alone, crowd = (
        by_default(small_with_many_kv_heads(BF16), cards(24, 16), maxConcurrency=count, **fields) for count in (1, 8)
    )
    for_one, for_eight = make_plan(alone), make_plan(crowd)
    assert min(len(shard.layers) for shard in for_one.shards) == 1
    assert min(len(shard.layers) for shard in for_eight.shards) > 10
    before, after = (estimate(crowd, plan).throughput_tokens_per_second for plan in (for_one, for_eight))
    assert after > 1.3 * before


def on_three_cards():
    return by_default(DENSE, cards(24, 16, 12), model={"maxSeqLen": 32768})


def test_a_running_model_leaves_a_link_with_little_bandwidth_and_stays_away():
    request = on_three_cards()
    first = make_plan(request)
    assert (nodes_of(first), estimate(request, first).link_measured) == (["a", "b"], False)
    request = measured(request, link("ab", *[WIFI] * 8), link("ac", *[GIGABIT] * 8))
    on_wifi = estimate(request, first)
    assert (on_wifi.link_bytes_per_second, on_wifi.link_measured) == (WIFI, True)
    assert on_wifi.prompt_tokens_per_second < WIFI / DENSE.link_bytes_per_token
    moved = make_plan(replace(request, current=first))
    assert (nodes_of(moved), moved.epoch) == (["a", "c"], 2)
    assert moved.reason.startswith("prefill should reach")
    assert layout(make_plan(replace(request, current=moved))) == layout(moved)


@pytest.mark.parametrize(
    "links",
    [
        [link("ab", GIGABIT, *[WIFI] * 7), link("ac", *[GIGABIT] * 8)],  # it may be noise
        [link("ab", *[WIFI] * 8)],  # nothing shows that another link is any better
    ],
)
def test_a_doubtful_gain_in_bandwidth_moves_nothing(links):
    first = make_plan(on_three_cards())
    assert make_plan(replace(measured(on_three_cards(), *links), current=first)).epoch == 1


def test_bandwidth_is_stored_once_and_again_only_when_it_has_clearly_changed():
    plan = make_plan(on_three_cards())
    workers = [shard.worker for shard in plan.shards]

    def update(stored, now, *bandwidths):
        reports = {}
        for worker, peer, bandwidth in zip(workers, workers[::-1], bandwidths, strict=True):
            fields = {"round_trip_microseconds": 500, "bytes_per_second": bandwidth}
            reports[worker] = WorkerReport(links={peer: LinkReport(sent=1, received=1, silent_seconds=0, **fields)})
        return update_measurements(stored, plan, reports, {"a", "b"}, now)

    stored = update(Measurements(), 0, GIGABIT, None)
    assert stored.round_trips[0].bytes_per_second is None
    stored = update(stored, 3, GIGABIT, 2 * GIGABIT)
    assert stored.round_trips[0].bytes_per_second == GIGABIT
    assert update(stored, 100, int(0.6 * GIGABIT), GIGABIT) == update(stored, 100, 9 * GIGABIT, 9 * GIGABIT) == stored
    for now in range(100, 400, 30):
        stored = update(stored, now, WIFI, GIGABIT)
    assert stored.round_trips[0].bandwidth_samples.values == [WIFI] * 8
    assert update(stored, 1000, WIFI, GIGABIT) == stored
