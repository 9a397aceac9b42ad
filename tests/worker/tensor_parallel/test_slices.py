"""Tensor-parallel groups against the unsplit model. `pytest -s` prints the figures."""

import re
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy

from shardwright.api.spec import Precision
from shardwright.errors import SpecError
from shardwright.model.checkpoint import open_checkpoint
from shardwright.model.tensor_parallel import cropping
from shardwright_operator.planner.cost.memory import footprint
from shardwright_operator.planner.tensor_parallel.shares import ShareCounts, slices_by_speed
from shardwright_worker import ggml
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.kv_cache.allocator import BlockTable
from shardwright_worker.loading.weights import Weights
from tests.support import architectures, engine, ggufs, groups, models
from tests.support.accuracy import assert_rounding_near
from tests.support.architectures import CASES, DISTINCT_CASES, errors
from tests.support.engine import CAPACITY, describe, kl_divergence
from tests.support.groups import LAYOUTS
from tests.support.remote import opened

IDS = architectures.IDS[:160]  # beyond a step, and once around a sliding-window cache
# The largest KL divergence from the unsplit model in each family of cases, with our kernels or without. It comes from
# a few values that round the other way in the F16 KV cache, so within a family it is chance which case has it.
DIVERGENCES = {"qwen3.5": 4.2e-10, "qwen3": 9e-10, "gemma-3": 2.6e-8}
OTHER_DIVERGENCES = 1.5e-8
SPLITTABLE = [name for name in DISTINCT_CASES if CASES[name].tensor_parallel]
# So that there are three of everything to cut.
THIRDS = {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3}
IF_THERE = {"moe_intermediate_size": 96, "shared_expert_intermediate_size": 128, "num_global_key_value_heads": 3}
IF_THERE |= {"linear_num_key_heads": 3, "linear_num_value_heads": 6}
IF_THERE |= {"n_groups": 3, "mamba_num_heads": 6, "moe_shared_expert_intermediate_size": 96}


def assert_like_unsplit(name, divergence):
    measured = next((value for family, value in DIVERGENCES.items() if name.startswith(family)), OTHER_DIVERGENCES)
    assert_rounding_near("KL divergence", divergence, measured, at_most=1e-4)


def in_thirds(name):
    settings = CASES[name].settings
    wider = settings | THIRDS | {key: value for key, value in IF_THERE.items() if key in settings}
    wider |= {"hidden_size": 384} if name.startswith(("phi", "granite")) else {}
    return replace(CASES[name], settings=wider | ({"num_key_value_heads": 6} if name == "llama-2" else {}))


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A case's folder, and its unsplit logits."""
    made = {}

    def make(name):
        if name not in made:
            folder = tmp_path_factory.mktemp(name)
            architectures.build(in_thirds(name)).save_pretrained(folder)
            made[name] = folder, engine.logits(folder, IDS, decoded=2)
        return made[name]

    return make


@pytest.mark.parametrize("name", SPLITTABLE)
def test_every_architecture_matches_the_unsplit_model(wide, name):
    folder, whole = wide(name)
    for shares, cuts in [((1, 1), ()), ((1, 1, 1), ()), ((1, 2), [2])]:
        assert_like_unsplit(name, kl_divergence(whole, groups.logits(folder, IDS, shares, cuts)))


@pytest.mark.parametrize("name", [name for name in SPLITTABLE if CASES[name].in_gguf])
def test_from_a_quantized_gguf_every_architecture_is_as_near_to_float32_as_unsplit(wide, name, tmp_path):
    folder, exact = wide(name)
    spared = re.compile("gate_inp|conv1d|ssm_norm|bias")  # as by llama.cpp's quantizer
    file = ggufs.convert(folder, tmp_path / "q.gguf", lambda tensor: "F32" if spared.search(tensor) else "Q4_0")
    unsplit = kl_divergence(exact, engine.logits(file, IDS, decoded=2))
    for shares, cuts in [((1, 1), ()), ((1, 1, 1), ()), ((1, 1), [2])]:
        assert kl_divergence(exact, groups.logits(file, IDS, shares, cuts)) < 1.2 * unsplit


