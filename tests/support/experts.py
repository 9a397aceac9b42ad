"""Shards with experts in host RAM, in this process. Without a GPU, a second CPU device stands in for one."""

import functools
from contextlib import closing, contextmanager
from unittest import mock

from shardwright.api.plan import ModelRef
from shardwright.api.spec import Precision
from shardwright.model.checkpoint import open_checkpoint
from shardwright.sources import open_source
from shardwright_worker import ggml
from shardwright_worker.ggml import device
from shardwright_worker.ggml.library import CPU, api
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.loading.weights import Weights
from shardwright_worker.runner.model_runner import ModelRunner
from tests.support import engine


@contextmanager
def finding_a_gpu():
    """Have devices that are made meanwhile find a GPU."""
    if engine.ON_GPU:
        yield
        return
    with mock.patch.object(device, "gpus", return_value=[api()["backend_dev_by_type"](CPU)]):
        yield


@functools.cache
def gpu():
    with finding_a_gpu():
        return engine.device() if engine.ON_GPU else ggml.Device(True, Threads())


@contextmanager
def weights_on(path, on=None):
    with closing(open_source(ModelRef(source=f"file://{path}"))) as source:
        weights = Weights(open_checkpoint(source), on or gpu())
        try:
            yield weights
        finally:
            weights.keep_only(set())


@contextmanager
def runner_of(weights, in_ram, capacity=engine.CAPACITY, precision=Precision.FULL):
    """Yield a runner of the whole model, with the experts of the layers `in_ram` in host RAM."""
    layers = range(len(weights.checkpoint.layers))
    weights.load(weights.keys(layers, precision, experts_in_ram=in_ram))
    runner = ModelRunner(weights, layers, precision, capacity, experts_in_ram=in_ram)
    try:
        yield runner
    finally:
        runner.free()


@contextmanager
def shard(path, in_ram, capacity=engine.CAPACITY, precision=Precision.FULL, on=None):
    with weights_on(path, on) as weights, runner_of(weights, in_ram, capacity, precision) as runner:
        yield runner
