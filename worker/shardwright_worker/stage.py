"""A loaded shard: it runs steps through its layers, and notes how fast."""

import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from statistics import median
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from shardwright.model.room import Room
from shardwright.model.storage import F32
from shardwright.slices import Slice, token_ids
from shardwright.spec import Precision
from shardwright.wire import LinkError, Order, Place
from shardwright_worker import ggml, sums
from shardwright_worker.cache import Seat
from shardwright_worker.layers.block import Block
from shardwright_worker.layers.stack import graph_tensors, run_head, run_layers
from shardwright_worker.peers import Peers
from shardwright_worker.programs import Program, Programs, Shape
from shardwright_worker.state import State, Swaps
from shardwright_worker.weights import Weights

_STEPS_PER_SPEED = 48
_END_TENSORS = 64  # that a graph has beside those of its layers
_HEAD = 0  # in place of a layout
_DEVICE_LOCK = threading.Lock()
Logits = NDArray[np.float32]
T = TypeVar("T")


class Stage:
    def __init__(
        self, weights: Weights, layers: range, precision: Precision, room: Room, own: Slice | None = None
    ) -> None:
        """`weights` must hold these layers."""
        checkpoint = weights.seen_by(own)
        self.model, self.slice = checkpoint.blueprint, own
        self._ids = token_ids(own.vocabulary, self.model.vocab_size) if own else range(self.model.vocab_size)
        self._tables = checkpoint.embedding
        self._turn = threading.Lock()  # for a whole step, whereas the device's is given up at each sum
        self.is_first, self.is_last = layers.start == 0, layers.stop == len(checkpoint.layers)
        self.busy_since: float | None = None
        self._weights, self._precision, self._range, self._room = weights, precision, layers, room
        self._layers = {index: weights.tensors(checkpoint.layers[index], precision) for index in layers}
        self._embedding = weights.tensors(checkpoint.embedding, precision) if self.is_first else None
        self._head = weights.tensors(checkpoint.head, precision) if self.is_last else {}
        self._work, self._cached = 0, Counter[int | None]()  # bytes for a token, and for each that it sees by window
        for layer in map(checkpoint.layer_profile, layers):
            self._work += layer.work(precision)
            self._cached[layer.window] += layer.cache_bytes_per_token
        self._timings: list[float] = []
        self._speeds: deque[float] = deque(maxlen=3)
        self._state = State(weights.device, self.model, layers, room)
        self.pages, self.seat = self._state.pages, self._state.seat
        self._programs: Programs | None = Programs(weights.device, self._build)
        try:
            # The largest graph comes first, so that a lack of memory shows now and not in the middle of an answer.
            self._programs.get((self._room.step_tokens, *self._state.widest))
            if self.is_last:
                self._programs.get((self._room.head_rows, _HEAD))
        except ggml.EngineError:
            self.free()
            raise

    @property
    def bytes_per_second(self) -> int | None:
        return int(median(self._speeds)) if len(self._speeds) == self._speeds.maxlen else None

    @property
    def size(self) -> int:
        """Of its cache and the memory that it computes in."""
        return self._state.storage.size + self._programs.scratch.size if self._programs else 0

    def forward(
        self, seats: list[Seat], data: NDArray[Any], alone: bool = True, peers: Peers | None = None
    ) -> NDArray[np.float32]:
        """Run the seats' tokens (ids on the first shard, activations on the others) through the layers."""
        self._check(data)
        output, row = np.empty((len(data), self.model.link_width(self._range.stop)), np.float32), 0
        with self._taking_turn(peers):
            for batch in self._state.batches(seats):
                rows = slice(row, row := row + sum(seat.tokens for seat in batch))
                self._run_batch(batch, data[rows], output[rows], alone, peers)
        return output

    def pick(
        self,
        hidden: NDArray[np.float32],
        choose: Callable[[int, Logits], T],
        alone: bool = True,
        peers: Peers | None = None,
        greedy: bool = False,
    ) -> list[T]:
        """What `choose` makes of each row's logits, which last only while it runs. If `greedy`, of the best alone."""
        chosen, logits = list[T](), np.empty(self.model.vocab_size, np.float32)
        own = logits[: len(self._ids)]
        for start in range(0, len(hidden), self._room.head_rows):
            rows, others = hidden[start : start + self._room.head_rows], []
            with self._taking_turn(peers):
                if peers:
                    rows = self._waiting(peers.give, Order(rows, greedy=greedy)).data
                program = self._run_head(rows, alone)
                if peers:
                    others = self._waiting(sums.collect, peers, len(rows), self.model.vocab_size, greedy)
                for row in range(len(rows)):
                    ggml.read(program.output, own, row * own.nbytes)
                    if others:
                        np.concatenate([each[row] for each in others], out=logits[len(own) :])
                    chosen.append(choose(start + row, logits))
        return chosen

    def obey(self, order: Order, peers: Peers) -> None:
        """Do its part of what rank 0 does in `forward` or `pick`."""
        data = order.data
        if order.places:
            self._check(data)
            output = np.empty((len(data), self.model.link_width(self._range.stop)), np.float32)
            with self._taking_turn(peers):
                self._run_layers(self._state.seats_of(order), order.swaps, data, output, order.alone, peers)
            return
        is_hidden = (data.dtype.name, data.shape[1]) == ("float32", self.model.width)
        if not (self.is_last and is_hidden and len(data) <= self._room.head_rows):
            raise LinkError(f"rows of shape {data.shape} and type {data.dtype} do not suit this shard's head")
        logits = np.empty((len(data), len(self._ids)), np.float32)
        with self._taking_turn(peers):
            ggml.read(self._run_head(data, order.alone).output, logits)
        sums.hand_in(peers, logits, order.greedy)

    def ping(self, peers: Peers | None) -> None:
        if peers:
            with self._turn:
                peers.ping()

    def free(self) -> None:
        with self._turn, _DEVICE_LOCK:
            if self._programs:
                self._programs.free()
                self._state.storage.free()
                self._programs = None

    def _check(self, data: NDArray[Any]) -> None:
        expected = ("int32", 1) if self.is_first else ("float32", self.model.link_width(self._range.start))
        if (data.dtype.name, data.shape[1]) != expected or not 0 < len(data) <= self._room.step_tokens:
            raise LinkError(f"a step of shape {data.shape} and type {data.dtype} does not suit this shard")
        if self.is_first and not 0 <= data.min() <= data.max() < self.model.vocab_size:
            raise LinkError(f"a token id is outside the vocabulary of {self.model.vocab_size}")

    def _note(self, seconds_per_byte: float) -> None:
        self._timings.append(seconds_per_byte)
        if len(self._timings) >= _STEPS_PER_SPEED:
            self._speeds.append(len(self._timings) / sum(self._timings))
            self._timings.clear()

    def _embed(self, ids: list[int]) -> NDArray[np.float32]:
        """A slice has zeros for the ids that it lacks."""
        scales = {"table": self.model.embedding_scale, "layer_table": self.model.layer_inputs**0.5}
        own = [token - self._ids.start if token in self._ids else None for token in ids]
        rows = [
            self._weights.look_up(self._tables[name][0], self._precision, own) * np.float32(scale)
            for name, scale in scales.items()
            if name in self._tables
        ]
        return np.concatenate(rows, axis=1)

    def _programs_or_end(self) -> Programs:
        if self._programs is None:
            raise LinkError("this epoch has ended")
        return self._programs

    @contextmanager
    def _taking_turn(self, peers: Peers | None) -> Iterator[None]:
        with self._turn, _DEVICE_LOCK, peers.in_step() if peers else nullcontext():
            self._programs_or_end()
            yield

    def _waiting(self, exchange: Callable[..., T], *arguments: object) -> T:
        """For its peers. Meanwhile the device is free for another epoch, and the time is not counted as its own."""
        since, self.busy_since, began = self.busy_since, None, time.monotonic()
        _DEVICE_LOCK.release()
        try:
            return exchange(*arguments)
        finally:
            _DEVICE_LOCK.acquire()
            self.busy_since = since and since + time.monotonic() - began

    def _run_batch(
        self, seats: list[Seat], data: NDArray[Any], output: NDArray[np.float32], alone: bool, peers: Peers | None
    ) -> None:
        swaps, given = self._state.gather(seats, for_others=bool(peers)), data
        if peers:
            places = (Place(s.position, s.tokens, s.lease.slot, tuple(s.lease.indices())) for s in seats)
            given = self._waiting(peers.give, Order(data, tuple(places), swaps, alone)).data
        if self._run_layers(seats, swaps, given, output, alone, peers) and len(seats) > 1 and not self._state.recurrent:
            row = 0
            for seat in seats:  # apart, so that only the one at fault fails
                rows = slice(row, row := row + seat.tokens)
                self._run_batch([seat], data[rows], output[rows], False, peers)

    def _run_layers(
        self,
        seats: list[Seat],
        swaps: Swaps,
        data: NDArray[Any],
        output: NDArray[np.float32],
        alone: bool,
        peers: Peers | None,
    ) -> bool:
        """Returns whether values that are not finite may have spread from one request to another."""
        given = self._embed(data[:, 0].tolist()) if self.is_first else data
        if peers and self.is_first:
            given = self._waiting(sums.add_up, peers, given)
        layout, inputs = self._state.prepare(seats, swaps)
        program = self._programs_or_end().get((len(given), *layout))
        seconds = self._run(program, [given, *inputs], alone, self._adding(peers, len(data)) if peers else None)
        ggml.read(program.output, output)
        # Only a request that runs alone says what a token takes; others would add their own waiting.
        if len(given) == 1 and alone:
            at = seats[0].position
            self._note(seconds / (self._work + sum(size * min(at, w or at) for w, size in self._cached.items())))
        return not np.isfinite(output).all() and (self._state.wipe(seats) or bool(peers))

    def _adding(self, peers: Peers, rows: int) -> ggml.Pause:
        each = sums.Sum(peers, rows, self.model.width)
        read, write = ggml.reader(each.own), ggml.writer(each.total)

        def add_up(tensor: ggml.Tensor) -> None:
            read(tensor)
            self._waiting(each.add_up)
            write(tensor)

        return add_up

    def _run_head(self, rows: NDArray[np.float32], alone: bool) -> Program:
        program = self._programs_or_end().get((len(rows), _HEAD))
        self._run(program, [rows], alone)
        return program

    def _run(self, program: Program, inputs: list[NDArray[Any]], alone: bool, pause: ggml.Pause | None = None) -> float:
        """Returns the seconds that it took, without those of waiting."""
        self.busy_since = time.monotonic()
        try:
            for tensor, values in zip(program.inputs, inputs, strict=True):
                ggml.write(tensor, values)
            self._weights.device.compute(program.graph, alone and not self.slice, pause)
            return time.monotonic() - self.busy_since
        finally:
            self.busy_since = None

    def _build(self, shape: Shape) -> Program:
        model, tokens, new_graph = self.model, shape[0], self._weights.device.new_graph
        if shape[1:] == (_HEAD,):
            g = new_graph(_END_TENSORS)
            given = g.input(F32, model.width, tokens)
            return Program(g, [given], g.output(run_head(Block(g, model, self._head, tokens), given)), is_head=True)
        g = new_graph(_END_TENSORS + sum(graph_tensors(model.layers[index]) for index in self._range))
        given = g.input(F32, model.link_width(self._range.start), tokens)
        inputs, mix = self._state.mixing(g, tokens, shape[1:])
        blocks = {index: Block(g, model, weights, tokens, bool(self.slice)) for index, weights in self._layers.items()}
        embedding = Block(g, model, self._embedding, tokens) if self._embedding else None
        return Program(g, [given, *inputs], g.output(run_layers(blocks, embedding, mix, given)))
