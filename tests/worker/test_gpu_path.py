"""What would make a GPU slow, counted under the gateway's own scheduler. It runs on any device."""

import ctypes
import random
from collections import Counter
from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from shardwright.api.capacity import SPAN_CELLS, ShardCapacity
from shardwright.protocol.frames import BatchEntry, Release, Step
from shardwright.protocol.sampling_params import SamplingParams
from shardwright_gateway.engine.scheduler import Scheduler
from shardwright_gateway.engine.sequence import Sequence
from shardwright_worker.ggml.library import api
from shardwright_worker.kv_cache.backends.base import VISIBLE
from shardwright_worker.runner import batch, model_runner
from shardwright_worker.runner.batch import BatchRunner
from shardwright_worker.runner.warm_up import warm_up
from tests.support import engine, models
from tests.support.accuracy import FULL_ERRORS
from tests.support.architectures import CASES, IDS, assert_matches, save
from tests.support.engine import pipeline

CONFIG = models.TINY | {"num_attention_heads": 1, "num_key_value_heads": 1, "num_hidden_layers": 2}
CONFIG |= {"max_position_embeddings": 8192}
STREAMS = 16
CAPACITY = ShardCapacity(cache_tokens=56_000, max_seq_len=8192, slots=STREAMS + 8, step_tokens=1024)


@dataclass
class Counts:
    steps: int = 0
    copies: int = 0  # between host and device
    cache_bytes: int = 0  # of those
    covered: int = 0  # pairs of a row and a cell
    needed: int = 0
    decodes: Counter = field(default_factory=Counter)  # the most copies, by the number of streams


