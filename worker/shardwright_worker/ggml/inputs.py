"""A step's inputs, side by side in one buffer, so that one copy takes them all to the device."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from shardwright.model.storage import F16, F32, I32, I64, TensorType
from shardwright_worker.ggml.device import Device
from shardwright_worker.ggml.library import Tensor, api
from shardwright_worker.ggml.tensors import Storage, TensorHeader, write

InputShapes = dict[Hashable, tuple[TensorType, tuple[int, ...]]]  # in ggml's order of axes
InputTensors = dict[Hashable, Tensor]
InputArrays = dict[Hashable, NDArray[Any]]  # in numpy's order of axes; float16 is given as its bits

_ALIGNMENT = 256  # the most that any back end asks for
_MAX_INPUTS = 32
_DTYPES = {F32: np.float32, F16: np.uint16, I32: np.int32, I64: np.int64}


def _aligned_size(kind: TensorType, shape: tuple[int, ...]) -> int:
    return -(-kind.size(math.prod(shape)) // _ALIGNMENT) * _ALIGNMENT


class InputBuffer:
    """The device's buffer for inputs, which all graphs of a model runner share.

    Values are first written to its twin in host memory, which is pinned where it can be.
    """

    def __init__(self, device: Device, size: int) -> None:
        self.size = (size // _ALIGNMENT + _MAX_INPUTS) * _ALIGNMENT
        words = self.size // I32.size(1)
        # CUDA looks for the end of a mask in whole tiles of rows, and so reads a few rows beyond the last.
        slack = words // 16 if device.is_gpu else 0
        self._on_device = Storage(device.buffer_type, (I32, (words + slack, 1, 1)))
        try:
            self._on_host = Storage(device.host_buffer_type, (I32, (words, 1, 1)))
        except BaseException:
            self._on_device.free()
            raise
        self._bytes = self._on_host.raw()

    @staticmethod
    def needed(shapes: InputShapes) -> int:
        return sum(_aligned_size(kind, shape) for kind, shape in shapes.values())

    def holds(self, shapes: InputShapes) -> bool:
        return self.needed(shapes) <= self.size

    def place(self, tensors: InputTensors, shapes: InputShapes) -> InputArrays:
        """Give each tensor its shape and its memory, for the first time or anew. Returns where to write its values."""
        assert self.holds(shapes)
        whole = TensorHeader.from_address(self._on_device.tensors[0])
        arrays = InputArrays()
        offset = 0
        for name, (kind, shape) in shapes.items():
            header = TensorHeader.from_address(tensors[name])
            header.reshape(kind, shape)
            if header.data:
                header.data = whole.data + offset
            else:
                api()["backend_tensor_alloc"](whole.buffer, tensors[name], whole.data + offset)
            arrays[name] = np.ndarray(shape[::-1], _DTYPES[kind], self._bytes, offset)
            offset += _aligned_size(kind, shape)
        return arrays

    def upload(self, size: int) -> None:
        write(self._on_device.tensors[0], self._bytes[:size])

    def free(self) -> None:
        self._on_device.free()
        self._on_host.free()
