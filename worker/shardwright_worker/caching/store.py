"""A worker's side of its node's weight cache, as its shard manager and its reports see it."""

import threading
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from shardwright.api.caches import WeightRange
from shardwright.api.plan import ModelRef
from shardwright.errors import ModelError
from shardwright.model.checkpoint import Checkpoint
from shardwright.protocol.control import Assignment, FetchOrder, WorkerReport, identity
from shardwright.sources import ReadContext
from shardwright.sources.base import ReadCounts
from shardwright.sources.disk_cache.cache import DiskCache
from shardwright.sources.peers.directory import PeerDirectory
from shardwright.sources.waiting import Poll
from shardwright_worker.caching.contents import CacheIndex
from shardwright_worker.caching.fetcher import CACHE_OFF, Activity, Fetcher
from shardwright_worker.caching.models import AssignedModel
from shardwright_worker.caching.peer_server import PeerServer
from shardwright_worker.caching.survey import Demand, Survey
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.loading.supply import WeightSupply

_SURVEY_SECONDS = 2.0


class WeightStore:
    """The assigned models' weights, wherever they are. `run_survey` and `fetcher.run` each need a thread."""

    def __init__(self, name: str, threads: Threads, cluster_uid: str = "", peers: PeerDirectory | None = None) -> None:
        self.activity = Activity()
        self.counts = ReadCounts()
        self.tensors_requantized = 0
        self._name = name
        self._threads = threads
        self._bad_setting: str | None = None
        try:
            cache = DiskCache.from_environment()
        except ModelError as error:  # it is reported as the reason why no model opens
            self._bad_setting = str(error)
            cache = DiskCache(None, 0, 0)
        self._context = ReadContext(cache, peers or PeerDirectory(), self.counts)
        self._load_cache = cache  # as the latest load saw it
        self._changed = threading.Event()
        index = CacheIndex(cache)
        self._survey = Survey(index, cache.keep_list_file(identity(cluster_uid, name)))
        self.fetcher = Fetcher(self._survey, self._context, self.activity, threads, self._count_requantized)
        self.peer_server = PeerServer(cache, index, self._models, self.activity)

    def assign(self, assignment: Assignment) -> None:
        self._context.peers.set_addresses(assignment.addresses)
        mine = [(plan, shard) for plan in assignment.plans if (shard := plan.shard(self._name))]
        shards = tuple(FetchOrder(model=plan.model, range=WeightRange.of(plan, shard)) for plan, shard in mine)
        drafting = [plan for plan, shard in mine if shard.worker == plan.drafting_shard.worker]
        shards += tuple(FetchOrder(model=plan.model, range=WeightRange.of_mtp(plan)) for plan in drafting if plan.mtp)
        shards += tuple(FetchOrder.of_draft(plan.draft) for plan in drafting if plan.draft)
        orders = tuple(assignment.fetch.get(self._name, ()))
        refs = [each.model for each in (*shards, *orders)]
        # Another model with no commit is on a volume that this pod may not have, or is a typo that nobody has read.
        others = [assignment.model, *(plan.model for plan in assignment.plans)]
        refs += [ref for ref in others if ref.commit]
        refs = refs or others[-1:]
        needed = {*others, *(each.model for each in (*shards, *orders) if not each.optional)}
        # A worker that held a draft before can then give it to the one that holds it now.
        refs += [plan.draft.model for plan in assignment.plans if plan.draft and plan.draft.model.commit]
        before = self._survey.demand or Demand()
        models = {
            ref: before.models.get(ref) or AssignedModel(ref, self._new_context, self._changed)
            for ref in dict.fromkeys(refs)
        }
        for ref in before.models.keys() - models.keys():
            before.models[ref].retire()
        if (demand := Demand(models, shards, orders, frozenset(models.keys() - needed))) != self._survey.demand:
            self._survey.demand = demand
            self._changed.set()
            self.fetcher.wake.set()

    def run_survey(self) -> None:
        while True:
            self._changed.wait(_SURVEY_SECONDS)
            self._changed.clear()
            self._survey.refresh()

    @contextmanager
    def loading(self, ref: ModelRef, poll: Poll) -> Iterator[tuple[Checkpoint, WeightSupply]]:
        """Open a model for a load, which `activity.is_loading` must already show. `poll` raises to call it off."""
        model = self._survey.demand.models.get(ref) if self._survey.demand else None
        if model is None:
            poll()
            raise ModelError("the model is no longer assigned")
        self.fetcher.wait_until_stopped()
        checkpoint = model.open(poll)
        self._survey.protect()
        self._load_cache = self._context.cache.for_job()
        context = replace(self._context, cache=self._load_cache, poll=poll)
        with model.reading(context) as source:
            threads = partial(self._threads.count, alone=True)
            yield checkpoint, WeightSupply(source, context, threads, self._count_requantized)
        self._survey.refresh()  # so that no report has a loaded shard without its cached layers

    def add_to(self, report: WorkerReport) -> WorkerReport:
        fetch_problem, fetch_bytes, fetch_total_bytes = self.fetcher.state()
        fetched = [order.range for order in self.fetcher.fetched()]
        return report.model_copy(
            update={
                "cached": self._survey.findings.cached,
                "cache_problem": self._shard_problem() or self.fetcher.cache_problem(),
                "fetched": list(dict.fromkeys(fetched)),
                "fetch_problem": fetch_problem,
                "fetch_bytes": fetch_bytes,
                "fetch_total_bytes": fetch_total_bytes,
            }
        )

    def _shard_problem(self) -> str | None:
        shards = self._survey.demand.shards if self._survey.demand else ()
        if self._survey.findings.lacking.isdisjoint(each for each in shards if not each.optional):
            return None
        return self._load_cache.write_failure if self._load_cache.is_on else CACHE_OFF

    def _new_context(self) -> ReadContext:
        if self._bad_setting:
            raise ModelError(self._bad_setting)
        return replace(self._context, cache=self._context.cache.for_job())

    def _models(self) -> Collection[AssignedModel]:
        return self._survey.demand.models.values() if self._survey.demand else ()

    def _count_requantized(self) -> None:
        self.tensors_requantized += 1
