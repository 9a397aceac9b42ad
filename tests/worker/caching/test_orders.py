"""Fetch orders, and what a worker reports of its cache."""

import json
import os
import shutil
import subprocess
import sys
import time

import pytest

from shardwright.api.plan import ModelRef, PlannedDraft
from shardwright.protocol.control import FetchOrder
from shardwright.sources.disk_cache import keep_lists
from shardwright.sources.http import client
from shardwright_worker.caching import fetcher
from tests.support import engine, mtp_models
from tests.support.clients import eventually
from tests.support.manifests import ROOT
from tests.support.nodes import (
    EMBEDDING_BYTES,
    LAYER_BYTES,
    LAYERS,
    MATRICES,
    MODEL,
    MODEL_BYTES,
    order,
    weight_range,
)

OTHER = MODEL.model_copy(update={"source": "hf://owner/other"})
IN_FLIGHT = 8 * 20_000  # what four connections of a hub at 1 MB/s may have sent when they are closed


def entries(cache):
    return list(cache.glob("v1/*/*-*"))


def test_an_order_fetches_its_layers_once_and_a_load_then_fetches_nothing(node, model_hub):
    worker = node()
    report = worker.fetch(order(1, 3))
    assert (report.cached, report.cache_problem, report.device) == ([weight_range(1, 3)], None, None)
    assert model_hub.tensor_bytes == worker.store.counts.bytes["source"] - small_bytes(model_hub) == 2 * LAYER_BYTES
    assert worker.fetch(order(0, 2), order(3, 4)).cached == [weight_range()]
    assert worker.load(weight_range()).fetched == []
    assert model_hub.tensor_bytes == MODEL_BYTES


def small_bytes(hub):
    return hub.fetched() - hub.tensor_bytes


@pytest.mark.slow
def test_cached_follows_the_disk_whoever_writes_it(node):
    worker = node()
    neighbour = node("b", cache=worker.cache)
    assert worker.report().cached is None
    assert worker.load(weight_range(2, 4)).cached == [weight_range(2, 4)]
    neighbour.fetch(order(0, 1))
    worker.until(lambda report: report.cached == [weight_range(0, 1), weight_range(2, 4)])
    largest = max(entries(worker.cache), key=lambda path: path.stat().st_size)
    os.truncate(largest, 0)  # as after a power cut
    restarted = node("c", cache=worker.cache)
    neighbour.stop()
    restarted.assign()
    cached = restarted.until(lambda report: report.cached is not None).cached
    assert 0 < sum(len(each.layers) for each in cached) < 3


@pytest.mark.slow
def test_an_order_is_carried_out_again_if_its_weights_vanish(node, model_hub):
    worker = node()
    worker.fetch(order(1, 2))
    shutil.rmtree(worker.cache)
    eventually(lambda: model_hub.tensor_bytes == 2 * LAYER_BYTES)


def test_a_load_comes_before_an_order_and_takes_what_that_has_fetched(node, model_hub):
    model_hub.bytes_per_second = 1_000_000
    worker = node()
    worker.assign(orders=[order()])
    worker.until(lambda report: report.fetch_bytes > 100_000)
    worker.assign(weight_range(1, 2), [order()])
    worker.until(lambda report: report.loaded_bytes > 100_000)
    model_hub.bytes_per_second = 5_000_000
    report = worker.until(lambda report: report.ready)
    assert (report.fetched, report.fetch_total_bytes) == ([], MODEL_BYTES)
    model_hub.bytes_per_second = None
    worker.until(lambda report: report.fetched)
    assert MODEL_BYTES <= model_hub.tensor_bytes <= MODEL_BYTES + IN_FLIGHT


@pytest.mark.parametrize("outage", ["503", "down"])
def test_an_order_outlasts_a_failing_source(node, model_hub, monkeypatch, outage):
    monkeypatch.setattr(client, "FIRST_WAIT", 0.01)
    model_hub.outage = outage
    worker = node()
    worker.assign(orders=[order()])
    report = worker.until(lambda report: report.fetch_problem)
    assert (report.fetch_problem.reason, report.fetched) == ("ModelUnavailable", [])
    assert (report.problem, report.failed_loads, report.cache_problem) == (None, 0, None)
    model_hub.outage = None
    assert worker.until(lambda report: report.fetched).fetch_problem is None


