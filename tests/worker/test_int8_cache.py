"""The Int8 KV cache against the Full one, on each attention back end. `pytest -s` prints the figures."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from shardwright.api.capacity import ShardCapacity
from shardwright.api.spec import Precision
from shardwright.protocol.frames import NOT_FINITE, PAGE_TOKENS, BatchEntry, Step
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import BlockTable
from shardwright_worker.kv_cache.storage import KvStorage
from shardwright_worker.layers.attention import AttentionModule
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.runner.warm_up import warm_up
from tests.support import architectures, engine, groups, models
from tests.support.accuracy import INT8_CACHE_ERRORS, assert_near, by_kernels
from tests.support.architectures import CASES, DISTINCT_CASES, IDS, errors
from tests.support.back_ends import converting_attention
from tests.support.engine import kl_divergence, logits, pipeline, run

FULL = ShardCapacity(cache_tokens=2048, max_seq_len=512, slots=3, step_tokens=256)
INT8 = replace(FULL, cache_precision=Precision.INT8)
SPAN_BACKENDS = ["Spans", "SparseSpans", "GatheredSpans"]
MAX_ERROR = 0.05  # the median on any device; random models feel rounding far more than trained ones


@pytest.fixture(params=["PageTables", "CellLists", *SPAN_BACKENDS])
def backend(request, monkeypatch):
    if request.param == "CellLists" and engine.ON_GPU:
        pytest.skip("a GPU attends over spans when its KV cache is Int8")
    engine.use_backend(monkeypatch, request.param)
    if request.param == "GatheredSpans":  # these models' feed-forward blocks are too narrow to leave any
        monkeypatch.setattr(KvStorage, "_count_spare_cells", lambda *_: 512)
    return request.param


def changed(name, **settings):
    return replace(CASES[name], settings=CASES[name].settings | settings)


def cache_tensors(runner):
    return [tensor for kv_cache in runner.forward_pass.kv_storage._kv_caches.values() for tensor in kv_cache]


def assert_is_int8(runner):
    """Check that the cache is 17/32 of an F16 one, and that the device holds no more than the planner counts."""
    mixers, capacity = [layer.mixer for layer in runner.model.layers], runner.capacity
    full, int8 = (
        sum(mixer.cache_bytes_per_token(precision) * (capacity.cells(mixer.window) + 1) for mixer in mixers)
        for precision in (Precision.FULL, Precision.INT8)
    )
    assert 32 * int8 == 17 * full > 0
    states = capacity.slots * sum(mixer.state_bytes for mixer in mixers)
    constants = 24 * 1024  # the Hadamard matrix, RoPE's factors, and alignment
    assert int8 <= runner.forward_pass.kv_storage.storage.size - states <= int8 + constants


def in_company(runner):
    """Return the logits of IDS, from steps of all sizes that it shares with two other requests."""
    ours, other, third = BlockTable(), BlockTable(), BlockTable()
    texts = {ours: IDS, other: IDS[::-1], third: IDS[7:]}
    found = []
    for sizes in [(70, 1, 3), (1, 64, 1), (1, 1, 1), (5, 2, 8), (122, 1, 1), (1, 1, 1)]:
        chunks = zip(texts.items(), sizes, strict=True)
        found.append(run(runner, *((table, table.length, ids[table.length :][:n]) for (table, ids), n in chunks))[0])
    return np.concatenate(found)


@pytest.mark.parametrize("name", [name for name in DISTINCT_CASES if not CASES[name].is_sparse])
def test_every_architecture_stays_near_its_full_cache(saved, backend, name):
    """The reference is transformers in float32, from which the Full cache is under a tenth as far."""
    folder, expected = saved(name)
    engine.device().left_to_cpu.clear()
    with pipeline(folder, capacity=INT8) as ((runner,), _):
        assert type(runner.forward_pass.kv_storage.backend).__name__ == backend
        assert_is_int8(runner)
        wrong = errors(expected, in_company(runner))
    assert not engine.device().left_to_cpu
    assert_near(f"{name}: median error", np.median(wrong), INT8_CACHE_ERRORS[name], MAX_ERROR)
    assert_near(f"{name}: error of the worst tenth", np.quantile(wrong, 0.9), 2 * INT8_CACHE_ERRORS[name], 0.08)


@pytest.mark.parametrize(("head_dim", "kv_heads"), [(96, 1), (96, 2), (256, 2), (512, 1)])
def test_heads_of_other_sizes(backend, head_dim, kv_heads, tmp_path):
    """Phi-3 has heads of 96, Qwen3.5 of 256 and Gemma 4 of 512. One head of 96 is no whole number of words."""
    if head_dim > 256 and "llvmpipe" in engine.device().description:
        pytest.skip("Mesa's software driver does not finish this in minutes")
    case = changed("qwen3", head_dim=head_dim, num_key_value_heads=kv_heads, num_hidden_layers=2)
    expected = architectures.save(case, tmp_path)
    with pipeline(tmp_path, capacity=INT8) as ((runner,), _):
        assert_is_int8(runner)
        assert_near("median error", np.median(errors(expected, in_company(runner))), 0.014, MAX_ERROR)


def test_heads_that_are_not_whole_blocks_keep_f16(tmp_path):
    architectures.save(changed("qwen3", head_dim=80), tmp_path)
    assert np.array_equal(logits(tmp_path, IDS, capacity=INT8), logits(tmp_path, IDS, capacity=FULL))


def test_the_rotation_keeps_large_channels_of_keys_from_spoiling_the_rest(tmp_path, monkeypatch):
    """Like Qwen2.5's, these keys have a large bias in channels that RoPE hardly turns."""
    model = architectures.build(changed("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e6}))
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.k_proj.bias[31::32] = 60
    model.save_pretrained(tmp_path)
    expected = logits(tmp_path, IDS, capacity=FULL)
    rotated = kl_divergence(expected, logits(tmp_path, IDS, capacity=INT8))
    monkeypatch.setattr(AttentionModule, "_rotate", lambda self, builder, state, heads, count: heads)
    plain = kl_divergence(expected, logits(tmp_path, IDS, capacity=INT8))
    print(f"KL divergence: {rotated:.2g} with the rotation, {plain:.2g} without")
    assert rotated < plain / 5


@pytest.mark.parametrize("backend", ["PageTables"], indirect=True)
@pytest.mark.parametrize("name", ["llama-3", "gemma-3"])
def test_our_kernel_gives_the_same_bits_in_any_company(backend, name, tmp_path):
    architectures.save(replace(CASES[name], dtype=torch.bfloat16), tmp_path)
    with pipeline(tmp_path, capacity=INT8) as ((runner,), _):
        alone = [np.concatenate(list(engine.steps([runner], IDS, step=step))) for step in (5, 128)]
        together = in_company(runner)
    assert all(np.array_equal(each, together) for each in alone)


@pytest.mark.parametrize("backend", ["Spans"], indirect=True)
def test_moving_pages_changes_no_byte(saved, backend):
    with pipeline(saved("llama-3")[0], capacity=INT8) as ((runner,), _):
        run(runner, (BlockTable(), 0, IDS[: 2 * PAGE_TOKENS]))
        page_bytes = PAGE_TOKENS * runner.model.layers[0].mixer.cache_bytes_per_token(Precision.INT8) // 2

        def pages():
            held = np.empty((len(cache_tensors(runner)), 2, page_bytes), np.uint8)
            for tensor, into in zip(cache_tensors(runner), held, strict=True):
                ggml.read(tensor, into)
            return held

        before = pages()
        for _ in range(5):
            runner.forward_pass.swap(((0, 1),))
        assert not np.array_equal(before[:, 0], before[:, 1])
        assert np.array_equal(pages(), before[:, ::-1])


def test_a_prefix_that_is_kept_shared_and_moved_holds_the_same(saved, backend):
    (folder, expected), first, second = saved("llama-3"), BlockTable(), BlockTable()
    with pipeline(folder, capacity=INT8) as ((runner,), _):
        for table in [*(BlockTable() for _ in range(4)), first]:
            run(runner, (table, 0, IDS[:100] if table is first else IDS[1:101]))
            runner.pages.keep(table)
        runner.pages.share(second, first, 1)
        (found,) = run(runner, (second, PAGE_TOKENS, IDS[PAGE_TOKENS:128]))
        assert (second.indices()[0] < 8) == (backend in SPAN_BACKENDS)
    wrong = errors(expected[PAGE_TOKENS:128], found)
    assert_near("median error", np.median(wrong), INT8_CACHE_ERRORS["llama-3"], MAX_ERROR)


@pytest.mark.parametrize("value", [np.inf, np.nan])
@pytest.mark.parametrize("name", ["llama-3", "gpt-oss"])
def test_a_request_that_overflows_fails_alone_and_spoils_no_page(saved, backend, name, value):
    with pipeline(saved(name)[0], [2], capacity=INT8) as ((first, last), _):
        hidden = first.forward([first.allocate(BlockTable(), 0, 20)], np.array(IDS[:20], np.int32)[:, None])
        requests, entries = BatchRunner(last), (BatchEntry(1, 0, 20, 1), BatchEntry(2, 0, 10, 1))
        (sound,) = requests.run(Step(entries[1:], hidden[:10])).tokens
        assert sound != (NOT_FINITE,)
        requests.release_all()
        result = requests.run(Step(entries, np.concatenate([np.full_like(hidden, value), hidden[:10]])))
        assert result.tokens == ((NOT_FINITE,), sound)
        requests.release_all()
        assert requests.run(Step(entries[1:], hidden[:10])).tokens == (sound,)


@pytest.mark.parametrize("matrix", ["q_proj", "k_proj", "v_proj"])
def test_nan_that_arises_within_attention_is_not_quantized_away(backend, matrix, tmp_path):
    model = architectures.build(changed("llama-3", num_hidden_layers=1))
    with torch.no_grad():
        getattr(model.model.layers[0].self_attn, matrix).weight[3, 0] = np.nan
    model.save_pretrained(tmp_path)
    with pipeline(tmp_path, capacity=INT8) as ((runner,), _):
        step = Step((BatchEntry(1, 0, 5, 1),), np.array(IDS[:5], np.int32)[:, None])
        assert BatchRunner(runner).run(step).tokens == ((NOT_FINITE,),)


@pytest.mark.parametrize("name", ["llama-3", "gemma-4-shared", "gpt-oss", "qwen3.5"])
def test_each_rank_of_a_group_keeps_its_own_heads_in_int8(saved, name):
    folder, expected = saved(name)
    with groups.groups(folder, (1, 1), capacity=INT8) as (group,):
        for runner in group.runners:
            assert_is_int8(runner)
        found = np.concatenate(list(engine.steps([group], IDS, decoded=2)))
    assert_near("median error", np.median(errors(expected, found)), INT8_CACHE_ERRORS[name], MAX_ERROR)


def test_a_gpu_with_cell_lists_leaves_them_for_an_int8_cache(saved, monkeypatch):
    engine.use_backend(monkeypatch, "CellLists")
    monkeypatch.setattr(engine.device(), "is_gpu", True)
    for capacity, name in [(FULL, "CellLists"), (INT8, "GatheredSpans")]:
        with pipeline(saved("llama-3")[0], capacity=capacity) as ((runner,), _):
            assert type(runner.forward_pass.kv_storage.backend).__name__ == name


@pytest.mark.slow
@pytest.mark.skipif(engine.ON_GPU, reason="it changes the CPU's buffers")
@pytest.mark.parametrize("backend", ["Spans", "GatheredSpans"])
@pytest.mark.parametrize("name", ["llama-3", "gemma-3", "gemma-4-moe", "qwen3.5"])
def test_converting_to_f16_takes_one_layers_cache_and_has_it_from_the_start(backend, name, tmp_path, monkeypatch):
    engine.use_backend(monkeypatch, backend)
    architectures.build(changed(name, intermediate_size=1024)).save_pretrained(tmp_path)
    capacity = replace(INT8, cache_tokens=65536, max_seq_len=65536, slots=4)
    with converting_attention(engine.device()), pipeline(tmp_path, capacity=capacity) as ((runner,), _):
        graphs, mixers = runner.forward_pass.graphs, [layer.mixer for layer in runner.model.layers]
        copy = max(mixer.cache_bytes_per_token(Precision.FULL) * capacity.cells(mixer.window) for mixer in mixers)
        assert graphs.size - graphs.inputs.size >= copy
        warm_up(runner)

        runner.allocate(BlockTable(), 0, 60_000)
        long, short = BlockTable(), BlockTable()
        run(runner, (long, 0, IDS[:1]), (short, 0, IDS[:192]))
        run(runner, (long, 1, IDS[1:2]), (short, 192, IDS[192:193]))
        built = graphs.built
        run(runner, (long, 2, IDS[2:3]), (BlockTable(), 0, IDS[:1]))
        assert graphs.built == built
        working = capacity.step_tokens * engine.describe(tmp_path).working_bytes_per_token
        assert graphs.size - graphs.inputs.size <= working + copy


@pytest.mark.slow
@pytest.mark.skipif(engine.ON_GPU, reason="a software GPU takes far too long; benchmarks.kv_cache measures any device")
def test_smollm_stays_near_its_full_cache_for_4000_tokens():
    ids, full = engine.manual_ids(models.download(), 4000), ShardCapacity(cache_tokens=4096, max_seq_len=4096)
    int8 = replace(full, cache_precision=Precision.INT8)
    with (
        pipeline(models.download(), capacity=full) as (exact, _),
        pipeline(models.download(), capacity=int8) as (rounded, _),
    ):
        full_bytes, int8_bytes = (runner.forward_pass.kv_storage.storage.size for (runner,) in (exact, rounded))
        assert int8_bytes <= 0.55 * full_bytes
        steps = zip(engine.steps(exact, ids, decoded=0), engine.steps(rounded, ids, decoded=0), strict=True)
        divergence = sum(len(expected) * kl_divergence(expected, found) for expected, found in steps) / len(ids)
    assert divergence > 0
    assert_near("KL divergence", divergence, by_kernels(0.00017, 0.00038), at_most=0.005)
