"""What a worker without a shard reports of its GPU. On a machine without one, the CPU's device stands in for it."""

import threading

import pytest

from shardwright.api.plan import ModelRef
from shardwright.protocol.control import Assignment
from shardwright.quantity import GIB
from shardwright_worker import ggml
from shardwright_worker.ggml import device
from shardwright_worker.ggml.library import CPU, api
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.serving.shard_manager import ShardManager
from tests.support.clients import eventually
from tests.support.engine import ON_GPU

MODEL = ModelRef(source="file:///never/opened")


def measuring_manager():
    manager = ShardManager("a", Threads())
    threading.Thread(target=manager.run, daemon=True).start()
    manager.assign(Assignment(name="test", model=MODEL, measuring=["a"]))
    eventually(lambda: manager.report().device)
    return manager


def test_a_measuring_worker_reports_its_gpu_and_goes_on_when_it_is_told_nothing(monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(device, "gpus", lambda: [api()["backend_dev_by_type"](CPU)])
    manager = measuring_manager()
    report = manager.report()
    assert (report.on_gpu, report.ready, report.problem) == (True, [], None)
    assert 0 < report.gpu_bytes <= report.gpu_total_bytes
    manager.assign(Assignment(name="test", model=MODEL))
    for free in (GIB, 2 * GIB):
        monkeypatch.setattr(ggml.Device, "memory", lambda _, free=free: (free, 8 * GIB))
        eventually(lambda free=free: (manager.report().gpu_bytes, manager.report().gpu_total_bytes) == (free, 8 * GIB))


@pytest.mark.skipif(ON_GPU, reason="needs a ggml that finds no GPU")
def test_a_measuring_worker_without_a_gpu_says_why():
    report = measuring_manager().report()
    assert (report.on_gpu, report.gpu_bytes, report.gpu_total_bytes, report.gpu_id) == (False, None, None, None)
    assert report.why_no_gpu == "SHARDWRIGHT_GPU is off"