@pytest.mark.parametrize("name", [name for name in DISTINCT_CASES if name not in SPLITTABLE])
def test_an_architecture_that_cannot_be_cut_says_why(saved, name):
    causes = "across all heads|share one KV cache|table of n-gram embeddings"
    with pytest.raises(SpecError, match=rf"because .*({causes}); set .* to Pipeline"):
        ShareCounts.of(describe(saved(name)[0])).check(2)


@pytest.mark.parametrize("name", ["llama-yarn", "phi-3", "gpt-oss", "qwen3.5-moe", "glm-4.5", "gemma-4-moe"])
def test_so_do_the_layouts_of_a_gguf_and_each_slice_takes_what_the_planner_counts(wide, name, tmp_path, monkeypatch):
    monkeypatch.setattr(cropping, "_WORTH_A_REQUEST", 0)  # as for experts of a real size
    folder, whole = wide(name)
    file = ggufs.convert(folder, tmp_path / "model.gguf")
    assert_like_unsplit(name, kl_divergence(whole, groups.logits(file, IDS, (1, 2))))
    with groups.groups(file, (1, 2), weights="Int4") as (group,):
        for runner, held in zip(group.runners, group.weights, strict=True):
            profile = describe(file).sliced(runner.slice)
            counted, masks = footprint(profile, CAPACITY, overhead=0), 2 * 2 * CAPACITY.cache_tokens
            assert held.size == pytest.approx(counted.weights[Precision.INT4][0, -1], rel=0.04)
            assert (
                0
                < runner.size - counted.cache_bytes
                <= CAPACITY.step_tokens * (profile.working_bytes_per_token + masks)
            )


@pytest.mark.parametrize("name", ["gemma-4-shared", "qwen3.5-moe"])
def test_ranks_work_together_on_ggml_s_own_operations_and_under_its_scheduler(wide, name, monkeypatch):
    """A GPU has none of our kernels, and shares its graph with the CPU if it lacks an operation."""
    monkeypatch.setenv("SHARDWRIGHT_KERNELS", "off")
    plain, scheduled = ggml.Device(False, Threads()), ggml.Device(False, Threads())
    scheduled.supports_all = lambda graph: False
    folder, whole = wide(name)
    found = groups.logits(folder, IDS, (1, 1, 1), devices=[scheduled, plain, engine.device()])
    assert_like_unsplit(name, kl_divergence(whole, found))


