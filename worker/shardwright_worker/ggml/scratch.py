"""The memory that graphs compute in. They share it, so one runs at a time."""

from shardwright_worker.ggml.device import NO_ROOM, Device
from shardwright_worker.ggml.graph import Graph
from shardwright_worker.ggml.library import EngineError, c


class Scratch:
    """Its graphs keep the order of their nodes, as they must if they pause."""

    def __init__(self, device: Device) -> None:
        self._allocator = c()["gallocr_new"](device.buffer_type)

    @property
    def size(self) -> int:
        """When it grows, graphs that were placed earlier are invalid."""
        return int(c()["gallocr_get_buffer_size"](self._allocator, 0))

    def place(self, graph: Graph) -> None:
        if not c()["gallocr_alloc_graph"](self._allocator, graph.pointer):
            raise EngineError(NO_ROOM)

    def free(self) -> None:
        c()["gallocr_free"](self._allocator)


class OptimizingScratch:
    """Placing a graph through ggml's scheduler lets the back end reorder it, and keep apart what its fusions need."""

    def __init__(self, device: Device, capacity: int) -> None:
        """`capacity` is that of its largest graph."""
        self._device, self._scheduler = device, device.new_scheduler(capacity)

    @property
    def size(self) -> int:
        return int(c()["backend_sched_get_buffer_size"](self._scheduler, self._device.backend))

    def place(self, graph: Graph) -> None:
        # Left alone, ggml lays a graph out like the last one if it has as many nodes, whatever their order.
        empty = Graph(1)
        c()["backend_sched_reserve"](self._scheduler, empty.pointer)
        empty.free()
        c()["backend_sched_reset"](self._scheduler)
        if not c()["backend_sched_alloc_graph"](self._scheduler, graph.pointer):
            raise EngineError(NO_ROOM)

    def free(self) -> None:
        c()["backend_sched_free"](self._scheduler)
