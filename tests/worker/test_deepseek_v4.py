"""What is particular to DeepSeek V4: its published files, its hashed layers and its compressed KV cache."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch

from shardwright.api.capacity import ShardCapacity
from shardwright.api.spec import Precision
from shardwright.errors import ModelError
from shardwright.model.registry import from_config
from shardwright.model.storage import MXFP4
from tests.support import architectures, engine, ggufs
from tests.support.accuracy import FULL_ERRORS, assert_near
from tests.support.architectures import CASES, IDS, assert_matches, errors, reconfigured, with_tensors_changed
from tests.support.engine import describe, logits

NAME = "deepseek-v4"
FLASH = {"model_type": "deepseek_v4", "vocab_size": 129280, "hidden_size": 4096, "num_hidden_layers": 43}
FLASH |= {"num_attention_heads": 64, "n_routed_experts": 256, "num_experts_per_tok": 6, "moe_intermediate_size": 2048}
FLASH |= {"compress_ratios": [0, 0, *[4, 128] * 20, 4, 0]}


def test_a_checkpoint_as_published_keeps_its_experts_in_four_bits(saved, tmp_path):
    expected = architectures.save_as_deepseek_does(CASES[NAME], tmp_path)
    assert describe(tmp_path).layers[0].experts[Precision.FULL] == MXFP4.size(8 * 3 * 64 * 128)
    error = np.median(errors(expected, logits(tmp_path, IDS, [2])))
    assert_near("median error", error, 0.052, at_most=0.1)  # as at Int8, since FP8 is held as Q8_0
    # That would hide a small misreading of its config, which has other keys than the one that transformers saves.
    folder, unrounded = saved(NAME)
    other = reconfigured(folder, tmp_path / "unrounded", {})
    shutil.copy(tmp_path / "config.json", other)
    assert_matches(unrounded[:140], logits(other, IDS[:140], decoded=1), FULL_ERRORS[NAME])


def test_many_heavily_compressed_entries_in_steps_that_end_anywhere(tmp_path):
    """No router and no indexer has a choice to make here, so the tokens may be any."""
    settings = {"num_hidden_layers": 2, "compress_ratios": [128, 128], "num_hash_layers": 2, "sliding_window": 128}
    model = architectures.build(replace(CASES[NAME], settings=CASES[NAME].settings | settings))
    model.save_pretrained(tmp_path)
    ids = np.random.default_rng(1).integers(3, architectures.VOCABULARY, 510).tolist()
    with torch.no_grad():
        expected = model(torch.tensor([ids]), use_cache=False).logits[0].numpy()
    capacity = ShardCapacity(cache_tokens=512, max_seq_len=512, step_tokens=256)
    for step in (127, 190):
        assert_matches(expected, logits(tmp_path, ids, capacity=capacity, step=step, decoded=2), FULL_ERRORS[NAME])


def test_flash_s_sizes_give_a_small_cache_and_keep_the_hashed_layers_on_the_first_shard():
    _, model = from_config("flash", FLASH)
    by_ratio = {layer.mixer.sparsity.ratio: layer.mixer.cache_bytes_per_token(Precision.FULL) for layer in model.layers}
    assert by_ratio == {0: 0, 4: 2 * (512 + 128) // 4, 128: 2 * 512 // 64}  # a page has room for one entry of 128
    assert [cut for cut in range(1, 43) if not model.can_cut(cut)] == [1, 2]


def test_a_device_without_the_kernel_for_sinkhorn_s_iteration_does_it_in_small_nodes(saved, monkeypatch):
    monkeypatch.setattr(engine.device(), "has_hc_comb", False)
    folder, expected = saved(NAME)
    assert_matches(expected[:24], logits(folder, IDS[:24], decoded=1), FULL_ERRORS[NAME])


def test_a_compressor_s_two_matrices_may_differ_in_type(saved, tmp_path):
    folder, expected = saved(NAME)
    file = ggufs.convert(folder, tmp_path / "model.gguf", lambda name: "F16" if "compressor_gate" in name else "F32")
    assert_matches(expected[:140], logits(file, IDS[:140], decoded=1))


def test_a_table_that_names_no_expert_reads_nothing_beyond_them(saved, tmp_path):
    def with_first_experts(name, ids):
        def change(table):
            return torch.cat([torch.tensor(ids).expand(len(table), -1), torch.full_like(table[:, :1], 3)], dim=1)

        return logits(with_tensors_changed(saved(NAME)[0], tmp_path / name, "tid2eid", change), IDS[:4], decoded=1)

    assert np.array_equal(with_first_experts("beyond", [-5, 2**40]), with_first_experts("within", [0, 7]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hc_mult": 2}, "sets hc_mult to 2"),
        ({"compress_rates": {"compressed_sparse_attention": 8}}, "sets compress_rates"),
        ({"scoring_func": "sigmoid"}, "sets scoring_func to 'sigmoid'"),
        ({"mlp_layer_types": ["moe"]}, "mlp_layer_types must have an entry for each layer"),
        ({"o_groups": 3}, "o_groups must divide"),
        ({"index_head_dim": 16}, "index_head_dim must be at least the 32"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(saved, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        describe(reconfigured(saved(NAME)[0], tmp_path / "model", changes))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({".swiglu_clamp_shexp": [3.0] * 4}, "several limits"),
        ({".swiglu_clamp_exp": None}, "lacks deepseek4.swiglu_clamp_exp"),
        ({".rope.scaling.type": None}, "lacks deepseek4.rope.scaling.type"),
        ({".attention.compress_ratios": [0, 2, 128, 4]}, "sets compress_ratios to 2"),
    ],
)
def test_so_are_a_gguf_s(saved, tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        describe(ggufs.convert(saved(NAME)[0], tmp_path / "model.gguf", keys=keys))


def test_a_table_of_experts_must_be_integers(saved, tmp_path):
    with pytest.raises(ModelError, match=r"tid2eid .* is F32, and no whole table"):
        describe(with_tensors_changed(saved(NAME)[0], tmp_path / "model", "tid2eid", torch.Tensor.float))
