"""Building a ggml graph. Operations have ggml's own names, and shapes its order: the first axis runs along a row."""

import ctypes
import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise

from shardwright.api.capacity import SPAN_CELLS
from shardwright.model.rope import Rope
from shardwright.model.storage import F16, F32, I32, TensorType
from shardwright_worker.ggml.library import Tensor, api, new_context
from shardwright_worker.ggml.segments import Segment
from shardwright_worker.ggml.tensors import TensorHeader, TensorShape, four_axes

_ROPE_TYPE_NORMAL, _ROPE_TYPE_NEOX = 0, 2
_PRECISION_F32 = 10
_HINT_HADAMARD = 1
_ALL_THREADS = -1
PauseCallback = Callable[[Tensor], None]  # is given the tensor at which a graph has paused


@dataclass(frozen=True)
class AttentionShape:
    """All that an attention kernel needs to know of a layer."""

    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None = None
    sinks: bool = False
    cache_type: TensorType = F16
    latent_dim: int = 0  # if not 0, the KV cache has only keys, and the first so many values of each are its value

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def is_quantized(self) -> bool:
        return self.cache_type != F16

    @property
    def query_size(self) -> int:
        return self.heads * self.head_dim

    @property
    def kv_size(self) -> int:
        return self.kv_heads * self.head_dim

    def keys_and_values(self, kv_cache: list[Tensor]) -> list[tuple[Tensor, int]]:
        """Return the tensor that has the keys and the one that has the values, each with the size of a head."""
        return [(kv_cache[0], self.head_dim), (kv_cache[-1], self.value_dim)]


