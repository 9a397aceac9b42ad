"""`shardwright run` without a nodes file, on this machine's GPUs, and what it says when it cannot use them."""

import ctypes.util
import os
import signal
import sys

import pytest

from shardwright.api.spec import Spec
from shardwright.protocol.local_gpus import LocalGpu
from shardwright.quantity import GIB
from shardwright_operator.local.gpus import card_environment, find_cards, gpu_inventory
from tests.support import back_ends, models
from tests.support.clients import counted_text
from tests.support.local import serve, shardwright
from tests.support.manifests import gpu_node, manifest, save

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="the stand-in for CUDA is built for Linux")
without_driver = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="this machine has NVIDIA's driver")
SMALL = {"maxSeqLen": 256}


def why_none(environment):
    cards = find_cards(os.environ | environment)
    assert not cards.found
    return cards.why_none


def test_a_build_without_a_gpu_back_end_says_so(tmp_path):
    assert "compiled without a GPU back end" in why_none(back_ends.cpu_only(tmp_path))


@on_linux
@pytest.mark.parametrize(
    ("library", "words"),
    [
        pytest.param("libcuda.so.1", "there is no NVIDIA driver", marks=without_driver),
        ("libcublas.so.99", "libcublas.so.99 is missing; install that version"),
    ],
)
def test_a_back_end_that_lacks_a_library_names_it(tmp_path, library, words):
    assert words in why_none(back_ends.with_cuda(tmp_path, needs=library))


@on_linux
@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"STAND_IN_ERROR": "CUDA driver version is insufficient for CUDA runtime version"}, "upgrade the driver"),
        ({"STAND_IN_ERROR": "no CUDA-capable device is detected"}, "CUDA_VISIBLE_DEVICES"),
        ({"STAND_IN_ERROR": "unknown error"}, "CUDA does not start (unknown error)"),
        ({"STAND_IN_CARDS": "0"}, "cannot read the memory of CUDA0"),
        ({"STAND_IN_CARDS": "1024", "SHARDWRIGHT_GPU": "CUDA5"}, "finds only CUDA0"),
    ],
)
def test_a_back_end_that_loads_but_has_no_card_says_why(tmp_path, variables, words):
    assert words in why_none(back_ends.with_cuda(tmp_path) | variables)


def test_a_missing_ggml_is_told_with_its_cure(tmp_path):
    done = shardwright("--version", env={"SHARDWRIGHT_GGML": str(tmp_path)})
    assert (done.returncode, "SHARDWRIGHT_GGML must name a folder" in done.stdout) == (0, True)


@on_linux
@without_driver
def test_a_workers_reason_reaches_the_event(tmp_path):
    environment = back_ends.with_cuda(tmp_path, needs="libcuda.so.1")
    with serve(manifest(models.download(), model=SMALL), [gpu_node("a", 8192)], environment) as served:
        assert served.count(4) == counted_text(4)
        assert "on a (a: the CUDA back end does not load: there is no NVIDIA driver" in served.log()


@on_linux
@pytest.mark.slow
def test_three_shards_take_two_unlike_cards_each_sees_only_its_own_and_ctrl_c_leaves_nothing_running(tmp_path):
    environment = back_ends.with_cuda(tmp_path) | {"STAND_IN_CARDS": "9000 2048 8704", "CUDA_VISIBLE_DEVICES": "1,2"}
    with serve(manifest(models.download(), model=SMALL, placement={"shardCount": 3}), env=environment) as served:
        assert served.count(4) == counted_text(4)
        assert sorted((shard["resource"], shard["device"], shard["budgetBytes"]) for shard in served.shards()) == [
            ("CUDA0", "Stand-in 1", 2 * GIB),
            ("CUDA1", "Stand-in 2", 4 * GIB),
            ("CUDA1", "Stand-in 2", 4 * GIB),
        ]
        assert "Using CUDA1: Stand-in 2, with 8.5 GiB free" in served.log()
        assert "Gpu" not in served.log()  # as in GpuUnused and GpuMemoryShort
        served.assert_stops_cleanly(signal.SIGINT)


@on_linux
@pytest.mark.parametrize(
    ("cards", "spec", "words"),
    [
        ("8192", {}, "Using CUDA0: Stand-in 0"),
        ("8192", {"useGpu": False}, "Using the CPU: spec.useGpu is false"),
        ("64", {}, "Using the CPU: on the GPU, "),
    ],
)
def test_it_answers_and_says_on_which_device(tmp_path, cards, spec, words):
    environment = back_ends.with_cuda(tmp_path) | {"STAND_IN_CARDS": cards}
    file = save(tmp_path / "model.yaml", manifest(models.download(), model=SMALL, **spec))
    done = shardwright("run", file, "--prompt", "What is the capital of France? Answer in one word.", env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.startswith(words)
    assert "Paris" in done.stdout


def pools(gibs, shared=False, **spec):
    cards = [
        LocalGpu(name=f"Vulkan{number}", description="", free_bytes=size * GIB, shares_host_memory=shared)
        for number, size in enumerate(gibs)
    ]
    inventory = gpu_inventory(Spec.model_validate(manifest("hf://a/b", **spec)["spec"]), cards, 16 * GIB)
    return [(pool.node, pool.resource, pool.units, pool.budget / GIB) for pool in inventory.pools]


def test_each_card_is_offered_with_its_own_memory():
    assert pools([8, 24]) == [("local", "Vulkan0", 1, 8), ("local", "Vulkan1", 1, 24)]
    assert pools([8, 24], placement={"shardCount": 2}) == pools([8, 24])


def test_a_gpu_in_the_hosts_memory_has_no_more_than_the_host():
    assert pools([64], shared=True) == [("local", "Vulkan0", 1, 16)]


def test_replicas_groups_and_named_nodes_share_one_card():
    assert pools([24], replicas=2) == [("local", "Vulkan0", 1, 12), ("local2", "Vulkan0", 1, 12)]
    assert pools([24], parallelism={"mode": "Tensor"}) == [("local", "Vulkan0", 2, 12)]
    shards = [{"name": "x", "node": "a"}, {"name": "y", "node": "b"}, {"name": "z"}]
    assert pools([24], shards=shards) == [("a", "Vulkan0", 2, 8), ("b", "Vulkan0", 1, 8)]


@pytest.mark.parametrize(("visible", "own"), [({}, "1"), ({"CUDA_VISIBLE_DEVICES": "GPU-aa,GPU-bb"}, "GPU-bb")])
def test_a_cuda_worker_is_shown_one_of_the_cards_that_the_user_shows(visible, own):
    assert card_environment("CUDA1", visible) == {"CUDA_VISIBLE_DEVICES": own, "SHARDWRIGHT_GPU": "CUDA0"}
