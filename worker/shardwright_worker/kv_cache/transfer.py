"""Reading a request's pages and slot from the device as pieces for the KV store, and writing pieces back."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright.api.capacity import ShardCapacity
from shardwright.api.slices import Slice
from shardwright.model.checkpoint import Checkpoint
from shardwright.model.storage import F16, F32
from shardwright.protocol.frames import PAGE_TOKENS, pages_for
from shardwright.records import digest
from shardwright_worker import ggml
from shardwright_worker.kv_cache.encodings import ENCODINGS, CellEncoding, PageBytes, convert
from shardwright_worker.kv_cache.storage import KvStorage
from shardwright_worker.kv_store.pieces import RECURRENT, LayerPart, LayerPiece
from shardwright_worker.layers.base import StateSpec
from shardwright_worker.layers.registry import mixer_module

_ByteArray = NDArray[np.uint8]


class DevicePlace(NamedTuple):
    """Where one page of a request is on the device."""

    number: int  # among the request's pages, which gives its block in a sliding-window cache
    index: int  # type: ignore[assignment]  # in the paged KV cache
    slot: int
    cells: int  # how many of them hold the request's tokens. The others are zero in a piece


class PageTransfer:
    """The way between one shard's tensors and pieces. The caller holds the device."""

    def __init__(
        self,
        storage: KvStorage,
        checkpoint: Checkpoint,
        capacity: ShardCapacity,
        rank_slice: Slice | None,
        model: str,
        fingerprint: str,
    ) -> None:
        """`checkpoint` is the unsliced one, and `fingerprint` is that of the weights that were loaded from it."""
        self._capacity = capacity
        self._layers: dict[LayerPart, _LayerTensors] = {}
        variants = _variants(checkpoint, capacity, fingerprint)
        self._draft_log = storage.draft_log
        layers = (checkpoint.mtp.model if checkpoint.mtp else checkpoint.blueprint).layers
        last = len(checkpoint.layers) - 1
        variants.append(digest([variants[last], "MTP"]))
        for index, spec, tensors, is_recurrent in storage.own_tensors():
            mixer = layers[index].mixer
            heads = range(mixer.state_heads)
            if rank_slice:
                heads = mixer.split_axis(checkpoint.layers[index]).span(rank_slice.heads, len(heads))
            layer: _LayerTensors
            window: int | None
            if is_recurrent:
                window, layer = RECURRENT, _StateTensors(spec, tensors, len(heads), capacity.slots)
            else:
                window = mixer.window if capacity.sliding_window_cells(mixer.window) else None
                encoding = CellEncoding(spec.cache_type, storage.backend.keeps_blocks)
                kind = _SparseCacheTensors if spec.sparsity else _CacheTensors
                layer = kind(spec, tensors, len(heads), encoding, capacity, window)
            # The MTP layer passes for a variant of the last one, so that its pages are copied and moved with that.
            self._layers[LayerPart(model, min(index, last), variants[index], window, heads, mixer.state_heads)] = layer
        # A request can go on without the MTP layer's pages, which a plan that had no room for the layer never made.
        self.optional_parts = tuple(part for part in self._layers if part.variant == variants[-1])
        # For each other layer, its KV cache and its recurrent state, if it has them.
        self.parts = tuple(part for part in self._layers if part not in self.optional_parts)
        # One part in the device's order. It is kept, since fresh memory would cost more than the copy.
        self._staging = np.empty(max((sum(layer.sizes) for layer in self._layers.values()), default=0), np.uint8)

    def read(self, part: LayerPart, place: DevicePlace) -> LayerPiece:
        layer = self._layers[part]
        block = layer.block(place)
        staged = self._staged(layer)
        for tensor, data in zip(layer.tensors, staged, strict=True):
            ggml.copy_to_host(tensor, block * len(data), data)
        piece = np.empty(sum(layer.sizes), np.uint8)
        layer.pack(staged, piece.reshape(layer.heads, -1), place)
        return LayerPiece(part, layer.encoding, piece.data)

    def write(self, part: LayerPart, place: DevicePlace, pieces: Sequence[LayerPiece]) -> None:
        """Write pieces that together have the part's heads, in order, whatever their encodings.

        Raises ValueError if one is unfit, and has then written nothing.
        """
        layer = self._layers[part]
        block = layer.block(place)
        if [head for piece in pieces for head in piece.part.heads] != list(part.heads):
            raise ValueError(f"the pieces do not have heads {part.heads.start}-{part.heads.stop} of layer {part.layer}")
        staged = self._staged(layer)
        for piece in pieces:
            heads = piece.part.heads
            if piece.part._replace(window=part.window, heads=part.heads) != part:
                raise ValueError(f"a piece is of another layer, model or variant than layer {part.layer}")
            data = np.frombuffer(piece.data, np.uint8)
            if not heads or len(data) != len(heads) * layer.head_bytes(piece.encoding):
                raise ValueError(f"{len(data)} bytes are not {len(heads)} heads of layer {part.layer}")
            own = slice(heads.start - part.heads.start, heads.stop - part.heads.start)
            layer.unpack(data.reshape(len(heads), -1), piece.encoding, staged, own)
        for tensor, data in zip(layer.tensors, staged, strict=True):
            ggml.copy_from_host(tensor, block * len(data), data)
        if part.window == RECURRENT:
            self._draft_log.set_state(place.slot, place.number * PAGE_TOKENS + place.cells)

    def clear(self, part: LayerPart, place: DevicePlace) -> None:
        """Zero a page that has no pieces, since it holds what another request left."""
        layer = self._layers[part]
        for tensor, size in zip(layer.tensors, layer.sizes, strict=True):
            ggml.zero(tensor, layer.block(place) * size, size)

    def can_snapshot(self, tokens: int, max_length: int) -> bool:
        """Tell whether sliding windows that have seen `max_length` tokens can still go on after `tokens`."""
        for part in self.parts:
            if part.window and (cells := self._capacity.sliding_window_cells(part.window)):
                overwritten_from = part.needed_pages(tokens).start * PAGE_TOKENS + cells
                if not tokens <= max_length <= overwritten_from:
                    return False
        return True

    def _staged(self, layer: "_LayerTensors") -> list[_ByteArray]:
        return [self._staging[start:end] for start, end in pairwise(accumulate(layer.sizes, initial=0))]


