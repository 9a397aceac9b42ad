"""Carrying out fetch orders, one at a time, in the time that loads and requests leave."""

import logging
import math
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from shardwright.errors import ShardwrightError
from shardwright.protocol.control import FetchOrder, Problem
from shardwright.sources import ReadContext
from shardwright_worker.caching.models import QUICK_ATTEMPTS
from shardwright_worker.caching.survey import Survey
from shardwright_worker.ggml.threads import Threads
from shardwright_worker.loading.supply import WeightSupply

log = logging.getLogger(__name__)
CACHE_OFF = "the weight cache is off, so every restart fetches the weights again; set SHARDWRIGHT_CACHE to a folder"
QUIET_SECONDS = 2.0  # without a step, after which a worker counts as idle
_CHECK_SECONDS = 0.25
_LONGEST_BACK_OFF = 5.0
_GIVEN_UP_SECONDS = 300.0  # after which an order that was given up is tried again
_PASSES = 3
_YIELD_SECONDS = 2.0


@dataclass
class Activity:
    """What the rest of the worker is doing, which background work gives way to."""

    is_loading: Callable[[], bool] = lambda: False
    idle_seconds: Callable[[], float] = lambda: math.inf  # since its last step

    @property
    def is_serving(self) -> bool:
        return self.idle_seconds() < QUIET_SECONDS


@dataclass(frozen=True)
class _GivenUp:
    why: str
    retry_at: float


class _InterruptedError(Exception):
    """The order has to give way, or is no longer wanted."""


class _NoRoomError(Exception):
    """The cache cannot keep the order's weights."""


class Fetcher:
    """The thread that fills the cache. An order is done for as long as the survey finds its weights on disk."""

    def __init__(
        self,
        survey: Survey,
        context: ReadContext,
        activity: Activity,
        threads: Threads,
        on_requantized: Callable[[], None],
    ) -> None:
        self.wake = threading.Event()
        self._survey = survey
        self._context = context
        self._activity = activity
        self._threads = threads
        self._on_requantized = on_requantized
        self._given_up: dict[FetchOrder, _GivenUp] = {}
        self._working = threading.Lock()
        self._order: FetchOrder | None = None  # the one that the next three are about
        self._progress = (0, 0)
        self._problem: Problem | None = None
        self._failures = 0
        self._retry_at = 0.0

    def fetched(self) -> list[FetchOrder]:
        demand = self._survey.demand
        if demand is None:
            return []
        done = self._survey.findings.held | self._given_up.keys()
        # A node is not ready for a plan before a gateway could start from it.
        return [
            order
            for order in demand.orders
            if order in done and (order.optional or demand.models[order.model].has_tried_text_files)
        ]

    def cache_problem(self) -> str | None:
        given_up = self._given_up
        return next(
            (given_up[order].why for order in self._unmet_orders() if order in given_up and not order.optional), None
        )

    def state(self) -> tuple[Problem | None, int, int]:
        """Return what holds up the order under way, and how many of how many bytes of it are done."""
        if self._order in self._unmet_orders() and self._order not in self._given_up:
            return self._problem, *self._progress
        return None, 0, 0

    def wait_until_stopped(self) -> None:
        """Let an order that is giving way commit what it has, so that a load does not fetch that again."""
        if self._working.acquire(timeout=_YIELD_SECONDS):
            self._working.release()

    def run(self) -> None:
        while True:
            self.wake.clear()
            order = self._next_order()
            if order is None or self._must_wait(order) or (order == self._order and time.monotonic() < self._retry_at):
                self.wake.wait(_CHECK_SECONDS if order else 4 * _CHECK_SECONDS)
                continue
            if order != self._order:
                self._start(order)
            with self._working:
                self._attempt(order)

    def _start(self, order: FetchOrder | None) -> None:
        self._progress = (0, 0)
        self._problem = None
        self._failures = 0
        self._retry_at = 0.0
        self._order = order

    def _unmet_orders(self) -> list[FetchOrder]:
        orders = self._survey.demand.orders if self._survey.demand else ()
        return [order for order in orders if order not in self._survey.findings.held]

    def _next_order(self) -> FetchOrder | None:
        unmet = self._unmet_orders()
        self._given_up = {order: entry for order, entry in self._given_up.items() if order in unmet}
        now = time.monotonic()
        due = (order for order in unmet if order not in self._given_up or self._given_up[order].retry_at <= now)
        return next(due, None)

    def _must_wait(self, order: FetchOrder) -> bool:
        return self._activity.is_loading() or (order.standby and self._activity.is_serving)

    def _attempt(self, order: FetchOrder) -> None:
        try:
            self._carry_out(order)
            self._start(None)
        except _InterruptedError:
            pass
        except _NoRoomError as error:
            why = (
                f"not all standby weights are cached: {error}" if order.standby and self._context.cache.is_on else error
            )
            self._survey.refresh()
            self._given_up = self._given_up | {order: _GivenUp(str(why), time.monotonic() + _GIVEN_UP_SECONDS)}
            self._start(None)
        except ShardwrightError as error:
            log.log(logging.DEBUG if self._failures else logging.WARNING, "cannot fetch weights ahead: %s", error)
            if order.optional:  # it must hold up neither a plan nor the orders after it
                self._given_up = self._given_up | {order: _GivenUp(str(error), time.monotonic() + _GIVEN_UP_SECONDS)}
                self._start(None)
                return
            self._problem = Problem(reason=error.reason, message=str(error))
            self._retry_at = time.monotonic() + min(2.0 ** min(self._failures, 10) / 2, _LONGEST_BACK_OFF)
            self._failures += 1

    def _carry_out(self, order: FetchOrder) -> None:
        demand = self._survey.demand
        if demand is None or order not in demand.orders:
            raise _InterruptedError
        model = demand.models[order.model]
        cache = self._context.cache.for_job(order.standby)

        def poll() -> None:
            nonlocal demand
            if self._must_wait(order):
                raise _InterruptedError
            if self._survey.demand is not demand:
                demand = self._survey.demand
                # An order for the same weights that has become urgent, or has ceased to be, starts where this ends.
                if self._next_order() not in (order, None) or order not in (demand.orders if demand else ()):
                    raise _InterruptedError
            if cache.write_failure:
                raise _NoRoomError(cache.write_failure)

        def record_progress(done: int, total: int) -> None:
            if done > self._progress[0]:
                self._problem = None
                self._failures = 0
            self._progress = (max(done, self._progress[0]), total)
            poll()

        def thread_count() -> int:
            return 1 if self._activity.is_serving else self._threads.count(alone=False)

        model.open(poll)
        pieces = model.pieces(order.range)
        context = replace(self._context, cache=cache, poll=poll, attempts=QUICK_ATTEMPTS)
        for passes in range(_PASSES + 1):
            self._survey.refresh()
            if order in self._survey.findings.held:
                return
            if not cache.is_on:
                raise _NoRoomError(CACHE_OFF)
            poll()
            if passes < _PASSES:
                with model.reading(context) as source:
                    supply = WeightSupply(source, context, thread_count, self._on_requantized)
                    supply.fill_cache(pieces, record_progress, copies_stored=model.is_remote)
        raise _NoRoomError("another process keeps removing weights from the cache; raise SHARDWRIGHT_CACHE_SIZE")
