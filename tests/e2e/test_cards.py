"""GPUs of unlike sizes. Workers report a stand-in's size and PCI address, and compute on the CPU.

A GPU shard counts 900 MiB for its runtime, so the cards are that much larger than the models need.
"""

import shutil

import pytest

from benchmarks.gpu_check.models import write_model
from benchmarks.gpu_check.shapes import Shape
from shardwright.quantity import MIB, parse_quantity
from tests.support import models, tiny
from tests.support.clients import counted_text, eventually
from tests.support.lab_cards import LabCards

EXPERTS = Shape(8, 256, heads=2, kv_heads=1, intermediate_size=256, experts=128, experts_used=8, vocabulary=1024)
FOUR_TOKENS = {"max_tokens": 4, "extra_body": {"ignore_eos": True}}


@pytest.fixture
def cards(lab, folder):
    return LabCards(lab, folder)


@pytest.fixture
def smollm(folder):
    return shutil.copytree(models.download(), folder / "smollm", copy_function=shutil.copyfile).name


def await_only_shards(lab):
    """Return the shards and the findings, once no worker is left that only measures or holds a card."""

    def has_only_shards():
        shards = lab.await_settled()
        running = [pod["metadata"]["labels"]["shardwright.dev/worker"] for pod in lab.pods()]
        return sorted(running) == sorted(shard["worker"] for shard in shards) and shards

    shards = eventually(has_only_shards, every=0.5)
    status = lab.status()
    assert "measuring" not in status
    assert not lab.condition("Degraded")
    assert not [event for event in lab.events() if event.startswith(("DoesNotFit", "GpuMemoryShort"))]
    return shards, {finding["worker"]: finding for finding in status["gpus"]}


def test_d4_unlike_cards_in_one_node_each_count_at_their_own_size(lab, cards, smollm):
    # The model fits neither on the large card alone, nor on the two small ones that the labels suggest.
    sizes = cards.plug_in(lab.workers[0], 1300, 1150, label=1150)
    lab.apply(cards.manifest(smollm, model={"maxSeqLen": 1024}, quantization={"minimum": "Full"}))
    shards, findings = await_only_shards(lab)
    assert {findings[shard["worker"]]["deviceId"]: shard["budgetBytes"] for shard in shards} == sizes
    with lab.client() as client:
        assert client.count(12) == counted_text(12)


def test_workers_with_experts_in_ram_request_it_and_pass_over_a_card_that_is_too_small(lab, cards):
    write_model(cards.folder / "experts.gguf", EXPERTS)
    sizes = cards.plug_in(lab.workers[0], 900, 1150, 1150, label=1150)
    lab.apply(cards.manifest("experts.gguf"))
    shards, findings = await_only_shards(lab)
    assert {finding["deviceId"]: finding["totalBytes"] for finding in findings.values()} == sizes
    assert [findings[shard["worker"]]["totalBytes"] for shard in shards] == [1150 * MIB] * 2
    for shard in shards:
        requests = lab.pod_of(shard)["spec"]["containers"][0]["resources"]["requests"]
        assert shard["expertsInRam"] > 0
        assert parse_quantity(requests["memory"]) == shard["hostRequestBytes"] > shard["hostMemoryBytes"]
    with lab.client() as client:
        assert client.complete([300, 301], **FOUR_TOKENS).usage.completion_tokens == 4


def test_d8_a_small_model_leaves_the_large_card_to_the_next_and_a_refusal_names_both(lab, cards, smollm):
    large, small, _ = lab.workers
    cards.plug_in(large, 1700)
    cards.plug_in(small, 1300)  # on which SmolLM2 would get Int4
    tiny.write(cards.folder / "tiny")
    for name, path, node in [("first", "tiny", small), ("second", smollm, large)]:
        lab.apply(cards.manifest(path, name))
        (shard,) = lab.await_settled(name)
        assert (shard["node"], shard["resource"], shard["weights"]) == (node, "nvidia.com/gpu", "Full")
        assert not lab.status(name)["plan"].get("concessions")

    lab.apply(cards.manifest("tiny", "third"))
    stalled = lab.await_condition("Stalled", "third")
    assert stalled["reason"] == "DoesNotFit"
    assert f"{lab.namespace}/first" in stalled["message"]
    assert f"{lab.namespace}/second" in stalled["message"]
    assert sorted(pod["metadata"]["labels"]["shardwright.dev/cluster"] for pod in lab.pods()) == ["first", "second"]
    with lab.client("first") as client:
        assert client.complete("Hello", **FOUR_TOKENS).usage.completion_tokens == 4
    with lab.client("second") as client:
        assert client.count(12) == counted_text(12)
