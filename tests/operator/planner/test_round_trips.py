"""Which reports of a link's delay move a running model."""

from dataclasses import replace

from shardwright.api.status import Measurements
from shardwright.protocol.control import LinkReport, WorkerReport
from shardwright_operator.planner.cost.measurements import update_measurements
from shardwright_operator.planner.planner import make_plan
from tests.support.large_models import Q4_K_M, dense_32b
from tests.support.planning import by_default, cards

NEAR, FAR = 300, 400_000  # microseconds
REQUEST = by_default(dense_32b(Q4_K_M), cards(12, 12, 12), placement={"shardCount": 3}, model={"maxSeqLen": 4096})
FIRST = make_plan(REQUEST)


def reported(stored, now, first_link):
    """All links are near, but for the one between the first two shards."""

    def link(a, b):
        microseconds = first_link if {a.node, b.node} == {shard.node for shard in FIRST.shards[:2]} else NEAR
        return LinkReport(sent=1, received=1, silent_seconds=0, round_trip_microseconds=microseconds)

    reports = {
        own.worker: WorkerReport(links={peer.worker: link(own, peer) for peer in FIRST.shards if peer != own})
        for own in FIRST.shards
    }
    return update_measurements(stored, FIRST, reports, set("abc"), now)


def epoch_with(measurements):
    return make_plan(replace(REQUEST, measurements=measurements, current=FIRST)).epoch


def test_a_link_that_was_slow_only_while_the_workers_loaded_moves_nothing():
    while_loading = reported(Measurements(), 0, FAR)
    assert epoch_with(while_loading) == 1
    assert epoch_with(reported(while_loading, 3, NEAR)) == 1


def test_a_link_that_stays_slow_is_left_after_three_seconds():
    stored = reported(Measurements(), 0, FAR)
    assert [epoch_with(reported(stored, now, FAR)) for now in (2, 3)] == [1, 2]


def test_a_steady_link_is_written_twice_and_then_left_alone():
    confirmed = reported(reported(Measurements(), 0, NEAR), 3, NEAR)
    assert [trip.samples.values for trip in confirmed.round_trips] == [[NEAR, NEAR]] * 3
    assert reported(confirmed, 100, NEAR + 100) == confirmed
