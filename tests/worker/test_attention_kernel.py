"""Our CPU attention at a context so long that each partition has several stripes of it."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from shardwright.api.capacity import ShardCapacity
from shardwright_worker.ggml.kernels import Kernels, instruction_sets
from shardwright_worker.kv_cache.backends import PageTables
from tests.support import architectures, engine
from tests.support.accuracy import FULL_ERRORS
from tests.support.architectures import CASES, IDS, assert_matches

pytestmark = pytest.mark.skipif(engine.ON_GPU, reason="our kernels are for the CPU")
CAPACITY = ShardCapacity(cache_tokens=2048, max_seq_len=2048, slots=1)
LONG = np.random.default_rng(0).choice(IDS, 1300).tolist()


@pytest.fixture(params=instruction_sets())
def kernels(request, monkeypatch):
    monkeypatch.setattr(engine.device(), "kernels", Kernels(request.param))


@pytest.mark.parametrize("name", ["llama-3", "gemma-3"])
def test_prefill_and_decode_match_transformers(saved, kernels, name):
    folder, _ = saved(name)
    with torch.no_grad():
        reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
        expected = reference(torch.tensor([LONG])).logits[0].numpy()
    assert_matches(expected, engine.logits(folder, LONG, decoded=40, capacity=CAPACITY), FULL_ERRORS[name])


def test_heads_that_fill_only_avx2_s_vectors_keep_the_kernel(kernels, tmp_path):
    case = CASES["qwen3"]
    expected = architectures.save(replace(case, settings=case.settings | {"head_dim": 72}), tmp_path)
    with engine.pipeline(tmp_path) as (runners, _):
        assert isinstance(runners[0].forward_pass.kv_storage.backend, PageTables)
        assert_matches(expected, np.concatenate(list(engine.steps(runners, IDS))), FULL_ERRORS["qwen3"])


def test_threads_that_share_a_context_give_the_bits_of_one_prefill(saved, kernels, monkeypatch):
    folder, _ = saved("llama-3")
    whole = engine.logits(folder, LONG, weights="Int8", decoded=0, capacity=CAPACITY)
    monkeypatch.setattr(engine.device(), "_threads", SimpleNamespace(count=lambda alone: 2))
    few_at_once = engine.logits(folder, LONG, weights="Int8", decoded=5, capacity=CAPACITY, step=15)
    assert np.array_equal(whole, few_at_once)
