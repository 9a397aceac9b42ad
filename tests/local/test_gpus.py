"""Real workers on nodes whose labels promise more than there is."""

import os
import re
from pathlib import Path

import pytest

from shardwright.quantity import GIB, MIB
from tests.support import models
from tests.support.clients import counted_text
from tests.support.local import serve
from tests.support.manifests import gpu_node, manifest, node

HAS_GPU = os.environ.get("SHARDWRIGHT_TEST_DEVICE") == "gpu"


@pytest.mark.skipif(HAS_GPU, reason="needs a ggml that finds no GPU")
def test_a_worker_that_finds_no_gpu_loads_only_what_its_nodes_memory_allows():
    nodes = [gpu_node("a", 8192, memory="660Mi"), node("b", "600Mi")]
    body = manifest(models.download(), cacheTokens=16384, quantization={"minimum": "Full"})
    with serve(body, nodes) as served:
        shards = {shard["node"]: shard for shard in served.shards()}
        assert (shards["a"]["resource"], shards["a"]["budgetBytes"]) == ("nvidia.com/gpu", 660 * MIB)
        assert shards["a"]["device"].startswith("CPU")
        assert served.count(4) == counted_text(4)
        assert "GpuUnused: a worker finds no GPU on a (a: SHARDWRIGHT_GPU is off)" in served.log()
        assert "runtime class" in served.log()
        # The first plan had it all on a, which would have taken more than that at the peak.
        status = Path(f"/proc/{shards['a']['pid']}/status")
        assert not status.exists() or int(re.search(r"VmHWM:\s*(\d+)", status.read_text())[1]) * 1024 < 660 * MIB


@pytest.mark.skipif(not HAS_GPU, reason="make test-vulkan runs it")
def test_a_plan_follows_a_real_devices_memory():
    body = manifest(models.download(), model={"maxSeqLen": 256}, timeouts={"requestSeconds": 200})
    with serve(body, [gpu_node("a", 1024 * 1024)]) as served:
        (report,) = served.worker_reports()
        assert report["onGpu"]
        assert served.shards()[0]["memoryBytes"] < report["gpuBytes"] < 512 * GIB
        assert "of its 1.0 TiB free" in served.log()
