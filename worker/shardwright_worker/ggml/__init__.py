"""The part of ggml's C interface that we use.

A failed assertion in ggml aborts the process, so callers check shapes and indices first.
"""

from shardwright_worker.ggml.device import Device, PauseCallback
from shardwright_worker.ggml.graph import AttentionShape, Graph
from shardwright_worker.ggml.inputs import InputArrays, InputBuffer, InputShapes, InputTensors
from shardwright_worker.ggml.kernels import Kernels
from shardwright_worker.ggml.library import BufferType, EngineError, Tensor, return_freed_memory
from shardwright_worker.ggml.scratch import OptimizingScratch, Scratch
from shardwright_worker.ggml.tensors import (
    Storage,
    TensorShape,
    dequantize,
    quantize,
    read,
    row_reader,
    row_writer,
    write,
    zero,
)
from shardwright_worker.ggml.tiles import Tiles, can_tile

__all__ = [
    "AttentionShape",
    "BufferType",
    "Device",
    "EngineError",
    "Graph",
    "InputArrays",
    "InputBuffer",
    "InputShapes",
    "InputTensors",
    "Kernels",
    "OptimizingScratch",
    "PauseCallback",
    "Scratch",
    "Storage",
    "Tensor",
    "TensorShape",
    "Tiles",
    "can_tile",
    "dequantize",
    "quantize",
    "read",
    "return_freed_memory",
    "row_reader",
    "row_writer",
    "write",
    "zero",
]
