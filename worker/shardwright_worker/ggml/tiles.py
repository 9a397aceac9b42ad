"""Matrices in the layout of worker/kernels. ggml itself must never read their values."""

import ctypes
from collections.abc import Callable
from ctypes import c_void_p

import numpy as np
from numpy.typing import NDArray

from shardwright.model.storage import F32, TensorType
from shardwright_worker.ggml.graph import Graph
from shardwright_worker.ggml.library import Tensor
from shardwright_worker.ggml.tensors import Shape

_TILE_ROWS = 16


def can_tile(kind: TensorType, shape: Shape) -> bool:
    return kind.name in ("F16", "BF16", "Q8_0", "Q4_0") and shape[1] % _TILE_ROWS == 0


def _function(library: ctypes.CDLL, name: str, kind: TensorType) -> Callable[..., int]:
    function: Callable[..., int] = getattr(library, f"{name}_{kind.name}")
    return function


class Tiles:
    def __init__(self, library: ctypes.CDLL, matrix: Tensor, kind: TensorType, shape: Shape) -> None:
        """Rearranges the matrix where it is."""
        self._matrix, self._rows = matrix, shape[1]
        self._read_row, self._multiply = (_function(library, name, kind) for name in ("read_row", "multiply"))
        self._round, self._input_size = None, 0
        if kind.block_values > 1:
            self._round = _function(library, "round", kind)
            self._input_size = shape[0] // kind.block_values * _function(library, "input_bytes", kind)() // F32.size(1)
        _function(library, "tile", kind)(c_void_p(matrix))

    def read_row(self, row: int, into: NDArray[np.uint8]) -> None:
        """As it was stored."""
        self._read_row(c_void_p(self._matrix), row, c_void_p(into.ctypes.data))

    def multiply(self, g: Graph, x: Tensor, tokens: int) -> Tensor:
        if self._round:
            x = g.custom(self._round, None, (self._input_size, tokens, 1), x)
        return g.custom(self._multiply, None, (self._rows, tokens, 1), self._matrix, x)
