"""Tensors that outlast a graph, and moving values in and out of them."""

import ctypes
import functools
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.model.storage import F32, INTEGER_TYPES, TensorType
from shardwright_worker.ggml.library import BufferType, EngineError, Tensor, api, bind, new_context

TensorShape = tuple[int, int, int]  # columns, rows, experts
_USAGE_WEIGHTS = 1


def four_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Pad a shape with ones."""
    return (*shape, 1, 1, 1)[:4]


class _TypeTraits(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("block_values", c_int64),
        ("interleave", c_int64),
        ("block_bytes", c_size_t),
        ("is_quantized", c_bool),
        ("to_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
        ("from_float", ctypes.CFUNCTYPE(None, c_void_p, c_void_p, c_int64)),
    )


class TensorHeader(ctypes.Structure):
    """The beginning of ggml.h's struct ggml_tensor."""

    _fields_ = (
        ("type", c_int32),
        ("buffer", c_void_p),
        ("shape", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("operation", c_int32 * 18),  # with its parameters and the flags
        ("sources", c_void_p * 11),  # with the tensor that it is a view of
        ("view_offset", c_size_t),
        ("data", c_void_p),
    )

    def reshape(self, kind: TensorType, shape: tuple[int, ...]) -> None:
        stride = kind.block_bytes
        for axis, length in enumerate(four_axes(shape)):
            self.shape[axis] = length
            self.strides[axis] = stride
            stride *= length if axis else length // kind.block_values


@functools.cache
def _traits(kind: TensorType) -> _TypeTraits:
    """This loads no back end, so that a worker that only fills the cache never touches a GPU's driver."""
    return _TypeTraits.from_address(bind({"get_type_traits": "i>p"})["get_type_traits"](kind.ggml_id))


def quantize(rows: NDArray[np.float32], kind: TensorType) -> NDArray[np.uint8]:
    rows = np.ascontiguousarray(rows)
    packed = np.empty(kind.size(rows.size), np.uint8)
    # For IQ4_NL, ggml_quantize_chunk takes ten times as long, and leaves a model no nearer to float32.
    _traits(kind).from_float(rows.ctypes.data, packed.ctypes.data, rows.size)
    return packed


def dequantize(data: NDArray[np.uint8], kind: TensorType) -> NDArray[np.float32]:
    data = np.ascontiguousarray(data).ravel()
    if kind == F32:
        return data.view(np.float32)
    if kind.name in INTEGER_TYPES:
        return data.view(f"<i{kind.block_bytes}").astype(np.float32)
    values = np.empty(len(data) // kind.block_bytes * kind.block_values, np.float32)
    _traits(kind).to_float(data.ctypes.data, values.ctypes.data, len(values))
    return values


def write(tensor: Tensor, values: NDArray[Any], offset: int = 0) -> None:
    values = np.ascontiguousarray(values)
    api()["backend_tensor_set"](tensor, values.ctypes.data, offset, values.nbytes)


def read(tensor: Tensor, into: NDArray[Any], offset: int = 0) -> None:
    api()["backend_tensor_get"](tensor, into.ctypes.data, offset, into.nbytes)


def zero(tensor: Tensor, offset: int, size: int) -> None:
    api()["backend_tensor_memset"](tensor, 0, offset, size)


def row_reader(rows: list[int] | slice, into: NDArray[np.float32]) -> Callable[[Tensor], None]:
    """Return a function that reads these rows of any tensor, with one copy. A slice is of the first rows."""
    if isinstance(rows, slice):
        return _bound_copy("backend_tensor_get", into)
    padded = np.empty((max(rows) + 1, into.shape[1]), np.float32)

    def read_padded(tensor: Tensor) -> None:
        read(tensor, padded)
        np.take(padded, rows, axis=0, out=into, mode="clip")  # the default mode would go through a buffer

    return read_padded


def row_writer(rows: list[int] | slice, values: NDArray[np.float32]) -> Callable[[Tensor], None]:
    """Return the reverse of `row_reader`. Rows between those named become zeros."""
    if isinstance(rows, slice):
        return _bound_copy("backend_tensor_set", values)
    padded = np.zeros((max(rows) + 1, values.shape[1]), np.float32)

    def write_padded(tensor: Tensor) -> None:
        padded[rows] = values
        write(tensor, padded)

    return write_padded


def _bound_copy(name: str, array: NDArray[Any]) -> Callable[[Tensor], None]:
    """Return a function that copies with little to do at each call. The array must outlive it."""
    copy = api()[name]
    address = c_void_p(array.ctypes.data)
    start = c_size_t(0)
    size = c_size_t(array.nbytes)
    return lambda tensor: copy(tensor, address, start, size)


class Storage:
    """Some tensors, and the one buffer that holds their values."""

    def __init__(self, buffer_type: BufferType, *shapes: tuple[TensorType, TensorShape]) -> None:
        self._shapes = shapes
        self._context = new_context(len(shapes))
        self.tensors = [Tensor(api()["new_tensor_3d"](self._context, kind.ggml_id, *shape)) for kind, shape in shapes]
        self._buffer = api()["backend_alloc_ctx_tensors_from_buft"](self._context, buffer_type)
        if not self._buffer:
            api()["free"](self._context)
            raise EngineError("the device is out of memory; raise spec.placement.headroomPercent, or check its label")
        api()["backend_buffer_set_usage"](self._buffer, _USAGE_WEIGHTS)  # operations then go to where these are

    @property
    def size(self) -> int:
        return int(api()["backend_buffer_get_size"](self._buffer))

    def clear(self) -> None:
        api()["backend_buffer_clear"](self._buffer, 0)

    def raw(self) -> NDArray[np.uint8]:
        """Return the first tensor's bytes themselves, which must be in the CPU's memory."""
        kind, (columns, rows, depth) = self._shapes[0]
        memory = (ctypes.c_uint8 * kind.size(columns * rows * depth)).from_address(api()["get_data"](self.tensors[0]))
        return np.frombuffer(memoryview(memory), np.uint8)

    def repack(self) -> None:
        """Interleave what was put in `raw`. That needs a copy, so it goes one expert at a time."""
        kind, (columns, rows, depth) = self._shapes[0]
        context = new_context(depth)
        for index, matrix in enumerate(self.raw().reshape(depth, -1)):
            view = api()["view_2d"](context, self.tensors[0], columns, rows, kind.size(columns), index * len(matrix))
            api()["backend_view_init"](view)
            write(view, matrix.copy())
        api()["free"](context)

    def free(self) -> None:
        api()["backend_buffer_free"](self._buffer)
        api()["free"](self._context)
