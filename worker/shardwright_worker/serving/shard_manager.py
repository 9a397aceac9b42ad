"""Keeping what is loaded in step with the assignment: drop what no plan needs, then load what one lacks."""

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from shardwright.api.capacity import ShardCapacity
from shardwright.api.plan import CPU, ModelRef, ReplicaPlan, Shard
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision
from shardwright.errors import ShardwrightError
from shardwright.model.checkpoint import open_checkpoint
from shardwright.protocol.control import Assignment, Problem, WorkerReport
from shardwright.protocol.frames import LinkError
from shardwright.sources import open_source
from shardwright_worker import ggml
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.loading.weights import WeightKey, Weights
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.runner.warm_up import warm_up

log = logging.getLogger(__name__)
_LONGEST_BACK_OFF = 30
_MEASURE_SECONDS = 1


@dataclass(frozen=True)
class _RunnerConfig:
    """All that a model runner depends on. Epochs with equal configs share one runner."""

    model: ModelRef
    layers: range
    precision: Precision
    capacity: ShardCapacity
    gpu: bool
    slice: Slice | None
    epoch: int | None  # in a group, whose KV cache is allocated by that epoch's rank 0
    experts_in_ram: range

    def weight_keys(self, weights: Weights) -> set[WeightKey]:
        return weights.keys(self.layers, self.precision, self.slice, self.experts_in_ram)


class _SupersededError(Exception):
    """A new assignment has arrived during a load."""