@pytest.mark.parametrize("is_sparse", [False, True])
def test_ranks_that_pad_differently_agree_on_a_step_of_many_requests(wide, is_sparse, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_KERNELS", "off")
    lists, spans = ggml.Device(False, Threads()), ggml.Device(False, Threads())
    spans.has_paged_attention = lambda _: False
    spans.has_sparse_attention = is_sparse
    (folder, whole), sizes = wide("qwen3-moe"), [1, 40, 3, 1, 33, 9]
    with groups.groups(folder, (1, 1, 1), devices=[spans, lists, engine.device()]) as (group,):
        entries = [group.allocate(BlockTable(), 0, tokens) for tokens in sizes]
        ids = np.array([token for tokens in sizes for token in IDS[:tokens]], np.int32)[:, None]
        found = engine.head(group, group.forward(entries, ids))
    assert_like_unsplit("qwen3-moe", kl_divergence(np.concatenate([whole[:tokens] for tokens in sizes]), found))


def test_experts_stored_as_mxfp4(wide, tmp_path, monkeypatch):
    random, (folder, _) = np.random.default_rng(0), wide("gpt-oss")
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, columns, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = random.integers(0, 256, (experts, rows, columns // 32, 16), np.uint8)
        tensors[f"{name}_scales"] = random.integers(121, 124, (experts, rows, columns // 32), np.uint8)
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_bytes((folder / "config.json").read_bytes())
    whole = engine.logits(tmp_path, IDS[:24], decoded=2)
    for gap in (0, 2**20):
        monkeypatch.setattr(cropping, "_WORTH_A_REQUEST", gap)
        wrong = errors(whole, groups.logits(tmp_path, IDS[:24], (1, 1)))
        # ggml rounds these experts' inputs to 8 bits. Wherever one rounds the other way, the error is about 0.003, and
        # chance decides whether that is at most positions. A wrong cut would spare none.
        assert_rounding_near("smallest error", wrong.min(), 2e-5, at_most=0.02)
        assert_rounding_near("median error", np.median(wrong), 0.0032, at_most=0.02)


@pytest.mark.parametrize(("kind", "most"), [("Q4_0", 4), ("Q1_0", 2), ("Q4_K", 1)])
def test_slices_hold_whole_quantization_blocks(kind, most, tmp_path):
    """Four heads of 64 values, and blocks of 32, 128 and 256."""
    file, ids = ggufs.random_llama(tmp_path, kind)[0], [token % 64 for token in IDS[:24]]
    with pytest.raises(SpecError, match={4: "2 to 4 would work", 2: "of 2 would work", 1: "no group size works"}[most]):
        ShareCounts.of(describe(file)).check(most + 1)
    if most > 1:
        error = np.median(errors(engine.logits(file, ids, decoded=2), groups.logits(file, ids, [1] * most)))
        assert_rounding_near("median error", error, 9.2e-8, at_most=0.02)


def test_a_shard_fetches_its_own_rows_and_whole_rows_for_its_columns(hub, files, monkeypatch):
    monkeypatch.setenv("SHARDWRIGHT_CACHE", "off")
    models.write_checkpoint(files, models.TINY | {"intermediate_size": 128})
    with opened() as source:
        weights = Weights(open_checkpoint(source), engine.device())
        own = slices_by_speed(ShareCounts.of(weights.checkpoint.profile()), (1, 1))[1]
        hub.reset()
        weights.load(weights.keys(range(4), Precision.FULL, own))
        weights.keep_only(set())
    by_rows, by_columns, norms = 64 * (64 + 32 + 32 + 2 * 128), 64 * (64 + 128), 2 * 64
    assert hub.bytes_sent == 2 * (4 * (by_rows // 2 + by_columns + norms) + 2 * 256 * 64 // 2 + 64)


@pytest.mark.slow
def test_smollm_matches_in_f32_and_from_a_quantized_gguf(tmp_path):
    """benchmarks/tensor_accuracy.py does the same on more text, types and links."""
    ids = groups.smollm_ids()[:24]
    exact, quantized = (groups.smollm_as(kind, tmp_path) for kind in ("F32", "Q8_0"))
    expected = engine.logits(exact, ids, decoded=2)
    unsplit = kl_divergence(expected, engine.logits(quantized, ids, decoded=2))
    total = footprint(describe(quantized), CAPACITY).weights[Precision.FULL][0, -1]
    for name, (shares, cuts) in LAYOUTS.items():
        divergence = kl_divergence(expected, groups.logits(exact, ids, shares, cuts))
        with groups.groups(quantized, shares, cuts) as made:
            ratio = kl_divergence(expected, np.concatenate(list(engine.steps(made, ids, decoded=2)))) / unsplit
            held = [weights.size / total for group in made for weights in group.weights]
        print(f"{name}: KL {divergence:.1e} in F32, {ratio:.2f} of the unsplit's at Q8_0, shares {np.round(held, 2)}")
        assert_rounding_near("KL divergence", divergence, 8.2e-8, at_most=1e-4)
        assert ratio < 1.2
        # Two groups hold the tied embeddings twice, and three key-value heads do not halve.
        assert all(0.85 < share * len(held) / (1.21 if cuts else 1) < 1.15 for share in held)
    exact.unlink()
