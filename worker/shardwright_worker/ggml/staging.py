"""Tensors that borrow their memory, and the buffer in which a GPU borrows experts from host RAM."""

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from shardwright.model.storage import I32, TensorType
from shardwright.quantity import MIB
from shardwright_worker.ggml.device import Device
from shardwright_worker.ggml.library import Tensor, api, new_context
from shardwright_worker.ggml.tensors import Storage, TensorHeader, TensorShape, zero

COPY_BYTES = 16 * MIB  # at a time, since Vulkan keeps a buffer in host RAM as large as its largest copy
_ALIGNMENT = 256  # the most that any back end asks for
_OVERREAD_VALUES = 512  # CUDA's kernels read a row in whole multiples of this, and so into the next expert


class TensorAlias:
    """A tensor without memory of its own. Graphs that use it compute with whatever it points at when they run."""

    def __init__(self, kind: TensorType, shape: TensorShape) -> None:
        self.kind = kind
        self.size = kind.size(math.prod(shape))
        self._context = new_context(1)
        self.tensor = Tensor(api()["new_tensor_3d"](self._context, kind.ggml_id, *shape))
        self._header = TensorHeader.from_address(self.tensor)

    def point_at(self, other: Tensor, offset: int = 0) -> None:
        header = TensorHeader.from_address(other)
        self._header.buffer = header.buffer
        self._header.data = header.data + offset

    def free(self) -> None:
        api()["free"](self._context)


class StagingBuffer:
    """Device memory that groups of tensors take turns in. It is as large as the largest group."""

    def __init__(self, device: Device, groups: Sequence[Sequence[TensorAlias]]) -> None:
        self._places: dict[TensorAlias, range] = {}
        for group in groups:
            start = 0
            for alias in group:
                padded_size = api()["backend_buft_get_alloc_size"](device.buffer_type, alias.tensor)
                self._places[alias] = range(start, start + padded_size)
                start += -(-padded_size // _ALIGNMENT) * _ALIGNMENT
        self.size = max(place.stop for place in self._places.values())
        self._storage = Storage(device.buffer_type, (I32, (-(-self.size // I32.size(1)), 1, 1)))
        self._storage.clear()
        for alias, place in self._places.items():
            alias.point_at(self._storage.tensors[0], place.start)

    def fill(self, alias: TensorAlias, source: Tensor, is_used: NDArray[np.bool_]) -> int:
        """Copy the experts that are used from a tensor in host RAM, and return the bytes that this took.

        What lies between them is left from other tensors, and may read as NaN. So each run of experts is followed by
        as much as a kernel may read beyond it.
        """
        expert_bytes = alias.size // len(is_used)
        address = TensorHeader.from_address(source).data
        copied = 0
        for first, end in np.flatnonzero(np.diff(is_used, prepend=False, append=False)).reshape(-1, 2).tolist():
            stop = min(end * expert_bytes + alias.kind.size(_OVERREAD_VALUES), alias.size)
            for offset in range(first * expert_bytes, stop, COPY_BYTES):
                api()["backend_tensor_set"](alias.tensor, address + offset, offset, min(COPY_BYTES, stop - offset))
            copied += stop - first * expert_bytes
        if padding := self._places[alias][alias.size :]:
            zero(self._storage.tensors[0], padding.start, len(padding))
        return copied

    def free(self) -> None:
        self._storage.free()
