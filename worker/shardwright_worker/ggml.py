"""The part of ggml's C interface that we use. The ggml-python package only supplies the libraries.

A failed assertion in ggml aborts the process, so callers check shapes and indices first.
"""

import ctypes
import functools
import logging
import os
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p
from importlib import metadata
from pathlib import Path
from typing import Any, NewType

import numpy as np
from numpy.typing import NDArray

from shardwright.errors import ShardwrightError
from shardwright.model.storage import F32, TensorType
from shardwright_worker.threads import Threads

log = logging.getLogger(__name__)
Tensor = NewType("Tensor", int)
BufferType = NewType("BufferType", int)

_CPU, _GPU, _INTEGRATED_GPU = 0, 1, 2
_ROPE_NEOX = 2
_PRECISION_F32 = 10
_LOG_WARNING = 3


class EngineError(ShardwrightError):
    reason = "EngineFailed"


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


_LOGGER = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)
_C_TYPES: dict[str, Any] = {"p": c_void_p, "i": c_int, "l": c_int64, "z": c_size_t, "f": c_float, "b": c_bool}
_C_TYPES |= {"s": c_char_p, "I": _InitParams, "L": _LOGGER}
# Arguments and result, in the letters above.
_SIGNATURES = {
    "add": "ppp>p",
    "backend_alloc_ctx_tensors_from_buft": "pp>p",
    "backend_buffer_clear": "pi>",
    "backend_buffer_free": "p>",
    "backend_buft_name": "p>s",
    "backend_dev_backend_reg": "p>p",
    "backend_dev_buffer_type": "p>p",
    "backend_dev_by_type": "i>p",
    "backend_dev_description": "p>s",
    "backend_dev_init": "ps>p",
    "backend_dev_memory": "ppp>",
    "backend_dev_supports_op": "pp>b",
    "backend_graph_compute": "pp>i",
    "backend_load_all_from_path": "s>",
    "backend_reg_get_proc_address": "ps>p",
    "backend_tensor_get": "ppzz>",
    "backend_tensor_set": "ppzz>",
    "build_forward_expand": "pp>",
    "flash_attn_ext": "pppppfff>p",
    "flash_attn_ext_set_prec": "pi>",
    "free": "p>",
    "gallocr_alloc_graph": "pp>b",
    "gallocr_free": "p>",
    "gallocr_get_buffer_size": "pi>z",
    "gallocr_new": "p>p",
    "get_rows": "ppp>p",
    "graph_overhead_custom": "zb>z",
    "init": "I>p",
    "log_set": "Lp>",
    "mul": "ppp>p",
    "mul_mat": "ppp>p",
    "new_graph_custom": "pzb>p",
    "new_tensor_2d": "pill>p",
    "quantize_chunk": "ipplllp>z",
    "reshape_2d": "ppll>p",
    "rms_norm": "ppf>p",
    "rope_ext": "ppppiiiffffff>p",
    "set_input": "p>",
    "set_output": "p>",
    "set_rows": "pppp>p",
    "swiglu": "pp>p",
    "tensor_overhead": ">z",
    "view_3d": "pplllzzz>p",
}


def _log(level: int, text: bytes, _: object) -> None:
    log.log(logging.WARNING if level in (_LOG_WARNING, _LOG_WARNING + 1) else logging.DEBUG, "%s", text.strip())


_LOG_CALLBACK = _LOGGER(_log)


def _folders() -> tuple[Path, Path]:
    """Where libggml is, and where its back ends are."""
    if given := os.environ.get("SHARDWRIGHT_GGML"):
        return Path(given), Path(given)
    root = Path(str(metadata.distribution("ggml-python").locate_file("")))
    return root / "ggml" / "lib", root / "bin"


