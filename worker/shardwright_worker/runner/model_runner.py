"""The model runner: it shares the device, keeps in step with its tensor-parallel group, and times lone tokens."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision
from shardwright.protocol.codecs import Floats
from shardwright.protocol.frames import CopySlot, LinkError, PlacedEntry, RankStep
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import PagedEntry
from shardwright_worker.kv_cache.padding import PaddedBatch
from shardwright_worker.kv_cache.transfer import PageTransfer
from shardwright_worker.loading.weights import Weights
from shardwright_worker.runner.forward import ForwardPass
from shardwright_worker.runner.lm_head import WantedLogits, read_logits
from shardwright_worker.runner.speed import DecodeBytes, LoneToken, SpeedMeter, StepTiming
from shardwright_worker.tensor_parallel import all_reduce
from shardwright_worker.tensor_parallel.communicator import Communicator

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
        experts_in_ram: range = range(0),
        model: str = "",
    ) -> None:
        """`weights` must hold these layers, with the experts of the layers `experts_in_ram` in host RAM.

        `model` names the model in the KV store.
        """
        checkpoint = weights.checkpoint_for(rank_slice)
        self.model = checkpoint.blueprint
        self.slice = rank_slice
        self.capacity = capacity
        self._range = layers
        self.is_first = layers.start == 0
        self.is_last = layers.stop == len(checkpoint.layers)
        self.input_width = 1 if self.is_first else self.model.link_width(layers.start)
        self.step_lock = threading.RLock()  # for a whole step, whereas the device's is released at each all-reduce
        self._device = weights.device
        on_host = weights.experts_on_host(experts_in_ram)
        self._decode_bytes = DecodeBytes(checkpoint, layers, precision, capacity.cache_precision, on_host)
        self._waited_seconds = 0.0  # for other ranks, so far
        self.speed = SpeedMeter()
        # The load counts as a step. A standby fetch straight after it would go by what peers lacked while they were
        # still loading, and take that from the source.
        self._last_step_at = time.monotonic()
        # Zeroing or freeing a KV cache in RAM takes seconds and runs no graph, so another plan's steps go on meanwhile.
        self._memory_lock = _DEVICE_LOCK if self._device.is_gpu else nullcontext()
        with self._memory_lock:
            self.forward_pass = ForwardPass(weights, layers, precision, capacity, rank_slice, experts_in_ram)
        self._kv_storage = self.forward_pass.kv_storage
        self.mtp = self.forward_pass.mtp
        self._is_freed = False
        self.pages = self._kv_storage.pages
        self.allocate = self._kv_storage.allocate
        fingerprint = weights.fingerprint(weights.keys(layers, precision, rank_slice, experts_in_ram))
        self.transfer = PageTransfer(self._kv_storage, weights.checkpoint, capacity, rank_slice, model, fingerprint)

    @property
    def size(self) -> int:
        """The bytes of its KV cache and of the memory that it computes in."""
        return 0 if self._is_freed else self.forward_pass.size

    @property
    def idle_seconds(self) -> float:
        return 0 if self.forward_pass.busy_since else time.monotonic() - self._last_step_at

    def forward(
        self,
        entries: list[PagedEntry],
        data: NDArray[Any],
        alone: bool = True,
        communicator: Communicator | None = None,
        wanted: WantedLogits | None = None,
        timing: StepTiming | None = None,
    ) -> Floats:
        """Run the entries' tokens (ids on the first shard, activations on the others) through the layers.

        With `wanted`, which is for up to `capacity.head_rows` tokens and not for groups, the LM head runs in the same
        graph. The activations then stay on the device, and only each token's sum comes back, to show whether it
        is finite, unless an MTP layer needs them. With `timing`, the first token runs by itself, and is timed.
        """
        self._check_input(data)
        width = 1 if wanted and not self.mtp else self.model.link_width(self._range.stop)
        output = np.empty((len(data), width), np.float32)
        with self.on_device(communicator):
            if timing:
                (first, rest), entries = entries[0].split(1), entries[1:]
                with self._timed(timing, first.position, alone, with_lm_head=bool(wanted)):
                    self._run_entries([first], 0, data, output, alone, communicator, wanted)
                if rest.tokens:
                    entries.insert(0, rest)
            if entries:
                self._run_entries(entries, 1 if timing else 0, data, output, alone, communicator, wanted)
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
        with self.on_device(communicator):
            if not communicator:
                ggml.read(self.forward_pass.run_lm_head(hidden, alone), into)
                return
            step = self.wait_for_ranks(communicator.broadcast, RankStep(hidden, greedy=greedy))
            logits = self.forward_pass.run_lm_head(step.data, alone)
            own = len(self.forward_pass.ids)
            for number, row in enumerate(into[:, :own]):
                ggml.read(logits, row, number * row.nbytes)
            others = self.wait_for_ranks(
                all_reduce.gather_logits, communicator, len(hidden), self.model.vocab_size, greedy
            )
        np.concatenate(others, axis=1, out=into[:, own:])

    def run_rank_step(self, step: RankStep, communicator: Communicator) -> None:
        """Do its part of what rank 0 does in `forward` or `logits`."""
        data = step.data
        if step.entries:
            self._check_input(data)
            output = np.empty((len(data), self.model.link_width(self._range.stop)), np.float32)
            timing = StepTiming()
            position = step.entries[0].position
            with self.on_device(communicator), self._timed(timing, position, step.alone, with_lm_head=False):
                entries = self._kv_storage.entries_of(step)
                self.forward_pass.swap(step.swaps)
                (batch, shapes), *more = self.forward_pass.batches(entries)
                if more:
                    raise LinkError("a RankStep frame does not suit this shard's KV cache")
                self._run_batch(batch, shapes, range(len(data)), data, output, step.alone, communicator, None)
            self.speed.record_step(timing.token if len(data) == 1 else None)
            return
        is_hidden = (data.dtype.name, data.shape[1]) == ("float32", self.model.hidden_size)
        if not (self.is_last and is_hidden and len(data) <= self.capacity.head_rows):
            raise LinkError(f"rows of shape {data.shape} and type {data.dtype} do not suit this shard's head")
        logits = np.empty((len(data), len(self.forward_pass.ids)), np.float32)
        with self.on_device(communicator):
            ggml.read(self.forward_pass.run_lm_head(data, step.alone), logits)
        all_reduce.send_logits(communicator, logits, step.greedy)

    def copy_slot(self, order: CopySlot, communicator: Communicator | None = None) -> None:
        """Save or restore a checkpoint. Rank 0 gives its communicator, so that the other ranks do the same."""
        with self.on_device(communicator):
            if communicator:
                for rank in communicator.links:
                    self.wait_for_ranks(communicator.send, rank, order)
            self.forward_pass.settle(order.source, order.tokens)
            self._kv_storage.slots.copy(order)
            self._kv_storage.draft_log.set_state(order.target, order.tokens)

    def settle(self, slot: int, tokens: int) -> bool:
        """Bring any recurrent state to just so many tokens, unless it is beyond them. The caller holds the device."""
        self.forward_pass.settle(slot, tokens)
        return not self._kv_storage.is_recurrent or self._kv_storage.draft_log.pending(slot).start == tokens

    def build_ahead(self, sizes: list[int]) -> None:
        """Build the graph for a step whose requests have so many tokens each."""
        with self.on_device(None):
            self.forward_pass.build_ahead(sizes, len(sizes))

    def ping(self, communicator: Communicator | None) -> None:
        if communicator:
            with self.step_lock:
                communicator.ping()

    def free(self) -> None:
        with self.step_lock, self._memory_lock:
            if not self._is_freed:
                self._is_freed = True
                self.forward_pass.free()

    def _check_input(self, data: NDArray[Any]) -> None:
        expected = np.dtype(np.int32 if self.is_first else np.float32), self.input_width
        if (data.dtype, data.shape[1]) != expected or not 0 < len(data) <= self.capacity.step_tokens:
            raise LinkError(f"a step of shape {data.shape} and type {data.dtype} does not suit this shard")
        if self.is_first and data.view(np.uint32).max() >= self.model.vocab_size:
            raise LinkError(f"a token id is outside the vocabulary of {self.model.vocab_size}")

    @contextmanager
    def _timed(self, timing: StepTiming, position: int, alone: bool, with_lm_head: bool) -> Iterator[None]:
        """Time one token as if its request had the machine to itself. The caller holds the device."""
        before = self._clocks()
        yield
        own, in_graphs, host = (now - then for now, then in zip(self._clocks(), before, strict=True))
        # With work for all, the workers on one machine divide its cores. A group's ranks always do.
        share = 1 if self.slice else self._device.share_of_threads(alone)
        device = own - host if self._device.is_gpu else own - in_graphs * (1 - share)
        device_bytes = self._decode_bytes.on_device(position, with_lm_head)
        timing.token = LoneToken(device_bytes, device, self._decode_bytes.in_ram, host * share)

    def _clocks(self) -> tuple[float, float, float]:
        """Return the seconds so far: all but those of waiting and building graphs, in graphs, and of experts in RAM."""
        forward_pass = self.forward_pass
        own = time.monotonic() - self._waited_seconds - forward_pass.graphs.build_seconds
        experts = forward_pass.experts_in_ram
        return own, forward_pass.graph_seconds, experts.cpu_seconds if experts else 0

    @contextmanager
    def on_device(self, communicator: Communicator | None) -> Iterator[None]:
        with self.step_lock, _DEVICE_LOCK, communicator.in_step() if communicator else nullcontext():
            if self._is_freed:
                raise LinkError("this epoch has ended")
            yield
            self._last_step_at = time.monotonic()

    def wait_for_ranks(self, exchange: Callable[..., T], *arguments: object) -> T:
        """Exchange data with the other ranks. Meanwhile the device is free, and the time is not counted as busy."""
        since = self.forward_pass.busy_since
        self.forward_pass.busy_since = None
        began = time.monotonic()
        _DEVICE_LOCK.release()
        try:
            return exchange(*arguments)
        finally:
            _DEVICE_LOCK.acquire()
            waited = time.monotonic() - began
            self._waited_seconds += waited
            if since is not None:
                self.forward_pass.busy_since = since + waited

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
                    PlacedEntry(
                        entry.position, entry.tokens, entry.table.slot, tuple(entry.table.indices()), entry.drafts
                    )
                    for entry in batch.entries
                )
                inputs = self.wait_for_ranks(communicator.broadcast, RankStep(inputs, tuple(placed), swaps, alone)).data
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
            inputs = self.wait_for_ranks(all_reduce.all_reduce, communicator, inputs)
        head, whole = wanted.among(tokens) if wanted else ([], 0)
        head_tokens = [token - tokens.start for token in head] if wanted else None
        ids = data[:, 0] if self.is_first else None
        cached, rows = self.forward_pass.prepare(batch, shapes, inputs, head_tokens, alone, ids)
        pause = self._all_reduce_at_pauses(communicator, rows, len(data)) if communicator else None
        self.forward_pass.run(cached, alone, pause)
        ggml.row_reader(rows, output)(cached.outputs.get("sums") or cached.outputs["hidden"])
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
            self.wait_for_ranks(reducer.run)
            write(tensor)

        return at_pause
