"""The device that a worker computes on, and the CPU behind it for what that device cannot do."""

import ctypes
import logging
from collections.abc import Callable
from ctypes import c_int, c_size_t, c_void_p
from functools import cached_property, partial

from shardwright.api.capacity import SPAN_CELLS
from shardwright.model.storage import F16, F32, I32
from shardwright_worker.ggml.backends import gpus, pci_address, shares_host_memory, why_no_gpu
from shardwright_worker.ggml.graph import AttentionShape, Graph, PauseCallback
from shardwright_worker.ggml.kernels import load_kernels
from shardwright_worker.ggml.library import CPU, WATCHER, BufferType, EngineError, Tensor, api
from shardwright_worker.ggml.tensors import TensorShape
from shardwright_worker.ggml.threads import Threads

log = logging.getLogger(__name__)
OUT_OF_MEMORY = "the device is out of memory for a step; raise spec.placement.headroomPercent"


class Device:
    """A ggml device. It is the first GPU if one is wanted and this build of ggml finds one; otherwise the CPU."""

    def __init__(self, want_gpu: bool, threads: Threads) -> None:
        start = api()["backend_dev_init"]
        cpu = api()["backend_dev_by_type"](CPU)
        gpu = next(iter(gpus()), None) if want_gpu else None
        self._device = gpu or cpu
        self._cpu_backend = start(cpu, None) if cpu else None
        self.backend = start(gpu, None) if gpu else self._cpu_backend
        if not (self.backend and self._cpu_backend):
            raise EngineError("ggml finds no device that it can start; install Shardwright again on this machine")
        self.is_gpu = bool(gpu)
        self.pci_address = pci_address(gpu) if gpu else None
        self.shares_host_memory = shares_host_memory(gpu) if gpu else False
        self._backend_name: bytes = api()["backend_reg_name"](api()["backend_dev_backend_reg"](self._device))
        self.why_no_gpu = why_no_gpu() if want_gpu and not gpu else None
        if self.why_no_gpu:
            log.warning("no GPU, so this worker computes on the CPU: %s", self.why_no_gpu)
        description = api()["backend_dev_description"](self._device).decode().strip()
        self.description: str = description if gpu else f"CPU ({description})"
        # Vulkan's attention skips the cells that a mask hides, but for the kernels that it has for Intel's Xe.
        self.has_sparse_attention = self._backend_name == b"Vulkan" and "Intel" not in description
        self.skips_masked_tiles = self.has_sparse_attention or self._backend_name == b"MTL"
        self.has_conversion_buffer = self._backend_name == b"Vulkan"  # see kv_cache/conversion.py
        self.buffer_type = BufferType(api()["backend_dev_buffer_type"](self._device))
        self.cpu_buffer_type = BufferType(api()["backend_dev_buffer_type"](cpu))
        self.host_buffer_type = BufferType(api()["backend_dev_host_buffer_type"](self._device) or self.cpu_buffer_type)
        # For experts in host RAM. CUDA copies from pinned memory much faster, and ggml takes plain memory for a tensor
        # that it cannot pin. Vulkan's pinned memory comes from a limited heap, which its driver needs for itself.
        self.expert_buffer_type = self.host_buffer_type if self._backend_name == b"CUDA" else self.cpu_buffer_type
        self.repack_buffer_type = None if gpu else _repack_buffer_type(cpu)
        self.kernels = None if gpu else load_kernels()
        self.left_to_cpu: set[str] = set()  # the operations that it was found to lack
        self._threads = threads
        self._threads_in_use = 0
        self._set_threads = ctypes.CFUNCTYPE(None, c_void_p, c_int)(_extension(cpu, b"ggml_backend_set_n_threads"))

    @property
    def threads(self) -> int:
        return self._threads.count(alone=True)

    @cached_property
    def cpu(self) -> "Device":
        """The CPU beside a GPU, as a device of its own."""
        return Device(False, self._threads)

    def share_of_threads(self, alone: bool) -> float:
        """Return what part of the threads of a step that runs alone this step gets."""
        return self._threads.count(alone) / self.threads

    def memory(self) -> tuple[int, int]:
        """Return the bytes that are free now, and that it has in all."""
        free, total = c_size_t(), c_size_t()
        api()["backend_dev_memory"](self._device, ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def new_graph(self, capacity: int) -> Graph:
        # Vulkan would add up in F16, which loses digits and overflows. Asked the same, CUDA copies F16 weights to F32.
        graph = Graph(
            capacity, accumulates_in_f32=self._backend_name == b"Vulkan", fuses_glu=self._backend_name == b"CUDA"
        )
        graph.has_hc_comb = self.has_hc_comb
        return graph

    @cached_property
    def has_hc_comb(self) -> bool:
        """Whether it has the kernel for hyper-connections' Sinkhorn iteration. Vulkan's needs subgroups of 16."""
        return self._supports(lambda graph: graph.dsv4_hc_comb((x := graph.input(F32, 24)), x, x, 1, 1))

    def can_mul_mat(self, matrix: Tensor, shape: TensorShape) -> bool:
        columns, _, experts = shape

        def product(graph: Graph) -> Tensor:
            if experts == 1:
                return graph.mul_mat(matrix, graph.input(F32, columns, 8))
            return graph.mul_mat_id(matrix, graph.input(F32, columns, 1, 8), graph.input(I32, 1, 8))

        return self._supports(product)

    def has_paged_attention(self, shape: AttentionShape) -> bool:
        """Metal accepts lists of cells too, but copies each list's keys and values: gigabytes at a long context."""

        def attention(graph: Graph, tokens: int) -> Tensor:
            queries = graph.input(F32, shape.head_dim, tokens, shape.heads, 2)
            keys = graph.input(shape.cache_type, shape.head_dim, 1024, shape.kv_heads)
            values = graph.input(shape.cache_type, shape.value_dim, 1024, shape.kv_heads)
            mask = graph.input(F16, SPAN_CELLS, tokens, 1, 2)
            cells = graph.input(I32, SPAN_CELLS, 2)
            sinks = graph.input(F32, shape.heads) if shape.sinks else None
            return graph.flash_attn_ext_rows(queries, keys, values, mask, cells, shape.scale, sinks)

        if self._backend_name not in (b"CPU", b"CUDA"):
            return False
        return all(self._supports(partial(attention, tokens=tokens)) for tokens in (1, 64))

    def has_top_k(self, columns: int, count: int) -> bool:
        """On a CPU, numpy is faster at it than ggml."""
        return self.is_gpu and self._supports(lambda graph: graph.top_k(graph.input(F32, columns, 2), count))

    def _supports(self, operation: Callable[[Graph], Tensor]) -> bool:
        graph = Graph(8)
        try:
            return bool(api()["backend_dev_supports_op"](self._device, operation(graph)))
        finally:
            graph.free()

    def supports_all(self, graph: Graph) -> bool:
        """Return whether it has every operation of a graph, and warn once of each that it lacks."""
        if not self.is_gpu:
            return True
        lacking = [node for node in graph.nodes() if not api()["backend_dev_supports_op"](self._device, node)]
        for name in {api()["op_desc"](node).decode() for node in lacking} - self.left_to_cpu:
            log.warning("%s cannot do %s for this model, so the CPU does it, which is slower", self.description, name)
            self.left_to_cpu.add(name)
        return not lacking

    def new_scheduler(self, capacity: int) -> int:
        backends = list(dict.fromkeys([self.backend, self._cpu_backend]))
        array = (c_void_p * len(backends))(*backends)
        return int(api()["backend_sched_new"](array, None, len(backends), 2 * capacity, False, False))

    def attention_bytes(self, graph: Graph) -> list[int]:
        """Return each attention node's memory. Some back ends add working space that grows with the mask."""
        return [api()["backend_buft_get_alloc_size"](self.buffer_type, node) for node in graph.attentions]

    def resize(self, graph: Graph) -> None:
        """Adapt a graph to inputs that have changed in length.

        CUDA replays a graph unchecked while its id stays the same, and only a scheduler gives out ids. So one is shown
        the graph, without the nodes, which it would reorder under the memory that they already have.
        """
        graph.follow_inputs()
        scheduler = api()["backend_sched_new"]((c_void_p * 1)(self._cpu_backend), None, 1, 1, False, False)
        with graph.emptied():
            api()["backend_sched_split_graph"](scheduler, graph.pointer)
        api()["backend_sched_free"](scheduler)

    def share_with_cpu(self, graph: Graph) -> None:
        """Give a graph memory of its own on both the device and the CPU, in place of Scratch.place."""
        graph.scheduler = self.new_scheduler(graph.capacity)
        if not api()["backend_sched_alloc_graph"](graph.scheduler, graph.pointer):
            raise EngineError(OUT_OF_MEMORY)

    def compute(self, graph: Graph, alone: bool, pause: PauseCallback | None = None) -> None:
        """Run a graph, with `pause` for the pauses that have no callback. In those, other graphs may run."""
        callbacks = {tensor: callback for tensor, own in graph.pauses.items() if (callback := own or pause)}
        threads = self._threads.count(alone)
        run = api()["backend_graph_compute"]
        self._use_threads(threads)
        if graph.scheduler:
            self._compute_shared(graph, callbacks)
        elif not callbacks:
            self._check(run(self.backend, graph.pointer))
        else:
            for segment, tensor in graph.segments():
                self._check(run(self.backend, segment.pointer))
                if tensor in callbacks:
                    callbacks[tensor](tensor)
                    self._use_threads(threads)

    def _use_threads(self, count: int) -> None:
        if count != self._threads_in_use:
            self._set_threads(self._cpu_backend, count)
            self._threads_in_use = count

    def _compute_shared(self, graph: Graph, callbacks: dict[Tensor, PauseCallback]) -> None:
        """The scheduler cuts a graph by itself, and calls back. It cannot be stopped, so an error has to wait."""
        errors = list[Exception]()

        def watch(tensor: Tensor, asking: bool, _: object) -> bool:
            if tensor in callbacks and not (asking or errors):
                try:
                    callbacks[tensor](tensor)
                except Exception as error:
                    errors.append(error)
            return tensor in callbacks

        watcher = WATCHER(watch) if callbacks else WATCHER()
        api()["backend_sched_set_eval_callback"](graph.scheduler, watcher, None)
        self._check(api()["backend_sched_graph_compute"](graph.scheduler, graph.pointer))
        if errors:
            raise errors[0]

    def _check(self, status: int) -> None:
        if status:
            raise EngineError(f"ggml failed to run a step on {self.description} (status {status})")


def _extension(device: int, name: bytes) -> int:
    return api()["backend_reg_get_proc_address"](api()["backend_dev_backend_reg"](device), name) or 0


def _repack_buffer_type(cpu: int) -> BufferType | None:
    if address := _extension(cpu, b"ggml_backend_dev_get_extra_bufts"):
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(cpu)
        index = 0
        while extras and extras[index]:
            if api()["backend_buft_name"](extras[index]) == b"CPU_REPACK":
                return BufferType(extras[index])
            index += 1
    return None
