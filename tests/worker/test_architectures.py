"""Each architecture against transformers in float32. `make test-vulkan` runs this file on a GPU back end."""

import itertools
import math
from dataclasses import replace

import gguf
import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from shardwright.api.capacity import ShardCapacity
from shardwright.api.spec import Precision
from shardwright.model.layers.base import FeedForward, Mixer
from shardwright.model.storage import WEIGHT_TYPES
from shardwright_operator.planner.cost.memory import footprint
from shardwright_worker.kv_cache.allocator import BlockTable, CacheFullError
from shardwright_worker.layers import registry
from tests.support import architectures, engine, ggufs
from tests.support.accuracy import FULL_ERRORS, INT8_ERRORS, IS_MEASURED, TYPE_ERRORS, assert_near, by_kernels
from tests.support.architectures import (
    CASES,
    IDS,
    YARN,
    Case,
    assert_matches,
    errors,
    reconfigured,
    with_tensors_changed,
)
from tests.support.engine import CAPACITY, describe, logits, pipeline, steps

every_case = pytest.mark.parametrize("name", CASES)
WITH_SLOTS = ["gemma-3", "deepseek-v4", "gemma-4-shared", "qwen3.5", "nemotron-h"]
WITH_SLOTS += ["qwen3.8-flash-next"]
FEWER_CUTS = {"gemma-4-shared": [1, 2]} | {name: [2, 3] for name in CASES if name.startswith("nemotron")}


@every_case
def test_logits_match_whole_and_cut_at_every_layer(saved, name):
    folder, expected = saved(name)
    whole, cuts = logits(folder, IDS), describe(folder).cuts[1:-1]
    assert_matches(expected, whole, FULL_ERRORS[name])
    assert cuts == FEWER_CUTS.get(name, list(range(1, len(describe(folder).layers))))
    for chosen in [*([cut] for cut in cuts), cuts]:
        split = logits(folder, IDS, chosen)
        assert_matches(expected, split, FULL_ERRORS[name])
        assert engine.ON_GPU or np.array_equal(split, whole)  # a GPU fuses operations across layers


@every_case
def test_taking_a_feature_out_shows(saved, name, tmp_path):
    folder, expected = saved(name)
    assert CASES[name].features
    others = [reconfigured(folder, tmp_path / str(at), changes) for at, changes in enumerate(CASES[name].features)]
    others += [with_tensors_changed(folder, tmp_path / end, end, torch.zeros_like) for end in CASES[name].zeroed]
    for other in others:
        found = logits(other, IDS)
        with pytest.raises(AssertionError):
            assert_matches(expected, found)


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.in_gguf])
def test_logits_match_from_a_gguf(saved, name, tmp_path):
    folder, expected = saved(name)
    file = ggufs.convert(folder, tmp_path / "model.gguf")
    assert_matches(expected, logits(file, IDS, [2]), FULL_ERRORS[name])


@every_case
@pytest.mark.parametrize("precision", ["Int8", "Int4"])
def test_the_planner_counts_what_the_device_holds(saved, name, precision):
    folder, expected = saved(name)
    profile = describe(folder)
    counted, layers = footprint(profile, CAPACITY, overhead=0, gpu=engine.ON_GPU), len(profile.layers)
    with pipeline(folder, (), precision) as (runners, (weights,)):
        assert 0 <= weights.size - counted.weights[Precision(precision)][0, layers] <= 256 * 32 * layers  # alignment
        masks = 2 * 2 * CAPACITY.cache_tokens
        assert (
            0
            < runners[0].size - counted.cache_bytes
            <= CAPACITY.step_tokens * (profile.working_bytes_per_token + masks)
        )
        found = np.concatenate(list(steps(runners, IDS)))
    # Random weights are far touchier than trained ones. Unrelated logits would differ by 1.4.
    error = np.median(errors(expected, found))
    if precision == "Int8":
        assert_near("median error", error, by_kernels(*INT8_ERRORS[name]), at_most=0.1)
    else:
        assert_near("median error", error, 0.58, at_most=0.7)  # the cases have from 0.24 to 0.58


