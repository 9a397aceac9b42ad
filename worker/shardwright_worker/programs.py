"""Graphs are kept for the shapes that have run, because building one takes longer than a small step."""

from collections.abc import Callable
from dataclasses import dataclass

from shardwright_worker import ggml

_KEPT = 16
Shape = tuple[int, ...]  # tokens, and then the layout of its state


@dataclass(frozen=True)
class Program:
    graph: ggml.Graph
    inputs: list[ggml.Tensor]
    output: ggml.Tensor
    is_head: bool = False


class Programs:
    def __init__(self, device: ggml.Device, build: Callable[[Shape], Program]) -> None:
        self._device, self._build = device, build
        self._kept: dict[Shape, Program] = {}
        self.scratch = ggml.Scratch(device)

    def get(self, shape: Shape) -> Program:
        program = self._kept.pop(shape, None) or self._new(shape)
        self._kept[shape] = program
        return program

    def free(self) -> None:
        self._forget(list(self._kept))
        self.scratch.free()

    def _new(self, shape: Shape) -> Program:
        program = self._build(shape)
        try:
            if not self._device.runs_alone(program.graph):
                # It has memory of its own, so only one such is kept for the layers, and one for the head.
                alike = {old: kept for old, kept in self._kept.items() if kept.is_head == program.is_head}
                self._forget([old for old, kept in alike.items() if kept.graph.scheduler])
                self._device.share_with_cpu(program.graph)
            elif self.scratch.place(program.graph):
                self._forget(list(self._kept))
        except ggml.EngineError:
            program.graph.free()
            self._forget(list(self._kept))
            raise
        self._forget(list(self._kept)[: 1 - _KEPT])
        return program

    def _forget(self, shapes: list[Shape]) -> None:
        for shape in shapes:
            self._kept.pop(shape).graph.free()
