"""Our own operations for x86-64 processors, from worker/kernels. ggml runs them as part of a graph."""

import ctypes
import functools
import os
from contextlib import suppress
from ctypes import c_float, c_int32, c_void_p
from pathlib import Path

from shardwright.model.storage import F32, Q8_0, TensorType
from shardwright_worker.ggml.graph import AttentionShape, Graph
from shardwright_worker.ggml.library import CPU, BufferType, EngineError, Tensor, api
from shardwright_worker.ggml.tensors import Storage, TensorShape
from shardwright_worker.ggml.tiles import Tiles

_AVX2 = {"avx2", "fma", "f16c"}
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512_vnni"}
_NEEDED_CPU_FLAGS = {"avx512": _AVX512, "avx2": _AVX2}  # for each library, the fastest first
# Up to so many tokens, threads share each KV head's context. The partial results then take no more memory than the
# queries of the smallest prefill step.
_FEW_TOKENS = 16


class _AttentionSettings(ctypes.Structure):
    """The struct Settings of attention.cpp."""

    _fields_ = (
        ("heads", c_int32),
        ("kv_heads", c_int32),
        ("head_dim", c_int32),
        ("window", c_int32),
        ("window_cells", c_int32),
        ("scale", c_float),
        ("is_int8", c_int32),
        ("latent_dim", c_int32),
    )


class Kernels:
    """The library of our CPU kernels: paged attention, and matrix products for several tokens at once."""

    def __init__(self, instruction_set: str) -> None:
        self.instruction_set = instruction_set
        self._library = ctypes.CDLL(str(_library_path(instruction_set)))
        data_of = self._library["data_of"]
        data_of.argtypes = [c_void_p]
        data_of.restype = c_void_p
        cpu_buffer_type = BufferType(api()["backend_dev_buffer_type"](api()["backend_dev_by_type"](CPU)))
        sample = Storage(cpu_buffer_type, (F32, (1, 1, 1)))
        layouts_agree = data_of(sample.tensors[0]) == api()["get_data"](sample.tensors[0])
        sample.free()
        if not layouts_agree:
            raise EngineError("this ggml is another version than the kernels are for; set SHARDWRIGHT_KERNELS=off")
        # Heads must fill whole vectors. Those of 40, 72 or 120 values fill only AVX2's.
        self._attention_libraries = [self._library]
        if instruction_set == "avx512" and "avx2" in instruction_sets():
            self._attention_libraries.append(ctypes.CDLL(str(_library_path("avx2"))))

    def tile(self, matrix: Tensor, kind: TensorType, shape: TensorShape) -> Tiles:
        return Tiles(self._library, matrix, kind, shape)

    def can_attend(self, shape: AttentionShape) -> bool:
        return any(_fills_vectors(shape, library) for library in self._attention_libraries)

    def write_kv_cache(self, graph: Graph, shape: AttentionShape, window_cells: int | None, *inputs: Tensor) -> None:
        """The inputs are the step's page table, its keys and its values or its latents, and then their caches."""
        library, settings = self._attention_library(shape), _settings(shape, window_cells)
        graph.build_forward_expand(graph.custom(library["write_kv_cache"], settings, (1, 1, 1), *inputs))

    def attend(
        self, graph: Graph, shape: AttentionShape, window_cells: int | None, tokens: int, *inputs: Tensor
    ) -> Tensor:
        """The inputs are the step's page table, its queries, the caches of keys and of values, and any sinks."""
        library, settings = self._attention_library(shape), _settings(shape, window_cells)
        result_shape = shape.value_dim, shape.heads, tokens
        if tokens > _FEW_TOKENS:
            return graph.custom(library["attend"], settings, result_shape, *inputs)
        table, queries, keys, values, *sinks = inputs
        partials_shape = library["partials_size"](ctypes.byref(settings)), shape.heads, tokens
        partials = graph.custom(library["attend_partitions"], settings, partials_shape, table, queries, keys, values)
        return graph.custom(library["merge_partitions"], settings, result_shape, table, partials, *sinks)

    def _attention_library(self, shape: AttentionShape) -> ctypes.CDLL:
        return next(library for library in self._attention_libraries if _fills_vectors(shape, library))


def _fills_vectors(shape: AttentionShape, library: ctypes.CDLL) -> bool:
    lanes: int = library["attention_lanes"]()
    return shape.head_dim % lanes == shape.value_dim % lanes == 0


@functools.cache  # which also keeps it alive for the graphs that point to it
def _settings(shape: AttentionShape, window_cells: int | None) -> _AttentionSettings:
    is_int8 = shape.cache_type == Q8_0
    sizes = shape.heads, shape.kv_heads, shape.head_dim, shape.window or 0, window_cells or 0
    return _AttentionSettings(*sizes, shape.scale, is_int8, shape.latent_dim)


def _library_path(instruction_set: str) -> Path:
    return Path(__file__).with_name(f"kernels-{instruction_set}.so")


def instruction_sets() -> list[str]:
    """Return those that the kernels are compiled for and this processor has, the fastest first."""
    flags = set[str]()
    with suppress(OSError), open("/proc/cpuinfo") as lines:
        flags = set(next((line for line in lines if line.startswith("flags")), "").split())
    return [name for name, needed in _NEEDED_CPU_FLAGS.items() if flags >= needed and _library_path(name).is_file()]


def load_kernels() -> Kernels | None:
    """Return the fastest of our libraries that this processor can run and SHARDWRIGHT_KERNELS allows."""
    setting = os.environ.get("SHARDWRIGHT_KERNELS") or "on"
    if setting not in ("on", "off", "avx2"):
        raise EngineError(f"SHARDWRIGHT_KERNELS is {setting!r}; set it to on, off or avx2")
    allowed = [name for name in instruction_sets() if setting in ("on", name)]
    return Kernels(allowed[0]) if allowed else None
