"""Keeping the draft models of a worker's plans loaded. While that fails, a shard serves without its draft model."""

import logging
import time
from collections.abc import Collection
from typing import NamedTuple, Self

from shardwright.api.capacity import ShardCapacity
from shardwright.api.plan import PlannedDraft, ReplicaPlan
from shardwright.api.spec import shown_source
from shardwright.errors import ShardwrightError, UnsuitableDraftError
from shardwright.protocol.control import Problem
from shardwright.sources.waiting import Poll
from shardwright_worker import ggml
from shardwright_worker.caching.store import WeightStore
from shardwright_worker.loading.weights import Weights
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.runner.warm_up import warm_up

log = logging.getLogger(__name__)
_LONGEST_BACK_OFF = 300  # no request waits for a draft model


class DraftConfig(NamedTuple):
    """All that a draft model's runner depends on. Epochs with equal configs share one."""

    planned: PlannedDraft
    capacity: ShardCapacity

    @classmethod
    def of(cls, plan: ReplicaPlan, worker: str) -> Self | None:
        if plan.draft and plan.draft_capacity and plan.drafting_shard.worker == worker:
            return cls(plan.draft, plan.draft_capacity)
        return None


class _LoadedDraft(NamedTuple):
    weights: Weights
    runner: ModelRunner


class _DraftFailure(NamedTuple):
    problem: Problem
    attempts: int
    retry_at: float


class DraftLoader:
    """The worker's loaded draft models. Only the shard manager's thread loads and frees them."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self._loaded: dict[DraftConfig, _LoadedDraft] = {}
        self._failures: dict[DraftConfig, _DraftFailure] = {}

    @property
    def problem(self) -> Problem | None:
        return next((failure.problem for failure in list(self._failures.values())), None)

    @property
    def seconds_to_retry(self) -> float | None:
        times = [failure.retry_at for config, failure in list(self._failures.items()) if config not in self._loaded]
        return max(min(times) - time.monotonic(), 0) if times else None

    def runner(self, config: DraftConfig) -> ModelRunner | None:
        loaded = self._loaded.get(config)
        return loaded.runner if loaded and config not in self._failures else None

    def holds(self, config: DraftConfig) -> bool:
        return config in self._loaded

    def is_due(self, config: DraftConfig) -> bool:
        failure = self._failures.get(config)
        return config not in self._loaded and not (failure and failure.retry_at > time.monotonic())

    def keep_only(self, configs: Collection[DraftConfig]) -> None:
        for config in self._loaded.keys() - set(configs):
            weights, runner = self._loaded.pop(config)
            runner.free()
            weights.keep_only(set())
        for config in self._failures.keys() - set(configs):
            del self._failures[config]

    def load(self, config: DraftConfig, device: ggml.Device, poll: Poll) -> None:
        """A failure is only recorded. `poll` raises to call the load off."""
        began = time.monotonic()
        try:
            self._loaded[config] = self._load(config, device, poll)
        except ShardwrightError as error:
            self.record_failure(config, error)
        else:
            self._failures.pop(config, None)
            log.info("loaded the draft model in %.1f s", time.monotonic() - began)

    def record_failure(self, config: DraftConfig, error: ShardwrightError) -> None:
        """One that fails once it is loaded is not used again, but keeps its memory, since a session may be in it."""
        source = shown_source(config.planned.model.source)
        message = f"the model is served without its draft model {source}, and so more slowly: {error}"
        log.warning("%s", message)
        attempts = self._failures[config].attempts + 1 if config in self._failures else 1
        retry_at = time.monotonic() + min(2.0 ** min(attempts, 10), _LONGEST_BACK_OFF)
        self._failures[config] = _DraftFailure(Problem(reason=error.reason, message=message), attempts, retry_at)

    def _load(self, config: DraftConfig, device: ggml.Device, poll: Poll) -> _LoadedDraft:
        weights, runner = None, None
        try:
            with self._store.loading(config.planned.model, poll) as (checkpoint, supply):
                layers = range(len(checkpoint.layers))
                weights = Weights(checkpoint, device)
                weights.load(weights.keys(layers, config.planned.weights), lambda done, total: poll(), supply)
            runner = ModelRunner(weights, layers, config.planned.weights, config.capacity)
            if runner.pages.slots or runner.model.pooling:
                raise UnsuitableDraftError("it has recurrent layers or no LM head; choose another spec.model.draft")
            if device.is_gpu:
                warm_up(runner)
        except BaseException:
            if runner:
                runner.free()
            if weights:
                weights.keep_only(set())
            raise
        return _LoadedDraft(weights, runner)
