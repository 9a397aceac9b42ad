"""What the families with sparse attention share: batches, long contexts, memory and pages."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from shardwright.api.capacity import ShardCapacity, sparse_graph_bytes
from shardwright.api.spec import Precision
from shardwright.model.storage import F16
from shardwright.protocol.frames import PAGE_TOKENS
from shardwright_operator.planner.cost.memory import footprint, gpu_host_bytes
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import BlockTable
from tests.support import engine
from tests.support.accuracy import FULL_ERRORS
from tests.support.architectures import CASES, IDS, VOCABULARY, assert_matches, errors
from tests.support.engine import describe, pipeline, run
from tests.worker.test_checkpoints import IN_BOTH, check_conversation
from tests.worker.test_transfer import FULL, INT8, assert_same, restored, undisturbed

every_family = pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.is_sparse])
CAPACITY = ShardCapacity(cache_tokens=2048, max_seq_len=768, slots=3)
# The tokens of three requests in each step. They end inside groups and with them, and cross pages and windows.
STEPS = [
    (1, 1, 1),
    (1, 70, 2),
    (69, 1, 3),
    (1, 1, 1),
    (1, 1, 1),
    (53, 9, 1),
    (1, 1, 1),
    (1, 1, 1),
    (71, 2, 1),
    (1, 1, 1),
]


def in_company(runner):
    """Return the logits of IDS, from the second request of each step."""
    texts = {BlockTable(): IDS[::-1], BlockTable(): IDS, BlockTable(): IDS[7:]}
    found = []
    for ours, other, third in STEPS:
        chunks = zip(texts.items(), (other, ours, third), strict=True)
        found.append(run(runner, *((table, table.length, ids[table.length :][:n]) for (table, ids), n in chunks))[1])
    return np.concatenate(found)


@every_family
def test_a_request_gets_its_logits_in_any_company_and_among_pages_of_nan(saved, name):
    """The NaN is what a failed request leaves. Prefills are padded, as on a GPU."""
    folder, expected = saved(name)
    engine.device().left_to_cpu.clear()
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        storage = runner.forward_pass.kv_storage
        storage.backend.pads = True
        for _, _, tensors, is_recurrent in storage.own_tensors():
            for tensor in () if is_recurrent else tensors:
                size, rows = ggml.Graph.shape(tensor)[:2]
                ggml.write(tensor, np.full((rows - 1, size), np.nan, np.float16))
        assert_matches(expected, in_company(runner), FULL_ERRORS[name])
    assert not engine.device().left_to_cpu


@pytest.mark.parametrize("name", ["qwen3.8-flash-next", "glm-5.3-flash"])
def test_an_int8_cache_quantizes_the_tokens_and_not_the_index_keys(saved, name):
    folder, expected = saved(name)
    with pipeline(folder, capacity=replace(CAPACITY, cache_precision=Precision.INT8)) as ((runner,), _):
        error = np.median(errors(expected, in_company(runner)))
    mixer = runner.model.layers[-1].mixer
    index_keys = F16.size(mixer.sparsity.index_dim) // mixer.sparsity.ratio
    full, int8 = (mixer.cache_bytes_per_token(each) - index_keys for each in (Precision.FULL, Precision.INT8))
    assert 32 * int8 == 17 * full
    print(f"median error: {error:.2g}")
    assert 2 * FULL_ERRORS[name][0] < error < 0.05


@pytest.mark.parametrize(
    ("name", "protected"),
    [
        ("deepseek-v4", ("attn_compressor", "indexer_compressor", "index_queries")),
        ("glm-5.3-flash", ("query_latent", "query_up", "index_query")),
    ],
)
def test_int4_leaves_what_compresses_and_picks_at_eight_bits(saved, name, protected):
    with pipeline(saved(name)[0], weights="Int4") as (_, (weights,)):
        layer = weights.checkpoint_for(None).layers[-1]
    held = {matrix: layer[matrix][0].held_as(Precision.INT4).name for matrix in (*protected, "out")}
    assert held.pop("out") in ("Q4_K", "IQ4_NL")
    assert set(held.values()) == {"Q8_0"}


@every_family
def test_a_context_goes_on_into_longer_lists_beside_a_short_one(saved, name):
    """Beyond 512 tokens there is a new graph. Near ties are not parted here, so a few tokens may pick otherwise."""
    folder = saved(name)[0]
    ids = np.random.default_rng(1).integers(3, VOCABULARY, 560).tolist()
    (class_name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    with torch.no_grad():
        model = getattr(transformers, class_name).from_pretrained(folder)
        expected = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0].numpy()
    ours, other = BlockTable(), BlockTable()
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        prefilled = [run(runner, (ours, start, ids[start : start + 110]))[0] for start in range(0, 550, 110)]
        built = runner.forward_pass.graphs.built
        decoded = [run(runner, (other, at - 550, [5]), (ours, at, [ids[at]]))[1] for at in range(550, 560)]
        assert runner.forward_pass.graphs.built - built <= 2  # of the layers, and of the LM head
    for found, rows in ((prefilled[-1][-30:], slice(520, 550)), (np.concatenate(decoded), slice(550, 560))):
        assert np.median(errors(expected[rows], found)) < 0.005


@every_family
def test_the_longest_context_takes_no_more_than_the_planner_counts(saved, name):
    """Only the graphs are built. Scores for all rows at once would take as much as a mask of the whole context."""
    folder, context = saved(name)[0], 2**17
    capacity = ShardCapacity(cache_tokens=context, max_seq_len=context, slots=16, step_tokens=512)
    counted = footprint(describe(folder), capacity, gpu=True)
    with pipeline(folder, capacity=capacity) as ((runner,), _):
        forward, reserved = runner.forward_pass, runner.size
        cache = forward.kv_storage.storage.size
        forward.build_ahead([1] * capacity.slots, capacity.slots, context - 1)
        print(f"{reserved - cache} and {runner.size - cache} bytes of {counted.overhead - counted.runtime}")
        assert 0 <= cache - counted.cache_bytes < 32 * 1024  # constants, spare rows and alignment
        assert runner.size - cache <= counted.overhead - counted.runtime < 3 * (reserved - cache)
    assert counted.overhead - counted.runtime - counted.working < F16.size(capacity.step_tokens * context)


def test_cached_graphs_stay_within_the_host_ram_that_the_planner_counts(saved):
    folder = saved("deepseek-v4")[0]
    profile, allowed = describe(folder), sparse_graph_bytes(4, engine.ON_GPU)
    dense = profile.model_copy(update={"sparse_bytes_per_page": 0})
    on_cpu = [footprint(each, CAPACITY) for each in (profile, dense)]
    of_layers = [each.memory[Precision.FULL][0, 4] - each.overhead for each in on_cpu]
    assert of_layers[0] - of_layers[1] == sparse_graph_bytes(4, gpu=False)
    beside_gpu = [gpu_host_bytes(each, CAPACITY, Precision.FULL, 1) for each in (profile, dense)]
    assert beside_gpu[0] - beside_gpu[1] == pytest.approx(sparse_graph_bytes(4, gpu=True), rel=0.1)  # masks differ too
    with pipeline(folder, capacity=CAPACITY) as ((runner,), _):
        forward = runner.forward_pass
        forward.kv_storage.backend.pads = False
        for tokens in range(104, 128):
            forward.build_ahead([tokens], 1)
        assert allowed / 2 < forward.graphs.host_bytes <= allowed
        built = forward.graphs.built
        for tokens in range(122, 128):
            forward.build_ahead([tokens], 1)
        assert forward.graphs.built == built


@every_family
def test_a_request_goes_on_from_its_pieces_with_another_cut(saved, name):
    folder = saved(name)[0]
    pieces, expected = undisturbed(folder, FULL)
    read_back, found = restored(folder, pieces, cuts=[2])
    assert read_back == pieces
    assert_same(expected, found)
    layers = describe(folder).layers
    paged = [piece for piece in pieces.values() if piece.part.window is None]
    assert {(piece.part.layer, len(piece.data)) for piece in paged} == {
        (index, PAGE_TOKENS * layer.cache_bytes_per_token)
        for index, layer in enumerate(layers)
        if layer.cache_bytes_per_token
    }


def test_pieces_of_a_full_cache_serve_an_int8_one(saved):
    folder = saved("glm-5.3-flash")[0]
    pieces, expected = undisturbed(folder, FULL)
    assert np.median(errors(expected, restored(folder, pieces, INT8)[1])) < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-v4", "glm-5.3-flash"])
def test_an_answer_from_a_checkpoint_has_the_logits_of_one_computed_afresh(saved, name, monkeypatch):
    with pipeline(saved(name)[0], [2], capacity=IN_BOTH) as (shards, _):
        assert check_conversation(shards, monkeypatch) == {True, False}
