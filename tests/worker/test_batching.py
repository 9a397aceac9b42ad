"""Requests that share steps and pages, on each attention back end."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from shardwright.api.capacity import ShardCapacity
from shardwright.protocol.frames import NOT_FINITE, PAGE_TOKENS, BatchEntry, Step
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_worker import ggml
from shardwright_worker.kv_cache import padding
from shardwright_worker.kv_cache.allocator import BlockTable, PagedEntry
from shardwright_worker.kv_cache.storage import KvStorage
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.sampling.sampler import Logits, sample
from tests.support import engine, ggufs
from tests.support.accuracy import FULL_ERRORS, TYPE_ERRORS, assert_near, assert_rounding_near, by_kernels
from tests.support.architectures import IDS, assert_matches, errors
from tests.support.engine import logits, pipeline, run

CAPACITY = ShardCapacity(cache_tokens=2048, max_seq_len=512, slots=3)


@pytest.fixture(params=["PageTables", "CellLists", "Spans", "SparseSpans", "GatheredSpans"])
def backend(request, monkeypatch):
    engine.use_backend(monkeypatch, request.param)
    if request.param == "PageTables":  # our kernels share out their own work
        monkeypatch.setattr(engine.device(), "_threads", SimpleNamespace(count=lambda alone: 2))
    if request.param == "GatheredSpans":  # these models' feed-forward blocks are too narrow to leave any
        monkeypatch.setattr(KvStorage, "_count_spare_cells", lambda *_: 512)
    return request.param


@pytest.mark.parametrize(
    "name", ["llama-3", "gemma-3", "gemma-4-shared", "gpt-oss", "nemotron-h", "qwen3.5", "deepseek-v3"]
)
def test_a_request_gets_the_same_logits_in_any_company(saved, backend, name):
    (folder, expected), draw = saved(name), np.random.default_rng(0)
    texts, found = {BlockTable(): IDS[::-1], (ours := BlockTable()): IDS, BlockTable(): IDS[7:]}, []
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        while ours.length < len(IDS):
            sizes = draw.choice([1, 1, 1, 3, 40], len(texts))
            chunks = {
                table: ids[table.length :][:size] for (table, ids), size in zip(texts.items(), sizes, strict=True)
            }
            requests = [(table, table.length, ids) for table, ids in chunks.items() if ids]
            found += [rows for (table, *_), rows in zip(requests, run(runner, *requests), strict=True) if table is ours]
    assert_matches(expected, np.concatenate(found), FULL_ERRORS[name])


@pytest.mark.parametrize("backend", ["CellLists", "Spans", "SparseSpans"], indirect=True)
@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_padding_leaves_the_recurrent_state_as_it_is(saved, backend, monkeypatch, name):
    """Sizes below what the convolution keeps, at a bucket, and just over one."""
    folder, expected = saved(name)
    sizes = [9, 2, 13, 1, 3, 65, 16, 33, 1, 1]

    def prefill(exact):
        with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
            storage, table, rows = runner.forward_pass.kv_storage, BlockTable(), []
            if exact:
                monkeypatch.setattr(storage, "_forbids_padding", lambda entries: True)
            found, states = [], []
            for size in sizes:
                rows.append(storage.arrange([PagedEntry(table, 0, size)]).layout.rows)
                found += run(runner, (table, table.length, IDS[table.length :][:size]))
                for tensor, values in zip(
                    storage._recurrent_states[0], runner.model.layers[0].mixer.state_sizes, strict=True
                ):
                    states.append(np.empty(values, np.float32))
                    ggml.read(tensor, states[-1])
        assert (sum(rows) == sum(sizes)) == exact
        assert_matches(expected[: sum(sizes)], np.concatenate(found), FULL_ERRORS[name])
        return states

    for padded, exact in zip(prefill(exact=False), prefill(exact=True), strict=True):
        # A GPU's products round differently for other numbers of rows.
        assert np.linalg.norm(padded - exact) <= (2e-3 if engine.ON_GPU else 1e-5) * np.linalg.norm(exact)


@pytest.mark.parametrize("name", ["llama-3", "gemma-3"])
def test_rejected_draft_tokens_leave_no_trace(saved, backend, name):
    (folder, expected), table = saved(name), BlockTable()
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        found = [run(runner, (table, at, IDS[at : at + 5] + [9] * 11))[0][:-11] for at in range(0, len(IDS), 5)]
    assert_matches(expected, np.concatenate(found), FULL_ERRORS[name])


@pytest.mark.parametrize("name", ["llama-3", "gemma-3", "qwen3-moe"])
def test_long_steps_beside_decodes_match(saved, backend, name):
    """Parts of several chunks, the last of them padded, before and after single tokens."""
    (folder, expected), (a, b, c) = saved(name), (BlockTable(), BlockTable(), BlockTable())
    with pipeline(folder, capacity=replace(CAPACITY, step_tokens=512)) as ((runner,), _):
        first = run(runner, (a, 0, IDS[:130]), (b, 0, IDS[:1]), (c, 0, IDS[:69]))
        second = run(runner, (a, 130, IDS[130:131]), (b, 1, IDS[1:]), (c, 69, IDS[69:72]))
    for found in map(np.concatenate, zip(first, second, strict=True)):
        assert_matches(expected[: len(found)], found, FULL_ERRORS[name])


@pytest.mark.parametrize("backend", ["GatheredSpans"], indirect=True)
@pytest.mark.parametrize(
    ("name", "spare_cells", "gathering_batches"),
    [("llama-3", 256, 2), ("llama-3", 512, 3), ("gemma-4-shared", 512, 3), ("gpt-oss", 512, 3), ("qwen3.5", 512, 6)],
)
def test_prefills_match_when_their_cells_are_gathered(
    saved, backend, name, spare_cells, gathering_batches, monkeypatch
):
    """One graph serves while the gathered cells grow, and prefills with more than fit take the span."""
    monkeypatch.setattr(KvStorage, "_count_spare_cells", lambda *_: spare_cells)
    folder, expected = saved(name)
    with pipeline(folder, capacity=replace(CAPACITY, slots=6, step_tokens=256)) as ((runner,), _):
        for _ in range(3):
            runner.allocate(BlockTable(), 0, 400)
        backend, layouts = runner.forward_pass.kv_storage.backend, []
        fill = backend.fill
        monkeypatch.setattr(backend, "fill", lambda batch, inputs: (layouts.append(batch.layout), fill(batch, inputs)))
        sizes = {BlockTable(): 64, BlockTable(): 1, BlockTable(): 64}
        found = [
            run(runner, *((table, table.length, IDS[table.length :][:size]) for table, size in sizes.items()))
            for _ in range(3)
        ]
    assert sum(layout.chunks > 0 for layout in layouts) == gathering_batches
    for rows in map(np.concatenate, zip(*found, strict=True)):
        assert_matches(expected[: len(rows)], rows)


@pytest.mark.parametrize("backend", ["SparseSpans"], indirect=True)
@pytest.mark.parametrize("name", ["llama-3", "gemma-3", "gpt-oss"])
def test_requests_in_a_span_far_longer_than_their_contexts_match(saved, backend, name):
    """From a span of 4,096 cells on, Vulkan lists each row's cells, and drops those beyond the limit it was given."""
    folder, expected = saved(name)
    capacity = replace(CAPACITY, cache_tokens=8192, slots=64)
    with pipeline(folder, capacity=capacity) as ((runner,), _):
        for _ in range(20):
            runner.allocate(BlockTable(), 0, 256)
        tables = BlockTable(), BlockTable(), BlockTable()
        steps = [(100, 3, 9), (1, 1, 1), (1, 4, 1), (5, 8, 2), (1, 70, 1), (1, 1, 1)]
        found = [
            run(
                runner,
                *((table, table.length, IDS[table.length :][:size]) for table, size in zip(tables, sizes, strict=True)),
            )
            for sizes in steps
        ]
        assert min(tables[0].indices()) * PAGE_TOKENS > 4096
        for rows in map(np.concatenate, zip(*found, strict=True)):
            assert_matches(expected[: len(rows)], rows)


