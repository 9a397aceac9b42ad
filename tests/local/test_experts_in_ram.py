"""Real workers on cards too small for a model's experts. Without a GPU, the cards are those of the CUDA stand-in."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from benchmarks.gpu_check.models import write_model
from benchmarks.gpu_check.shapes import Shape
from shardwright.quantity import MIB
from shardwright.runtime.logs import LEVEL_VARIABLE
from shardwright_operator.planner.cost.memory import GPU_RUNTIME_BYTES
from tests.support import back_ends
from tests.support.clients import eventually
from tests.support.engine import ON_GPU
from tests.support.local import Member, serve
from tests.support.manifests import gpu_node, manifest

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads a process's memory from /proc")
# Each layer has 15 MiB of experts, and less than one of other weights.
SHAPE = Shape(8, 256, heads=2, kv_heads=1, intermediate_size=256, experts=128, experts_used=8, vocabulary=1024)
CARD_MIB = 1270
LONG_PROMPT = list(range(300, 460))
# Mesa takes tens of seconds to compile its shaders and to run a large step.
PATIENCE = {"timeouts": {"requestSeconds": 200}, "faultTolerance": {"holdSeconds": 200}} if ON_GPU else {}
ANSWER = {"max_tokens": 16, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    file = tmp_path_factory.mktemp("experts") / "model.gguf"
    write_model(file, SHAPE)
    yield file
    file.unlink()


@pytest.fixture
def environment(tmp_path):
    if ON_GPU:
        return {"GGML_VK_MEMORY_LOGGER": "1", LEVEL_VARIABLE: "INFO"}  # with which the workers' output is shown
    return back_ends.with_cuda(tmp_path) | {"STAND_IN_CARDS": "8192"}


def peak_rss(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024


def peak_on_vulkan(log):
    """Return the most of the device's memory that one worker's ggml has had, by its own log.

    On Mesa that log counts pinned host memory as the device's too. None of it is freed while a plan lasts.
    """
    units = {"B": 1, "KiB": 1024, "MiB": MIB, "GiB": 1024 * MIB}
    peak = pinned = 0
    for more_pinned, total, unit in re.findall(r"ggml_vk_host_malloc\((\d+)\)|Total device: ([\d.]+) (\w+)", log):
        if more_pinned:
            pinned += int(more_pinned)
        else:
            peak = max(peak, float(total) * units[unit] - pinned)
    return peak


def device_bytes(shard):
    """Neither of these devices keeps a context or kernels in its memory, and that memory is the process's own."""
    return shard["memoryBytes"] - GPU_RUNTIME_BYTES


def test_a_default_manifest_serves_with_experts_in_ram_and_within_the_plans_memory(model, environment):
    with serve(manifest(model, **PATIENCE), [gpu_node("a", CARD_MIB)], environment) as served:
        (shard,) = served.shards()
        assert 0 < shard["expertsInRam"] < SHAPE.layers
        assert served.complete(LONG_PROMPT, **ANSWER).usage.completion_tokens == ANSWER["max_tokens"]
        (report,) = served.worker_reports()
        assert report["onGpu"]
        in_all = peak_rss(shard["pid"])
        assert in_all <= device_bytes(shard) + shard["hostMemoryBytes"]
        if ON_GPU:
            on_device = peak_on_vulkan(served.log())
            print(f"{on_device:.0f} bytes on the device and {in_all - on_device:.0f} on the host, for {shard}")
            assert 0.8 * device_bytes(shard) <= on_device <= device_bytes(shard)
            assert in_all - on_device <= shard["hostMemoryBytes"]


@pytest.mark.slow
def test_after_a_loss_the_same_worker_moves_more_experts_to_ram_and_the_answer_goes_on(model, environment):
    nodes = [gpu_node(name, CARD_MIB) for name in "ab"]
    with serve(manifest(model, placement={"shardCount": 2}, **PATIENCE), nodes, environment) as served:
        kept, lost = served.shards()
        context = served.status()["plan"]["maxSeqLen"]
        psutil.Process(lost["pid"]).suspend()  # so that the answer cannot end before the loss
        with ThreadPoolExecutor() as threads:
            answer = threads.submit(served.complete, LONG_PROMPT[:50], **ANSWER)
            eventually(lambda: Member(kept["pid"]).report()["cachePages"], every=0.01)
            served.set_nodes(gpu_node(kept["node"], CARD_MIB))
            assert answer.result().usage.completion_tokens == ANSWER["max_tokens"]
        (shard,) = served.shards()
        assert served.resumed() == 1
        assert (served.worker_pid(0), shard["weights"]) == (kept["pid"], "Full")
        assert served.status()["plan"]["maxSeqLen"] == context
        assert shard["expertsInRam"] > kept.get("expertsInRam", 0)
        assert peak_rss(kept["pid"]) <= device_bytes(shard) + shard["hostMemoryBytes"]
