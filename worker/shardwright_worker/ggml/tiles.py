"""Matrices in the layout of worker/kernels. ggml itself must never read their values."""

import ctypes
from collections.abc import Callable
from ctypes import c_void_p

import numpy as np
from numpy.typing import NDArray

from shardwright.model.storage import F32, TensorType
from shardwright_worker.ggml.graph import Graph
from shardwright_worker.ggml.library import Tensor
from shardwright_worker.ggml.tensors import TensorShape

_TILE_ROWS = 16


def can_tile(kind: TensorType, shape: TensorShape) -> bool:
    return kind.name in ("F16", "BF16", "Q8_0", "Q4_0") and shape[1] % _TILE_ROWS == 0


def _function(library: ctypes.CDLL, name: str, kind: TensorType) -> Callable[..., int]:
    function: Callable[..., int] = getattr(library, f"{name}_{kind.name}")
    return function


class Tiles:
    """A matrix whose rows are interleaved in tiles of 16, and the kernels for its type."""

    def __init__(self, library: ctypes.CDLL, matrix: Tensor, kind: TensorType, shape: TensorShape) -> None:
        """Rearrange the matrix in place."""
        self._matrix = matrix
        self._rows = shape[1]
        self._read_row, self._mul_mat = (_function(library, name, kind) for name in ("read_row", "multiply"))
        self._round_input = None
        self._input_size = 0
        if kind.block_values > 1:
            self._round_input = _function(library, "round", kind)
            bytes_per_block = _function(library, "input_bytes", kind)()
            self._input_size = shape[0] // kind.block_values * bytes_per_block // F32.size(1)
        _function(library, "tile", kind)(c_void_p(matrix))

    def read_row(self, row: int, into: NDArray[np.uint8]) -> None:
        """Read a row back as it was stored."""
        self._read_row(c_void_p(self._matrix), row, c_void_p(into.ctypes.data))

    def mul_mat(self, graph: Graph, x: Tensor, tokens: int) -> Tensor:
        if self._round_input:
            x = graph.custom(self._round_input, None, (self._input_size, tokens, 1), x)
        return graph.custom(self._mul_mat, None, (self._rows, tokens, 1), self._matrix, x)
