"""Keeping what is loaded in step with the assignment: drop what no plan needs, then load what one lacks."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from shardwright.api.capacity import ShardCapacity
from shardwright.api.plan import CPU, ModelRef, ReplicaPlan, Shard
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision
from shardwright.errors import ModelError, ShardwrightError
from shardwright.protocol.control import Assignment, Problem, WorkerReport
from shardwright.protocol.frames import LinkError
from shardwright_worker import ggml
from shardwright_worker.caching.store import WeightStore
from shardwright_worker.drafting.loading import DraftConfig, DraftLoader
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.kv_store.pieces import model_key
from shardwright_worker.loading.weights import WeightKey, Weights
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.runner.warm_up import warm_up

log = logging.getLogger(__name__)
_LONGEST_BACK_OFF = 30
_LONGEST_SOURCE_BACK_OFF = 5  # trying a source again costs little, and requests may be waiting for it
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
        return weights.keys(self.layers, self.precision, self.slice, self.experts_in_ram, self.capacity.mtp)


class _Goal(NamedTuple):
    """What should be loaded. An assignment that leaves this as it is does not disturb a load."""

    configs: tuple[_RunnerConfig, ...]
    held_back: bool
    drafts: tuple[DraftConfig, ...] = ()


class _SupersededError(Exception):
    """The goal has changed during a load."""


class ShardManager:
    """The worker's loaded shards. Its own thread loads and frees them as assignments arrive."""

    def __init__(self, name: str, threads: Threads, store: WeightStore | None = None) -> None:
        self.name = name
        self.store = store or WeightStore(name, threads)
        self.store.activity.is_loading = lambda: self._is_loading
        self.store.activity.idle_seconds = self._idle_seconds
        self.drafts = DraftLoader(self.store)
        self._threads = threads
        self.assignment: Assignment | None = None
        self.on_change: Callable[[], None] = lambda: None
        self._wanted: dict[int, _RunnerConfig] = {}
        self._wanted_drafts: dict[int, DraftConfig] = {}
        self._runners: dict[_RunnerConfig, ModelRunner] = {}
        self._weights: dict[ModelRef, Weights] = {}
        self._device: ggml.Device | None = None
        self._changed = threading.Event()
        self._problem: Problem | None = None
        self._failures = 0
        self._progress = (0, 0)
        self._progress_of: _RunnerConfig | None = None
        self._assigning = threading.Lock()
        self._goal = _Goal((), held_back=False)
        self._goal_under_way = self._goal
        self._is_loading = False  # from the moment of the assignment, so that no order starts just before a load
        self._measuring = False
        self._shards: dict[_RunnerConfig, Shard] = {}
        self._gpu_bytes: int | None = None
        self._gpu_total_bytes: int | None = None

    def assign(self, assignment: Assignment) -> None:
        self.assignment = assignment
        mine = [(plan, shard) for plan in assignment.plans if (shard := plan.shard(self.name))]
        wanted = {plan.epoch: _config_of(plan, shard) for plan, shard in mine}
        drafts = {plan.epoch: config for plan, _ in mine if (config := DraftConfig.of(plan, self.name))}
        held_back = self.name in assignment.held_back
        goal = _Goal(tuple(dict.fromkeys(wanted.values())), held_back, tuple(dict.fromkeys(drafts.values())))
        measuring = self.name in assignment.measuring
        self._shards = {_config_of(plan, shard): shard for plan, shard in mine}
        self._wanted_drafts = drafts
        with self._assigning:
            has_changed = (wanted, goal, measuring) != (self._wanted, self._goal, self._measuring)
            if has_changed:
                self._measuring = measuring
                self._goal = goal
                self._wanted = wanted
                self._is_loading |= self._lacks_runner()
                self._changed.set()
            self.store.assign(assignment)
        if has_changed:
            self.on_change()

    def runner(self, epoch: int) -> ModelRunner | None:
        config = self._wanted.get(epoch)
        return self._runners.get(config) if config else None

    def draft_config(self, epoch: int) -> DraftConfig | None:
        return self._wanted_drafts.get(epoch)

    def plan(self, epoch: int) -> ReplicaPlan:
        for plan in self.assignment.plans if self.assignment else ():
            if plan.epoch == epoch:
                return plan
        raise LinkError(f"epoch {epoch} has ended")

    def report(self) -> WorkerReport:
        ready = {epoch: runner for epoch in self._wanted if (runner := self.runner(epoch))}
        runners = set(ready.values())
        drafts = {runner for config in self._goal.drafts if (runner := self.drafts.runner(config))}
        now = time.monotonic()
        device = self._device
        speed = ready[max(ready)].speed if ready else None
        report = WorkerReport(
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
            step_seconds=max((now - (each.forward_pass.busy_since or now) for each in runners | drafts), default=0),
            draft_problem=self.drafts.problem,
            cache_pages=sum(runner.pages.used_pages for runner in runners),
        )
        return self.store.add_to(report)

    def _lacks_runner(self) -> bool:
        configs, held_back, drafts = self._goal
        lacks_shard = any(config not in self._runners for config in configs)
        return not held_back and (lacks_shard or any(map(self.drafts.is_due, drafts)))

    def _idle_seconds(self) -> float:
        return min((runner.idle_seconds for runner in list(self._runners.values())), default=math.inf)

    def _seconds_to_wait(self) -> float | None:
        """Return when to try a failed load again or to measure the GPU again, if no assignment comes first."""
        if self._failures:
            is_source = self._problem is not None and self._problem.reason == ModelError.reason
            return min(2.0 ** min(self._failures, 10) / 2, _LONGEST_SOURCE_BACK_OFF if is_source else _LONGEST_BACK_OFF)
        if self._device and self._device.is_gpu:
            return _MEASURE_SECONDS
        return None if self._goal.held_back else self.drafts.seconds_to_retry

    def run(self) -> None:
        while True:
            self._changed.wait(self._seconds_to_wait())
            with self._assigning:
                self._changed.clear()
                configs, held_back, drafts = self._goal_under_way = self._goal
                due_drafts = [config for config in drafts if not held_back and self.drafts.is_due(config)]
                self._is_loading = self._lacks_runner()
            try:
                if (configs or self._measuring) and not self._device:
                    device = ggml.Device(configs[-1].gpu if configs else True, self._threads)
                    self._measure_gpu(device)  # first, so that no report has a GPU without its memory
                    self._device = device
                self.drafts.keep_only(drafts)
                self._reconcile([config for config in configs if config in self._runners or not held_back])
                self._measure_gpu(self._device)
                self._problem = None
                self._failures = 0
                self._load_drafts(due_drafts)
            except _SupersededError:
                continue
            except ShardwrightError as error:
                log.warning("cannot load: %s", error)
                self._problem = Problem(reason=error.reason, message=str(error))
                self._failures = self._failures + 1
                if isinstance(error, ggml.EngineError):  # half a load would pass for a neighbour's memory
                    self._reconcile(list(self._runners))
                    self._measure_gpu(self._device)
            with self._assigning:
                self._is_loading = self._changed.is_set() and self._lacks_runner()

    def _load_drafts(self, configs: list[DraftConfig]) -> None:
        """They come last, so that shards serve meanwhile."""
        for config in configs:
            assert self._device is not None
            self.drafts.load(config, self._device, self._stop_if_superseded)
            self._measure_gpu(self._device)

    def _measure_gpu(self, device: ggml.Device | None) -> None:
        """Measure the GPU memory that plans may use.

        This is done only between loads, when what it holds is what its plans count.
        """
        shards = self._shards
        if device and device.is_gpu and self._runners.keys() <= shards.keys():
            held = [shard for config, shard in shards.items() if config in self._runners]
            shared = sum(shard.shared_bytes or 0 for shard in held[:-1])
            drafts = {config for epoch, config in self._wanted_drafts.items() if self.runner(epoch)}
            absent = sum(config.planned.memory_bytes for config in drafts if not self.drafts.holds(config))
            own = sum(shard.memory_bytes for shard in held) - shared - absent
            free, total = device.memory()
            if free > total:  # Vulkan's figure wraps around when a device is overdrawn
                free = 0
            self._gpu_total_bytes = total or None
            self._gpu_bytes = min(free + own, total) if total else None

    def _reconcile(self, configs: list[_RunnerConfig]) -> None:
        for config in self._runners.keys() - set(configs):
            self._runners.pop(config).free()
        for model in self._weights.keys() - {config.model for config in configs}:
            self._weights.pop(model).keep_only(set())
        for model, weights in self._weights.items():
            kept = (config.weight_keys(weights) for config in configs if config.model == model)
            weights.keep_only(set[WeightKey]().union(*kept))
        if self._progress_of not in configs:
            self._start_progress(None)
        for config in configs:
            if config not in self._runners:
                began = time.monotonic()
                weights = self._load(config)
                runner = ModelRunner(
                    weights,
                    config.layers,
                    config.precision,
                    config.capacity,
                    config.slice,
                    config.experts_in_ram,
                    model_key(config.model),
                )
                try:
                    if weights.device.is_gpu:
                        warm_up(runner)
                except BaseException:
                    runner.free()
                    raise
                self._runners[config] = runner
                self._start_progress(None)
                span = f"{config.layers.start}-{config.layers.stop}" + (f" ({config.slice})" if config.slice else "")
                log.info("loaded layers %s at %s in %.1f s", span, config.precision, time.monotonic() - began)

    def _load(self, config: _RunnerConfig) -> Weights:
        assert self._device is not None
        if config != self._progress_of:
            self._start_progress(config)
        with self.store.loading(config.model, self._stop_if_superseded) as (checkpoint, supply):
            if config.model not in self._weights:
                self._weights[config.model] = Weights(checkpoint, self._device)
            weights = self._weights[config.model]
            weights.load(config.weight_keys(weights), self._record_progress, supply)
        return weights

    def _start_progress(self, config: _RunnerConfig | None) -> None:
        self._progress_of = config
        self._progress = (0, 0)

    def _record_progress(self, done: int, total: int) -> None:
        """Count on from earlier attempts. Reading the same bytes again after a failure must not pass for progress."""
        best, whole = self._progress
        whole = max(whole, total)
        self._progress = (max(best, whole - total + done), whole)
        self._stop_if_superseded()

    def _stop_if_superseded(self) -> None:
        with self._assigning:
            if self._goal != self._goal_under_way:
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