@pytest.mark.parametrize(
    ("obstacle", "message"), [("off", "is off"), ("a file", "cannot write"), ("small", "SHARDWRIGHT_CACHE_SIZE")]
)
def test_a_cache_that_cannot_keep_an_order_says_so_and_holds_nothing_up(node, model_hub, tmp_path, obstacle, message):
    (tmp_path / "a file").touch()
    worker = node(cache="off" if obstacle == "off" else tmp_path / obstacle, size="3Mi")
    report = worker.fetch(order())
    assert message in report.cache_problem
    assert model_hub.tensor_bytes < (3 * 2**20 if obstacle == "small" else 1)
    missing = ModelRef(source="hf://owner/typo", commit=MODEL.commit)
    worker.assign(orders=[order(model=missing)])
    report = worker.until(lambda report: report.fetch_problem)
    assert (report.fetched, report.cache_problem) == ([], None)
    assert message in worker.load(weight_range()).cache_problem


def test_an_order_for_layers_that_the_model_lacks_is_a_problem_and_no_crash(node):
    worker = node()
    worker.assign(orders=[order(2, LAYERS + 1)])
    assert "has 4 layers" in worker.until(lambda report: report.fetch_problem).fetch_problem.message
    worker.fetch(order(1, 2))


def test_a_volume_counts_as_cached_and_only_requantized_weights_are_copied(node, model_folder):
    local = ModelRef(source=f"file://{model_folder}")
    worker, without_cache = node(), node("b", cache="off")
    for each in (worker, without_cache):
        report = each.fetch(order(model=local), model=local)
        assert (report.cached, report.cache_problem) == ([weight_range(model=local)], None)
    assert not worker.cache.exists()
    assert weight_range(1, 2, "Int8", local) in worker.fetch(order(1, 2, "Int8", local), model=local).cached
    assert sum(path.stat().st_size for path in entries(worker.cache)) < 0.55 * LAYER_BYTES
    worker.load(weight_range(1, 2, "Int8", local), model=local)
    assert worker.requantized == MATRICES


def test_a_worker_counts_as_serving_from_a_load_or_a_step_until_it_has_been_quiet(node, monkeypatch):
    worker = node()
    activity, began = worker.store.activity, time.monotonic()
    worker.load(weight_range())
    assert activity.idle_seconds() <= time.monotonic() - began
    began = time.monotonic()
    list(engine.steps([worker.manager.runner(worker.epoch)], [1, 2], decoded=1))
    assert activity.idle_seconds() <= time.monotonic() - began
    monkeypatch.setattr(fetcher, "QUIET_SECONDS", 0.05)
    eventually(lambda: not worker.store.activity.is_serving, every=0.01)


def test_a_bad_cache_setting_is_reported_and_ends_nothing(node):
    worker = node(size="100GB")
    worker.assign(weight_range(), [order()])
    report = worker.until(lambda report: report.problem and report.fetch_problem)
    assert all("SHARDWRIGHT_CACHE_SIZE" in each.message for each in (report.problem, report.fetch_problem))


def test_a_standby_order_waits_while_steps_run_and_another_does_not(node, model_hub):
    worker = node()
    worker.store.activity.idle_seconds = lambda: 0
    worker.assign(orders=[order(1, 2), order(2, 4, standby=True)])
    worker.until(lambda report: report.fetched)
    time.sleep(0.3)
    assert model_hub.tensor_bytes == LAYER_BYTES

    model_hub.bytes_per_second = 1_000_000
    worker.store.activity.idle_seconds = lambda: fetcher.QUIET_SECONDS
    worker.until(lambda report: report.fetch_bytes)
    worker.store.activity.idle_seconds = lambda: 0
    worker.store.fetcher.wait_until_stopped()
    stopped_at = model_hub.tensor_bytes
    time.sleep(0.4)
    assert model_hub.tensor_bytes <= stopped_at + IN_FLIGHT

    model_hub.bytes_per_second = None
    worker.store.activity.idle_seconds = lambda: fetcher.QUIET_SECONDS
    assert worker.until(lambda report: len(report.fetched) == 2).cached == [weight_range(1, 4)]


def age(cache, seconds):
    for path in cache.glob("v1/*/*"):
        os.utime(path, (time.time() - seconds,) * 2)


