"""The ways for a step's tokens to find their own keys and values in the KV cache, and the choice among them."""

from collections.abc import Collection

from shardwright.model.blueprint import Attention
from shardwright_worker.ggml import Device
from shardwright_worker.kv_cache.backends.base import AttentionBackend, Cells
from shardwright_worker.kv_cache.backends.cell_lists import CellLists
from shardwright_worker.kv_cache.backends.page_tables import PageTables
from shardwright_worker.kv_cache.backends.spans import Spans

__all__ = ["AttentionBackend", "CellLists", "Cells", "PageTables", "Spans", "choose"]


def choose(device: Device, layers: Collection[Attention], cells: Cells, exact: bool) -> AttentionBackend:
    """`exact` forbids padding, which would pass through recurrent layers as if it were tokens."""
    kinds = list(dict.fromkeys(layers))
    if kinds and device.kernels and all(map(device.kernels.can_attend, kinds)):
        return PageTables(device.kernels, cells.capacity)
    if all(map(device.has_paged_attention, kinds)):
        return CellLists(cells, exact)
    return Spans(cells, exact)
