"""Graphs are kept for the shapes that have run, because building one takes longer than a small step."""

import operator
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from shardwright_worker import ggml

Outputs = dict[str, ggml.Tensor]
Build = Callable[[ggml.Graph, ggml.InputTensors], Outputs]
GraphKey = tuple[Hashable, ...]  # what kind of graph it is, and then its shape


@dataclass
class CachedGraph:
    graph: ggml.Graph
    tensors: ggml.InputTensors
    shapes: ggml.InputShapes
    inputs: ggml.InputArrays
    input_bytes: int
    outputs: Outputs
    attention_bytes: list[int]  # that it was placed with


class GraphCache:
    def __init__(self, device: ggml.Device, capacity: int, input_bytes: int, pauses: bool, kept: int) -> None:
        """`capacity` counts the tensors of the largest graph."""
        self._device, self._capacity, self._most_kept = device, capacity, kept
        self._kept: dict[GraphKey, CachedGraph] = {}  # the least recently used first
        self.inputs = ggml.InputBuffer(device, input_bytes)
        self._scratch = ggml.Scratch(device) if pauses else ggml.OptimizingScratch(device, capacity)
        self._scratch_size = 0
        self.built = 0

    @property
    def size(self) -> int:
        """On the device."""
        return self._scratch_size + self.inputs.size

    def get(self, key: GraphKey, shapes: ggml.InputShapes, build: Build) -> CachedGraph:
        """A graph that is kept serves for inputs of any length."""
        program = self._kept.pop(key, None)
        if program and program.shapes != shapes and not self._resize(program, shapes):
            program.graph.free()
            program = None
        self._kept[key] = program = program or self._new(key, shapes, build)
        return program

    def free(self) -> None:
        self._forget(list(self._kept))
        self._scratch.free()
        self.inputs.free()

    def _resize(self, program: CachedGraph, shapes: ggml.InputShapes) -> bool:
        """Returns whether the graph is still sound."""
        if program.graph.scheduler:  # its copies between devices have the old lengths
            return False
        program.shapes, program.input_bytes = shapes, self.inputs.needed(shapes)
        program.inputs = self.inputs.place(program.tensors, shapes)
        self._device.note_resizing(program.graph)
        return all(map(operator.le, self._device.attention_bytes(program.graph), program.attention_bytes))

    def _new(self, key: GraphKey, shapes: ggml.InputShapes, build: Build) -> CachedGraph:
        self.built += 1
        graph = self._device.new_graph(self._capacity)
        try:
            tensors = {name: graph.input(kind, *shape) for name, (kind, shape) in shapes.items()}
            inputs = self.inputs.place(tensors, shapes)
            outputs = build(graph, tensors)
            if self._device.runs_alone(graph):
                self._scratch.place(graph)
                if self._scratch.size != self._scratch_size:
                    self._scratch_size = self._scratch.size
                    self._forget(list(self._kept))
            else:
                # It has memory of its own, so only one such is kept of each kind.
                self._forget([old for old, kept in self._kept.items() if kept.graph.scheduler and old[0] == key[0]])
                self._device.share_with_cpu(graph)
        except ggml.EngineError:
            graph.free()
            self._forget(list(self._kept))
            raise
        self._forget(list(self._kept)[: 1 - self._most_kept])
        return CachedGraph(
            graph, tensors, shapes, inputs, self.inputs.needed(shapes), outputs, self._device.attention_bytes(graph)
        )

    def _forget(self, keys: list[GraphKey]) -> None:
        for key in keys:
            self._kept.pop(key).graph.free()
