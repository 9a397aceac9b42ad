"""A GPU shard that keeps some layers' experts in host RAM. `make test-vulkan` runs this on a real GPU back end."""

import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from shardwright.api.capacity import ShardCapacity
from shardwright.api.plan import ModelRef, Pipeline, ReplicaPlan, Shard
from shardwright.api.spec import Precision
from shardwright.protocol.control import Assignment
from shardwright.protocol.frames import NOT_FINITE, BatchEntry, Step
from shardwright.sources.local import FolderSource
from shardwright_operator.planner.cost.memory import footprint, gpu_host_bytes
from shardwright_operator.planner.inventory.claims import GPU_WORKER_HOST_BYTES
from shardwright_worker import ggml
from shardwright_worker.ggml.library import api
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.kv_cache.allocator import BlockTable
from shardwright_worker.runner import speed
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.runner.warm_up import warm_up
from shardwright_worker.serving.shard_manager import ShardManager
from tests.support import engine, ggufs
from tests.support.architectures import CASES, DISTINCT_CASES, IDS, assert_matches, errors
from tests.support.clients import eventually
from tests.support.experts import finding_a_gpu, gpu, runner_of, shard, weights_on

WITH_EXPERTS = ["mixtral", "qwen3-moe", "qwen3-moe-mixed", "gpt-oss", "qwen3.5-moe", "qwen3-next"]
WITH_EXPERTS += [
    "qwen3.8-flash-next",
    "glm-4.5",
    "deepseek-v3",
    "mistral-small-4",
    "deepseek-v4",
    "glm-5.3-flash",
    "minimax-m2",
]
WITH_EXPERTS += ["nemotron-3-super", "gemma-4-moe"]
CAPACITY = ShardCapacity(cache_tokens=2048, max_seq_len=512, slots=4, step_tokens=256)
NONE, SOME, ALL = range(0), range(3), range(4)
# The tokens of three requests in each step: large and small prefills, alone and beside decode, drafts, and decode.
STEPS = [(100, 0, 0), (9, 0, 0), (1, 0, 0), (1, 70, 0), (1, 1, 11), (0, 33, 40), (3, 2, 1), (1, 1, 1), (0, 1, 0)]


def logits_of_steps(runner, steps=STEPS):
    """Run requests that all have the tokens IDS, and return each token's position and its logits."""
    tables, positions, logits = [BlockTable() for _ in steps[0]], [], []
    for step in steps:
        entries = [
            runner.allocate(table, table.length, count) for table, count in zip(tables, step, strict=True) if count
        ]
        here = [entry.position + offset for entry in entries for offset in range(entry.tokens)]
        logits.append(engine.head(runner, runner.forward(entries, np.array(IDS, np.int32)[here, None])))
        positions += here
    for table in tables:
        runner.pages.release(table)
    return positions, np.concatenate(logits)


@contextmanager
def counting_expert_products():
    """Count the products by experts that ggml is asked to compute, on the device and on the CPU beside it."""
    counts, compute = Counter(), api()["backend_graph_compute"]

    def counted(backend, graph):
        nodes = (api()["graph_node"](graph, index) for index in range(api()["graph_n_nodes"](graph)))
        side = {gpu().backend: "device", gpu().cpu.backend: "cpu"}[backend]
        counts.update(side for node in nodes if api()["op_desc"](node) == b"MUL_MAT_ID")
        return compute(backend, graph)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(api(), "backend_graph_compute", counted)
        yield counts


def test_these_are_all_the_architectures_with_experts():
    assert [name for name in DISTINCT_CASES if any("experts" in key for key in CASES[name].settings)] == WITH_EXPERTS


