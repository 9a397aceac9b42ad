import numpy as np
import pytest
from hypothesis import given, settings

from shardwright.api.plan import ModelRef
from shardwright.api.spec import Precision
from shardwright.protocol import codecs, frames, wire
from shardwright.protocol.control import Address, Assignment
from shardwright.protocol.sampling_params import SamplingParams
from shardwright.runtime.probes import ProbeWindow, peers_of
from tests.support import frames as samples
from tests.support.engine import step_of, through_link

ROWS = np.random.default_rng(0).normal(size=(5, 576)).astype(np.float32)


@pytest.mark.parametrize(
    "frame",
    [
        frames.Hello(role=1, to="a/b", session="s"),
        frames.Welcome(),
        frames.Refusal("nö"),
        frames.StepResult(((), (7, 8), (frames.NO_ROOM,))),
        frames.StepResult(
            ((), (7, 8)), {1: [frames.TokenLogprobs(-0.5, ()), frames.TokenLogprobs(-2, ((3, -1), (8, -2)))]}
        ),
        frames.PooledResult(((), (frames.NO_ROOM,), ()), sums=(b"", b"", ROWS[0].tobytes())),
        samples.DRAFT,
        frames.StepResult(((7,),), drafts=(samples.DRAFT,)),
        frames.Release(7, keep=True),
        frames.SharePrefix(8, 7, 3),
        frames.Reserve(8, 192, 500, 2**60),
        frames.SaveCheckpoint(9, 8, 3, in_ram=True),
        frames.Trim(7, 2),
        frames.CopySlot(0, 9, 192),
        frames.Loading(2**40, 7),
    ],
)
def test_frames_survive_a_link(frame):
    assert through_link(frame) == frame


def test_an_assignment_with_a_worker_that_has_no_address_yet_survives_the_trip():
    assignment = Assignment(name="a", model=ModelRef(source="hf://a/b"), addresses={"w": Address(host=None)})
    assert Assignment.model_validate(assignment.to_json()) == assignment


def test_a_step_keeps_its_shape_type_and_sampling():
    sampling = SamplingParams(0.7, 0.9, 2**64 - 1, 40, 0.1)
    for data in (ROWS, np.array([[1], [2]], np.int32)):
        parts = (
            frames.BatchEntry(3, 9, len(data) - 1, 1, sampling, logits_params=b"abc"),
            frames.BatchEntry(4, 0, 0, fault=frames.NO_ROOM),
        )
        parts += (frames.BatchEntry(5, 0, 1, 1, drafts=1, draft_params=samples.DRAFT_PARAMS),)
        step = through_link(frames.Step(parts, data, alone=False, trails=True))
        assert (step.leads, step.trails) == (False, True)
        assert (step.entries, step.alone, step.data.dtype) == (parts, False, data.dtype)
        assert np.array_equal(step.data, data)


def test_a_frame_of_a_stale_epoch_is_refused():
    with pytest.raises(frames.LinkError, match="epoch 1 arrived on a link of epoch 2"):
        wire.admit(frames.Ping(), 1, 2)


def test_an_order_keeps_its_places():
    order = frames.RankStep(
        ROWS, (frames.PlacedEntry(62, 4, 1, (7, 2)), frames.PlacedEntry(0, 1, 0, (3,))), ((2, 9),), alone=False
    )
    back = through_link(order)
    assert (back.entries, back.swaps, back.alone) == (order.entries, order.swaps, False)
    assert np.array_equal(back.data, ROWS)


@settings(derandomize=True, max_examples=1000, deadline=None, database=None)
@given(samples.damaged(samples.encoded()))
def test_a_damaged_frame_is_a_link_error_and_nothing_worse(data):
    try:
        kind, _, length = wire.decode_header(data[: wire.HEADER.size])
        frame = wire.decode_body(kind, data[wire.HEADER.size :][:length])
    except frames.LinkError:
        return
    match frame:
        case frames.Step():
            assert len(frame.data) == sum(part.tokens for part in frame.entries) <= frames.MAX_STEP_TOKENS
            assert all(part.sampling.temperature >= 0 for part in frame.entries)
        case frames.RankStep():
            assert all(len(it.pages) >= frames.pages_for(it.position + it.tokens) for it in frame.entries)
        case frames.StepResult():
            assert all(part < len(frame.tokens) for part in frame.logprobs)


@pytest.mark.parametrize(("precision", "share"), [(Precision.INT8, 0.3), (Precision.INT4, 0.2)])
@pytest.mark.parametrize("columns", [576, 960, 8192])
def test_codecs_are_small(precision, share, columns):
    rows = np.ones((1, columns), np.float32)
    assert len(codecs.pack(rows, precision)) == codecs.size(1, columns, precision) <= share * rows.nbytes


@pytest.mark.parametrize("precision", Precision)
@pytest.mark.parametrize("columns", [576, 50])
def test_values_beyond_float16_survive_every_codec(precision, columns):
    rows = ROWS[:, :columns].copy()
    rows[0, 3], rows[1, 40], rows[2], rows[3] = 1e6, -3e38, rows[2] * 1e9, 0
    back = through_link(step_of(rows), precision).data
    assert (back[0, 3], back[1, 40]) == pytest.approx((1e6, -3e38), rel=1e-5)
    assert (np.abs(back - rows).max(axis=1) <= np.abs(rows).max(axis=1) / 13).all()


def test_an_outage_is_silence_and_not_loss():
    window = ProbeWindow(0)
    for burst in range(200):
        for _ in range(0 if 150 <= burst < 170 else 5 if burst < 90 else 9):
            window.add(burst, burst * 0.2)
    report = window.report(43)
    assert report.received / report.sent == 0.9  # the older, worse bursts have left the window
    assert report.silent_seconds == pytest.approx(3.2)


def test_probing_is_mutual_and_bounded():
    members = [*map(str, range(30)), "gateway"]
    assert all(a in peers_of(b, members) for a in members for b in peers_of(a, members))
    assert len(peers_of("0", members)) == 9
