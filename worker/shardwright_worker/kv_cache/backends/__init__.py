"""The attention back ends: the ways for a step's tokens to find their own keys and values in the KV cache."""

from collections.abc import Collection

from shardwright_worker.ggml import AttentionShape, Device
from shardwright_worker.kv_cache.backends.base import AttentionBackend, CellMap
from shardwright_worker.kv_cache.backends.cell_lists import CellLists
from shardwright_worker.kv_cache.backends.gathered_spans import GatheredSpans, can_gather, gathered_bytes
from shardwright_worker.kv_cache.backends.page_tables import PageTables
from shardwright_worker.kv_cache.backends.picked_access import PickedAccess
from shardwright_worker.kv_cache.backends.picked_cells import PickedCells
from shardwright_worker.kv_cache.backends.spans import Spans
from shardwright_worker.kv_cache.backends.sparse_spans import SparseSpans

__all__ = [
    "AttentionBackend",
    "CellLists",
    "CellMap",
    "GatheredSpans",
    "PageTables",
    "PickedAccess",
    "PickedCells",
    "Spans",
    "SparseSpans",
    "choose",
    "gathered_bytes",
]


def choose(device: Device, layers: Collection[AttentionShape], cells: CellMap, spare_cells: int) -> AttentionBackend:
    """Return the fastest back end that the device has for all these layers.

    `spare_cells` is for how many cells of any one layer a step's working memory has space while that layer attends.
    """
    shapes = list(dict.fromkeys(layers))
    if device.kernels and all(map(device.kernels.can_attend, shapes)):
        return PageTables(device.kernels, cells.capacity)
    # CUDA's kernel for lists reads only F16. It accepts Q8_0, but then converts each layer's whole KV cache in every
    # step, however little is in use. Over a span, a decoding row reads Q8_0 as it is, and others convert only the span.
    lists_convert = device.is_gpu and any(shape.is_quantized for shape in shapes)
    if not lists_convert and all(map(device.has_paged_attention, shapes)):
        return CellLists(cells)
    if device.has_sparse_attention:
        return SparseSpans(cells)
    if device.skips_masked_tiles:
        return Spans(cells)
    return GatheredSpans(cells, spare_cells if all(map(can_gather, shapes)) else 0)
