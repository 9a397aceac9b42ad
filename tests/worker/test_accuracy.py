"""SmolLM2 against transformers in float32. `pytest -s` prints the figures."""

import functools

import numpy as np
import pytest
import torch
import transformers

from tests.support import models
from tests.support.accuracy import assert_near, by_kernels
from tests.support.engine import TEXT, kl_divergence, logits


def reference(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


@pytest.fixture(scope="module")
def smollm():
    ids = transformers.AutoTokenizer.from_pretrained(models.download()).encode(TEXT)
    assert len(ids) > 128 + 16  # more than one chunk

    @functools.cache
    def ours(cuts, weights, links):
        return logits(models.download(), ids, cuts, weights, links)

    return reference(models.download(), ids), ours


@pytest.mark.parametrize(
    ("weights", "with_our_kernels", "without", "at_most"),
    [("Full", 2.9e-7, 9.3e-5, 0.005), ("Int8", 0.0014, 0.0042, 0.015), ("Int4", 0.18, 0.18, 0.3)],
)
def test_weights_stay_near_float32(smollm, weights, with_our_kernels, without, at_most):
    expected, ours = smollm
    divergence = kl_divergence(expected, ours((10, 20), weights, "Full"))
    assert_near(f"weights at {weights}: KL divergence", divergence, by_kernels(with_our_kernels, without), at_most)


@pytest.mark.parametrize("cuts", [(15,), (10, 20), (1, 29)])
def test_splitting_changes_no_bit(smollm, cuts):
    _, ours = smollm
    assert np.array_equal(ours(cuts, "Full", "Full"), ours((), "Full", "Full"))


@pytest.mark.parametrize(("links", "measured", "at_most"), [("Int8", 0.00079, 0.002), ("Int4", 0.013, 0.02)])
def test_two_requantized_links_stay_near_float32(smollm, links, measured, at_most):
    expected, ours = smollm
    divergence = kl_divergence(expected, ours((10, 20), "Full", links))
    assert_near(f"links at {links}: KL divergence", divergence, measured, at_most)
