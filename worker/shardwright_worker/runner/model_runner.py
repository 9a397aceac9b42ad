"""A loaded shard: it takes turns on the device, keeps in step with its group, and notes how fast it is."""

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
from shardwright.protocol.frames import LinkError, PlacedEntry, RankStep
from shardwright_worker import ggml
from shardwright_worker.kv_cache.allocator import PagedEntry
from shardwright_worker.kv_cache.padding import PaddedBatch
from shardwright_worker.loading.weights import Weights
from shardwright_worker.runner.forward import ForwardPass
from shardwright_worker.runner.lm_head import WantedLogits, read_head
from shardwright_worker.tensor_parallel import all_reduce
from shardwright_worker.tensor_parallel.communicator import Communicator

_STEPS_PER_SPEED = 48
_DEVICE_LOCK = threading.Lock()
Floats = NDArray[np.float32]
T = TypeVar("T")


class ModelRunner:
    def __init__(
        self, weights: Weights, layers: range, precision: Precision, capacity: ShardCapacity, own: Slice | None = None
    ) -> None:
        """`weights` must hold these layers."""
        checkpoint = weights.seen_by(own)
        self.model, self.slice, self.capacity, self._range = checkpoint.blueprint, own, capacity, layers
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(checkpoint.layers)
        self.input_width = 1 if self.is_first else self.model.link_width(layers.start)
        self._turn = threading.Lock()  # for a whole step, whereas the device's is given up at each sum
        self._work, self._cached = 0, Counter[int | None]()  # bytes for a token, and for each that it sees by window
        for layer in map(checkpoint.layer_profile, layers):
            self._work += layer.work(precision)
            self._cached[layer.window] += layer.cache_bytes_per_token
        self._head_work = sum(weight.size(precision) for weight in weights_of(checkpoint.head))
        self._timings: list[float] = []
        self._speeds: deque[float] = deque(maxlen=3)
        with _DEVICE_LOCK:
            self.runner = ForwardPass(weights, layers, precision, capacity, own)
        self._state, self._is_freed = self.runner.state, False
        self.pages, self.seat = self._state.pages, self._state.seat

    @property
    def bytes_per_second(self) -> int | None:
        return int(median(self._speeds)) if len(self._speeds) == self._speeds.maxlen else None

    @property
    def size(self) -> int:
        """Of its cache and the memory that it computes in."""
        return 0 if self._is_freed else self._state.storage.size + self.runner.programs.size

    def forward(
        self,
        seats: list[PagedEntry],
        data: NDArray[Any],
        alone: bool = True,
        peers: Communicator | None = None,
        wanted: WantedLogits | None = None,
    ) -> Floats:
        """Run the seats' tokens (ids on the first shard, activations on the others) through the layers.

        With `wanted`, which is for up to `room.head_rows` tokens and not for groups, the head runs in the same graph.
        The activations then stay on the device, and only each token's sum comes back, to show whether it is finite.
        """
        self._check(data)
        output = np.empty((len(data), 1 if wanted else self.model.link_width(self._range.stop)), np.float32)
        with self._taking_turn(peers):
            self._run_seats(seats, 0, data, output, alone, peers, wanted)
        return output

    def logits(
        self, hidden: Floats, into: Floats, alone: bool = True, peers: Communicator | None = None, greedy: bool = False
    ) -> None:
        """Of up to `room.head_rows` rows. If `greedy`, only the largest of each need be right."""
        with self._taking_turn(peers):
            if not peers:
                ggml.read(self.runner.run_head(hidden, alone), into)
                return
            logits = self.runner.run_head(self._waiting(peers.give, RankStep(hidden, greedy=greedy)).data, alone)
            own = len(self.runner.ids)
            for number, row in enumerate(into[:, :own]):
                ggml.read(logits, row, number * row.nbytes)
            others = self._waiting(all_reduce.collect, peers, len(hidden), self.model.vocab_size, greedy)
        np.concatenate(others, axis=1, out=into[:, own:])

    def obey(self, order: RankStep, peers: Communicator) -> None:
        """Do its part of what rank 0 does in `forward` or `logits`."""
        data = order.data
        if order.entries:
            self._check(data)
            output = np.empty((len(data), self.model.link_width(self._range.stop)), np.float32)
            with self._taking_turn(peers):
                seats = self._state.seats_of(order)
                self.runner.swap(order.swaps)
                (batch, shapes), *more = self.runner.batches(seats)
                if more:
                    raise LinkError("an order does not suit this shard's cache")
                self._run_batch(batch, shapes, range(len(data)), data, output, order.alone, peers, None)
            return
        is_hidden = (data.dtype.name, data.shape[1]) == ("float32", self.model.width)
        if not (self.is_last and is_hidden and len(data) <= self.capacity.head_rows):
            raise LinkError(f"rows of shape {data.shape} and type {data.dtype} do not suit this shard's head")
        logits = np.empty((len(data), len(self.runner.ids)), np.float32)
        with self._taking_turn(peers):
            ggml.read(self.runner.run_head(data, order.alone), logits)
        all_reduce.hand_in(peers, logits, order.greedy)

    def build_ahead(self, sizes: list[int]) -> None:
        """The graph for a step whose requests have so many tokens each."""
        with self._taking_turn(None):
            self.runner.build_ahead(sizes, len(sizes))

    def ping(self, peers: Communicator | None) -> None:
        if peers:
            with self._turn:
                peers.ping()

    def free(self) -> None:
        with self._turn, _DEVICE_LOCK:
            if not self._is_freed:
                self._is_freed = True
                self.runner.free()

    def _check(self, data: NDArray[Any]) -> None:
        expected = np.dtype(np.int32 if self.is_first else np.float32), self.input_width
        if (data.dtype, data.shape[1]) != expected or not 0 < len(data) <= self.capacity.step_tokens:
            raise LinkError(f"a step of shape {data.shape} and type {data.dtype} does not suit this shard")
        if self.is_first and data.view(np.uint32).max() >= self.model.vocab_size:
            raise LinkError(f"a token id is outside the vocabulary of {self.model.vocab_size}")

    def _note(self, seconds_per_byte: float) -> None:
        self._timings.append(seconds_per_byte)
        if len(self._timings) >= _STEPS_PER_SPEED:
            self._speeds.append(len(self._timings) / sum(self._timings))
            self._timings.clear()

    @contextmanager
    def _taking_turn(self, peers: Communicator | None) -> Iterator[None]:
        with self._turn, _DEVICE_LOCK, peers.in_step() if peers else nullcontext():
            if self._is_freed:
                raise LinkError("this epoch has ended")
            yield

    def _waiting(self, exchange: Callable[..., T], *arguments: object) -> T:
        """For its peers. Meanwhile the device is free for another epoch, and the time is not counted as its own."""
        runner = self.runner
        since, runner.busy_since, began = runner.busy_since, None, time.monotonic()
        _DEVICE_LOCK.release()
        try:
            return exchange(*arguments)
        finally:
            _DEVICE_LOCK.acquire()
            runner.busy_since = since and since + time.monotonic() - began

    def _run_seats(
        self,
        seats: list[PagedEntry],
        first: int,
        data: NDArray[Any],
        output: Floats,
        alone: bool,
        peers: Communicator | None,
        wanted: WantedLogits | None,
    ) -> None:
        """Their tokens begin at row `first` of `data` and `output`."""
        for batch, shapes in self.runner.batches(seats):
            if swaps := self._state.gather(batch.seats, for_others=bool(peers)):
                self.runner.swap(swaps)
                shapes = self.runner.input_shapes(batch)
            tokens = range(first, first := first + sum(seat.tokens for seat in batch.seats))
            given, own = data[tokens.start : tokens.stop], output[tokens.start : tokens.stop]
            if peers:
                places = (
                    PlacedEntry(s.position, s.tokens, s.lease.slot, tuple(s.lease.indices())) for s in batch.seats
                )
                given = self._waiting(peers.give, RankStep(given, tuple(places), swaps, alone)).data
            if self._run_batch(batch, shapes, tokens, given, own, alone, peers, wanted):
                row = tokens.start
                for seat in batch.seats:  # apart, so that only the one at fault fails
                    self._run_seats([seat], row, data, output, False, peers, wanted)
                    row += seat.tokens

    def _run_batch(
        self,
        batch: PaddedBatch,
        shapes: ggml.InputShapes,
        tokens: range,
        data: NDArray[Any],
        output: Floats,
        alone: bool,
        peers: Communicator | None,
        wanted: WantedLogits | None,
    ) -> bool:
        """Returns whether to run its seats again, because values that are not finite may have spread among them."""
        given = self.runner.embed(data[:, 0]) if self.is_first else data
        if peers and self.is_first:
            given = self._waiting(all_reduce.add_up, peers, given)
        head, whole = wanted.among(tokens) if wanted else ([], 0)
        program, rows = self.runner.prepare(
            batch, shapes, given, [at - tokens.start for at in head] if wanted else None
        )
        seconds = self.runner.run(program, alone, self._adding(peers, rows, len(data)) if peers else None)
        ggml.row_reader(rows, output)(program.outputs["sums" if wanted else "hidden"])
        # Only a request that runs alone says what a token takes; others would add their own waiting.
        if len(given) == 1 and alone:
            at = batch.seats[0].position
            work = self._work + self._head_work * bool(head)
            self._note(seconds / (work + sum(size * min(at, w or at) for w, size in self._cached.items())))
        may_have_spread = not np.isfinite(output).all() and (self._state.wipe(batch.seats) or bool(peers))
        if may_have_spread and len(batch.seats) > 1 and not self._state.recurrent:
            return True
        if wanted and head:
            read_head(program.outputs, wanted, head, whole)
        return False

    def _adding(self, peers: Communicator, rows: list[int] | slice, tokens: int) -> ggml.Pause:
        """Only tokens are added up, since each rank pads as its own device needs."""
        each = all_reduce.AllReduce(peers, tokens, self.model.width)
        read, write = ggml.row_reader(rows, each.own), ggml.row_writer(rows, each.total)

        def add_up(tensor: ggml.Tensor) -> None:
            read(tensor)
            self._waiting(each.add_up)
            write(tensor)

        return add_up
