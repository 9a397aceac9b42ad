"""Comparing the weight cache with what a worker's shards and orders need, and protecting that from eviction."""

import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field

from shardwright.api.caches import WeightRange
from shardwright.api.plan import ModelRef
from shardwright.api.spec import Precision
from shardwright.errors import ShardwrightError
from shardwright.protocol.control import FetchOrder
from shardwright.sources.disk_cache.keep_lists import KeepList, KeepListFile
from shardwright.sources.ranges import ByteRange, RangeSet
from shardwright_worker.caching.contents import CacheIndex, ModelContents
from shardwright_worker.caching.models import AssignedModel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Demand:
    """What an assignment asks of one worker's cache."""

    models: Mapping[ModelRef, AssignedModel] = field(default_factory=dict)
    shards: tuple[FetchOrder, ...] = ()  # each as the order that would fetch it
    orders: tuple[FetchOrder, ...] = ()
    drafts: frozenset[ModelRef] = frozenset()  # the models that nothing may wait for


@dataclass(frozen=True)
class Findings:
    """What was on disk at the last look."""

    cached: list[WeightRange] | None = None
    held: frozenset[FetchOrder] = frozenset()  # the shards and orders that are whole
    lacking: frozenset[FetchOrder] = frozenset()  # those that are not; the rest have a model that is not open


class Survey:
    """The last findings, so that a report touches no disk."""

    def __init__(self, index: CacheIndex, keep_list_file: KeepListFile | None) -> None:
        self.demand: Demand | None = None
        self.findings = Findings()
        self._index = index
        self._keep_list_file = keep_list_file
        self._keep_list: KeepList | None = None
        self._listed: object = None  # what the keep list was made from
        self._contents: dict[AssignedModel, ModelContents] = {}
        self._lock = threading.Lock()

    def refresh(self) -> None:
        with self._lock:
            if demand := self.demand:
                has_looked = all(
                    model.has_tried_opening for ref, model in demand.models.items() if ref not in demand.drafts
                )
                self._update_contents(demand)
                self._protect(demand)
                self.findings = self._look(demand, has_looked)

    def protect(self) -> None:
        """Bring only the keep list up to date, which a job needs before it writes."""
        with self._lock:
            if demand := self.demand:
                self._update_contents(demand)
                self._protect(demand)

    def _update_contents(self, demand: Demand) -> None:
        opened = (model for model in demand.models.values() if model.checkpoint)
        self._contents = {model: self._contents.get(model) or ModelContents(model) for model in opened}

    def _look(self, demand: Demand, has_looked: bool) -> Findings:
        ranges = functools.cache(self._index.ranges)
        cached: list[WeightRange] = []
        is_held: dict[FetchOrder, bool] = {}
        for model, contents in self._contents.items():
            wanted = [each for each in (*demand.shards, *demand.orders) if each.model == model.ref]
            slices = [(each.range.weights, each.range.slice) for each in wanted if each.range.slice]
            # Whatever is wrong with a range, the load or the order that needs it reports.
            for weights, rank_slice in dict.fromkeys([*((weights, None) for weights in Precision), *slices]):
                with suppress(ShardwrightError):
                    cached += contents.cached(weights, rank_slice, ranges)
            for each in wanted:
                with suppress(ShardwrightError):
                    is_held[each] = contents.holds(each.range, ranges)
        held = frozenset(each for each in is_held if is_held[each])
        return Findings(cached if has_looked else self.findings.cached, held, frozenset(is_held) - held)

    def _protect(self, demand: Demand) -> None:
        # Until a model is open, the list from before a restart knows better.
        if not self._keep_list_file or (demand.models and all(model.ref in demand.drafts for model in self._contents)):
            return
        inputs = (demand.shards, demand.orders, [(model, model.small_files) for model in self._contents])
        if inputs != self._listed:
            self._listed = inputs
            wanted = (*demand.shards, *demand.orders)
            in_use = [place for model in self._contents for place in model.small_files]
            in_use += self._places(demand, (each for each in wanted if not each.standby))
            standby = self._places(demand, (each for each in wanted if each.standby))
            if in_use or standby or self._keep_list:  # a model that needs no cache makes no folder
                self._keep_list = KeepList(in_use=_by_folder(in_use), standby=_by_folder(standby))
        if self._keep_list:
            try:
                self._keep_list_file.write(self._keep_list)
            except OSError as error:  # a write of weights fails too, and that is reported
                log.debug("cannot write the list of weights to keep: %s", error)

    def _places(self, demand: Demand, wanted: Iterable[FetchOrder]) -> list[tuple[str, ByteRange]]:
        places = []
        for each in wanted:
            if contents := self._contents.get(demand.models[each.model]):
                with suppress(ShardwrightError):
                    places += contents.places(each.range)
        return places


def _by_folder(places: Iterable[tuple[str, ByteRange]]) -> dict[str, list[ByteRange]]:
    grouped = defaultdict[str, list[ByteRange]](list)
    for folder, span in places:
        grouped[folder].append(span)
    return {folder: list(RangeSet(spans)) for folder, spans in grouped.items()}
