"""Building a graph. Shapes are in ggml's order: the first axis runs along a row."""

import ctypes
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import pairwise
from typing import Literal

from shardwright.model.blueprint import Activation, Rope
from shardwright.model.storage import F32, TensorType
from shardwright_worker.ggml.library import Tensor, c, new_context
from shardwright_worker.ggml.tensors import Shape, TensorHeader

_ROPE_NEIGHBOURS, _ROPE_HALVES = 0, 2
_PRECISION_F32 = 10
_ALL_THREADS = -1


class Graph:
    def __init__(self, capacity: int, sums_in_f32: bool = False, fuses_gates: bool = False) -> None:
        """`capacity` counts tensors, those that last included."""
        self.fuses_gates = fuses_gates  # whether its device runs two products and the gate between them as one
        self.capacity, self._sums_in_f32 = capacity, sums_in_f32
        self.scheduler: int | None = None  # if two devices share it
        self._context = new_context(capacity, c()["graph_overhead_custom"](capacity, False))
        self.pointer: int = c()["new_graph_custom"](self._context, capacity, False)
        self.pauses: list[Tensor] = []
        self._stretches: list[int] = []
        self._stretch_context: int | None = None
        self.attentions: list[Tensor] = []
        self._followers: list[tuple[TensorHeader, TensorHeader]] = []

    def _op(self, name: str, *arguments: object) -> Tensor:
        return Tensor(c()[name](self._context, *arguments))

    def nodes(self) -> list[Tensor]:
        return [c()["graph_node"](self.pointer, index) for index in range(c()["graph_n_nodes"](self.pointer))]

    def input(self, kind: TensorType, *shape: int) -> Tensor:
        tensor = self._op("new_tensor_4d", kind.ggml_id, *(*shape, 1, 1, 1)[:4])
        c()["set_input"](tensor)
        return tensor

    def as_long_as(self, mask: Tensor, view: Tensor) -> Tensor:
        """Give the view a row for each column of an input, now and at each `follow_inputs`."""
        self._followers.append((TensorHeader.from_address(mask), TensorHeader.from_address(view)))
        self.follow_inputs(first=-1)
        return view

    def follow_inputs(self, first: int = 0) -> None:
        for mask, view in self._followers[first:]:
            view.shape[1] = mask.shape[0]

    @contextmanager
    def emptied(self) -> Iterator[None]:
        spare = Graph(self.capacity)
        c()["graph_cpy"](self.pointer, spare.pointer)
        c()["graph_clear"](self.pointer)
        try:
            yield
        finally:
            c()["graph_cpy"](spare.pointer, self.pointer)
            spare.free()

    def output(self, tensor: Tensor) -> Tensor:
        c()["set_output"](tensor)
        return self.run_now(tensor)

    def run_now(self, tensor: Tensor) -> Tensor:
        """Whether or not anything depends on it."""
        c()["build_forward_expand"](self.pointer, tensor)
        return tensor

    def pause_at(self, tensor: Tensor) -> Tensor:
        """Once it is computed, the caller of Device.compute may change its values before anything reads them."""
        self.pauses.append(tensor)
        return self.run_now(tensor)

    def stretches(self) -> list[int]:
        """The whole graph, cut after each pause, as graphs that compute in its memory."""
        if not self._stretches:
            nodes = self.nodes()
            ends = {node: index + 1 for index, node in enumerate(nodes)}
            cut = [nodes[a:b] for a, b in pairwise([0, *(ends[pause] for pause in self.pauses), len(nodes)])]
            self._stretch_context = new_context(0, sum(c()["graph_overhead_custom"](len(each), False) for each in cut))
            for each in cut:
                self._stretches.append(c()["new_graph_custom"](self._stretch_context, len(each), False))
                for node in each:
                    c()["graph_add_node"](self._stretches[-1], node)
        return self._stretches

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._op("add", a, b)

    def times(self, a: Tensor, b: Tensor) -> Tensor:
        return self._op("mul", a, b)

    def divide(self, a: Tensor, b: Tensor) -> Tensor:
        return self._op("div", a, b)

    def at_least(self, x: Tensor, least: float) -> Tensor:
        return self._op("clamp", x, least, math.inf)

    def sum_rows(self, x: Tensor) -> Tensor:
        return self._op("sum_rows", x)

    def top_k(self, x: Tensor, count: int) -> Tensor:
        """The places of the largest in each row, in any order."""
        return self._op("top_k", x, count)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._op("scale", x, factor)

    def apply(self, function: Literal["sigmoid", "silu", "soft_max", "softplus", "tanh"], x: Tensor) -> Tensor:
        """GPUs need `x` to be dense."""
        return self._op(function, x)

    def multiply(self, matrix: Tensor, x: Tensor) -> Tensor:
        product = self._op("mul_mat", matrix, x)
        if self._sums_in_f32:
            c()["prec_set_acc"](product, _PRECISION_F32)
        return product

    def multiply_chosen(self, matrices: Tensor, x: Tensor, chosen: Tensor) -> Tensor:
        return self._op("mul_mat_id", matrices, x, chosen)

    def add_chosen(self, x: Tensor, rows: Tensor, chosen: Tensor) -> Tensor:
        return self._op("add_id", x, rows, chosen)

    def largest(self, x: Tensor, count: int) -> Tensor:
        """Their places in each row."""
        return self._op("argsort_top_k", x, count)

    def rms_norm(self, x: Tensor, weight: Tensor | None, epsilon: float) -> Tensor:
        normed = self._op("rms_norm", x, epsilon)
        return self.times(normed, weight) if weight else normed

    def gated(self, activation: Activation, gate: Tensor, x: Tensor) -> Tensor:
        return self._op("swiglu_split" if activation is Activation.SILU else "geglu_split", gate, x)

    def gated_with_clamp(self, gate: Tensor, x: Tensor, slope: float, limit: float) -> Tensor:
        return self._op("swiglu_oai", gate, x, slope, limit)

    def get_rows(self, table: Tensor, rows: Tensor) -> Tensor:
        return self._op("get_rows", table, rows)

    def set_rows(self, table: Tensor, values: Tensor, rows: Tensor) -> Tensor:
        return self.run_now(self._op("set_rows", table, values, rows))

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self._op("reshape_4d", x, *(*shape, 1, 1, 1)[:4])

    def repeat(self, x: Tensor, *shape: int) -> Tensor:
        return self._op("repeat_4d", x, *(*shape, 1, 1, 1)[:4])

    def permute(self, x: Tensor, *axes: int) -> Tensor:
        """Says where each axis goes. The fourth may be left out."""
        return self._op("permute", x, *(*axes, 3)[:4])

    def dense(self, x: Tensor) -> Tensor:
        return self._op("cont", x)

    def join(self, a: Tensor, b: Tensor, axis: int = 0) -> Tensor:
        return self._op("concat", a, b, axis)

    def view(
        self, x: Tensor, shape: tuple[int, ...], steps: tuple[int, ...], at: int = 0, kind: TensorType = F32
    ) -> Tensor:
        """Of three or four axes. `steps` (of all axes but the first) and `at` are counted in values."""
        if len(shape) == 3:
            shape, steps = (*shape, 1), (*steps, steps[1] * shape[2])
        return self._op("view_4d", x, *shape, *(kind.size(values) for values in (*steps, at)))

    def rope(self, x: Tensor, positions: Tensor, slowdowns: Tensor, rope: Rope) -> Tensor:
        mode, dims = _ROPE_NEIGHBOURS if rope.neighbours else _ROPE_HALVES, 2 * len(rope.slowdowns)
        return self._op("rope_ext", x, positions, slowdowns, dims, mode, 0, rope.theta, 1.0, 0.0, rope.gain, 0.0, 0.0)

    def attention(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor,
        scale: float,
        sinks: Tensor | None,
        cells: Tensor | None = None,
    ) -> Tensor:
        """For each index of the fourth axis, `cells` has the rows of `k` and `v` behind the mask's columns."""
        if cells:
            attended = self._op("flash_attn_ext_rows", q, k, v, mask, cells, scale, 0.0, 0.0)
        else:
            attended = self._op("flash_attn_ext", q, k, v, mask, scale, 0.0, 0.0)
        c()["prec_set_acc"](attended, _PRECISION_F32)
        c()["flash_attn_ext_add_sinks"](attended, sinks)
        self.attentions.append(attended)
        return attended

    def convolve(self, x: Tensor, kernel: Tensor) -> Tensor:
        """Each row of `x` is a channel's past and present. In the result each row is a token."""
        return self._op("ssm_conv", x, kernel)

    def delta_rule(self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rate: Tensor, memory: Tensor) -> Tensor:
        """A row for each token, and then the memory after the last."""
        return self._op("gated_delta_net", q, k, v, log_decay, rate, memory, 1)

    def custom(self, function: object, settings: ctypes.Structure | None, shape: Shape, *inputs: Tensor) -> Tensor:
        """`settings` must outlive the graph."""
        sources = (ctypes.c_void_p * len(inputs))(*inputs)
        work = function, _ALL_THREADS, None if settings is None else ctypes.addressof(settings)
        return self._op("custom_4d", F32.ggml_id, *shape, 1, sources, len(inputs), *work)

    def free(self) -> None:
        if self.scheduler:
            c()["backend_sched_free"](self.scheduler)
        if self._stretch_context:
            c()["free"](self._stretch_context)
        c()["free"](self._context)