@pytest.mark.parametrize("cache", [Precision.FULL, Precision.INT8])
@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_experts_partly_in_ram_give_the_logits_of_a_shard_wholly_on_the_device(saved, name, cache):
    folder, by_transformers = saved(name)
    capacity = replace(CAPACITY, cache_precision=cache)
    gpu().left_to_cpu.clear()
    with shard(folder, NONE, capacity) as runner:
        positions, expected = logits_of_steps(runner)
    with shard(folder, SOME, capacity) as runner:
        _, found = logits_of_steps(runner)
        experts = runner.forward_pass.experts_in_ram
        assert experts.cpu_tokens
        assert experts.staged_bytes
    assert not gpu().left_to_cpu
    # The two sides round differently, which can tip a value in the KV cache to its next code.
    assert errors(expected, found).max() < (0.004 if cache is Precision.FULL else 0.015)
    if cache is Precision.FULL:
        assert_matches(by_transformers[positions], found)


def test_layers_with_experts_of_unlike_types_take_turns_in_the_staging_buffer(saved, tmp_path):
    """As in a Q4_K_M file. What one layer leaves in the buffer is nonsense, or NaN, in the next one's type."""
    kinds = {"0.ffn_down": "Q8_0", "1.ffn_down": "Q4_0", "1.ffn_up": "Q5_0", "2.ffn_gate": "Q8_0"}
    path = tmp_path / "mixed.gguf"
    ggufs.convert(saved("qwen3-moe")[0], path, lambda name: kinds.get(name[4:].removesuffix("_exps.weight"), "F32"))
    large = [(100, 0), (0, 40), (33, 33)]
    with shard(path, NONE, CAPACITY) as runner:
        _, expected = logits_of_steps(runner, large)
        _, decoded = logits_of_steps(runner, [(1,)] * 8)
    with shard(path, ALL, CAPACITY) as runner:
        assert errors(expected, logits_of_steps(runner, large)[1]).max() < 1e-5
        # A CPU rounds the input of a quantized product to 8 bits.
        assert np.median(errors(decoded, logits_of_steps(runner, [(1,)] * 8)[1])) < 0.03


@pytest.mark.parametrize(("tokens", "on_cpu"), [((1,), 3), ((1, 1, 9), 3), ((31,), 3), ((32,), 0), ((1, 180), 0)])
def test_small_steps_compute_those_experts_on_the_cpu_and_large_ones_on_the_device(saved, tokens, on_cpu):
    with shard(saved("qwen3-moe")[0], SOME, CAPACITY) as runner, counting_expert_products() as counts:
        logits_of_steps(runner, [tokens])
        experts = runner.forward_pass.experts_in_ram
    assert (counts["cpu"], counts["device"]) == (3 * on_cpu, 3 * (4 - on_cpu))  # gate, up and down
    assert experts.cpu_tokens == on_cpu * sum(tokens)  # and so none for padding
    assert bool(experts.staged_bytes) == (not on_cpu)


def test_a_large_step_copies_only_the_experts_that_its_tokens_chose(saved):
    folder = saved("qwen3-moe")[0]
    layer = engine.describe(folder).layers[0]
    with shard(folder, range(1), CAPACITY) as runner:
        runner.forward([runner.allocate(BlockTable(), 0, 64)], np.full((64, 1), 7, np.int32))
        copied = runner.forward_pass.experts_in_ram.staged_bytes
    chosen = layer.experts["Full"] - layer.idle["Full"]  # the same token has the same three everywhere
    assert chosen <= copied < chosen * 4 / 3


def test_experts_that_the_device_cannot_multiply_by_are_computed_on_the_cpu_in_any_step(saved, monkeypatch):
    folder, expected = saved("gpt-oss")
    monkeypatch.setattr(gpu(), "can_mul_mat", lambda _, shape: shape[2] == 1)
    with shard(folder, ALL, CAPACITY) as runner, counting_expert_products() as counts:
        positions, found = logits_of_steps(runner)
        assert runner.forward_pass.experts_in_ram.size == counts["device"] == 0
    assert_matches(expected[positions], found)


def test_a_graph_that_leaves_an_operation_to_the_cpu_still_pauses_for_experts(saved, monkeypatch):
    folder, expected = saved("qwen3-moe")
    monkeypatch.setattr(gpu(), "supports_all", lambda _: False)
    with shard(folder, SOME, CAPACITY) as runner:
        positions, found = logits_of_steps(runner)
    assert_matches(expected[positions], found)