def _variants(checkpoint: Checkpoint, capacity: ShardCapacity, fingerprint: str) -> list[str]:
    """Return each layer's variant. What changes one layer's output changes the state of all that follow."""
    variants = []
    variant = fingerprint
    for layer in checkpoint.blueprint.layers:
        variant = digest([variant, mixer_module(layer.mixer).state_spec(capacity).variant])
        variants.append(variant)
    return variants


class _LayerTensors(ABC):
    """One layer's tensors, which are rows of equal blocks. A piece has one block of each, rearranged by head."""

    def __init__(self, tensors: list[ggml.Tensor], sizes: list[int], heads: int, encoding: str) -> None:
        self.tensors = tensors
        self.sizes = sizes  # of a block of each, in bytes
        self.heads = heads
        self.encoding = encoding

    @abstractmethod
    def block(self, place: DevicePlace) -> int:
        """Return the number of the block. Raises ValueError for one that does not exist, which would abort ggml."""

    @abstractmethod
    def head_bytes(self, encoding: str) -> int:
        """Return the size of a head in a piece. Raises ValueError if this layer cannot be in that encoding."""

    @abstractmethod
    def pack(self, blocks: list[_ByteArray], piece: _ByteArray, place: DevicePlace) -> None:
        """Fill a piece, which has a row for each head."""

    @abstractmethod
    def unpack(self, piece: _ByteArray, encoding: str, blocks: list[_ByteArray], heads: slice) -> None:
        """Fill these heads of the blocks."""


class _CacheTensors(_LayerTensors):
    """A KV cache: paged or, with a window, a ring of blocks in each slot."""

    def __init__(
        self,
        spec: StateSpec,
        tensors: list[ggml.Tensor],
        heads: int,
        encoding: CellEncoding,
        capacity: ShardCapacity,
        window: int | None,
    ) -> None:
        sizes = [spec.cache_type.size(PAGE_TOKENS * values) for values in spec.kv_cache]
        super().__init__(tensors, sizes, heads, encoding.name)
        self._layouts = spec.cache_layout
        self._own = encoding
        self._ring_blocks = (capacity.sliding_window_cells(window) or 0) // PAGE_TOKENS
        self._blocks = capacity.slots * self._ring_blocks or pages_for(capacity.cache_tokens)

    def block(self, place: DevicePlace) -> int:
        ring = self._ring_blocks
        block = place.slot * ring + place.number % ring if ring else place.index
        if not (0 <= block < self._blocks and 0 < place.cells <= PAGE_TOKENS):
            raise ValueError(f"this KV cache has no {place}")
        return block

    def head_bytes(self, encoding: str) -> int:
        known = ENCODINGS.get(encoding)
        if not known or any(layout.head_size % known.kind.block_values for layout in self._layouts):
            raise ValueError(f"this KV cache cannot be in the encoding {encoding!r}")
        return sum(known.kind.size(PAGE_TOKENS * layout.head_size) for layout in self._layouts)

    def pack(self, blocks: list[_ByteArray], piece: _ByteArray, place: DevicePlace) -> None:
        for block, into, layout in zip(blocks, self._split(piece, self._own), self._layouts, strict=True):
            into[...] = self._own.by_head(block, self.heads)
            if place.cells < PAGE_TOKENS:  # the rest may be NaN, or another request's
                for field in self._own.fields(into, layout):
                    field[:, place.cells :] = 0

    def unpack(self, piece: _ByteArray, encoding: str, blocks: list[_ByteArray], heads: slice) -> None:
        source = ENCODINGS[encoding]
        for block, data, layout in zip(blocks, self._split(piece, source), self._layouts, strict=True):
            convert(data, source, self._own.by_head(block, self.heads)[heads], self._own, layout)

    def _split(self, piece: _ByteArray, encoding: CellEncoding) -> Iterator[PageBytes]:
        """Yield a view of each tensor's share of a piece."""
        start = 0
        for layout in self._layouts:
            end = start + encoding.kind.size(PAGE_TOKENS * layout.head_size)
            yield piece[:, start:end].reshape(len(piece), PAGE_TOKENS, -1)
            start = end


