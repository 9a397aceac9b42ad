"""The device that a worker computes on, and the CPU behind it for what that device cannot do."""

import ctypes
import logging
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p
from functools import partial
from itertools import zip_longest

from shardwright.api.capacity import SPAN_CELLS
from shardwright.model.blueprint import Attention
from shardwright.model.storage import F16, F32, I32
from shardwright_worker.ggml.backends import gpus, why_no_gpu
from shardwright_worker.ggml.graph import Graph
from shardwright_worker.ggml.kernels import load_kernels
from shardwright_worker.ggml.library import CPU, WATCHER, BufferType, EngineError, Tensor, c
from shardwright_worker.ggml.tensors import Shape
from shardwright_worker.ggml.threads import Threads

log = logging.getLogger(__name__)
NO_ROOM = "the device is out of memory for a step; raise spec.placement.headroomPercent"
Pause = Callable[[Tensor], None]


class Device:
    """The first GPU if one is wanted and this build of ggml finds one; otherwise the CPU."""

    def __init__(self, want_gpu: bool, threads: Threads) -> None:
        by_type, start = c()["backend_dev_by_type"], c()["backend_dev_init"]
        cpu, gpu = by_type(CPU), want_gpu and next(iter(gpus()), None)
        self._device = gpu or cpu
        self._cpu_backend = cpu and start(cpu, None)
        self.backend = start(gpu, None) if gpu else self._cpu_backend
        if not (self.backend and self._cpu_backend):
            raise EngineError("ggml finds no device that it can start; install Shardwright again on this machine")
        self.is_gpu = bool(gpu)
        self._registry: bytes = c()["backend_reg_name"](c()["backend_dev_backend_reg"](self._device))
        self.why_no_gpu = why_no_gpu() if want_gpu and not gpu else None
        if self.why_no_gpu:
            log.warning("no GPU, so this worker computes on the CPU: %s", self.why_no_gpu)
        description = c()["backend_dev_description"](self._device).decode().strip()
        self.description: str = description if gpu else f"CPU ({description})"
        self.buffer_type = BufferType(c()["backend_dev_buffer_type"](self._device))
        self.cpu_buffer_type = BufferType(c()["backend_dev_buffer_type"](cpu))
        self.host_buffer_type = BufferType(c()["backend_dev_host_buffer_type"](self._device) or self.cpu_buffer_type)
        self.repacking = None if gpu else _repacking(cpu)
        self.kernels = None if gpu else load_kernels()
        self.left_to_cpu: set[str] = set()  # the operations that it was found to lack
        self._threads, self._threads_in_use = threads, 0
        self._set_threads = ctypes.CFUNCTYPE(None, c_void_p, c_int)(_extension(cpu, b"ggml_backend_set_n_threads"))

    @property
    def threads(self) -> int:
        return self._threads.count(alone=True)

    def memory(self) -> tuple[int, int]:
        """The bytes that are free now, and that it has in all."""
        free, total = c_size_t(), c_size_t()
        c()["backend_dev_memory"](self._device, ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def new_graph(self, capacity: int) -> Graph:
        # Vulkan would add up in F16, which loses digits and overflows. Asked the same, CUDA copies F16 weights to F32.
        return Graph(capacity, sums_in_f32=self._registry == b"Vulkan", fuses_gates=self._registry == b"CUDA")

    def can_multiply(self, matrix: Tensor, shape: Shape) -> bool:
        columns, _, experts = shape
        if experts == 1:
            return self._supports(lambda g: g.multiply(matrix, g.input(F32, columns, 8)))
        return self._supports(lambda g: g.multiply_chosen(matrix, g.input(F32, columns, 1, 8), g.input(I32, 1, 8)))

    def has_paged_attention(self, a: Attention) -> bool:
        """Metal accepts lists of cells too, but copies each list's keys and values: gigabytes at a long context."""

        def attention(g: Graph, width: int) -> Tensor:
            queries, cached = g.input(F32, a.head_dim, width, a.heads, 2), g.input(F16, a.head_dim, 1024, a.key_heads)
            mask, cells = g.input(F16, SPAN_CELLS, width, 1, 2), g.input(I32, SPAN_CELLS, 2)
            return g.attention(
                queries, cached, cached, mask, a.scale, g.input(F32, a.heads) if a.sinks else None, cells
            )

        return self._registry in (b"CPU", b"CUDA") and all(
            self._supports(partial(attention, width=width)) for width in (1, 64)
        )

    def has_top_k(self, columns: int, count: int) -> bool:
        """On a CPU, numpy is faster at it than ggml."""
        return self.is_gpu and self._supports(lambda g: g.top_k(g.input(F32, columns, 2), count))

    def _supports(self, operation: Callable[[Graph], Tensor]) -> bool:
        g = Graph(8)
        try:
            return bool(c()["backend_dev_supports_op"](self._device, operation(g)))
        finally:
            g.free()

    def runs_alone(self, graph: Graph) -> bool:
        if not self.is_gpu:
            return True
        lacking = [node for node in graph.nodes() if not c()["backend_dev_supports_op"](self._device, node)]
        for name in {c()["op_desc"](node).decode() for node in lacking} - self.left_to_cpu:
            log.warning("%s cannot do %s for this model, so the CPU does it, which is slower", self.description, name)
            self.left_to_cpu.add(name)
        return not lacking

    def new_scheduler(self, capacity: int) -> int:
        backends = list(dict.fromkeys([self.backend, self._cpu_backend]))
        array = (c_void_p * len(backends))(*backends)
        return int(c()["backend_sched_new"](array, None, len(backends), 2 * capacity, False, False))

    def attention_bytes(self, graph: Graph) -> list[int]:
        """What each attention node needs. Some back ends add working space that grows with the mask."""
        return [c()["backend_buft_get_alloc_size"](self.buffer_type, node) for node in graph.attentions]

    def note_resizing(self, graph: Graph) -> None:
        """After its inputs have changed in length.

        CUDA replays a graph unchecked while its id stays the same, and only a scheduler gives out ids. So one is shown
        the graph, without the nodes, which it would reorder under the memory that they already have.
        """
        graph.follow_inputs()
        scheduler = c()["backend_sched_new"]((c_void_p * 1)(self._cpu_backend), None, 1, 1, False, False)
        with graph.emptied():
            c()["backend_sched_split_graph"](scheduler, graph.pointer)
        c()["backend_sched_free"](scheduler)

    def share_with_cpu(self, graph: Graph) -> None:
        """In place of Scratch.place. The graph gets memory of its own, on both."""
        graph.scheduler = self.new_scheduler(graph.capacity)
        if not c()["backend_sched_alloc_graph"](graph.scheduler, graph.pointer):
            raise EngineError(NO_ROOM)

    def compute(self, graph: Graph, alone: bool, pause: Pause | None = None) -> None:
        """`pause` is called at each of the graph's pauses. Other graphs may run on the device meanwhile."""
        threads, run = self._threads.count(alone), c()["backend_graph_compute"]
        self._use_threads(threads)
        if graph.scheduler:
            self._compute_shared(graph, pause)
        elif not pause:
            self._check(run(self.backend, graph.pointer))
        else:
            for stretch, tensor in zip_longest(graph.stretches(), graph.pauses):
                self._check(run(self.backend, stretch))
                if tensor:
                    pause(tensor)
                    self._use_threads(threads)

    def _use_threads(self, count: int) -> None:
        if count != self._threads_in_use:
            self._set_threads(self._cpu_backend, count)
            self._threads_in_use = count

    def _compute_shared(self, graph: Graph, pause: Pause | None) -> None:
        """The scheduler cuts a graph by itself, and calls back. It cannot be stopped, so an error has to wait."""
        pauses, errors = set(graph.pauses), list[Exception]()

        def watch(tensor: Tensor, asking: bool, _: object) -> bool:
            if pause and not (asking or errors):
                try:
                    pause(tensor)
                except Exception as error:
                    errors.append(error)
            return tensor in pauses

        watcher = WATCHER(watch) if pauses else WATCHER()
        c()["backend_sched_set_eval_callback"](graph.scheduler, watcher, None)
        self._check(c()["backend_sched_graph_compute"](graph.scheduler, graph.pointer))
        if errors:
            raise errors[0]

    def _check(self, status: int) -> None:
        if status:
            raise EngineError(f"ggml failed to run a step on {self.description} (status {status})")


def _extension(device: int, name: bytes) -> int:
    return c()["backend_reg_get_proc_address"](c()["backend_dev_backend_reg"](device), name) or 0


def _repacking(cpu: int) -> BufferType | None:
    if address := _extension(cpu, b"ggml_backend_dev_get_extra_bufts"):
        extras, index = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(cpu), 0
        while extras and extras[index]:
            if c()["backend_buft_name"](extras[index]) == b"CPU_REPACK":
                return BufferType(extras[index])
            index += 1
    return None
