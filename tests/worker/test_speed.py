"""The decoding speed that a worker reports. A clock that only ggml and the sampler advance makes it exact."""

import time
from dataclasses import replace

import numpy as np
import pytest

from shardwright.api.capacity import ShardCapacity
from shardwright.protocol.frames import BatchEntry, Step
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_worker.ggml.library import api
from shardwright_worker.runner import batch, speed
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.runner.graph_cache import GraphCache
from shardwright_worker.runner.speed import LoneToken, SpeedMeter
from shardwright_worker.runner.warm_up import warm_up
from tests.support import engine
from tests.support.architectures import IDS
from tests.support.experts import gpu, shard

CAPACITY = ShardCapacity(cache_tokens=2048, max_seq_len=512, slots=8)
POSITION = 20
UNTIL_REPORTED = speed.MIN_ROUNDS * speed.FIRST_ROUND_STEPS
FIRST_ROW, FURTHER_ROW, SAMPLING, BUILDING = 0.010, 0.003, 0.002, 1.0  # seconds


class Clock:
    """Stands in for time.monotonic."""

    def __init__(self, monkeypatch):
        self.now = 0.0
        self._patch = monkeypatch
        monkeypatch.setattr(time, "monotonic", lambda: self.now)

    def charge(self, owner, name, seconds):
        """Have each call of a function take as long as `seconds` says for its arguments."""
        function = owner[name] if isinstance(owner, dict) else getattr(owner, name)

        def charged(*arguments, **options):
            self.now += seconds(*arguments)
            return function(*arguments, **options)

        (self._patch.setitem if isinstance(owner, dict) else self._patch.setattr)(owner, name, charged)


def decode(runner, sizes, steps, alone=True):
    """Prefill a request for each size, and then repeat one step in which each has so many tokens."""
    requests, ids = BatchRunner(runner), np.array(IDS, np.int32)[:, None]
    for request in range(len(sizes)):
        requests.run(Step((BatchEntry(request, 0, POSITION),), ids[:POSITION]))
    entries = tuple(BatchEntry(request, POSITION, size, size) for request, size in enumerate(sizes))
    for _ in range(steps):
        requests.run(Step(entries, ids[: sum(sizes)], alone))
    requests.release_all()


def bytes_read(profile):
    cache = sum(layer.cache_bytes_per_token for layer in profile.layers) * POSITION
    return sum(layer.work("Full") for layer in profile.layers) + profile.head["Full"] + cache


@pytest.mark.parametrize("sizes", [[1], [1] * 6, [4], [3, 1, 4]], ids=["alone", "busy", "drafts", "busy with drafts"])
def test_the_speed_is_that_of_a_lone_token_with_its_sampling_whatever_the_load(saved, monkeypatch, sizes):
    folder = saved("qwen3")[0]
    with engine.pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        clock = Clock(monkeypatch)
        # As if each graph were evicted before its next use.
        clock.charge(GraphCache, "_new", lambda *_: BUILDING)
        clock.charge(runner.forward_pass, "batches", lambda _: runner.forward_pass.graphs._evict(kept()) or 0)
        clock.charge(runner.forward_pass, "embed", lambda ids: FIRST_ROW + FURTHER_ROW * (len(ids) - 1))
        clock.charge(batch, "sample", lambda *_: SAMPLING)

        def kept():
            return list(runner.forward_pass.graphs._kept)

        decode(runner, sizes, UNTIL_REPORTED)
    assert runner.speed.bytes_per_second == pytest.approx(bytes_read(engine.describe(folder)) / (FIRST_ROW + SAMPLING))
    assert runner.speed.host_bytes_per_second is None


@pytest.mark.skipif(engine.ON_GPU, reason="a GPU does not compute with the cores")
def test_a_busy_worker_that_has_half_of_the_cores_reports_the_speed_that_it_has_with_all(saved, monkeypatch):
    folder = saved("qwen3")[0]
    with engine.pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        monkeypatch.setattr(engine.device()._threads, "count", lambda alone: 2 if alone else 1)
        clock = Clock(monkeypatch)
        clock.charge(engine.device(), "compute", lambda graph, alone, pause: FIRST_ROW * (1 if alone else 2))
        clock.charge(batch, "sample", lambda *_: SAMPLING)
        decode(runner, [1, 1], UNTIL_REPORTED, alone=False)
    assert runner.speed.bytes_per_second == pytest.approx(bytes_read(engine.describe(folder)) / (FIRST_ROW + SAMPLING))