def up_to_the_last_visible(mask):
    """CUDA works through each list in whole spans, up to the last cell that any of its rows sees."""
    ends = mask.shape[-1] - (mask == VISIBLE).any(axis=-2)[..., ::-1].argmax(axis=-1)
    return int((-(-ends // SPAN_CELLS) * SPAN_CELLS).sum()) * mask.shape[-2]


def in_visible_tiles(mask, tile_rows):
    """Count the pairs in tiles of so many rows and 64 cells, but for the tiles that are hidden altogether."""
    rows, cells = mask.shape[-2:]
    visible = (mask == VISIBLE).reshape(-1, rows, cells // 64, 64).any(axis=-1)
    tiles = (visible[:, start : start + tile_rows] for start in range(0, rows, tile_rows))
    return sum(int(tile.any(axis=1).sum()) * tile.shape[1] * 64 for tile in tiles)


def as_vulkan(mask):
    """ggml_vk_flash_attn gives each of up to 8 rows a tile for its grouped heads. Other tiles have up to 64 rows."""
    return in_visible_tiles(mask, 1 if mask.shape[-2] <= 8 else 64)


def as_metal(mask):
    """Below 20 rows, ggml_metal_op_flash_attn_ext takes each row apart, unless it is tuned to pair them; then 8."""
    return in_visible_tiles(mask, 1 if mask.shape[-2] < 20 else 8)


def watch(runner, monkeypatch, covered=up_to_the_last_visible):
    counts, state = Counts(), runner.forward_pass.kv_storage
    cached, fill = set(state.storage.tensors), state.backend.fill

    def counting(copy):
        def counted(tensor, data, offset, size):
            counts.copies += 1
            counts.cache_bytes += size if tensor in cached else 0
            copy(tensor, data, offset, size)

        return counted

    def fill_and_count(padded, inputs):
        fill(padded, inputs)
        counts.covered += sum(covered(array) for name, array in inputs.items() if "mask" in name)
        counts.needed += sum(sum(range(s.position + 1, s.position + s.tokens + 1)) for s in padded.entries)

    for name in ("backend_tensor_set", "backend_tensor_get"):
        monkeypatch.setitem(api(), name, counting(api()[name]))
    monkeypatch.setattr(state.backend, "fill", fill_and_count)
    return counts


def leave_graphs_unrun(monkeypatch):
    """Have every output be zeros. No count depends on values, and a software GPU takes minutes over long spans."""
    monkeypatch.setitem(api(), "backend_graph_compute", lambda *_: 0)
    monkeypatch.setitem(api(), "backend_tensor_get", lambda tensor, data, offset, size: ctypes.memset(data, 0, size))


def serve(runner, counts, prompts):
    """Half of the clients come back with a longer conversation, which begins with pages that were kept."""
    draw, requests, scheduler = random.Random(0), BatchRunner(runner), Scheduler(clock=lambda: 0.0)
    scheduler.max_concurrency, scheduler.prefix_reuse = STREAMS, True
    scheduler.restart(CAPACITY.cache_tokens, 1, runner.pages.slots, CAPACITY.step_tokens)
    sent = []
    while len(sent) < prompts or scheduler.load:
        while scheduler.load < STREAMS and len(sent) < prompts:
            ended = [each for each in sent if len(each.tokens) == each.max_length < 3500]
            before = ended[-1].tokens if ended and len(sent) % 2 else []
            tokens = before + draw.choices(range(256), k=draw.randint(max(500, len(before) + 50), 4000) - len(before))
            sampling = SamplingParams(1, 0.95, len(sent), 0 if len(sent) % 5 == 0 else 20)
            sent.append(Sequence(tokens, len(tokens) + draw.randint(100, 300), sampling, frozenset()))
            scheduler.waiting.append(sent[-1])
        for frame in scheduler.schedule():
            if isinstance(frame, Step):
                before = counts.copies
                scheduler.update_from_result(requests.run(frame))
                counts.steps += 1
                if len(frame.data) == (streams := len(frame.entries)):
                    counts.decodes[streams] = max(counts.decodes[streams], counts.copies - before)
            else:
                requests.apply(frame)
    assert all(len(each.tokens) == each.max_length for each in sent)
    return scheduler


@pytest.fixture
def runner(tmp_path, monkeypatch, request):
    engine.use_backend(monkeypatch, request.param)
    monkeypatch.setattr(engine.device(), "has_top_k", lambda *_: True)
    with pipeline(models.write_checkpoint(tmp_path, CONFIG), capacity=CAPACITY) as ((loaded,), _):
        warm_up(loaded)
        assert not loaded.pages.used_pages
        yield loaded


@pytest.mark.parametrize(
    ("runner", "covered"),
    [("CellLists", up_to_the_last_visible), ("SparseSpans", as_vulkan), ("Spans", as_metal)],
    indirect=["runner"],
)
def test_sixteen_streams_with_prefix_caching_keep_the_host_out_of_the_way(runner, covered, monkeypatch):
    if runner.forward_pass.kv_storage.backend.reads_others_cells:
        leave_graphs_unrun(monkeypatch)
    counts, built = watch(runner, monkeypatch, covered), runner.forward_pass.graphs.built
    assert serve(runner, counts, prompts=40).prefix_cache_tokens > 2000
    built = runner.forward_pass.graphs.built - built
    print(f"{built} graphs in {counts.steps} steps; {counts.covered / counts.needed:.2f} times the cells; {counts}")
    assert counts.cache_bytes == 0
    assert counts.needed <= counts.covered <= 1.3 * counts.needed
    assert built < 0.02 * counts.steps
    assert {1, STREAMS} <= counts.decodes.keys()
    assert 0 < max(counts.decodes.values()) <= 8


def test_where_kernels_skip_no_cell_prefills_attend_over_their_own(tmp_path, monkeypatch):
    """Decoding rows still cover the whole span there. With prefills on it too, that made 19 times the cells."""
    engine.use_backend(monkeypatch, "GatheredSpans")
    monkeypatch.setattr(engine.device(), "has_top_k", lambda *_: True)
    folder = models.write_checkpoint(tmp_path, CONFIG | {"intermediate_size": 384})
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        leave_graphs_unrun(monkeypatch)
        warm_up(runner)
        counts, built = watch(runner, monkeypatch, np.size), runner.forward_pass.graphs.built
        serve(runner, counts, prompts=40)
        built = runner.forward_pass.graphs.built - built
        runner.build_ahead([1, CAPACITY.step_tokens - 64])  # the largest step that gathers
        graphs = runner.forward_pass.graphs
        assert (
            graphs.size - graphs.inputs.size <= CAPACITY.step_tokens * engine.describe(folder).working_bytes_per_token
        )
    print(f"{built} graphs in {counts.steps} steps; {counts.covered / counts.needed:.2f} times the cells; {counts}")
    assert counts.cache_bytes == 0
    assert counts.needed <= counts.covered <= 3.5 * counts.needed
    assert built < 0.02 * counts.steps
    assert 0 < max(counts.decodes.values()) <= 8


@pytest.mark.parametrize("backend", ["CellLists", "Spans", "SparseSpans"])
def test_prompts_of_any_length_through_recurrent_layers_need_few_graphs(tmp_path, monkeypatch, backend):
    engine.use_backend(monkeypatch, backend)
    case = CASES["qwen3.5"]
    smaller = {"num_hidden_layers": 2, "num_attention_heads": 1, "num_key_value_heads": 1}
    save(replace(case, settings=case.settings | smaller | {"max_position_embeddings": 8192}), tmp_path)
    with pipeline(tmp_path, capacity=CAPACITY) as ((runner,), _):
        leave_graphs_unrun(monkeypatch)
        warm_up(runner)
        counts, built = watch(runner, monkeypatch), runner.forward_pass.graphs.built
        serve(runner, counts, prompts=20)
        built = runner.forward_pass.graphs.built - built
    print(f"{built} graphs in {counts.steps} steps")
    assert counts.cache_bytes == 0
    assert built < 0.02 * counts.steps


@pytest.mark.parametrize("runner", ["Spans", "SparseSpans"], indirect=True)
def test_without_paged_attention_pages_are_compacted_on_the_device(runner, monkeypatch):
    requests, ids = BatchRunner(runner), np.arange(256, dtype=np.int32)[:, None]
    for request in range(6):
        requests.run(Step((BatchEntry(request, 0, 256),), ids[::-1] if request < 5 else ids))
    alone = requests.run(Step((BatchEntry(9, 0, 256, 8),), ids)).tokens
    requests.release(Release(9))
    for request in range(5):
        requests.release(Release(request, keep=True))
    counts = watch(runner, monkeypatch)
    assert requests.run(Step((BatchEntry(5, 248, 8, 8),), ids[248:])).tokens == alone
    assert (counts.cache_bytes, counts.covered) == (0, 8 * 256)


@pytest.mark.parametrize("runner", ["Spans"], indirect=True)
def test_a_graph_is_built_again_only_if_its_attention_outgrows_its_memory(runner, monkeypatch):
    requests, ids, graphs = BatchRunner(runner), np.ones((256, 1), np.int32), runner.forward_pass.graphs

    def builds(position):
        before = graphs.built
        requests.run(Step((BatchEntry(1, position, 256),), ids))
        return graphs.built - before

    builds(0)
    assert builds(256) == 0 or "Apple" in engine.device().description
    needs = engine.device().attention_bytes
    monkeypatch.setattr(
        engine.device(), "attention_bytes", lambda graph: [size + 1 for size in needs(graph)]
    )  # as Metal's
    assert builds(512) == 1


def test_attention_never_leaves_the_device(saved):
    """On a GPU, ggml says so. Elsewhere, these are the heads that CUDA's flash attention takes."""
    engine.device().left_to_cpu.clear()
    for name in CASES:
        with pipeline(saved(name)[0]) as ((runner,), _):
            for mixer in (layer.mixer for layer in runner.model.layers if hasattr(layer.mixer, "rope")):
                if hasattr(mixer, "latent_dim"):
                    assert (mixer.head_dim, mixer.latent_dim, mixer.heads % 8) in ((192, 128, 0), (128, 128, 0))
                else:
                    assert mixer.head_dim in (64, 128)
            list(engine.steps([runner], IDS[:8], decoded=1))
    assert not engine.device().left_to_cpu


def test_nothing_samples_under_the_devices_lock(saved, monkeypatch):
    held = []
    monkeypatch.setattr(batch, "sample", lambda *_: held.append(model_runner._DEVICE_LOCK.locked()) or 0)
    with pipeline(saved("qwen3")[0]) as ((runner,), _):
        for wanted in (1, 40):  # with the head in the layers' graph, and apart
            BatchRunner(runner).run(Step((BatchEntry(1, 0, 40, wanted),), np.array(IDS[:40], np.int32)[:, None]))
    assert held == [False] * 41


def test_beside_a_gpu_the_embeddings_stay_in_host_memory(saved, monkeypatch):
    monkeypatch.setattr(engine.device(), "is_gpu", True)
    for name in ("qwen3", "qwen2"):  # with a tied head, and one of its own
        folder, expected = saved(name)
        profile = engine.describe(folder)
        with pipeline(folder) as (loaded, (weights,)):
            counted = sum(layer.weights["Full"] for layer in profile.layers) + profile.head["Full"]
            assert counted <= weights.size < counted + profile.embedding["Full"] / 2
            assert_matches(expected, np.concatenate(list(engine.steps(loaded, IDS))), FULL_ERRORS[name])