class _SparseCacheTensors(_CacheTensors):
    """The pages of sparse attention, as one head: any cells, and then the entries, which are F16 in every encoding."""

    def __init__(
        self,
        spec: StateSpec,
        tensors: list[ggml.Tensor],
        heads: int,
        encoding: CellEncoding,
        capacity: ShardCapacity,
        window: int | None,
    ) -> None:
        assert spec.sparsity
        super().__init__(spec, tensors, heads, encoding, capacity, window)
        self._sparsity = spec.sparsity
        entry_sizes = [F16.size(spec.sparsity.entries_per_page * values) for values in spec.sparsity.entry_sizes]
        self.sizes += entry_sizes
        self._entry_bytes = sum(entry_sizes)

    def head_bytes(self, encoding: str) -> int:
        return super().head_bytes(encoding) + self._entry_bytes

    def pack(self, blocks: list[_ByteArray], piece: _ByteArray, place: DevicePlace) -> None:
        cached = len(self._layouts)
        super().pack(blocks[:cached], piece, place)
        start, ratio = place.number * PAGE_TOKENS, self._sparsity.ratio
        complete = (start + place.cells) // ratio - start // ratio
        for block, into in zip(blocks[cached:], self._entries(piece), strict=True):
            into[:] = block
            into.reshape(self._sparsity.entries_per_page, -1)[complete:] = 0  # those may be another request's

    def unpack(self, piece: _ByteArray, encoding: str, blocks: list[_ByteArray], heads: slice) -> None:
        cached = len(self._layouts)
        super().unpack(piece, encoding, blocks[:cached], heads)
        for block, data in zip(blocks[cached:], self._entries(piece), strict=True):
            block[:] = data

    def _entries(self, piece: _ByteArray) -> list[_ByteArray]:
        bounds = accumulate(self.sizes[len(self._layouts) :], initial=piece.shape[1] - self._entry_bytes)
        return [piece[0, start:end] for start, end in pairwise(bounds)]


class _StateTensors(_LayerTensors):
    """A recurrent state, which is one block for each slot, and the same on every device."""

    def __init__(self, spec: StateSpec, tensors: list[ggml.Tensor], heads: int, slots: int) -> None:
        super().__init__(tensors, [F32.size(values) for values in spec.recurrent], heads, F32.name)
        self._layouts = spec.recurrent_layout
        self._slots = slots

    def block(self, place: DevicePlace) -> int:
        if not 0 <= place.slot < self._slots:
            raise ValueError(f"this recurrent state has no slot {place.slot}")
        return place.slot

    def head_bytes(self, encoding: str) -> int:
        if encoding != self.encoding:
            raise ValueError(f"a recurrent state cannot be in the encoding {encoding!r}")
        return sum(self.sizes) // self.heads

    def pack(self, blocks: list[_ByteArray], piece: _ByteArray, place: DevicePlace) -> None:
        for run, columns in self._runs(blocks):
            piece[:, columns] = run

    def unpack(self, piece: _ByteArray, encoding: str, blocks: list[_ByteArray], heads: slice) -> None:
        for run, columns in self._runs(blocks):
            run[heads] = piece[:, columns]

    def _runs(self, blocks: list[_ByteArray]) -> Iterator[tuple[_ByteArray, slice]]:
        """Yield a view of each run, with a row for each head, and the columns that it has in a piece."""
        column = 0
        for block, runs in zip(blocks, self._layouts, strict=True):
            start = 0
            for size in map(F32.size, runs):
                yield block[start : start + self.heads * size].reshape(self.heads, size), slice(column, column + size)
                start += self.heads * size
                column += size
