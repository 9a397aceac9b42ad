"""The memory that graphs compute in. They share it, so one runs at a time."""

from shardwright_worker.ggml.device import OUT_OF_MEMORY, Device
from shardwright_worker.ggml.graph import Graph
from shardwright_worker.ggml.library import EngineError, api


class Scratch:
    """A buffer for intermediate results whose graphs keep the order of their nodes, as they must if they pause."""

    def __init__(self, device: Device) -> None:
        self._allocator = api()["gallocr_new"](device.buffer_type)

    @property
    def size(self) -> int:
        """When it grows, graphs that were placed earlier are invalid."""
        return int(api()["gallocr_get_buffer_size"](self._allocator, 0))

    def place(self, graph: Graph) -> None:
        if not api()["gallocr_alloc_graph"](self._allocator, graph.pointer):
            raise EngineError(OUT_OF_MEMORY)

    def free(self) -> None:
        api()["gallocr_free"](self._allocator)


class OptimizingScratch:
    """A buffer for intermediate results that places graphs through ggml's scheduler.

    That lets the back end reorder their nodes, and keep apart what its fusions need.
    """

    def __init__(self, device: Device, capacity: int) -> None:
        """`capacity` is that of its largest graph."""
        self._device = device
        self._scheduler = device.new_scheduler(capacity)

    @property
    def size(self) -> int:
        return int(api()["backend_sched_get_buffer_size"](self._scheduler, self._device.backend))

    def place(self, graph: Graph) -> None:
        # Left alone, ggml lays a graph out like the last one if it has as many nodes, whatever their order.
        empty = Graph(1)
        api()["backend_sched_reserve"](self._scheduler, empty.pointer)
        empty.free()
        api()["backend_sched_reset"](self._scheduler)
        if not api()["backend_sched_alloc_graph"](self._scheduler, graph.pointer):
            raise EngineError(OUT_OF_MEMORY)

    def free(self) -> None:
        api()["backend_sched_free"](self._scheduler)
