"""A loaded shard: its layers, its attention cache, and graphs for the shapes that it has run."""

import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.model.storage import F16, F32, I32, I64
from shardwright.spec import Precision
from shardwright.wire import PAGE_TOKENS, STEP_TOKENS, LinkError
from shardwright_worker import ggml, llama
from shardwright_worker.cache import Lease, Pages
from shardwright_worker.weights import Weights

_WINDOW_CELLS = 256  # windows come in these sizes, so that a graph serves many steps
_GRAPHS_KEPT = 8
_STEPS_PER_SPEED = 48
_DEVICE_LOCK = threading.Lock()


@dataclass(frozen=True)
class _Program:
    graph: ggml.Graph
    inputs: list[ggml.Tensor]
    output: ggml.Tensor


class Stage:
    def __init__(self, weights: Weights, layers: range, precision: Precision, cache_tokens: int) -> None:
        """`weights` must hold these layers."""
        self.config = config = weights.checkpoint.config
        self.pages = Pages(cache_tokens)
        self.is_first, self.is_last = layers.start == 0, layers.stop == config.num_hidden_layers
        self.busy_since: float | None = None
        self._device = weights.device
        self._layers = [weights.tensors(config.layer(index), precision) for index in layers]
        self._embedding = weights.tensors(config.embedding(), precision) if self.is_first else {}
        self._head = weights.tensors(config.head(), precision) if self.is_last else {}
        self._layer_bytes = sum(weights.checkpoint.size(config.layer(index), precision) for index in layers)
        self._alone = True
        self._timings: list[float] = []
        self._speeds: deque[float] = deque(maxlen=3)
        self._programs: dict[tuple[int, int], _Program] = {}
        self._cells = self.pages.total * PAGE_TOKENS
        shapes = [(F16, config.key_width, self._cells)] * (2 * len(layers))
        self._state = ggml.Storage(self._device.buffer_type, *shapes, (F32, config.head_dim // 2, 1))
        self._state.clear()  # masked cells still take part in sums, so none may be NaN
        ggml.write(self._state.tensors[-1], np.array(config.rope.slowdowns(config.head_dim), np.float32))
        self._scratch: ggml.Scratch | None = ggml.Scratch(self._device)
        try:
            # The largest graph comes first, so that a lack of memory shows now and not in the middle of an answer.
            self._program((STEP_TOKENS, self._cells), lambda: self._layers_graph(STEP_TOKENS, self._cells))
        except ggml.EngineError:
            self.free()
            raise

    @property
    def bytes_per_second(self) -> int | None:
        return int(median(self._speeds)) if len(self._speeds) == self._speeds.maxlen else None

    def forward(self, lease: Lease, data: NDArray[Any]) -> NDArray[np.float32]:
        """Run a request's next tokens (ids on the first shard, activations on the others) through the layers."""
        self._check(data)
        tokens, position = len(data), lease.length
        self.pages.grow(lease, tokens)
        self._alone = self.pages.lent == len(lease.pages)
        cells = lease.cells()
        window = min(-(-(max(lease.pages) + 1) * PAGE_TOKENS // _WINDOW_CELLS) * _WINDOW_CELLS, self._cells)
        mask = np.full((tokens, window), -np.inf, np.float16)
        mask[0, cells[: position + 1]] = 0
        for row in range(1, tokens):
            mask[row] = mask[row - 1]
            mask[row, cells[position + row]] = 0
        inputs = [data, np.arange(position, lease.length, dtype=np.int32), cells[position:], mask]
        output, seconds = self._run((tokens, window), lambda: self._layers_graph(tokens, window), inputs)
        # Only a request that runs alone says what a token takes; others would add their own waiting.
        if tokens == 1 and self._alone:
            self._note(
                seconds / (self._layer_bytes + len(self._layers) * F16.size(2 * self.config.key_width) * position)
            )
        return output

    def logits(self, hidden: NDArray[np.float32]) -> NDArray[np.float32]:
        return self._run((len(hidden), 0), lambda: self._head_graph(len(hidden)), [hidden])[0]

    def free(self) -> None:
        with _DEVICE_LOCK:
            if self._scratch:
                self._forget_programs(0)
                self._scratch.free()
                self._state.free()
                self._scratch = None

    def _check(self, data: NDArray[Any]) -> None:
        expected = ("int32", 1) if self.is_first else ("float32", self.config.hidden_size)
        if (data.dtype.name, data.shape[1]) != expected or not 0 < len(data) <= STEP_TOKENS:
            raise LinkError(f"a step of shape {data.shape} and type {data.dtype} does not suit this shard")
        if self.is_first and not 0 <= data.min() <= data.max() < self.config.vocab_size:
            raise LinkError(f"a token id is outside the vocabulary of {self.config.vocab_size}")

    def _note(self, seconds_per_byte: float) -> None:
        self._timings.append(seconds_per_byte)
        if len(self._timings) >= _STEPS_PER_SPEED:
            self._speeds.append(len(self._timings) / sum(self._timings))
            self._timings.clear()

    def _run(
        self, shape: tuple[int, int], build: Callable[[], _Program], inputs: list[NDArray[Any]]
    ) -> tuple[NDArray[np.float32], float]:
        with _DEVICE_LOCK:
            program = self._program(shape, build)
            self.busy_since = began = time.monotonic()
            try:
                for tensor, values in zip(program.inputs, inputs, strict=True):
                    ggml.write(tensor, values)
                self._device.compute(program.graph, self._alone)
                width = self.config.hidden_size if shape[1] else self.config.vocab_size
                return ggml.read(program.output, shape[0], width), time.monotonic() - began
            finally:
                self.busy_since = None

    def _program(self, shape: tuple[int, int], build: Callable[[], _Program]) -> _Program:
        """By tokens and window; the head has no window."""
        if self._scratch is None:
            raise LinkError("this epoch has ended")
        program = self._programs.pop(shape, None)
        if program is None:
            program, kept = build(), 0
            try:
                kept = 0 if self._scratch.place(program.graph) else _GRAPHS_KEPT - 1
            finally:
                self._forget_programs(kept)
        self._programs[shape] = program
        return program

    def _forget_programs(self, keep: int) -> None:
        while len(self._programs) > keep:
            self._programs.pop(next(iter(self._programs))).graph.free()

    def _layers_graph(self, tokens: int, window: int) -> _Program:
        g = ggml.Graph(llama.TENSORS_PER_LAYER * len(self._layers) + 16)
        given = g.input(I32, tokens) if self.is_first else g.input(F32, self.config.hidden_size, tokens)
        positions, cells, mask = g.input(I32, tokens), g.input(I64, tokens), g.input(F16, window, tokens)
        batch = llama.Batch(tokens, window, positions, cells, mask, self._state.tensors[-1])
        x = g.get_rows(self._embedding["table"], given) if self.is_first else given
        for index, weights in enumerate(self._layers):
            x = llama.layer(g, self.config, weights, self._state.tensors[2 * index : 2 * index + 2], batch, x)
        return _Program(g, [given, positions, cells, mask], g.output(x))

    def _head_graph(self, tokens: int) -> _Program:
        g = ggml.Graph(16)
        given = g.input(F32, self.config.hidden_size, tokens)
        return _Program(g, [given], g.output(llama.head(g, self.config, self._head, given)))