@pytest.mark.parametrize("name", WITH_SLOTS)
def test_requests_side_by_side_and_one_after_another_do_not_mix(saved, name):
    folder, expected = saved(name)
    with pipeline(folder, [2]) as (runners, _):
        for _ in range(2):
            other, ours = steps(runners, IDS[::-1], decoded=40), steps(runners, IDS, decoded=40)
            found = [rows for _, rows in itertools.zip_longest(other, ours)]
            assert_matches(expected, np.concatenate(found), FULL_ERRORS[name])


@pytest.mark.parametrize("name", WITH_SLOTS)
def test_a_request_beyond_the_slots_has_to_wait(saved, name):
    token, tables = np.ones((1, 1), np.int32), [BlockTable() for _ in range(CAPACITY.slots + 1)]
    with pipeline(saved(name)[0]) as ((runner,), _):
        first, *_ = [runner.forward([runner.allocate(table, 0, 1)], token) for table in tables[:-1]]
        with pytest.raises(CacheFullError):
            runner.allocate(tables[-1], 0, 1)
        runner.pages.release(tables[0])
        tolerance = {"rtol": 0, "atol": 0} if IS_MEASURED else {"atol": 1e-3}
        assert np.allclose(runner.forward([runner.allocate(tables[-1], 0, 1)], token), first, **tolerance)


def test_a_window_works_on_pages_where_sliding_window_caches_would_take_more(saved):
    (folder, expected), capacity = saved("gpt-oss"), ShardCapacity(cache_tokens=256, max_seq_len=256, slots=8)
    assert CAPACITY.sliding_window_cells(24)
    assert not capacity.sliding_window_cells(24)
    assert_matches(expected, logits(folder, IDS, capacity=capacity), FULL_ERRORS["gpt-oss"])


def test_longrope_takes_its_short_factors_for_a_short_context(saved):
    with torch.no_grad():
        expected = architectures.build(CASES["phi-3-long"])(torch.tensor([IDS[:64]])).logits[0].numpy()
    found = logits(saved("phi-3-long")[0], IDS[:64], capacity=replace(CAPACITY, max_seq_len=64))
    assert_matches(expected, found, (0.00089, 0.0015))


def test_qwen3_vl_s_experts_may_be_transposed_as_published(saved, tmp_path):
    folder, expected = saved("qwen3-vl-moe")
    published = architectures.with_experts_transposed(folder, tmp_path / "published")
    assert_matches(expected, logits(published, IDS), FULL_ERRORS["qwen3-vl-moe"])


def test_qwen3_next_s_first_ggufs_have_its_projections_fused(saved, tmp_path, monkeypatch):
    def kept_fused(architecture, raw, name, values, adjusted=ggufs._adjusted):
        if "in_proj_qkvz" in name:
            return [(f"blk.{name.split('.')[2]}.ssm_in.weight", values)]
        return adjusted(architecture, raw, name, values)

    monkeypatch.setattr(ggufs, "_adjusted", kept_fused)
    folder, expected = saved("qwen3-next")
    assert_matches(expected, logits(ggufs.convert(folder, tmp_path / "model.gguf"), IDS), FULL_ERRORS["qwen3-next"])


@pytest.mark.parametrize(
    ("name", "stated", "default"),
    [("nemotron-h", 2**20, 2**17), ("nemotron-3-nano", 2**20, 2**18), ("nemotron-h", 2**18, None)],
)
def test_the_placeholder_context_of_nemotron_s_ggufs_is_not_the_default(saved, name, stated, default, tmp_path):
    profile = describe(ggufs.convert(saved(name)[0], tmp_path / "model.gguf", keys={".context_length": stated}))
    assert (profile.max_seq_len, profile.default_seq_len) == (stated, default)