@pytest.mark.parametrize("backend", ["SparseSpans"], indirect=True)
def test_the_limit_on_visible_cells_follows_a_context_that_grows_under_one_graph(saved, backend):
    ids = (IDS * 2)[:290]
    with pipeline(saved("llama-3")[0], capacity=replace(CAPACITY, cache_tokens=8192)) as ((runner,), _):
        for _ in range(20):
            runner.allocate(BlockTable(), 0, 256)
        alone = np.concatenate(list(engine.steps([runner], ids, decoded=0)))
        growing, other = BlockTable(), BlockTable()
        for start in (0, 125):
            run(runner, (growing, start, ids[start : start + 125]))
        decoded = [run(runner, (growing, at, [ids[at]]), (other, other.length, [5]))[0] for at in range(250, 290)]
        assert_matches(alone[250:], np.concatenate(decoded))


@pytest.mark.parametrize("backend", ["CellLists", "SparseSpans"], indirect=True)
@pytest.mark.parametrize("name", ["llama-3", "gemma-3", "qwen3.5"])
def test_a_long_context_among_short_ones_is_attended_apart(saved, backend, name, monkeypatch):
    monkeypatch.setattr(padding, "_LONG_FROM", 100)
    (folder, expected), (a, long, b) = saved(name), (BlockTable(), BlockTable(), BlockTable())
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        run(runner, (long, 0, IDS[:120]))
        backend, layouts = runner.forward_pass.kv_storage.backend, []
        fill = backend.fill
        monkeypatch.setattr(backend, "fill", lambda batch, inputs: (layouts.append(batch.layout), fill(batch, inputs)))
        found = [
            run(runner, (a, at, [IDS[at]]), (long, 120 + at, [IDS[120 + at]]), (b, b.length, IDS[b.length :][:size]))
            for at, size in enumerate([1, 1, 9, 1, 1, 20])
        ]
    measured = {"llama-3": (0.00068, 0.0016), "gemma-3": (0.00052, 0.00074), "qwen3.5": (0.00012, 0.00022)}
    assert {layout.long_singles for layout in layouts if layout.singles} == {1}
    for start, rows in zip((0, 120, 0), map(np.concatenate, zip(*found, strict=True)), strict=True):
        assert_matches(expected[start : start + len(rows)], rows, measured[name])