@pytest.mark.parametrize("is_restarting", [False, True])
def test_a_standby_order_evicts_what_nobody_needs_and_never_another_models_shard(node, model_hub, is_restarting):
    size = int(3.6 * LAYER_BYTES)
    running = node(size=size)
    running.load(weight_range(0, 1))
    age(running.cache, 30 * 86400)
    running.fetch(order(2, 3), shard=weight_range(0, 1))
    running.load(weight_range(0, 1))  # layer 2 is the newest, and no longer needed
    running.store._survey.refresh()
    if is_restarting:
        running.stop()
    standing_by = node("b", cache=running.cache, size=size)
    report = standing_by.fetch(order(1, 3, model=OTHER, standby=True), order(model=OTHER, standby=True), model=OTHER)
    assert weight_range(1, 3, model=OTHER) in report.cached
    assert "standby" in report.cache_problem
    running.stop()
    model_hub.outage = "down"
    node("c", cache=running.cache, size=size).load(weight_range(0, 1))


def test_a_load_evicts_standby_weights_and_those_of_an_ended_worker_but_no_running_shard(node):
    size = int(3.6 * LAYER_BYTES)
    running = node(size=size)
    running.fetch(order(2, 3, standby=True), shard=weight_range(1, 2))
    ended = node("b", cache=running.cache, size=size)
    ended.load(weight_range(3, 4))
    ended.stop()
    report = node("c", cache=running.cache, size=size).load(weight_range(1, 3, model=OTHER), model=OTHER)
    assert (report.cached, report.cache_problem) == ([weight_range(1, 3, model=OTHER)], None)
    running.store._survey.refresh()
    assert running.report().cached == [weight_range(1, 2)]


def test_the_list_of_a_worker_that_ended_long_ago_protects_nothing(node):
    size = int(2.6 * LAYER_BYTES)
    ended = node(size=size)
    ended.load(weight_range(1, 3))
    ended.stop()
    age(ended.cache, keep_lists.EXPIRY_SECONDS + 60)
    report = node("b", cache=ended.cache, size=size).fetch(order(1, 3, model=OTHER, standby=True), model=OTHER)
    assert (report.cached, report.cache_problem) == ([weight_range(1, 3, model=OTHER)], None)


@pytest.mark.slow
def test_requantizing_for_an_order_loads_no_back_end(model_hub, tmp_path):
    script = """if True:
        import json, pathlib, sys
        from shardwright_worker.ggml.library import api
        from tests.support.nodes import Node, order
        worker = Node("a", sys.argv[1], None)
        worker.fetch(order(0, 1, "Int4"))
        print(json.dumps([worker.requantized, api.cache_info().currsize]))
    """
    done = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert json.loads(done.stdout) == [MATRICES + 1, 0], done.stderr
    assert model_hub.tensor_bytes == LAYER_BYTES + EMBEDDING_BYTES


def test_a_draft_that_cannot_be_fetched_holds_up_nothing_and_is_no_fault_of_the_cache(node):
    missing = MODEL.model_copy(update={"source": "hf://owner/missing"})
    draft = FetchOrder.of_draft(PlannedDraft(model=missing, layers=2, weights="Full", max_seq_len=64, memory_bytes=1))
    report = node().fetch(draft, order(1, 2))
    assert (report.cached, report.cache_problem, report.fetch_problem) == ([weight_range(1, 2)], None, None)


def test_the_last_shard_s_node_keeps_the_draft_s_weights(node, model_hub):
    worker = node()
    draft = PlannedDraft(model=OTHER, layers=LAYERS, weights="Full", max_seq_len=64, memory_bytes=1)
    worker.fetch(FetchOrder.of_draft(draft))
    worker.load(weight_range(3, 4), draft=draft)
    worker.store._survey.refresh()
    kept = worker.store._survey._keep_list.in_use
    assert sum(end - start for spans in kept.values() for start, end in spans) >= MODEL_BYTES
    assert model_hub.tensor_bytes <= MODEL_BYTES + LAYER_BYTES + EMBEDDING_BYTES + 4096


def test_the_mtp_layer_is_a_range_of_its_own_which_is_fetched_only_when_asked_for(node, model_hub, tmp_path):
    saved = mtp_models.save("qwen3.5", tmp_path / "saved")
    model_hub.repositories["owner/mtp"] = saved.folder
    model = MODEL.model_copy(update={"source": "hf://owner/mtp"})
    layers = len(engine.describe(saved.folder).layers)
    last, with_mtp = weight_range(1, layers, model=model), weight_range(1, layers + 1, model=model)
    worker = node()
    assert worker.load(last, model=model).cached == [last]
    assert worker.fetch(order(layers, layers + 1, model=model), shard=last, model=model).cached == [with_mtp]
    fetched = model_hub.tensor_bytes
    assert worker.load(last, model=model, mtp=True).cache_problem is None
    assert model_hub.tensor_bytes == fetched
    assert weight_range(layers, layers + 1, model=model) in [each.range for each in worker.store._survey.findings.held]