@pytest.mark.parametrize("setting", ["attention_factor", "attn_factor"])
def test_yarn_s_attention_factor_counts_under_only_one_of_its_names(saved, setting, tmp_path):
    """DeepSeek-R1-0528-Qwen3-8B has the other, with a value that would cancel YaRN's. A GGUF has one key for both."""
    value = 1 / (1 + 0.1 * math.log(YARN["factor"])) if setting == "attn_factor" else 1.05
    folder = reconfigured(saved("qwen2")[0], tmp_path / "model", {"rope_parameters": YARN | {setting: value}})
    with torch.no_grad():
        expected = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([IDS[:40]])).logits[0].numpy()
    file = ggufs.convert(folder, tmp_path / "model.gguf", keys={".rope.scaling.yarn_attn_factor": value})
    for path in (folder, file):
        assert_matches(expected, logits(path, IDS[:40], decoded=1), FULL_ERRORS["qwen2"])


def test_a_lone_expert(tmp_path):
    model = architectures.build(Case("qwen3_moe", architectures.EXPERTS | {"num_experts": 1, "num_experts_per_tok": 1}))
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].numpy()
    model.save_pretrained(tmp_path)
    error = np.median(errors(expected, logits(tmp_path, IDS, weights="Int8")))
    assert_near("median error", error, by_kernels(0.032, 0.036), at_most=0.1)


def test_experts_stored_as_mxfp4(tmp_path):
    model, generator = architectures.build(CASES["gpt-oss"]), torch.Generator().manual_seed(0)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    for name, tensor in model.state_dict().items():
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, columns, rows = tensors.pop(name).shape
            blocks = torch.randint(0, 256, (experts, rows, columns // 32, 16), dtype=torch.uint8, generator=generator)
            scales = torch.randint(121, 124, blocks.shape[:-1], dtype=torch.uint8, generator=generator)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            tensor.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    safetensors.torch.save_file(tensors, tmp_path / "model.safetensors")
    model.config.quantization_config = {"quant_method": "mxfp4"}
    model.config.save_pretrained(tmp_path)
    with torch.no_grad():
        expected = model(torch.tensor([IDS])).logits[0].numpy()
    error = np.median(errors(expected, logits(tmp_path, IDS, [2])))
    assert_near("median error", error, 0.0081, at_most=0.02)  # products take their input in 8 bits


@pytest.mark.parametrize("kind", WEIGHT_TYPES)
def test_every_tensor_type_runs_as_stored(kind, tmp_path):
    """Against the same values in F32, as the gguf package unpacks them."""
    packed, plain = ggufs.random_llama(tmp_path, kind)
    profile = describe(packed)
    assert profile.embedding[Precision.FULL] == WEIGHT_TYPES[kind].size(64 * 256)
    ids = [token % 64 for token in IDS[:24]]
    error = np.median(errors(logits(plain, ids, decoded=4), logits(packed, ids, decoded=4)))
    assert_near("median error", error, by_kernels(*TYPE_ERRORS[kind]), at_most=0.05)


def test_every_kind_of_layer_has_a_module_in_the_worker():
    def kinds(base):
        return {each for kind in base.__subclasses__() for each in (kind, *kinds(kind))}

    assert kinds(Mixer) == set(registry.MIXERS)
    assert kinds(FeedForward) == set(registry.FEED_FORWARDS)


def test_no_type_of_the_gguf_package_is_left_out():
    only_inside_ggml = {"Q8_1", "Q8_K", "I8", "I16", "I32", "I64", "F64"}
    theirs = {kind.name: (kind.value, *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    ours = {name: (kind.ggml_id, kind.block_values, kind.block_bytes) for name, kind in WEIGHT_TYPES.items()}
    assert ours == {name: sizes for name, sizes in theirs.items() if name not in only_inside_ggml}


@pytest.mark.skipif(not engine.ON_GPU, reason="the CPU lacks no operation")
def test_only_what_the_gpu_lacks_goes_to_the_cpu(tmp_path):
    engine.device().left_to_cpu.clear()
    case = Case("llama", {"head_dim": 12})  # no GPU kernel takes heads of this size
    assert_matches(architectures.save(case, tmp_path), logits(tmp_path, IDS, [2]))
    assert engine.device().left_to_cpu == {"FLASH_ATTN_EXT"}
