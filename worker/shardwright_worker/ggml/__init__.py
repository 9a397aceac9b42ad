"""The part of ggml's C interface that we use.

A failed assertion in ggml aborts the process, so callers check shapes and indices first.
"""

from shardwright_worker.ggml.device import Device, Pause, Scratch
from shardwright_worker.ggml.graph import Graph
from shardwright_worker.ggml.kernels import Kernels
from shardwright_worker.ggml.library import BufferType, EngineError, Tensor, return_freed_memory
from shardwright_worker.ggml.tensors import Storage, dequantize, quantize, read, reader, write, writer
from shardwright_worker.ggml.tiles import Tiles, can_tile

__all__ = [
    "BufferType",
    "Device",
    "EngineError",
    "Graph",
    "Kernels",
    "Pause",
    "Scratch",
    "Storage",
    "Tensor",
    "Tiles",
    "can_tile",
    "dequantize",
    "quantize",
    "read",
    "reader",
    "return_freed_memory",
    "write",
    "writer",
]
