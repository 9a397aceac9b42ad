"""Against transformers in float32. `pytest -s` prints the figures."""

import numpy as np
import pytest
import torch
import transformers

from tests.support import models
from tests.support.engine import TEXT, kl_divergence, logits


def reference(folder, ids):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].numpy()


@pytest.fixture(scope="module")
def smollm():
    ids = transformers.AutoTokenizer.from_pretrained(models.download()).encode(TEXT)
    assert len(ids) > 128 + 16  # more than one chunk
    return ids, reference(models.download(), ids), logits(models.download(), ids)


@pytest.mark.parametrize(("weights", "limit"), [("Full", 0.005), ("Int8", 0.015), ("Int4", 0.3)])
def test_weights_stay_near_float32(smollm, weights, limit):
    ids, expected, _ = smollm
    divergence = kl_divergence(expected, logits(models.download(), ids, (10, 20), weights))
    print(f"weights at {weights}: KL divergence {divergence:.4f}")
    assert divergence < limit


@pytest.mark.parametrize("cuts", [(15,), (10, 20), (1, 29)])
def test_splitting_changes_no_bit(smollm, cuts):
    ids, _, unsplit = smollm
    assert np.array_equal(logits(models.download(), ids, cuts), unsplit)


@pytest.mark.parametrize(("links", "limit"), [("Int8", 0.002), ("Int4", 0.02)])
def test_two_requantized_links_stay_near_float32(smollm, links, limit):
    ids, expected, _ = smollm
    divergence = kl_divergence(expected, logits(models.download(), ids, (10, 20), links=links))
    print(f"links at {links}: KL divergence {divergence:.4f}")
    assert divergence < limit
