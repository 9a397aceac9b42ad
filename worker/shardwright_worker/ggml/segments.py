"""Segments: runs of a graph's nodes that compute by themselves, in the graph's memory."""

import ctypes
from ctypes import c_int, c_size_t, c_uint64, c_void_p

from shardwright_worker.ggml.library import EngineError


class Segment(ctypes.Structure):
    """ggml-impl.h's struct ggml_cgraph, as ggml_graph_view makes one. ggml does not export that function.

    A graph that is made node by node lacks the counts of each tensor's uses, without which no back end fuses anything.
    """

    _fields_ = (
        ("capacity", c_int),
        ("node_count", c_int),
        ("leaf_count", c_int),
        ("nodes", c_void_p),
        ("gradients", c_void_p * 2),
        ("leaves", c_void_p),
        ("use_counts", c_void_p),
        ("hash_set", c_size_t * 3),
        ("order", c_int),
        ("id", c_uint64),  # without one, CUDA compares the nodes before each replay, and so sees inputs change length
    )

    @classmethod
    def of(cls, graph: int, start: int, end: int) -> "Segment":
        """Return a range of a graph's nodes. The graph must outlive it."""
        whole = cls.from_address(graph)
        if whole.nodes != graph + ctypes.sizeof(cls):  # ggml puts the list of nodes right behind the struct
            raise EngineError("this ggml is another version than the worker is for; install Shardwright again")
        nodes = whole.nodes + start * ctypes.sizeof(c_void_p)
        return cls(
            node_count=end - start, nodes=nodes, use_counts=whole.use_counts, hash_set=whole.hash_set, order=whole.order
        )

    @property
    def pointer(self) -> int:
        return ctypes.addressof(self)