@pytest.mark.parametrize("tokens", [1, 40])
def test_activations_that_are_not_finite_fail_their_own_request(saved, tokens):
    with weights_on(saved("qwen3-moe")[0]) as weights:
        layers = range(1, 4)
        weights.load(weights.keys(layers, Precision.FULL, experts_in_ram=layers))
        runner = ModelRunner(weights, layers, Precision.FULL, CAPACITY, experts_in_ram=layers)
        data = np.random.default_rng(0).standard_normal((2 * tokens, runner.input_width), np.float32)
        requests = BatchRunner(runner)
        (expected,) = requests.run(Step((BatchEntry(0, 0, tokens, 1),), data[tokens:])).tokens
        data[0] = np.nan
        result = requests.run(Step((BatchEntry(1, 0, tokens, 1), BatchEntry(2, 0, tokens, 1)), data))
        runner.free()
    assert result.tokens == ((NOT_FINITE,), expected)


def test_after_the_warm_up_steps_build_no_graph_and_take_no_more_memory(saved):
    with shard(saved("qwen3-moe")[0], SOME, CAPACITY) as runner:
        warm_up(runner)
        graphs, experts = runner.forward_pass.graphs, runner.forward_pass.experts_in_ram
        before = graphs.built, runner.size, experts.host_size
        requests, ids = BatchRunner(runner), np.ones((256, 1), np.int32)
        requests.run(Step((BatchEntry(0, 0, 240, 1),), ids[:240]))
        for count in range(40):  # into a second span of the KV cache, and to and fro between the two sides
            decode = BatchEntry(0, 240 + count, 1, 1)
            if count % 8:
                requests.run(Step((decode,), ids[:1]))
            else:
                requests.run(Step((decode, BatchEntry(1 + count, 0, 64, 1)), ids[:65]))
        assert (graphs.built, runner.size, experts.host_size) == before


def test_however_slow_the_small_steps_are_the_warm_up_stages_experts_but_only_a_few(saved, monkeypatch):
    folder = saved("qwen3-moe")[0]
    monkeypatch.setattr("shardwright_worker.runner.warm_up._SLOW_SECONDS", 0)
    with shard(folder, range(1), CAPACITY) as runner:
        warm_up(runner)
        experts = runner.forward_pass.experts_in_ram
    assert experts.cpu_tokens == 2
    assert 0 < experts.staged_bytes < engine.describe(folder).layers[0].experts["Full"] / 2


def test_without_a_gpu_the_experts_stay_with_all_else(saved):
    folder, expected = saved("qwen3-moe")
    with weights_on(folder, ggml.Device(False, Threads())) as weights, runner_of(weights, SOME, CAPACITY) as runner:
        assert (runner.forward_pass.experts_in_ram, weights.host_size) == (None, 0)
        positions, found = logits_of_steps(runner)
    assert_matches(expected[positions], found)


@pytest.fixture
def fetched(monkeypatch):
    """The sizes of the ranges that are read from a model's files."""
    sizes, stream = [], FolderSource.stream

    def counted(source, file, start, end):
        sizes.append(end - start)
        return stream(source, file, start, end)

    monkeypatch.setattr(FolderSource, "stream", counted)
    return sizes


@pytest.mark.parametrize(
    ("old", "new", "precision"),
    [(range(1), SOME, Precision.INT8), (ALL, range(1), Precision.FULL), (range(2), range(2, 4), Precision.FULL)],
)
def test_experts_move_to_the_other_side_without_a_fetch_or_a_peak(saved, fetched, monkeypatch, old, new, precision):
    folder = saved("gpt-oss")[0]
    with shard(folder, new, CAPACITY, precision) as runner:
        _, expected = logits_of_steps(runner)
    monkeypatch.setattr(ggml, "COPY_BYTES", 10_000)  # so that a tensor takes several blocks
    with weights_on(folder) as weights:
        weights.load(weights.keys(ALL, precision, experts_in_ram=old))
        keys, sizes, free = weights.keys(ALL, precision, experts_in_ram=new), [], ggml.Storage.free
        before = weights.size, weights.host_size
        fetched.clear()
        with monkeypatch.context() as patch:  # each side holds the most just before the other frees a tensor
            patch.setattr(ggml.Storage, "free", lambda it: (sizes.append((weights.size, weights.host_size)), free(it)))
            weights.keep_only(keys)
        largest = max(key.weight.size(precision) for key in keys if key.weight.routed)
        limits = np.maximum(before, (weights.size, weights.host_size)) + largest
        assert (np.max(sizes, axis=0) <= limits).all()
        with runner_of(weights, new, CAPACITY, precision) as runner:
            assert np.array_equal(logits_of_steps(runner)[1], expected)
    assert not fetched


