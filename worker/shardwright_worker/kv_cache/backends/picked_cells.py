"""The back end for sparse attention, on every device: each token gathers the few cells or entries that it picks.

Its layers are recurrent, so a batch is one request's tokens, or one token each of several. This file has a batch's
inputs, and picked_access.py has the graph that reads them.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import whole_spans
from shardwright.model.layers.sparsity import Sparsity
from shardwright.model.storage import F16, F32, I32, I64
from shardwright.protocol.frames import PAGE_TOKENS
from shardwright_worker.ggml import Graph, InputArrays, InputBuffer, InputShapes, InputTensors
from shardwright_worker.kv_cache.allocator import PagedEntry
from shardwright_worker.kv_cache.backends.base import MASKED, VISIBLE, AttentionBackend, CellMap
from shardwright_worker.kv_cache.backends.picked_access import PickedAccess
from shardwright_worker.kv_cache.padding import PaddedBatch, RowLayout, bucket, in_order, round_up

_LIST_UNIT = 128  # entries. Each row of a mask then begins where any device can bind a tensor
_FINER_FROM = 4096


class PickedCells(AttentionBackend):
    """Lists of entries are padded to a few lengths. Those are part of the inputs' names, so each has its own graph."""

    def __init__(self, cells: CellMap, sparsities: Iterable[Sparsity], is_gpu: bool) -> None:
        self._cells = cells
        self._sparsities = list(dict.fromkeys(sparsities))
        self._is_gpu = is_gpu
        self.pads = is_gpu

    @property
    def input_bytes(self) -> int:
        capacity = self._cells.capacity
        return InputBuffer.needed(self._shapes(1, capacity.step_tokens, capacity.max_seq_len))

    def entry_rows(self, sparsity: Sparsity) -> int:
        """Return the height of a tensor of entries. It ends with a row that padding writes, and one of zeros."""
        return self._cells.spare(None) // PAGE_TOKENS * sparsity.entries_per_page + 2

    def arrange(self, entries: list[PagedEntry], exact: bool) -> PaddedBatch:
        tokens = sum(entry.tokens for entry in entries)
        if exact or not self.pads:
            return in_order(entries)
        return in_order(entries, max(min(bucket(tokens), self._cells.capacity.step_tokens), tokens))

    def input_shapes(self, batch: PaddedBatch) -> InputShapes:
        requests = len(batch.entries)
        longest = max(entry.position + entry.tokens for entry in batch.entries)
        return self._shapes(requests, batch.layout.rows // requests, longest)

    def bind(self, graph: Graph, layout: RowLayout, inputs: InputTensors) -> PickedAccess:
        return PickedAccess(graph, self._cells.capacity, inputs, layout.rows, self._is_gpu, self._list_length)

    def fill(self, batch: PaddedBatch, inputs: InputArrays) -> None:
        tokens = batch.layout.rows // len(batch.entries)
        for sparsity in self._sparsities:
            own = {name[0]: array for name, array in inputs.items() if isinstance(name, tuple) and sparsity in name}
            for number, entry in enumerate(batch.entries):
                arrays = {name: array[number] for name, array in own.items()}
                # A row of padding sees what the last token does.
                positions = entry.position + np.minimum(np.arange(tokens, dtype=np.int32), entry.tokens - 1)
                if sparsity.ratio:
                    self._fill_entries(sparsity, entry, arrays)
                if sparsity.window:
                    arrays["window_kept"][:] = entry.tokens + np.arange(sparsity.window)
                if sparsity.index_dim:
                    _show_entries(arrays["mask"], (positions + 1) // sparsity.ratio)
                if not sparsity.window:
                    self._fill_cells(sparsity, entry, positions, arrays)
                elif sparsity.index_dim:
                    _fill_window_lists(sparsity, entry, positions, number * (sparsity.window + tokens), arrays)
                else:
                    _fill_dense_mask(sparsity, entry, positions, arrays["mask"])

    def _list_length(self, sparsity: Sparsity, context: int | None = None) -> int:
        """Return the padded number of entries of such a context, or of the longest."""
        if not sparsity.ratio:
            return 0
        capacity = self._cells.capacity
        longest = max(capacity.max_seq_len, capacity.step_tokens, context or 0) // sparsity.ratio
        count = max(longest if context is None else context // sparsity.ratio, _LIST_UNIT)
        power = 1 << (count - 1).bit_length()
        padded = round_up(count, power // 4) if count > _FINER_FROM else power
        return min(padded, round_up(longest or 1, _LIST_UNIT))

    def _shapes(self, requests: int, tokens: int, context: int) -> InputShapes:
        """Return the inputs for so many rows of each request. The last axis of each is the request."""
        shapes = InputShapes()
        for sparsity in self._sparsities:
            length = self._list_length(sparsity, context)
            own = InputShapes()
            if sparsity.ratio:
                groups = round_up(tokens, sparsity.ratio) // sparsity.ratio
                own["pooled_kept"] = I32, (sparsity.span,)  # the rows of a history that the state keeps
                own["members"] = I32, (sparsity.span * groups,)  # the rows of a history that each group pools
                own["member_mask"] = F32, (sparsity.span, groups)
                own["group_positions"] = I32, (groups,)
                own["written_entries"] = I64, (groups,)
                own["entries"] = I32, (length,)
            if sparsity.window:
                own["window_kept"] = I32, (sparsity.window,)
            else:
                own["written_cells"] = I64, (tokens,)
                own["cells"] = I32, (sparsity.ratio, length)
            if sparsity.index_dim:
                picks = min(sparsity.picks, length)
                near = sparsity.listed(picks) - picks * (1 if sparsity.window else sparsity.ratio)
                own["mask"] = F16, (length, tokens)
                own["near"] = I32, (near, tokens)  # what a token sees without picking it
                own["near_mask"] = F32, (near, tokens)
            else:
                own["mask"] = F16, (whole_spans(sparsity.window + tokens + length), tokens)
            shapes |= {(name, sparsity, length): (kind, (*shape, requests)) for name, (kind, shape) in own.items()}
        return shapes

    def _fill_entries(self, sparsity: Sparsity, entry: PagedEntry, arrays: InputArrays) -> None:
        """A history has the `span` tokens before the entry's, and then those."""
        ratio, span, end = sparsity.ratio, sparsity.span, entry.position + entry.tokens
        rows = self._cells.pages.cells(entry.table)[ratio - 1 : end : ratio] // min(ratio, PAGE_TOKENS)
        zeros = self.entry_rows(sparsity) - 1
        arrays["entries"][: len(rows)] = rows
        arrays["entries"][len(rows) :] = zeros  # another request's entry might hold NaN, which no mask hides
        first = entry.position // ratio
        written = arrays["written_entries"]
        written[:] = zeros - 1
        written[: len(rows) - first] = rows[first:]
        starts = (first + np.arange(len(written))) * ratio
        members = np.minimum(starts + ratio, end)[:, None] + np.arange(-span, 0)
        arrays["group_positions"][:] = starts
        arrays["members"][:] = members.ravel() - entry.position + span
        arrays["member_mask"][:] = np.where(members < 0, -np.inf, 0)
        arrays["pooled_kept"][:] = entry.tokens + np.arange(span)

    def _fill_cells(
        self, sparsity: Sparsity, entry: PagedEntry, positions: NDArray[np.int32], arrays: InputArrays
    ) -> None:
        cells = self._cells.visible(entry, None)
        arrays["written_cells"][:] = self._cells.spare(None)
        arrays["written_cells"][: entry.tokens] = cells[entry.position :]
        listed = arrays["cells"].reshape(-1)
        grouped = len(cells) // sparsity.ratio * sparsity.ratio
        listed[:grouped] = cells[:grouped]
        listed[grouped:] = cells[0]
        unfinished = (positions + 1) % sparsity.ratio
        back = np.arange(arrays["near"].shape[1])
        arrays["near"][:] = cells[np.maximum(positions[:, None] - np.minimum(back, sparsity.ratio), 0)]
        arrays["near_mask"][:] = np.where(back < unfinished[:, None], 0, -np.inf)


def _show_entries(mask: NDArray[np.uint16], counts: NDArray[np.int32]) -> None:
    """Let each row see so many of the first columns. The counts never fall."""
    least, most = counts[0], counts[-1]
    mask[:, :least] = VISIBLE
    mask[:, least:most] = np.where(np.arange(least, most) < counts[:, None], VISIBLE, MASKED)
    mask[:, most:] = MASKED


def _fill_window_lists(
    sparsity: Sparsity, entry: PagedEntry, positions: NDArray[np.int32], history_start: int, arrays: InputArrays
) -> None:
    """List each token's window, as rows of all requests' histories."""
    back = np.arange(arrays["near"].shape[1])
    own_rows = history_start + sparsity.window + positions - entry.position
    arrays["near"][:] = own_rows[:, None] - np.minimum(back, sparsity.window)
    arrays["near_mask"][:] = np.where(back < np.minimum(positions + 1, sparsity.window)[:, None], 0, -np.inf)


def _fill_dense_mask(
    sparsity: Sparsity, entry: PagedEntry, positions: NDArray[np.int32], mask: NDArray[np.uint16]
) -> None:
    """Its columns are the request's history, and then its entries."""
    history = entry.position + np.arange(-sparsity.window, len(positions), dtype=np.int32)
    oldest = np.maximum(positions + 1 - sparsity.window, 0)
    is_seen = (oldest[:, None] <= history) & (history <= positions[:, None])
    mask[:, : len(history)] = np.where(is_seen, VISIBLE, MASKED)
    _show_entries(mask[:, len(history) :], (positions + 1) // sparsity.ratio if sparsity.ratio else 0 * positions)
