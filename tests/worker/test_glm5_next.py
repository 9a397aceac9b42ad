"""GLM-5.3-Flash's files and settings. Its logits are in test_architectures.py and test_sparse_attention.py."""

import gguf
import numpy as np
import pytest
import transformers

from shardwright.api.spec import Precision
from shardwright.errors import ModelError
from shardwright.model.registry import from_config
from tests.support import ggufs, glm5_next
from tests.support.architectures import IDS, KIMI_DELTA, assert_matches, reconfigured
from tests.support.engine import describe, logits

NAME = "glm-5.3-flash"
FLASH = {"model_type": "glm5_next_text", "vocab_size": 154880, "hidden_size": 4096, "intermediate_size": 12288}
FLASH |= {"num_hidden_layers": 45, "num_attention_heads": 64, "head_dim": 0, "index_kpool": 4}
FLASH |= {"n_routed_experts": 288, "num_experts_per_tok": 8, "moe_intermediate_size": 2048}


def test_flash_s_cache_has_a_latent_for_each_token_and_an_index_key_for_each_four():
    _, model = from_config("flash", FLASH)
    assert sum(layer.mixer.cache_bytes_per_token(Precision.FULL) for layer in model.layers) == 11 * 2 * (512 + 128 // 4)


def test_a_gguf_may_have_the_earlier_name_and_matrices_of_unlike_types(saved, tmp_path):
    folder, expected = saved(NAME)
    config = transformers.AutoConfig.from_pretrained(folder).get_text_config()
    tensors = dict(glm5_next.tensors(folder, config))
    for name in tensors:
        if name.endswith((".attn_v.weight", "ssm_f_a.weight", "indexer_compressor_gate.weight")):
            tensors[name] = gguf.quantize(tensors[name], gguf.GGMLQuantizationType.F16), "F16"
    file = ggufs.write(tmp_path / "model.gguf", "glm5next", glm5_next.keys(config), tensors)
    found = logits(file, IDS[:40], decoded=2)  # too few for the rounding to change a pick
    assert_matches(expected[:40], found)
    assert not np.array_equal(found, logits(folder, IDS[:40], decoded=2))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indexer_types": ["full", "full", "full", "shared"]}, "sets indexer_types to 'shared'"),
        ({"index_kpool_always_select_tail": False}, "sets index_kpool_always_select_tail to False"),
        ({"qk_rope_head_dim": 64}, "sets qk_rope_head_dim to 64"),
        ({"linear_attn_config": KIMI_DELTA | {"gate_lower_bound": None, "safe_gate": False}}, "sets safe_gate"),
        ({"linear_attn_config": 3}, "linear_attn_config must be an object"),
        ({"index_topk": 50}, "index_topk must be a multiple of index_kpool"),
        ({"index_kpool": 3}, "groups of 3 tokens must divide"),
    ],
)
def test_settings_that_are_not_implemented_are_refused(saved, tmp_path, changes, message):
    with pytest.raises(ModelError, match=message):
        describe(reconfigured(saved(NAME)[0], tmp_path / "model", changes))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({".kda.gate_lower_bound": None}, "lacks glm5-next.kda.gate_lower_bound"),
        ({".attention.indexer.types": [True, True, True, False]}, "sets indexer_types to 'shared'"),
        ({".attention.layer_norm_epsilon": 0.5}, "sets attention.layer_norm_epsilon to 0.5"),
    ],
)
def test_so_are_a_gguf_s(saved, tmp_path, keys, message):
    with pytest.raises(ModelError, match=message):
        describe(ggufs.convert(saved(NAME)[0], tmp_path / "model.gguf", keys=keys))