@pytest.mark.parametrize("top_k_in_graph", [False, True])
@pytest.mark.parametrize("name", ["gemma-3-scaled", "qwen3.5"])
def test_the_head_in_the_layers_graph_gives_each_request_its_own_token(
    saved, backend, name, top_k_in_graph, monkeypatch
):
    monkeypatch.setattr(engine.device(), "has_top_k", lambda *_: top_k_in_graph)
    (folder, expected), capacity = saved(name), replace(CAPACITY, slots=5)
    ways = [
        SamplingParams(1, 0.9, 1, 20),
        SamplingParams(1, 1, 2),
        SamplingParams(),
        SamplingParams(2, 1, 3, 100),
        SamplingParams(2, 1, 4, 64),
    ]
    sizes, ends, same, total = [3, 1, 9, 1, 20], [0] * 5, 0, 0
    with pipeline(folder, capacity=capacity) as ((runner,), _):
        requests = BatchRunner(runner)
        for turn in range(10):
            sizes = sizes[1:] + sizes[:1] if turn < 7 else [1] * 5
            entries = [BatchEntry(n, ends[n], sizes[n], min(sizes[n], (n + turn) % 3), ways[n]) for n in range(5)]
            ids = [token for entry in entries for token in IDS[entry.position :][: entry.tokens]]
            result = requests.run(Step(tuple(entries), np.array(ids, np.int32)[:, None]))
            for n, (entry, tokens) in enumerate(zip(entries, result.tokens, strict=True)):
                ends[n] += entry.tokens
                for at, token in zip(range(ends[n] - entry.wanted, ends[n]), tokens, strict=True):
                    if token == sample(Logits(expected[at]), entry.sampling, at + 1):
                        same += 1
                    total += 1
    assert same >= total - 2 > 30  # rounding may tip a close sample


def test_pages_that_are_shared_kept_and_moved_hold_the_same(saved, backend):
    (folder, expected), first, second = saved("llama-3"), BlockTable(), BlockTable()
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        for table in [*(BlockTable() for _ in range(12)), first]:
            run(runner, (table, 0, IDS[:100] if table is first else IDS[1:101]))
            runner.pages.keep(table)
        runner.pages.share(second, first, 1)
        ahead, anew = run(runner, (second, PAGE_TOKENS, IDS[PAGE_TOKENS:128]), (first, 100, IDS[100:128]))
        assert_matches(expected[PAGE_TOKENS:128], ahead, (0.00058, 0.0012))
        assert_matches(expected[100:128], anew, (0.00058, 0.0012))
        assert runner.pages.used_pages == 2 * 13 + 1


def test_a_request_that_overflows_fails_alone_and_spoils_no_page(saved, backend):
    folder, expected = saved("llama-3")
    with pipeline(folder, [2], capacity=CAPACITY) as ((first, last), _):
        hidden = first.forward([first.allocate(BlockTable(), 0, 20)], np.array(IDS[:20], np.int32)[:, None])
        requests, broken = BatchRunner(last), np.full_like(hidden, np.inf)
        entries = BatchEntry(1, 0, 20, 1), BatchEntry(2, 0, 10, 1)
        result = requests.run(Step(entries, np.concatenate([broken, hidden[:10]])))
        assert result.tokens == ((NOT_FINITE,), (expected[9].argmax(),))
        requests.release_all()
        assert requests.run(Step(entries[1:], hidden[:10])).tokens == result.tokens[1:]


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_K"])
def test_our_products_give_the_same_bits_in_steps_of_any_size(backend, kind, tmp_path):
    packed, plain = ggufs.random_llama(tmp_path, kind)
    ids = [token % 64 for token in IDS[:70]]
    found = logits(packed, ids, decoded=0)
    error = np.median(errors(logits(plain, ids, decoded=0), found))
    measured = by_kernels(*TYPE_ERRORS[kind])
    # An error this small means that the matrix products are exact, and only the KV cache rounds.
    check = assert_rounding_near if measured < 0.001 else assert_near
    check("median error", error, measured, at_most=0.05)
    for step in (1, 2, 3, 5, 13) if backend == "PageTables" else ():
        assert np.array_equal(logits(packed, ids, decoded=0, step=step), found)
