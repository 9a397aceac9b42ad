"""Our own operations for x86-64 processors, from worker/kernels. ggml runs them as part of a graph."""

import ctypes
import functools
import os
from contextlib import suppress
from ctypes import c_float, c_int32, c_void_p
from pathlib import Path

from shardwright.model.blueprint import Attention
from shardwright.model.storage import F32, TensorType
from shardwright_worker.ggml.graph import Graph
from shardwright_worker.ggml.library import CPU, BufferType, EngineError, Tensor, c
from shardwright_worker.ggml.tensors import Shape, Storage
from shardwright_worker.ggml.tiles import Tiles

_NEEDS = {"avx2", "fma", "f16c"}
_LANES = 8


class _Attending(ctypes.Structure):
    _fields_ = (*((name, c_int32) for name in ("heads", "key_heads", "dim", "window", "ring")), ("scale", c_float))


class Kernels:
    def __init__(self, path: Path) -> None:
        self._library = ctypes.CDLL(str(path))
        data_of = self._library["data_of"]
        data_of.argtypes, data_of.restype = [c_void_p], c_void_p
        sample = Storage(BufferType(c()["backend_dev_buffer_type"](c()["backend_dev_by_type"](CPU))), (F32, (1, 1, 1)))
        agree = data_of(sample.tensors[0]) == c()["get_data"](sample.tensors[0])
        sample.free()
        if not agree:
            raise EngineError("this ggml is another version than the kernels are for; set SHARDWRIGHT_KERNELS=off")
        self._remember, self._attend = self._library["remember"], self._library["attend"]

    def tile(self, matrix: Tensor, kind: TensorType, shape: Shape) -> Tiles:
        return Tiles(self._library, matrix, kind, shape)

    def can_attend(self, a: Attention) -> bool:
        return a.head_dim % _LANES == 0

    def remember(self, g: Graph, a: Attention, ring: int | None, table: Tensor, *new_and_cached: Tensor) -> None:
        """Takes the step's keys and values, and then the caches of both."""
        g.run_now(g.custom(self._remember, _attending(a, ring), (1, 1, 1), table, *new_and_cached))

    def attend(self, g: Graph, a: Attention, ring: int | None, tokens: int, table: Tensor, *inputs: Tensor) -> Tensor:
        """Takes the queries, the two caches, and any sinks."""
        return g.custom(self._attend, _attending(a, ring), (a.head_dim, a.heads, tokens), table, *inputs)


@functools.cache  # which also keeps it alive for the graphs that point to it
def _attending(a: Attention, ring: int | None) -> _Attending:
    return _Attending(a.heads, a.key_heads, a.head_dim, a.window or 0, ring or 0, a.scale)


def load_kernels() -> Kernels | None:
    flags, path = set[str](), Path(__file__).with_name("kernels-avx2.so")
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    usable = flags >= _NEEDS and path.is_file() and os.environ.get("SHARDWRIGHT_KERNELS") != "off"
    return Kernels(path) if usable else None
