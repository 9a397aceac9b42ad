"""Caching graphs for the shapes that have run, because building one takes longer than a small step."""

import operator
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from shardwright_worker import ggml

GraphOutputs = dict[str, ggml.Tensor]
BuildGraph = Callable[[ggml.Graph, ggml.InputTensors], GraphOutputs]
GraphKey = tuple[Hashable, ...]  # what kind of graph it is, and then its shape
# A new graph exists before any is evicted, and ggml's allocator and scheduler keep tables for each of its tensors.
_BUILDING_GRAPHS = 3


@dataclass
class CachedGraph:
    """A graph that has its memory, with the arrays that feed it and the tensors that it leaves."""

    graph: ggml.Graph
    tensors: ggml.InputTensors
    shapes: ggml.InputShapes
    inputs: ggml.InputArrays
    input_bytes: int
    outputs: GraphOutputs
    attention_bytes: list[int]  # that it was placed with


class GraphCache:
    """The graphs that ran most recently, and the buffers that they share."""

    def __init__(
        self,
        device: ggml.Device,
        capacity: int,
        input_bytes: int,
        pauses: bool,
        kept: int,
        max_host_bytes: int | None = None,
    ) -> None:
        """`capacity` counts the tensors of the largest graph. Fewer than `kept` stay if they outgrow their host RAM."""
        self._device = device
        self._capacity = capacity
        self._max_kept = kept
        self._max_host_bytes = max_host_bytes
        self._largest_host_bytes = 0  # of any graph so far
        self._kept: dict[GraphKey, CachedGraph] = {}  # the least recently used first
        self.inputs = ggml.InputBuffer(device, input_bytes)
        self._scratch = ggml.Scratch(device) if pauses else ggml.OptimizingScratch(device, capacity)
        self._scratch_size = 0
        self.built = 0
        self.build_seconds = 0.0  # so far

    @property
    def size(self) -> int:
        """The bytes that it takes on the device."""
        return self._scratch_size + self.inputs.size

    @property
    def host_bytes(self) -> int:
        """The host RAM that its graphs take, with what building another takes beside them."""
        kept = sum(cached.graph.host_bytes for cached in self._kept.values())
        return kept + _BUILDING_GRAPHS * self._largest_host_bytes

    def get(self, key: GraphKey, shapes: ggml.InputShapes, build: BuildGraph) -> CachedGraph:
        """Return the graph for this key, building it if need be. A cached one serves for inputs of any length."""
        cached = self._kept.pop(key, None)
        if cached and cached.shapes != shapes and not self._resize(cached, shapes):
            cached.graph.free()
            cached = None
        if cached is None:
            began = time.monotonic()
            cached = self._new(key, shapes, build)
            self.build_seconds += time.monotonic() - began
        self._kept[key] = cached
        return cached

    def free(self) -> None:
        self._evict(list(self._kept))
        self._scratch.free()
        self.inputs.free()

    def _resize(self, cached: CachedGraph, shapes: ggml.InputShapes) -> bool:
        """Give a graph inputs of other lengths, and return whether it can still run."""
        if cached.graph.scheduler:  # its copies between devices have the old lengths
            return False
        cached.shapes = shapes
        cached.input_bytes = self.inputs.needed(shapes)
        cached.inputs = self.inputs.place(cached.tensors, shapes)
        self._device.resize(cached.graph)
        return all(map(operator.le, self._device.attention_bytes(cached.graph), cached.attention_bytes))

    def _new(self, key: GraphKey, shapes: ggml.InputShapes, build: BuildGraph) -> CachedGraph:
        self.built += 1
        graph = self._device.new_graph(self._capacity)
        try:
            tensors = {name: graph.input(kind, *shape) for name, (kind, shape) in shapes.items()}
            inputs = self.inputs.place(tensors, shapes)
            outputs = build(graph, tensors)
            if self._device.supports_all(graph):
                with graph.at_longest():
                    self._scratch.place(graph)
                if self._scratch.size != self._scratch_size:
                    self._scratch_size = self._scratch.size
                    self._evict(list(self._kept))
            else:
                # It has memory of its own, so only one such is kept of each kind.
                self._evict([old for old, kept in self._kept.items() if kept.graph.scheduler and old[0] == key[0]])
                self._device.share_with_cpu(graph)
            graph.follow_inputs()
        except ggml.EngineError:
            graph.free()
            self._evict(list(self._kept))
            raise
        self._evict(list(self._kept)[: 1 - self._max_kept])
        self._make_room_for(graph)
        with graph.at_longest():
            attention_bytes = self._device.attention_bytes(graph)
        return CachedGraph(graph, tensors, shapes, inputs, self.inputs.needed(shapes), outputs, attention_bytes)

    def _make_room_for(self, graph: ggml.Graph) -> None:
        self._largest_host_bytes = max(self._largest_host_bytes, graph.host_bytes)
        while self._max_host_bytes and self._kept and self.host_bytes + graph.host_bytes > self._max_host_bytes:
            self._evict([next(iter(self._kept))])

    def _evict(self, keys: list[GraphKey]) -> None:
        for key in keys:
            self._kept.pop(key).graph.free()
