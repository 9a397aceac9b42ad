"""What the weight cache holds of a model, in whole layers."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from shardwright.api.caches import WeightRange
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision
from shardwright.sources.disk_cache.cache import ContentKey, DiskCache
from shardwright.sources.ranges import ByteRange, RangeSet
from shardwright_worker.caching.models import AssignedModel
from shardwright_worker.loading.conversion import HeldPiece

_CLOCK_GRAIN_SECONDS = 2.0  # two changes that are closer than this may leave a folder with the same date
_RELIST_SECONDS = 60.0  # an entry can also be damaged in place
RangesOf = Callable[[str], RangeSet]
_Place = tuple[str, ByteRange]  # a folder of the cache, and a range in it


class _FolderRanges(NamedTuple):
    changed_at: float
    listed_at: float
    ranges: RangeSet


class CacheIndex:
    """The ranges in each folder of the cache, whichever process wrote them. A folder is listed when it has changed."""

    def __init__(self, cache: DiskCache) -> None:
        self._cache = cache
        self._listings: dict[str, _FolderRanges] = {}

    def ranges(self, folder: str) -> RangeSet:
        changed_at = self._cache.changed_at(folder)
        if changed_at is None:
            self._listings.pop(folder, None)
            return RangeSet()
        now = time.time()
        listing = self._listings.get(folder)
        if not (
            listing
            and listing.changed_at == changed_at
            and max(changed_at + _CLOCK_GRAIN_SECONDS, now - _RELIST_SECONDS) < listing.listed_at
        ):
            listing = self._listings[folder] = _FolderRanges(changed_at, now, self._cache.ranges(folder))
        return listing.ranges


class CacheNeeds:
    """The bytes that must be in the cache for some pieces to load with no download and no requantizing."""

    def __init__(self, pieces: Iterable[HeldPiece], version: Callable[[str], str], copies_stored: bool) -> None:
        folder_of = functools.cache(lambda key: ContentKey(*key).folder)
        required = defaultdict[str, list[ByteRange]](list)
        self._either: list[list[_Place]] = []  # a slice of a tensor, or the whole that it can be cut from
        for held in pieces:
            if held.is_requantized:
                extents = [each.requantized_extent(version) for each in (held, held.uncropped()) if each]
            else:
                extents = held.stored_extents(version) if copies_stored else []
            places = [(folder_of(key), (start, end)) for key, start, end in extents]
            if held.is_requantized and len(places) > 1:
                self._either.append(places)
            else:
                for folder, span in places:
                    required[folder].append(span)
        self._required = [(folder, span) for folder, spans in required.items() for span in RangeSet(spans)]

    @property
    def places(self) -> list[_Place]:
        return [*self._required, *(place for places in self._either for place in places)]

    def are_met(self, ranges: RangesOf) -> bool:
        return all(ranges(folder).covers(*span) for folder, span in self._required) and all(
            any(ranges(folder).covers(*span) for folder, span in places) for places in self._either
        )


class ModelContents:
    """The needs of each layer of an open model. The first includes the embedding, and the last the LM head."""

    def __init__(self, model: AssignedModel) -> None:
        assert model.checkpoint
        self._model = model
        self._version = functools.cache(model.checkpoint.source.version)
        self._needs: dict[tuple[int, Precision, Slice | None], CacheNeeds] = {}

    def places(self, wanted: WeightRange) -> list[_Place]:
        return [place for layer in wanted.layers for place in self._of(layer, wanted.weights, wanted.slice).places]

    def holds(self, wanted: WeightRange, ranges: RangesOf) -> bool:
        return all(self._of(layer, wanted.weights, wanted.slice).are_met(ranges) for layer in wanted.layers)

    def cached(self, weights: Precision, rank_slice: Slice | None, ranges: RangesOf) -> Iterator[WeightRange]:
        """Yield the longest runs of layers that the cache holds."""
        every_layer = range(self._model.layer_count(rank_slice))
        runs = groupby(every_layer, lambda layer: self._of(layer, weights, rank_slice).are_met(ranges))
        for is_held, run in runs:
            if is_held:
                layers = list(run)
                yield self._range(layers[0], layers[-1] + 1, weights, rank_slice)

    def _range(self, start: int, end: int, weights: Precision, rank_slice: Slice | None) -> WeightRange:
        digest = self._model.digest
        return WeightRange(model_digest=digest, layer_start=start, layer_end=end, weights=weights, slice=rank_slice)

    def _of(self, layer: int, weights: Precision, rank_slice: Slice | None) -> CacheNeeds:
        if (layer, weights, rank_slice) not in self._needs:
            pieces = self._model.pieces(self._range(layer, layer + 1, weights, rank_slice))
            self._needs[layer, weights, rank_slice] = CacheNeeds(pieces, self._version, self._model.is_remote)
        return self._needs[layer, weights, rank_slice]