class ShardManager:
    """The worker's loaded shards. Its own thread loads and frees them as assignments arrive."""

    def __init__(self, name: str, threads: Threads) -> None:
        self.name = name
        self._threads = threads
        self.assignment: Assignment | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._wanted: dict[int, _RunnerConfig] = {}
        self._runners: dict[_RunnerConfig, ModelRunner] = {}
        self._weights: dict[ModelRef, Weights] = {}
        self._device: ggml.Device | None = None
        self._changed = threading.Event()
        self._problem: Problem | None = None
        self._failures = 0
        self._progress = (0, 0)
        self._held_back = False
        self._measuring = False
        self._shards: dict[_RunnerConfig, Shard] = {}
        self._gpu_bytes: int | None = None
        self._gpu_total_bytes: int | None = None

    def assign(self, assignment: Assignment) -> None:
        self.assignment = assignment
        mine = [(plan, shard) for plan in assignment.plans if (shard := plan.shard(self.name))]
        wanted = {plan.epoch: _config_of(plan, shard) for plan, shard in mine}
        held_back = self.name in assignment.held_back
        measuring = self.name in assignment.measuring
        self._shards = {_config_of(plan, shard): shard for plan, shard in mine}
        if (wanted, held_back, measuring) != (self._wanted, self._held_back, self._measuring):
            self._measuring = measuring
            self._held_back = held_back  # first, for the loading thread reads it last
            self._wanted = wanted
            self._changed.set()
            self.on_change()

    def runner(self, epoch: int) -> ModelRunner | None:
        config = self._wanted.get(epoch)
        return self._runners.get(config) if config else None

    def plan(self, epoch: int) -> ReplicaPlan:
        for plan in self.assignment.plans if self.assignment else ():
            if plan.epoch == epoch:
                return plan
        raise LinkError(f"epoch {epoch} has ended")

    def report(self) -> WorkerReport:
        ready = {epoch: runner for epoch in self._wanted if (runner := self.runner(epoch))}
        runners = set(ready.values())
        now = time.monotonic()
        device = self._device
        speed = ready[max(ready)].speed if ready else None
        return WorkerReport(
            problem=self._problem,
            ready=list(ready),
            failed_loads=self._failures,
            loaded_bytes=self._progress[0],
            total_bytes=self._progress[1],
            device=device.description if device else None,
            on_gpu=bool(device and device.is_gpu),
            why_no_gpu=device.why_no_gpu if device else None,
            gpu_bytes=self._gpu_bytes,
            gpu_total_bytes=self._gpu_total_bytes,
            gpu_id=device.pci_address if device else None,
            gpu_shares_host_memory=bool(device and device.shares_host_memory),
            bytes_per_second=speed.bytes_per_second if speed else None,
            host_bytes_per_second=speed.host_bytes_per_second if speed else None,
            step_seconds=max((now - (runner.forward_pass.busy_since or now) for runner in runners), default=0),
            cache_pages=sum(runner.pages.used_pages for runner in runners),
        )

    def _seconds_to_wait(self) -> float | None:
        """Return when to try a failed load again or to measure the GPU again, if no assignment comes first."""
        if self._failures:
            return min(2.0 ** min(self._failures, 10) / 2, _LONGEST_BACK_OFF)
        return _MEASURE_SECONDS if self._device and self._device.is_gpu else None

    def run(self) -> None:
        while True:
            if self._changed.wait(self._seconds_to_wait()):
                self._changed.clear()
            configs = list(self._wanted.values())
            try:
                if (configs or self._measuring) and not self._device:
                    device = ggml.Device(configs[-1].gpu if configs else True, self._threads)
                    self._measure_gpu(device)  # first, so that no report has a GPU without its memory
                    self._device = device
                self._reconcile([config for config in configs if config in self._runners or not self._held_back])
                self._measure_gpu(self._device)
                self._problem = None
                self._failures = 0
            except _SupersededError:
                continue
            except ShardwrightError as error:
                log.warning("cannot load: %s", error)
                self._problem = Problem(reason=error.reason, message=str(error))
                self._failures = self._failures + 1
                if isinstance(error, ggml.EngineError):  # half a load would pass for a neighbour's memory
                    self._reconcile(list(self._runners))
                    self._measure_gpu(self._device)

    def _measure_gpu(self, device: ggml.Device | None) -> None:
        """Measure the GPU memory that plans may use.

        This is done only between loads, when what it holds is what its plans count.
        """
        shards = self._shards
        if device and device.is_gpu and self._runners.keys() <= shards.keys():
            held = [shard for config, shard in shards.items() if config in self._runners]
            shared = sum(shard.shared_bytes or 0 for shard in held[:-1])
            free, total = device.memory()
            if free > total:  # Vulkan's figure wraps around when a device is overdrawn
                free = 0
            self._gpu_total_bytes = total or None
            self._gpu_bytes = min(free + sum(shard.memory_bytes for shard in held) - shared, total) if total else None

    def _reconcile(self, configs: list[_RunnerConfig]) -> None:
        for config in self._runners.keys() - set(configs):
            self._runners.pop(config).free()
        for model in self._weights.keys() - {config.model for config in configs}:
            weights = self._weights.pop(model)
            weights.keep_only(set())
            weights.checkpoint.source.close()
        for model, weights in self._weights.items():
            kept = (config.weight_keys(weights) for config in configs if config.model == model)
            weights.keep_only(set[WeightKey]().union(*kept))
        for config in configs:
            if config not in self._runners:
                began = time.monotonic()
                self._progress = (0, 0)
                weights = self._open(config)
                weights.load(config.weight_keys(weights), self._record_progress)
                runner = ModelRunner(
                    weights, config.layers, config.precision, config.capacity, config.slice, config.experts_in_ram
                )
                try:
                    if weights.device.is_gpu:
                        warm_up(runner)
                except BaseException:
                    runner.free()
                    raise
                self._runners[config] = runner
                self._progress = (0, 0)
                span = f"{config.layers.start}-{config.layers.stop}" + (f" ({config.slice})" if config.slice else "")
                log.info("loaded layers %s at %s in %.1f s", span, config.precision, time.monotonic() - began)

    def _open(self, config: _RunnerConfig) -> Weights:
        assert self._device is not None
        if config.model not in self._weights:
            self._weights[config.model] = Weights(open_checkpoint(open_source(config.model)), self._device)
        return self._weights[config.model]

    def _record_progress(self, done: int, total: int) -> None:
        self._progress = (done, total)
        if self._changed.is_set():
            raise _SupersededError


def _config_of(plan: ReplicaPlan, shard: Shard) -> _RunnerConfig:
    epoch = plan.epoch if shard.slice else None
    experts_in_ram = range(0) if shard.slice else shard.layers_with_experts_in_ram
    return _RunnerConfig(
        plan.model,
        shard.layers,
        shard.weights,
        plan.capacity,
        shard.resource != CPU,
        shard.slice,
        epoch,
        experts_in_ram,
    )
