"""What is particular to Qwen3.8-Flash-Next: its table of n-gram embeddings, and the state that goes with it."""

import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from shardwright.api.spec import Precision
from shardwright.errors import ModelError
from shardwright.model.storage import F32, Q8_0, WEIGHT_TYPES, WeightRole
from shardwright_operator.planner.cost.memory import footprint
from shardwright_worker.loading.conversion import held_pieces
from tests.support import engine, ggufs, qwen4_exp
from tests.support.architectures import IDS, assert_matches, errors, reconfigured, with_tensors_changed
from tests.support.engine import describe, logits
from tests.support.experts import weights_on
from tests.worker.test_checkpoints import IN_BOTH, check_conversation

NAME = "qwen3.8-flash-next"
TABLE_VALUES = 1280 * 32
PARTS = tuple(f"shard_{index}.weight" for index in range(4))


@pytest.fixture(scope="module")
def without_choices(saved, tmp_path_factory):
    """Every token uses all experts and sees all groups, so no tie is near, whatever the tokens are."""
    changes = {"num_experts_per_tok": 8, "indexer_budget": 1024}
    return reconfigured(saved(NAME)[0], tmp_path_factory.mktemp(NAME) / "model", changes)


@pytest.mark.parametrize(
    ("precision", "kind"), [(Precision.FULL, F32), (Precision.INT8, Q8_0), (Precision.INT4, WEIGHT_TYPES["IQ4_NL"])]
)
def test_the_table_is_in_host_ram_as_the_planner_counts_and_only_the_first_shard_reads_it(saved, precision, kind):
    profile = describe(saved(NAME)[0])
    counted = footprint(profile, engine.CAPACITY, gpu=True)
    assert counted.tables_in_ram[precision][0, 2] == kind.size(TABLE_VALUES)
    with weights_on(saved(NAME)[0]) as weights:
        weights.load(weights.keys(range(2), precision))
        assert 0 <= weights.host_size - kind.size(TABLE_VALUES) - profile.embedding[precision] <= 512  # alignment
        assert 0 <= weights.size - counted.weights[precision][0, 2] < kind.size(TABLE_VALUES) // 2
        assert not [key for key in weights.keys(range(1, 4), precision) if key.weight.role is WeightRole.LOOKUP]
        fetched = [held.piece.stored.name for held in held_pieces(weights.checkpoint, range(1, 4), precision)]
        assert not [name for name in fetched if "ngram_embedding" in name]


def test_the_last_ids_are_part_of_a_checkpoint(without_choices, monkeypatch):
    with engine.pipeline(without_choices, [2], capacity=IN_BOTH) as (shards, _):
        assert check_conversation(shards, monkeypatch) == {True, False}


def test_the_hash_is_the_one_that_the_checkpoint_holds(saved, tmp_path):
    folder, expected = saved(NAME)
    other_seed = reconfigured(folder, tmp_path / "seed", {"seed": 1, "ngram_vocab_size_base": 7})
    assert_matches(expected[:24], logits(other_seed, IDS[:24], decoded=4))
    other_hash = with_tensors_changed(folder, tmp_path / "hash", "layer_multipliers", lambda values: values + 2)
    assert np.median(errors(expected[:24], logits(other_hash, IDS[:24], decoded=4))) > 0.1


def test_a_gguf_may_have_each_gate_s_two_first_matrices_as_one(saved, tmp_path, monkeypatch):
    def fused(*arguments, contents=qwen4_exp.gguf_contents):
        keys, tensors = contents(*arguments)
        for name in [name for name in tensors if name.endswith("_inject.weight")]:
            halves = tensors.pop(name.replace("inject", "down")), tensors.pop(name)
            tensors[name.replace("inject", "down_inject")] = np.concatenate(halves)
        return keys, tensors

    monkeypatch.setattr(qwen4_exp, "gguf_contents", fused)
    folder, expected = saved(NAME)
    file = ggufs.convert(folder, tmp_path / "model.gguf")
    assert_matches(expected[:24], logits(file, IDS[:24], decoded=4))


def test_the_parts_of_an_fp8_table_share_one_scale(without_choices, tmp_path):
    def in_fp8(part):
        return (part * 64).to(torch.float8_e4m3fn)

    fp8 = with_tensors_changed(without_choices, tmp_path / "fp8", PARTS, in_fp8)
    index = json.loads((fp8 / "model.safetensors.index.json").read_text())
    (first,) = (name for name in index["weight_map"] if name.endswith(PARTS[0]))
    scale = first.replace(PARTS[0], "weight_scale")
    safetensors.torch.save_file({scale: torch.tensor([1 / 64])}, fp8 / "scale.safetensors")
    index["weight_map"][scale] = "scale.safetensors"
    (fp8 / "model.safetensors.index.json").write_text(json.dumps(index))
    plain = with_tensors_changed(without_choices, tmp_path / "plain", PARTS, lambda part: in_fp8(part).float() / 64)
    assert describe(fp8).layers[0].lookup_table[Precision.FULL] == Q8_0.size(TABLE_VALUES)
    assert np.median(errors(logits(plain, IDS[:24], decoded=4), logits(fp8, IDS[:24], decoded=4))) < 0.03


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ple_layer_ids": [1, 3]}, r"sets ple_layer_ids to \[1, 3\]"),
        ({"ple_layer_ids": [2]}, "must name a layer of the type linear_attention"),
        ({"ple_layer_ids": []}, r"has the tensor .*\.ple\."),
        ({"heads_per_ngram": 4}, "need 8 values of ngram_heads_vocab_sizes, but the checkpoint has 4"),
        ({"eos_token_id": None}, "eos_token_id must be set"),
        ({"indexer_kv_heads": 2}, "sets indexer_kv_heads to 2"),
        ({"indexer_budget": 50}, "must be a multiple of indexer_compress_ratio"),
    ],
)
def test_settings_that_do_not_suit_it_are_refused(saved, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        describe(reconfigured(saved(NAME)[0], tmp_path / "model", changes))


def test_so_are_a_table_that_lacks_a_part_and_a_hash_that_was_rounded(saved, tmp_path):
    folder = saved(NAME)[0]
    short = shutil.copytree(folder, tmp_path / "short")
    for file in short.glob("*.safetensors"):
        tensors = safetensors.torch.load_file(file)
        safetensors.torch.save_file({name: it.clone() for name, it in tensors.items() if PARTS[2] not in name}, file)
    with pytest.raises(ModelError, match="has 640 rows with all its parts, but its settings call for 1248"):
        describe(short)
    with pytest.raises(ModelError, match=r"layer_multipliers .* is not a short I64 vector"):
        describe(with_tensors_changed(folder, tmp_path / "rounded", "layer_multipliers", torch.Tensor.float))


def test_a_gguf_that_has_no_size_for_its_groups_gets_the_published_one_and_one_that_has_two_is_refused(saved, tmp_path):
    def described(name, ratios):
        return describe(ggufs.convert(saved(NAME)[0], tmp_path / name, keys={".attention.compress_ratios": ratios}))

    assert described("none.gguf", [0] * 4) == described("four.gguf", [0, 4] * 2) != described("two.gguf", [0, 2] * 2)
    with pytest.raises(ModelError, match=r"sets attention\.compress_ratios to \[2, 4\]"):
        described("both.gguf", [0, 4, 0, 2])