class Graph:
    """A ggml graph, and the context that holds the descriptions of its tensors."""

    def __init__(self, capacity: int, accumulates_in_f32: bool = False, fuses_glu: bool = False) -> None:
        """`capacity` counts tensors, weights and state included."""
        self.capacity = capacity
        self.fuses_glu = fuses_glu  # whether its device runs the gate and up products and the GLU as one kernel
        self.has_hc_comb = True  # whether its device has `dsv4_hc_comb`
        self.scheduler: int | None = None  # if two devices share it
        self.pauses: dict[Tensor, PauseCallback | None] = {}
        self.attentions: list[Tensor] = []
        self.common_nodes: dict[Hashable, Tensor] = {}  # that the first layer to need them adds, for all
        self._accumulates_in_f32 = accumulates_in_f32
        self._context = new_context(capacity, api()["graph_overhead_custom"](capacity, False))
        self.pointer: int = api()["new_graph_custom"](self._context, capacity, False)
        self._segments: list[tuple[Segment, Tensor | None]] = []
        self._mask_views: list[tuple[TensorHeader, TensorHeader]] = []
        self._placed_rows: list[tuple[TensorHeader, int]] = []
        self._gathers: list[tuple[TensorHeader, TensorHeader]] = []
        self._cell_limits: list[tuple[Tensor, TensorHeader]] = []

    def _op(self, name: str, *arguments: object) -> Tensor:
        return Tensor(api()[name](self._context, *arguments))

    @property
    def host_bytes(self) -> int:
        """What the descriptions of its tensors and its lists of them take."""
        return int(api()["used_mem"](self._context))

    def nodes(self) -> list[Tensor]:
        return [api()["graph_node"](self.pointer, index) for index in range(api()["graph_n_nodes"](self.pointer))]

    @staticmethod
    def shape(tensor: Tensor) -> tuple[int, ...]:
        return tuple(TensorHeader.from_address(tensor).shape)

    def input(self, kind: TensorType, *shape: int) -> Tensor:
        tensor = self._op("new_tensor_4d", kind.ggml_id, *four_axes(shape))
        api()["set_input"](tensor)
        return tensor

    def output(self, tensor: Tensor) -> Tensor:
        api()["set_output"](tensor)
        return self.build_forward_expand(tensor)

    def build_forward_expand(self, tensor: Tensor) -> Tensor:
        """Put a tensor and all that it needs next in the order of nodes, whether or not anything depends on it."""
        api()["build_forward_expand"](self.pointer, tensor)
        return tensor

    def as_long_as(self, mask: Tensor, view: Tensor, placed_rows: int | None = None) -> Tensor:
        """Give a view a row for each column of an input mask, now and at each `follow_inputs`.

        Within `at_longest` it has `placed_rows`, if that is given.
        """
        mask_header, view_header = TensorHeader.from_address(mask), TensorHeader.from_address(view)
        view_header.shape[1] = mask_header.shape[0]
        self._mask_views.append((mask_header, view_header))
        if placed_rows:
            self._placed_rows.append((view_header, placed_rows))
        return view

    @contextmanager
    def at_longest(self) -> Iterator[None]:
        """Lengthen the views of a quantized KV cache for a while, so that the graph gets memory for any context.

        CUDA and Metal convert such views to F16, into memory that they add to the attention node's own.
        """
        lengths = [view.shape[1] for view, _ in self._placed_rows]
        for view, rows in self._placed_rows:
            view.shape[1] = rows
        try:
            yield
        finally:
            for (view, _), rows in zip(self._placed_rows, lengths, strict=True):
                view.shape[1] = rows

    def limit_visible_cells(self, attended: Tensor, spans: Tensor) -> None:
        """Promise that no row of an attention node sees more than SPAN_CELLS cells for each value of an input.

        The promise follows the input's length at each `follow_inputs`.
        """
        header = TensorHeader.from_address(spans)
        api()["flash_attn_ext_set_n_kv_max"](attended, header.shape[0] * SPAN_CELLS)
        self._cell_limits.append((attended, header))

    def follow_inputs(self) -> None:
        """Adapt the nodes that depend on the length of an input."""
        for gathered, rows in self._gathers:
            gathered.reshape(I32, (gathered.shape[0], rows.shape[0]))
        for attended, spans in self._cell_limits:
            api()["flash_attn_ext_set_n_kv_max"](attended, spans.shape[0] * SPAN_CELLS)
        for mask, view in self._mask_views:
            view.shape[1] = mask.shape[0]

    @contextmanager
    def emptied(self) -> Iterator[None]:
        """Take the nodes out of the graph for a while."""
        spare = Graph(self.capacity)
        api()["graph_cpy"](self.pointer, spare.pointer)
        api()["graph_clear"](self.pointer)
        try:
            yield
        finally:
            api()["graph_cpy"](spare.pointer, self.pointer)
            spare.free()

    def pause_at(self, tensor: Tensor, callback: PauseCallback | None = None) -> Tensor:
        """Once it is computed, a callback may change its values before anything reads them.

        Without one of its own, that is the one that Device.compute is given.
        """
        self.pauses[tensor] = callback
        return self.build_forward_expand(tensor)

    def segments(self) -> list[tuple[Segment, Tensor | None]]:
        """Return the graph cut after each pause, with the pauses. It must have its memory, and so its final order."""
        if not self._segments:
            nodes = self.nodes()
            ends = {index + 1: node for index, node in enumerate(nodes) if node in self.pauses}
            bounds = pairwise(sorted({0, *ends, len(nodes)}))
            self._segments = [(Segment.of(self.pointer, start, end), ends.get(end)) for start, end in bounds]
        return self._segments

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._op("add", a, b)

    def sub(self, a: Tensor, b: Tensor) -> Tensor:
        return self._op("sub", a, b)

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        return self._op("mul", a, b)

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        return self._op("div", a, b)

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return self._op("scale", x, factor)

    def scale_bias(self, x: Tensor, factor: float, bias: float) -> Tensor:
        return self._op("scale_bias", x, factor, bias)

    def clamp(self, x: Tensor, low: float, high: float = math.inf) -> Tensor:
        return self._op("clamp", x, low, high)

    def sum_rows(self, x: Tensor) -> Tensor:
        return self._op("sum_rows", x)

    def top_k(self, x: Tensor, count: int) -> Tensor:
        """Return the indices of the largest values in each row, in any order."""
        return self._op("top_k", x, count)

    def argsort_top_k(self, x: Tensor, count: int) -> Tensor:
        """Return the indices of the largest values in each row, the largest first."""
        return self._op("argsort_top_k", x, count)

    # On GPUs the next nine need a contiguous input.

    def floor(self, x: Tensor) -> Tensor:
        return self._op("floor", x)

    def log(self, x: Tensor) -> Tensor:
        return self._op("log", x)

    def relu_squared(self, x: Tensor) -> Tensor:
        return self._op("sqr", self._op("relu", x))

    def sigmoid(self, x: Tensor) -> Tensor:
        return self._op("sigmoid", x)

    def silu(self, x: Tensor) -> Tensor:
        return self._op("silu", x)

    def soft_max(self, x: Tensor) -> Tensor:
        return self._op("soft_max", x)

    def softplus(self, x: Tensor) -> Tensor:
        return self._op("softplus", x)

    def sqrt(self, x: Tensor) -> Tensor:
        return self._op("sqrt", x)

    def tanh(self, x: Tensor) -> Tensor:
        return self._op("tanh", x)

    def mul_mat(self, matrix: Tensor, x: Tensor) -> Tensor:
        product = self._op("mul_mat", matrix, x)
        if self._accumulates_in_f32:
            api()["prec_set_acc"](product, _PRECISION_F32)
        return product

    def mul_mat_hadamard(self, matrix: Tensor, x: Tensor) -> Tensor:
        """Multiply by an orthonormal Hadamard matrix. Devices that have a fast transform of its size never read it."""
        product = self.mul_mat(matrix, x)
        api()["mul_mat_set_hint"](product, _HINT_HADAMARD)
        return product

    def mul_mat_id(self, matrices: Tensor, x: Tensor, expert_ids: Tensor) -> Tensor:
        return self._op("mul_mat_id", matrices, x, expert_ids)

    def add_id(self, x: Tensor, biases: Tensor, expert_ids: Tensor) -> Tensor:
        return self._op("add_id", x, biases, expert_ids)

    def norm(self, x: Tensor, epsilon: float) -> Tensor:
        """Give each row a mean of 0 and a variance of 1."""
        return self._op("norm", x, epsilon)

    def rms_norm(self, x: Tensor, epsilon: float) -> Tensor:
        return self._op("rms_norm", x, epsilon)

    def swiglu_split(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._op("swiglu_split", gate, up)

    def geglu_split(self, gate: Tensor, up: Tensor) -> Tensor:
        return self._op("geglu_split", gate, up)

    def swiglu_oai(self, gate: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
        return self._op("swiglu_oai", gate, up, alpha, limit)

    def swiglu_clamp(self, gate: Tensor, up: Tensor, limit: float) -> Tensor:
        """Apply SwiGLU to a gate that is at most `limit`, and to an `up` that is within it on both sides."""
        return self._op("swiglu_clamp", gate, up, limit)

    def dsv4_hc_comb(self, mixes: Tensor, scales: Tensor, biases: Tensor, epsilon: float, iterations: int) -> Tensor:
        """Return each token's matrix that mixes four streams, from the last 16 of its mixes and the third scale."""
        return self._op("dsv4_hc_comb", mixes, scales, biases, epsilon, iterations)

    def dsv4_hc_pre(self, streams: Tensor, weights: Tensor) -> Tensor:
        """Return the weighted sum of each token's streams."""
        return self._op("dsv4_hc_pre", streams, weights)

    def dsv4_hc_post(self, x: Tensor, streams: Tensor, weights: Tensor, comb: Tensor | None) -> Tensor:
        """Mix the streams by `comb`, if there is one, and add `x` to each by its weight."""
        return self._op("dsv4_hc_post", x, streams, weights, comb)

    def get_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return self._op("get_rows", x, rows)

    def gather_rows(self, x: Tensor, kind: TensorType, rows: Tensor, max_rows: int) -> Tensor:
        """Copy the rows of a matrix that an input lists, in their own type. The result is a view of the first.

        ggml would widen them to F32, so their bytes pass for I32, which it copies as it is. A row must therefore be
        whole words. The copy gets memory for `max_rows`, and its true length at each `follow_inputs`.
        """
        columns, height = TensorHeader.from_address(x).shape[:2]
        words = kind.size(columns) // I32.size(1)
        gathered = self.get_rows(self._reinterpret(x, I32, (words, height)), rows)
        header = TensorHeader.from_address(gathered)
        header.reshape(I32, (words, max_rows))
        self._gathers.append((header, TensorHeader.from_address(rows)))
        return self._reinterpret(gathered, kind, (columns, 1))

    def copy_rows(self, x: Tensor, kind: TensorType, rows: Tensor) -> Tensor:
        """As `gather_rows`, but for a list whose length never changes. The result has all the rows."""
        columns, height = self.shape(x)[:2]
        words = self._reinterpret(x, I32, (kind.size(columns) // I32.size(1), height))
        return self._reinterpret(self.get_rows(words, rows), kind, (columns, self.shape(rows)[0]))

    def _reinterpret(self, x: Tensor, kind: TensorType, shape: tuple[int, int]) -> Tensor:
        """Return a view of the same bytes as another type."""
        view = self.view(x, (0, 1, 1), (0, 0))
        header = TensorHeader.from_address(view)
        header.type = kind.ggml_id
        header.reshape(kind, shape)
        return view

    def set_rows(self, destination: Tensor, values: Tensor, rows: Tensor) -> Tensor:
        """Write rows of a tensor. The node is added at once, since no other depends on it."""
        return self.build_forward_expand(self._op("set_rows", destination, values, rows))

    def reshape(self, x: Tensor, *shape: int) -> Tensor:
        return self._op("reshape_4d", x, *four_axes(shape))

    def repeat(self, x: Tensor, *shape: int) -> Tensor:
        return self._op("repeat_4d", x, *four_axes(shape))

    def permute(self, x: Tensor, axis0: int, axis1: int, axis2: int, axis3: int = 3) -> Tensor:
        """Each argument says where that axis goes."""
        return self._op("permute", x, axis0, axis1, axis2, axis3)

    def pad_rows(self, x: Tensor, count: int) -> Tensor:
        """Add so many rows of zeros to each matrix."""
        return self._op("pad", x, 0, count, 0, 0)

    def cont(self, x: Tensor) -> Tensor:
        return self._op("cont", x)

    def cast(self, x: Tensor, kind: TensorType) -> Tensor:
        return self._op("cast", x, kind.ggml_id)

    def concat(self, a: Tensor, b: Tensor, axis: int = 0) -> Tensor:
        return self._op("concat", a, b, axis)

    def view(
        self, x: Tensor, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0, kind: TensorType = F32
    ) -> Tensor:
        """Return a view with three or four axes. `strides` (of all axes but the first) and `offset` count values."""
        if len(shape) == 3:
            strides = (*strides, strides[1] * shape[2])
        return self._op("view_4d", x, *four_axes(shape), *map(kind.size, strides), kind.size(offset))

    def rope_ext(self, x: Tensor, positions: Tensor, frequency_factors: Tensor, rope: Rope) -> Tensor:
        """Apply RoPE. All scaling is in the frequency factors and the mscale, so ggml's own YaRN is off."""
        mode = _ROPE_TYPE_NORMAL if rope.interleaved else _ROPE_TYPE_NEOX
        return self._op(
            "rope_ext", x, positions, frequency_factors, rope.dims, mode, 0, rope.theta, 1.0, 0.0, rope.mscale, 0.0, 0.0
        )

    def rope_tail(
        self, x: Tensor, positions: Tensor, frequency_factors: Tensor, rope: Rope, undo: bool = False
    ) -> Tensor:
        """Apply interleaved RoPE to the last values of each head, or undo that."""
        settings = rope.dims, _ROPE_TYPE_NORMAL, 0, rope.theta, 1.0, 0.0, rope.mscale, 0.0, 0.0
        rotated = self._op("rope_ext_back" if undo else "rope_ext", x, positions, frequency_factors, *settings)
        api()["rope_set_offset"](rotated, TensorHeader.from_address(x).shape[0] - rope.dims)
        return rotated

    def flash_attn_ext(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        return self._finish_attention(self._op("flash_attn_ext", q, k, v, mask, scale, 0.0, 0.0), sinks)

    def flash_attn_ext_rows(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, cells: Tensor, scale: float, sinks: Tensor | None
    ) -> Tensor:
        """For each index of the fourth axis, `cells` has the rows of `k` and `v` behind the mask's columns."""
        return self._finish_attention(self._op("flash_attn_ext_rows", q, k, v, mask, cells, scale, 0.0, 0.0), sinks)

    def _finish_attention(self, attended: Tensor, sinks: Tensor | None) -> Tensor:
        api()["prec_set_acc"](attended, _PRECISION_F32)
        api()["flash_attn_ext_add_sinks"](attended, sinks)
        self.attentions.append(attended)
        return attended

    def lightning_indexer(self, q: Tensor, k: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
        """Return, for each token and key, the mask plus the sum over heads of weight * ReLU(query . key)."""
        return self._op("lightning_indexer", q, k, weights, mask)

    def ssm_conv(self, x: Tensor, kernel: Tensor) -> Tensor:
        """Each row of `x` is a channel's past and present. In the result each row is a token."""
        return self._op("ssm_conv", x, kernel)

    def ssm_scan(
        self, states: Tensor, slots: Tensor, x: Tensor, time_steps: Tensor, decay: Tensor, b: Tensor, c: Tensor
    ) -> Tensor:
        """Run Mamba-2's scan from the rows of `states` that `slots` lists. It applies softplus to the time steps.

        The result has a row for each token, and then each request's state after its last.
        """
        head_dim, heads = TensorHeader.from_address(x).shape[:2]
        state_size, all_slots = TensorHeader.from_address(b).shape[0], TensorHeader.from_address(states).shape[1]
        by_head = self.reshape(states, state_size, head_dim, heads, all_slots)
        return self._op("ssm_scan", by_head, x, time_steps, decay, b, c, slots, 1)

    def gated_delta_net(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor
    ) -> Tensor:
        """The result has a row for each token, and then the state after the last."""
        return self._op("gated_delta_net", q, k, v, log_decay, beta, state, 1)

    def custom(
        self, function: object, settings: ctypes.Structure | None, shape: TensorShape, *inputs: Tensor
    ) -> Tensor:
        """Run one of our own kernels. `settings` must outlive the graph."""
        sources = (ctypes.c_void_p * len(inputs))(*inputs)
        user_data = None if settings is None else ctypes.addressof(settings)
        return self._op("custom_4d", F32.ggml_id, *shape, 1, sources, len(inputs), function, _ALL_THREADS, user_data)

    def free(self) -> None:
        if self.scheduler:
            api()["backend_sched_free"](self.scheduler)
        api()["free"](self._context)
