"""The model runner: it shares the device, keeps in step with its tensor-parallel group, and measures its speed."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision
from shardwright.model.storage import weights_of
from shardwright.protocol.codecs import Floats
from shardwright.protocol.frames import LinkError, PlacedEntry, RankStep
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import PagedEntry
from shardwright_worker.kv_cache.padding import PaddedBatch
from shardwright_worker.loading.weights import Weights
from shardwright_worker.runner.forward import ForwardPass
from shardwright_worker.runner.lm_head import WantedLogits, read_logits
from shardwright_worker.tensor_parallel import all_reduce
from shardwright_worker.tensor_parallel.communicator import Communicator

_STEPS_PER_SPEED = 48
_DEVICE_LOCK = threading.Lock()
T = TypeVar("T")


class ModelRunner:
    """One loaded shard of one plan. All sessions of an epoch run their steps through it, one at a time."""

    def __init__(
        self,
        weights: Weights,
        layers: range,
        precision: Precision,
        capacity: ShardCapacity,
        rank_slice: Slice | None = None,
    ) -> None:
        """`weights` must hold these layers."""
        checkpoint = weights.checkpoint_for(rank_slice)
        self.model = checkpoint.blueprint
        self.slice = rank_slice
        self.capacity = capacity
        self._range = layers
        self.is_first = layers.start == 0
        self.is_last = layers.stop == len(checkpoint.layers)
        self.input_width = 1 if self.is_first else self.model.link_width(layers.start)
        self._step_lock = threading.Lock()  # for a whole step, whereas the device's is released at each all-reduce
        self._weight_bytes = 0  # that one token reads; it also reads the KV cache of each token in its window
        self._kv_bytes_by_window = Counter[int | None]()
        for layer in map(checkpoint.layer_profile, layers):
            self._weight_bytes += layer.work(precision)
            self._kv_bytes_by_window[layer.window] += layer.cache_bytes(capacity.cache_precision)
        self._lm_head_bytes = sum(weight.size(precision) for weight in weights_of(checkpoint.lm_head))
        self._timings: list[float] = []
        self._speeds: deque[float] = deque(maxlen=3)
        with _DEVICE_LOCK:
            self.forward_pass = ForwardPass(weights, layers, precision, capacity, rank_slice)
        self._kv_storage = self.forward_pass.kv_storage
        self._is_freed = False
        self.pages = self._kv_storage.pages
        self.allocate = self._kv_storage.allocate

    @property
    def bytes_per_second(self) -> int | None:
        """How fast it reads weights and KV cache when it decodes, once enough steps have been timed."""
        return int(median(self._speeds)) if len(self._speeds) == self._speeds.maxlen else None

    @property
    def size(self) -> int:
        """The bytes of its KV cache and of the memory that it computes in."""
        return 0 if self._is_freed else self._kv_storage.storage.size + self.forward_pass.graphs.size

    def forward(
        self,
        entries: list[PagedEntry],
        data: NDArray[Any],
        alone: bool = True,
        communicator: Communicator | None = None,
        wanted: WantedLogits | None = None,
    ) -> Floats:
        """Run the entries' tokens (ids on the first shard, activations on the others) through the layers.

        With `wanted`, which is for up to `capacity.head_rows` tokens and not for groups, the LM head runs in the same
        graph. The activations then stay on the device, and only each token's sum comes back, to show whether it
        is finite.
        """
        self._check_input(data)
        output = np.empty((len(data), 1 if wanted else self.model.link_width(self._range.stop)), np.float32)
        with self._on_device(communicator):
            self._run_entries(entries, 0, data, output, alone, communicator, wanted)
        return output

    def logits(
        self,
        hidden: Floats,
        into: Floats,
        alone: bool = True,
        communicator: Communicator | None = None,
        greedy: bool = False,
    ) -> None:
        """Compute up to `capacity.head_rows` rows of logits. If `greedy`, only the largest of each need be right."""
        with self._on_device(communicator):
            if not communicator:
                ggml.read(self.forward_pass.run_lm_head(hidden, alone), into)
                return
            step = self._wait_for_ranks(communicator.broadcast, RankStep(hidden, greedy=greedy))
            logits = self.forward_pass.run_lm_head(step.data, alone)
            own = len(self.forward_pass.ids)
            for number, row in enumerate(into[:, :own]):
                ggml.read(logits, row, number * row.nbytes)
            others = self._wait_for_ranks(
                all_reduce.gather_logits, communicator, len(hidden), self.model.vocab_size, greedy
            )
        np.concatenate(others, axis=1, out=into[:, own:])

    def run_rank_step(self, step: RankStep, communicator: Communicator) -> None:
        """Do its part of what rank 0 does in `forward` or `logits`."""
        data = step.data
        if step.entries:
            self._check_input(data)
            output = np.empty((len(data), self.model.link_width(self._range.stop)), np.float32)
            with self._on_device(communicator):
                entries = self._kv_storage.entries_of(step)
                self.forward_pass.swap(step.swaps)
                (batch, shapes), *more = self.forward_pass.batches(entries)
                if more:
                    raise LinkError("a RankStep frame does not suit this shard's KV cache")
                self._run_batch(batch, shapes, range(len(data)), data, output, step.alone, communicator, None)
            return
        is_hidden = (data.dtype.name, data.shape[1]) == ("float32", self.model.hidden_size)
        if not (self.is_last and is_hidden and len(data) <= self.capacity.head_rows):
            raise LinkError(f"rows of shape {data.shape} and type {data.dtype} do not suit this shard's head")
        logits = np.empty((len(data), len(self.forward_pass.ids)), np.float32)
        with self._on_device(communicator):
            ggml.read(self.forward_pass.run_lm_head(data, step.alone), logits)
        all_reduce.send_logits(communicator, logits, step.greedy)

    def build_ahead(self, sizes: list[int]) -> None:
        """Build the graph for a step whose requests have so many tokens each."""
        with self._on_device(None):
            self.forward_pass.build_ahead(sizes, len(sizes))

    def ping(self, communicator: Communicator | None) -> None:
        if communicator:
            with self._step_lock:
                communicator.ping()

    def free(self) -> None:
        with self._step_lock, _DEVICE_LOCK:
            if not self._is_freed:
                self._is_freed = True
                self.forward_pass.free()

    def _check_input(self, data: NDArray[Any]) -> None:
        expected = np.dtype(np.int32 if self.is_first else np.float32), self.input_width
        if (data.dtype, data.shape[1]) != expected or not 0 < len(data) <= self.capacity.step_tokens:
            raise LinkError(f"a step of shape {data.shape} and type {data.dtype} does not suit this shard")
        if self.is_first and data.view(np.uint32).max() >= self.model.vocab_size:
            raise LinkError(f"a token id is outside the vocabulary of {self.model.vocab_size}")

    def _bytes_read(self, position: int, with_lm_head: bool) -> int:
        """Return the bytes of weights and KV cache that decoding one token at this position reads."""
        total = self._weight_bytes + self._lm_head_bytes if with_lm_head else self._weight_bytes
        for window, bytes_per_token in self._kv_bytes_by_window.items():
            total += bytes_per_token * min(position, window or position)
        return total

    def _record_speed(self, seconds_per_byte: float) -> None:
        self._timings.append(seconds_per_byte)
        if len(self._timings) >= _STEPS_PER_SPEED:
            self._speeds.append(len(self._timings) / sum(self._timings))
            self._timings.clear()

    @contextmanager
    def _on_device(self, communicator: Communicator | None) -> Iterator[None]:
        with self._step_lock, _DEVICE_LOCK, communicator.in_step() if communicator else nullcontext():
            if self._is_freed:
                raise LinkError("this epoch has ended")
            yield

    def _wait_for_ranks(self, exchange: Callable[..., T], *arguments: object) -> T:
        """Exchange data with the other ranks. Meanwhile the device is free, and the time is not counted as busy."""
        since = self.forward_pass.busy_since
        self.forward_pass.busy_since = None
        began = time.monotonic()
        _DEVICE_LOCK.release()
        try:
            return exchange(*arguments)
        finally:
            _DEVICE_LOCK.acquire()
            if since is not None:
                self.forward_pass.busy_since = since + time.monotonic() - began

    def _run_entries(
        self,
        entries: list[PagedEntry],
        first: int,
        data: NDArray[Any],
        output: Floats,
        alone: bool,
        communicator: Communicator | None,
        wanted: WantedLogits | None,
    ) -> None:
        """Run entries whose tokens begin at row `first` of `data` and `output`."""
        for batch, shapes in self.forward_pass.batches(entries):
            if swaps := self._kv_storage.compact(batch.entries, for_other_ranks=bool(communicator)):
                self.forward_pass.swap(swaps)
                shapes = self.forward_pass.input_shapes(batch)
            tokens = range(first, first + sum(entry.tokens for entry in batch.entries))
            first = tokens.stop
            inputs = data[tokens.start : tokens.stop]
            own = output[tokens.start : tokens.stop]
            if communicator:
                placed = (
                    PlacedEntry(entry.position, entry.tokens, entry.table.slot, tuple(entry.table.indices()))
                    for entry in batch.entries
                )
                inputs = self._wait_for_ranks(
                    communicator.broadcast, RankStep(inputs, tuple(placed), swaps, alone)
                ).data
            if self._run_batch(batch, shapes, tokens, inputs, own, alone, communicator, wanted):
                row = tokens.start
                for entry in batch.entries:  # apart, so that only the one at fault fails
                    self._run_entries([entry], row, data, output, False, communicator, wanted)
                    row += entry.tokens

    def _run_batch(
        self,
        batch: PaddedBatch,
        shapes: ggml.InputShapes,
        tokens: range,
        data: NDArray[Any],
        output: Floats,
        alone: bool,
        communicator: Communicator | None,
        wanted: WantedLogits | None,
    ) -> bool:
        """Run a batch, and return whether to run its entries again because NaN may have spread among them."""
        inputs = self.forward_pass.embed(data[:, 0]) if self.is_first else data
        if communicator and self.is_first:
            inputs = self._wait_for_ranks(all_reduce.all_reduce, communicator, inputs)
        head, whole = wanted.among(tokens) if wanted else ([], 0)
        head_tokens = [token - tokens.start for token in head] if wanted else None
        cached, rows = self.forward_pass.prepare(batch, shapes, inputs, head_tokens)
        pause = self._all_reduce_at_pauses(communicator, rows, len(data)) if communicator else None
        seconds = self.forward_pass.run(cached, alone, pause)
        ggml.row_reader(rows, output)(cached.outputs["sums" if wanted else "hidden"])
        # Only a request that runs alone says what a token takes; others would add their own waiting.
        if len(inputs) == 1 and alone:
            self._record_speed(seconds / self._bytes_read(batch.entries[0].position, with_lm_head=bool(head)))
        may_have_spread = not np.isfinite(output).all() and (self._kv_storage.wipe(batch.entries) or bool(communicator))
        if may_have_spread and len(batch.entries) > 1 and not self._kv_storage.is_recurrent:
            return True
        if wanted and head:
            read_logits(cached.outputs, wanted, head, whole)
        return False

    def _all_reduce_at_pauses(
        self, communicator: Communicator, rows: list[int] | slice, tokens: int
    ) -> ggml.PauseCallback:
        """Return a graph's pause callback. It all-reduces only tokens, since each rank pads as its device needs."""
        reducer = all_reduce.AllReduce(communicator, tokens, self.model.hidden_size)
        read, write = ggml.row_reader(rows, reducer.partial_sum), ggml.row_writer(rows, reducer.total)

        def at_pause(tensor: ggml.Tensor) -> None:
            read(tensor)
            self._wait_for_ranks(reducer.run)
            write(tensor)

        return at_pause