def test_experts_in_ram_have_a_speed_of_their_own(saved, monkeypatch):
    folder = saved("qwen3-moe")[0]
    profile = engine.describe(folder)
    in_ram = sum(layer.experts["Full"] - layer.idle["Full"] for layer in profile.layers[:3])
    with shard(folder, range(3), CAPACITY) as runner:
        warm_up(runner)
        on_each_side = {gpu().backend: 0.001, gpu().cpu.backend: 0.005}
        Clock(monkeypatch).charge(api(), "backend_graph_compute", lambda backend, _: on_each_side[backend])
        decode(runner, [1, 2], UNTIL_REPORTED)
    assert runner.speed.host_bytes_per_second == pytest.approx(in_ram / (3 * 0.005))
    assert runner.speed.bytes_per_second == pytest.approx((bytes_read(profile) - in_ram) / (4 * 0.001))


def test_measuring_a_busy_shard_costs_one_pass_in_a_round(saved, monkeypatch):
    with engine.pipeline(saved("qwen3")[0], capacity=CAPACITY) as ((runner,), _):
        decode(runner, [1, 1], UNTIL_REPORTED - 2)
        passes = Clock(monkeypatch)
        passes.charge(runner.forward_pass, "prepare", lambda *_: 1)
        decode(runner, [1, 1], 2 * speed.ROUND_STEPS - 2)
    assert passes.now == 2 * speed.ROUND_STEPS + 2


@pytest.mark.parametrize("backend", ["PageTables", "CellLists", "Spans", "SparseSpans", "GatheredSpans"])
@pytest.mark.parametrize(("name", "drafts"), [("gpt-oss", 3), ("qwen3.5", 0)])
def test_a_step_whose_first_token_is_timed_gives_the_same_tokens(saved, monkeypatch, backend, name, drafts):
    engine.use_backend(monkeypatch, backend)
    ids, sampling = np.array(IDS, np.int32)[:, None], SamplingParams(temperature=1, top_k=8, seed=3)

    def answers(runners, timed):
        monkeypatch.setattr(SpeedMeter, "needs_lone_token", timed)
        sessions, results = [BatchRunner(runner) for runner in runners], []
        entries = [BatchEntry(1, 0, 61, 1), BatchEntry(2, 0, 30, 1, sampling)]
        for _ in range(4):  # the first request's drafts cross into a new page
            frame = Step(tuple(entries), np.concatenate([ids[it.position :][: it.tokens] for it in entries]))
            for session in sessions:
                frame = session.run(frame)
            results.append(frame.tokens)
            entries = [
                replace(entry, position=entry.position + entry.tokens, tokens=size, wanted=size)
                for entry, size in zip(entries, (1 + drafts, 1), strict=True)
            ]
        for session in sessions:
            session.release_all()
        return results

    with engine.pipeline(saved(name)[0], cuts=(2,), capacity=CAPACITY) as (runners, _):
        assert answers(runners, timed=True) == answers(runners, timed=False)
        assert all(len(runner.speed._tokens) == 3 for runner in runners)


def test_the_speed_is_steady_under_noise_moves_with_each_round_and_follows_a_change():
    meter, random = SpeedMeter(), np.random.default_rng(0)

    def rounds(count, seconds):
        """Each has one timed token, as on a busy shard. A tenth of those stall."""
        for _ in range(count):
            while not meter.needs_lone_token:
                meter.record_step(None)
            stall = 10 if random.random() < 0.1 else 1
            meter.record_step(LoneToken(10**9, seconds * stall * random.normal(1, 0.1)))
            yield meter.bytes_per_second

    assert list(rounds(speed.MIN_ROUNDS - 1, 0.1)) == [None] * (speed.MIN_ROUNDS - 1)
    steady = list(rounds(100, 0.1))[speed.KEPT_ROUNDS :]
    assert steady == pytest.approx([10**10] * len(steady), rel=0.12)
    assert len(set(steady)) > len(steady) / 2
    assert list(rounds(speed.KEPT_ROUNDS, 0.3))[-1] == pytest.approx(10**10 / 3, rel=0.12)
