"""The attention back ends: the ways for a step's tokens to find their own keys and values in the KV cache."""

from collections.abc import Collection

from shardwright_worker.ggml import AttentionShape, Device
from shardwright_worker.kv_cache.backends.base import AttentionBackend, CellMap
from shardwright_worker.kv_cache.backends.cell_lists import CellLists
from shardwright_worker.kv_cache.backends.gathered_spans import GatheredSpans
from shardwright_worker.kv_cache.backends.page_tables import PageTables
from shardwright_worker.kv_cache.backends.spans import Spans
from shardwright_worker.kv_cache.backends.sparse_spans import SparseSpans

__all__ = ["AttentionBackend", "CellLists", "CellMap", "GatheredSpans", "PageTables", "Spans", "SparseSpans", "choose"]


def choose(device: Device, layers: Collection[AttentionShape], cells: CellMap, spare_cells: int) -> AttentionBackend:
    """Return the fastest back end that the device has for all these layers.

    `spare_cells` is for how many cells of any one layer a step's working memory has space while that layer attends.
    """
    shapes = list(dict.fromkeys(layers))
    if device.kernels and all(map(device.kernels.can_attend, shapes)):
        return PageTables(device.kernels, cells.capacity)
    if all(map(device.has_paged_attention, shapes)):
        return CellLists(cells)
    if device.has_sparse_attention:
        return SparseSpans(cells)
    if device.skips_masked_tiles:
        return Spans(cells)
    return GatheredSpans(cells, spare_cells)