@functools.cache
def _c() -> dict[str, Callable[..., Any]]:
    # By default idle threads spin for milliseconds, and starve the next worker if it shares their cores.
    os.environ.setdefault("GOMP_SPINCOUNT", "2000")
    libraries, back_ends = _folders()
    try:
        library = ctypes.CDLL(str(next(libraries.glob("libggml.*"))))
    except (OSError, StopIteration) as error:
        raise EngineError(f"ggml's library cannot be loaded ({error}); install ggml-python again") from None
    functions: dict[str, Callable[..., Any]] = {}
    for name, signature in _SIGNATURES.items():
        arguments, result = signature.split(">")
        function = functions[name] = library[f"ggml_{name}"]
        function.argtypes, function.restype = [_C_TYPES[letter] for letter in arguments], _C_TYPES.get(result)
    functions["log_set"](_LOG_CALLBACK, None)
    if not functions["backend_dev_by_type"](_CPU):  # a portable build keeps its back ends apart
        functions["backend_load_all_from_path"](bytes(back_ends))
    return functions


def return_freed_memory() -> None:
    """Have glibc hand large blocks back at once. Left alone, it keeps ever larger ones, which no plan counts."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mmap_threshold, trim_threshold = -3, -1
        mallopt(mmap_threshold, 1 << 20)
        mallopt(trim_threshold, 4 << 20)


def quantize(rows: NDArray[np.float32], kind: TensorType) -> NDArray[np.uint8]:
    rows = np.ascontiguousarray(rows)
    packed = np.empty(kind.size(rows.size), np.uint8)
    _c()["quantize_chunk"](kind.ggml_id, rows.ctypes.data, packed.ctypes.data, 0, *rows.shape, None)
    return packed


def write(tensor: Tensor, values: NDArray[Any], offset: int = 0) -> None:
    values = np.ascontiguousarray(values)
    _c()["backend_tensor_set"](tensor, values.ctypes.data, offset, values.nbytes)


def read(tensor: Tensor, rows: int, columns: int) -> NDArray[np.float32]:
    values = np.empty((rows, columns), np.float32)
    _c()["backend_tensor_get"](tensor, values.ctypes.data, 0, values.nbytes)
    return values


class Device:
    """The first GPU if one is wanted and this build of ggml finds one; otherwise the CPU."""

    def __init__(self, want_gpu: bool, threads: Threads) -> None:
        c = _c()
        gpu = want_gpu and (c["backend_dev_by_type"](_GPU) or c["backend_dev_by_type"](_INTEGRATED_GPU))
        self._device = gpu or c["backend_dev_by_type"](_CPU)
        self._backend = self._device and c["backend_dev_init"](self._device, None)
        if not self._backend:
            raise EngineError("ggml finds no device that it can start; install ggml-python again on this machine")
        self.is_gpu = bool(gpu)
        description = c["backend_dev_description"](self._device).decode().strip()
        self.description: str = description if gpu else f"CPU ({description})"
        self.buffer_type = BufferType(c["backend_dev_buffer_type"](self._device))
        self.repacking: BufferType | None = None
        registry = c["backend_dev_backend_reg"](self._device)
        address = c["backend_reg_get_proc_address"](registry, b"ggml_backend_set_n_threads")
        self._threads, self._set_threads = threads, address and ctypes.CFUNCTYPE(None, c_void_p, c_int)(address)
        if address := c["backend_reg_get_proc_address"](registry, b"ggml_backend_dev_get_extra_bufts"):
            extras, index = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(self._device), 0
            while extras and extras[index]:
                if c["backend_buft_name"](extras[index]) == b"CPU_REPACK":
                    self.repacking = extras[index]
                index += 1

    def memory(self) -> tuple[int, int]:
        """The bytes that are free now, and that it has in all."""
        free, total = c_size_t(), c_size_t()
        _c()["backend_dev_memory"](self._device, ctypes.byref(free), ctypes.byref(total))
        return free.value, total.value

    def can_multiply(self, matrix: Tensor, columns: int) -> bool:
        graph = Graph(2)
        try:
            product = graph.multiply(matrix, graph.input(F32, columns, 8))
            return bool(_c()["backend_dev_supports_op"](self._device, product))
        finally:
            graph.free()

    def compute(self, graph: "Graph", alone: bool) -> None:
        if self._set_threads:
            self._set_threads(self._backend, self._threads.count(alone))
        if status := _c()["backend_graph_compute"](self._backend, graph.pointer):
            raise EngineError(f"ggml failed to run a step on {self.description} (status {status})")


class Storage:
    """Tensors that last, in one buffer. Each shape is a type, columns and rows."""

    def __init__(self, buffer_type: BufferType, *shapes: tuple[TensorType, int, int]) -> None:
        c = _c()
        self._context = c["init"](_InitParams(c["tensor_overhead"]() * len(shapes), None, True))
        self.tensors = [Tensor(c["new_tensor_2d"](self._context, kind.ggml_id, *size)) for kind, *size in shapes]
        self._buffer = c["backend_alloc_ctx_tensors_from_buft"](self._context, buffer_type)
        if not self._buffer:
            c["free"](self._context)
            raise EngineError("the device is out of memory; raise spec.placement.headroomPercent, or check its label")

    def clear(self) -> None:
        _c()["backend_buffer_clear"](self._buffer, 0)

    def free(self) -> None:
        _c()["backend_buffer_free"](self._buffer)
        _c()["free"](self._context)


class Scratch:
    """The memory that graphs compute in. They share it, so one runs at a time."""

    def __init__(self, device: Device) -> None:
        self._allocator = _c()["gallocr_new"](device.buffer_type)
        self._size = 0

    def place(self, graph: "Graph") -> bool:
        """Returns whether the memory had to grow, which leaves graphs placed earlier invalid."""
        if not _c()["gallocr_alloc_graph"](self._allocator, graph.pointer):
            raise EngineError("the device is out of memory for a step; raise spec.placement.headroomPercent")
        before, self._size = self._size, _c()["gallocr_get_buffer_size"](self._allocator, 0)
        return bool(before != self._size)

    def free(self) -> None:
        _c()["gallocr_free"](self._allocator)


class Graph:
    def __init__(self, tensors: int) -> None:
        c = _c()
        size = c["tensor_overhead"]() * tensors + c["graph_overhead_custom"](tensors, False)
        self._context = c["init"](_InitParams(size, None, True))
        self.pointer: int = c["new_graph_custom"](self._context, tensors, False)

    def _op(self, name: str, *arguments: object) -> Tensor:
        return Tensor(_c()[name](self._context, *arguments))

    def input(self, kind: TensorType, columns: int, rows: int = 1) -> Tensor:
        tensor = self._op("new_tensor_2d", kind.ggml_id, columns, rows)
        _c()["set_input"](tensor)
        return tensor

    def output(self, tensor: Tensor) -> Tensor:
        _c()["set_output"](tensor)
        _c()["build_forward_expand"](self.pointer, tensor)
        return tensor

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._op("add", a, b)

    def multiply(self, matrix: Tensor, x: Tensor) -> Tensor:
        return self._op("mul_mat", matrix, x)

    def rms_norm(self, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        return self._op("mul", self._op("rms_norm", x, epsilon), weight)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        return self._op("swiglu", gate_up)

    def get_rows(self, table: Tensor, rows: Tensor) -> Tensor:
        return self._op("get_rows", table, rows)

    def set_rows(self, table: Tensor, values: Tensor, rows: Tensor) -> Tensor:
        return self._op("set_rows", table, values, rows)

    def reshape(self, x: Tensor, columns: int, rows: int) -> Tensor:
        return self._op("reshape_2d", x, columns, rows)

    def view(self, x: Tensor, kind: TensorType, shape: tuple[int, int, int], steps: tuple[int, int], at: int) -> Tensor:
        """`steps` (of the second and third axes) and `at` are counted in values."""
        return self._op("view_3d", x, *shape, *(kind.size(values) for values in (*steps, at)))

    def rope(self, x: Tensor, positions: Tensor, slowdowns: Tensor, head_dim: int, theta: float) -> Tensor:
        return self._op("rope_ext", x, positions, slowdowns, head_dim, _ROPE_NEOX, 0, theta, 1.0, 0.0, 1.0, 0.0, 0.0)

    def attention(self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
        attended = self._op("flash_attn_ext", queries, keys, values, mask, scale, 0.0, 0.0)
        _c()["flash_attn_ext_set_prec"](attended, _PRECISION_F32)
        return attended

    def free(self) -> None:
        _c()["free"](self._context)
