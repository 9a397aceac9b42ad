"""Matrices in the layout of worker/kernels. ggml itself must never read their values."""

import ctypes
import functools
import math
from ctypes import c_int32, c_int64, c_void_p

import numpy as np
from numpy.typing import NDArray

from shardwright.model.storage import F32, TensorType
from shardwright_worker.ggml.graph import Graph
from shardwright_worker.ggml.library import Tensor
from shardwright_worker.ggml.tensors import TensorHeader, TensorShape

TILED_TYPES = ("F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K")
_TILE_ROWS = 16
_COLUMNS_AT_ONCE = 4  # of the types that have no blocks


class _ProductSettings(ctypes.Structure):
    """What `multiply` of products.h is told."""

    _fields_ = (("routes_per_input", c_int32),)


_settings = functools.cache(_ProductSettings)  # which also keeps them alive for the graphs that point to them


def can_tile(kind: TensorType, shape: TensorShape) -> bool:
    return kind.name in TILED_TYPES and shape[0] % _COLUMNS_AT_ONCE == shape[1] % _TILE_ROWS == 0


class Tiles:
    """A matrix, or one for each expert, whose rows are interleaved in tiles of 16, and the kernels for its type."""

    def __init__(self, library: ctypes.CDLL, matrix: Tensor, kind: TensorType, shape: TensorShape) -> None:
        """Rearrange the matrix in place."""
        self._matrix = matrix
        self._columns, self._rows, _ = shape
        self._rounds_input = kind.block_values > 1
        tile, self._read_row, self._prepared_bytes, self._prepare, self._multiply = (
            getattr(library, f"{name}_{kind.name}")
            for name in ("tile", "read_row", "prepared_bytes", "prepare", "multiply")
        )
        self._sum_experts = library.sum_experts
        self._prepared_bytes.argtypes = [c_int64, c_int64]
        self._prepared_bytes.restype = c_int64
        tile(c_void_p(matrix))

    def read_row(self, row: int, into: NDArray[np.uint8]) -> None:
        """Read a row back as it was stored."""
        self._read_row(c_void_p(self._matrix), row, c_void_p(into.ctypes.data))

    def mul_mat(self, graph: Graph, x: Tensor) -> Tensor:
        _, rows, depth, _ = TensorHeader.from_address(x).shape
        return self._product(graph, (self._rows, rows, depth), x)

    def mul_mat_id(self, graph: Graph, x: Tensor, expert_ids: Tensor) -> Tensor:
        """As in ggml, `x` has a row for each token, or one for each of each token's experts."""
        experts_per_token, tokens = TensorHeader.from_address(expert_ids).shape[:2]
        return self._product(graph, (self._rows, experts_per_token, tokens), x, expert_ids)

    def sum_experts(self, graph: Graph, outputs: Tensor, routing_weights: Tensor) -> Tensor:
        """Add up each token's rows of what `mul_mat_id` gave, by their weights."""
        tokens = TensorHeader.from_address(outputs).shape[2]
        return graph.custom(self._sum_experts, None, (self._rows, tokens, 1), outputs, routing_weights)

    def _product(self, graph: Graph, shape: TensorShape, x: Tensor, *expert_ids: Tensor) -> Tensor:
        routes = shape[1] * shape[2]
        inputs = math.prod(TensorHeader.from_address(x).shape[1:])
        size = self._prepared_bytes(inputs * self._columns, routes) // F32.size(1)
        prepared = graph.custom(self._prepare, None, (size, 1, 1), self._matrix, x, *expert_ids)
        unrounded = () if self._rounds_input else (x,)
        return graph.custom(self._multiply, _settings(routes // inputs), shape, self._matrix, prepared, *unrounded)