def test_overlapping_plans_share_each_side_and_the_old_plans_experts_go_when_it_ends(saved, fetched):
    folder, by_transformers = saved("qwen3-moe")
    model, layer = ModelRef(source=f"file://{folder}"), engine.describe(folder).layers[0]
    experts, manager = layer.experts["Full"], ShardManager("a", Threads())
    threading.Thread(target=manager.run, daemon=True).start()

    def assign(*counts_in_ram):
        """Assign a plan for each count, which is also its epoch, and check the logits of each."""
        fields = {"node": "n", "resource": "nvidia.com/gpu", "weights": "Full", "memory_bytes": 1, "budget_bytes": 1}
        plans = []
        for count in counts_in_ram:
            whole = Shard(name="a", worker="a", layer_start=0, layer_end=4, experts_in_ram=count, **fields)
            terms = {"max_seq_len": 512, "cache_tokens": 1024, "step_tokens": 256}
            plans.append(ReplicaPlan(epoch=count, model=model, pipelines=[Pipeline(shards=[whole])], **terms))
        manager.assign(Assignment(name="test", model=model, plans=plans))
        eventually(lambda: manager.report().ready == list(counts_in_ram), 120)
        for count in counts_in_ram:
            positions, found = logits_of_steps(manager.runner(count), [(40,), (1,)])
            assert_matches(by_transformers[positions], found)

    def held():
        return manager._weights[model].size, manager._weights[model].host_size

    with finding_a_gpu():
        assign(1)
    on_device, on_host = held()
    fetched.clear()
    assign(1, 3)
    assert held() == (on_device, on_host + 2 * experts)
    assign(3)
    eventually(lambda: held() == (on_device - 2 * experts, on_host + 2 * experts))
    assign(2)  # with no overlap, as after a loss
    assert held() == (on_device - experts, on_host + experts)
    assert not fetched
    requests = BatchRunner(manager.runner(2))
    for position in range(speed.MIN_ROUNDS * speed.FIRST_ROUND_STEPS):
        assert manager.report().host_bytes_per_second is None  # the warm-up does not count
        requests.run(Step((BatchEntry(1, position, 1, 1),), np.ones((1, 1), np.int32)))
    assert min(manager.report().bytes_per_second, manager.report().host_bytes_per_second) > 0
    manager.assign(Assignment(name="test", model=model))


@pytest.mark.parametrize("name", WITH_EXPERTS)
def test_the_buffers_on_each_side_are_within_what_the_planner_counts(saved, name):
    """The planner's allowances for the process and the driver are left out, since they would hide any error here."""
    folder, precision = saved(name)[0], Precision.FULL
    profile = engine.describe(folder)
    sizes = footprint(profile, CAPACITY, gpu=True)
    on_device, for_experts = sizes.with_experts_in_ram(precision, 0, len(ALL), len(SOME))
    on_host = gpu_host_bytes(profile, CAPACITY, precision, group_size=1) + for_experts
    with weights_on(folder) as weights, runner_of(weights, SOME, CAPACITY) as runner:
        warm_up(runner)
        logits_of_steps(runner)
        computing = runner.forward_pass.graphs.inputs.size + runner.forward_pass.experts_in_ram.host_size
        assert weights.size + runner.size <= on_device - sizes.runtime
        assert for_experts - sizes.working <= weights.host_size
        assert weights.host_size + computing <= on_host - GPU_WORKER_HOST_BYTES
        assert runner.forward_pass.experts_in_ram.host_size <= sizes.working
        assert runner.forward_pass.experts_in_ram.size <= sizes.expert_staging[precision]
