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
class _Need:
    """Epochs that need the same share one stage."""

    model: ModelRef
    layers: range
    precision: Precision
    capacity: ShardCapacity
    gpu: bool
    slice: Slice | None
    epoch: int | None  # in a group, whose cache is lent by that epoch's rank 0


class _SupersededError(Exception):
    pass


class ShardManager:
    def __init__(self, name: str, threads: Threads) -> None:
        self.name, self._threads = name, threads
        self.assignment: Assignment | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._wanted: dict[int, _Need] = {}
        self._stages: dict[_Need, ModelRunner] = {}
        self._weights: dict[ModelRef, Weights] = {}
        self._device: ggml.Device | None = None
        self._changed = threading.Event()
        self._problem: Problem | None = None
        self._failures = 0
        self._progress = (0, 0)
        self._held_back = False
        self._shards: dict[_Need, Shard] = {}
        self._gpu_bytes: int | None = None

    def assign(self, assignment: Assignment) -> None:
        self.assignment = assignment
        mine = [(plan, shard) for plan in assignment.plans if (shard := plan.shard(self.name))]
        wanted, held_back = {plan.epoch: _need(plan, shard) for plan, shard in mine}, self.name in assignment.held_back
        self._shards = {_need(plan, shard): shard for plan, shard in mine}
        if (wanted, held_back) != (self._wanted, self._held_back):
            self._held_back = held_back  # first, for the loading thread reads it last
            self._wanted = wanted
            self._changed.set()
            self.on_change()

    def stage(self, epoch: int) -> ModelRunner | None:
        need = self._wanted.get(epoch)
        return self._stages.get(need) if need else None

    def plan(self, epoch: int) -> ReplicaPlan:
        for plan in self.assignment.plans if self.assignment else ():
            if plan.epoch == epoch:
                return plan
        raise LinkError(f"epoch {epoch} has ended")

    def report(self) -> WorkerReport:
        ready = {epoch: stage for epoch in self._wanted if (stage := self.stage(epoch))}
        stages, now = set(ready.values()), time.monotonic()
        return WorkerReport(
            problem=self._problem,
            ready=list(ready),
            failed_loads=self._failures,
            loaded_bytes=self._progress[0],
            total_bytes=self._progress[1],
            device=self._device.description if self._device else None,
            on_gpu=bool(self._device and self._device.is_gpu),
            why_no_gpu=self._device.why_no_gpu if self._device else None,
            gpu_bytes=self._gpu_bytes,
            bytes_per_second=ready[max(ready)].bytes_per_second if ready else None,
            step_seconds=max((now - (stage.runner.busy_since or now) for stage in stages), default=0),
            cache_pages=sum(stage.pages.lent for stage in stages),
        )

    def run(self) -> None:
        while True:
            pause = min(2 ** min(self._failures, 10) / 2, _LONGEST_BACK_OFF) if self._failures else None
            if self._changed.wait(pause or (None if self._gpu_bytes is None else _MEASURE_SECONDS)):
                self._changed.clear()
            needs = list(self._wanted.values())
            try:
                if needs and not self._device:
                    device = ggml.Device(needs[-1].gpu, self._threads)
                    self._measure(device)  # first, so that no report has a GPU without its memory
                    self._device = device
                self._settle([need for need in needs if need in self._stages or not self._held_back])
                self._measure(self._device)
                self._problem, self._failures = None, 0
            except _SupersededError:
                continue
            except ShardwrightError as error:
                log.warning("cannot load: %s", error)
                self._problem, self._failures = Problem(reason=error.reason, message=str(error)), self._failures + 1
                if isinstance(error, ggml.EngineError):  # half a load would pass for a neighbour's memory
                    self._settle(list(self._stages))
                    self._measure(self._device)

    def _measure(self, device: ggml.Device | None) -> None:
        """Only between loads, when what it holds is what its plans count."""
        shards = self._shards
        if device and device.is_gpu and self._stages.keys() <= shards.keys():
            held = [shard for need, shard in shards.items() if need in self._stages]
            shared = sum(shard.shared_bytes or 0 for shard in held[:-1])
            free, total = device.memory()
            free *= free <= total  # Vulkan's figure wraps around when a device is overdrawn
            self._gpu_bytes = min(free + sum(shard.memory_bytes for shard in held) - shared, total) if total else None

    def _settle(self, needs: list[_Need]) -> None:
        for need in self._stages.keys() - set(needs):
            self._stages.pop(need).free()
        for model in self._weights.keys() - {need.model for need in needs}:
            weights = self._weights.pop(model)
            weights.keep_only(set())
            weights.checkpoint.source.close()
        for model, weights in self._weights.items():
            kept = (weights.keys(need.layers, need.precision, need.slice) for need in needs if need.model == model)
            weights.keep_only(set[WeightKey]().union(*kept))
        for need in needs:
            if need not in self._stages:
                began, self._progress = time.monotonic(), (0, 0)
                weights = self._open(need)
                weights.load(weights.keys(need.layers, need.precision, need.slice), self._note_progress)
                stage = ModelRunner(weights, need.layers, need.precision, need.capacity, need.slice)
                try:
                    if weights.device.is_gpu:
                        warm_up(stage)
                except BaseException:
                    stage.free()
                    raise
                self._stages[need] = stage
                self._progress = (0, 0)
                span = f"{need.layers.start}-{need.layers.stop}" + (f" ({need.slice})" if need.slice else "")
                log.info("loaded layers %s at %s in %.1f s", span, need.precision, time.monotonic() - began)

    def _open(self, need: _Need) -> Weights:
        assert self._device is not None
        if need.model not in self._weights:
            self._weights[need.model] = Weights(open_checkpoint(open_source(need.model)), self._device)
        return self._weights[need.model]

    def _note_progress(self, done: int, total: int) -> None:
        self._progress = (done, total)
        if self._changed.is_set():
            raise _SupersededError


def _need(plan: ReplicaPlan, shard: Shard) -> _Need:
    epoch = plan.epoch if shard.slice else None
    return _Need(plan.model, shard.layers, shard.weights, plan.capacity, shard.resource != CPU, shard.slice, epoch)
