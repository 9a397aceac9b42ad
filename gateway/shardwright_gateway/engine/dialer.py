"""Dialling the plans that a replica could move to, for as long as it takes their workers to load."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from typing import Any, NamedTuple

from shardwright.api.plan import ReplicaPlan
from shardwright.protocol.control import Address
from shardwright.protocol.frames import LinkError
from shardwright_gateway.engine.session import Session

log = logging.getLogger(__name__)
OWN_FAILURE = "the gateway failed; its log has the cause"
_MIN_REDIAL_SECONDS = 0.1
_MAX_REDIAL_SECONDS = 2
_REDIAL_AFTER_BUG_SECONDS = 1  # so that one which comes every time does not flood the log
_REDIAL_SLOWDOWN = 1 / 50  # the pause grows by this share of the time spent trying


class _ConnectAttempt(NamedTuple):
    """A task that keeps trying to open a session on one plan, and the addresses of that plan's workers."""

    addresses: list[Address | None]
    task: asyncio.Task[None]


class Dialer:
    """One attempt for each plan that is wanted. An attempt ends when its plan serves, or is no longer wanted."""

    def __init__(
        self,
        open_session: Callable[[ReplicaPlan], Awaitable[Session]],
        hand_over: Callable[[Session], Awaitable[None]],
        on_session: Callable[[Session], None],
        on_failure: Callable[[str], None],
        start_task: Callable[[Coroutine[Any, Any, None], str], asyncio.Task[None]],
    ) -> None:
        """A plan is dialled again if `open_session` or `hand_over` raises, and `on_failure` then gets the cause."""
        self._open_session = open_session
        self._hand_over = hand_over
        self._on_session = on_session
        self._on_failure = on_failure
        self._start_task = start_task
        self._attempts: dict[int, _ConnectAttempt] = {}  # by epoch
        self._tried_epochs: set[int] = set()

    @property
    def has_untried_plan(self) -> bool:
        """This is true until it has found out, for each plan that it dials, whether that one serves."""
        return not self._attempts.keys() <= self._tried_epochs

    def dial(self, plans: Mapping[int, ReplicaPlan], addresses: Mapping[str, Address], serving_epoch: int) -> None:
        """Keeps trying each plan that is newer than the one in use, afresh whenever one of its workers moves."""
        self._tried_epochs &= plans.keys()
        wanted = {
            epoch: [addresses.get(shard.worker) for shard in plan.shards]
            for epoch, plan in plans.items()
            if epoch > serving_epoch
        }
        for epoch, attempt in list(self._attempts.items()):
            if wanted.get(epoch) != attempt.addresses:
                attempt.task.cancel()
                del self._attempts[epoch]
        for epoch in wanted.keys() - self._attempts.keys():
            task = self._start_task(self._connect(plans[epoch]), "connection")
            self._attempts[epoch] = _ConnectAttempt(wanted[epoch], task)

    def stop(self) -> None:
        for attempt in self._attempts.values():
            attempt.task.cancel()
        self._attempts.clear()

    async def _connect(self, plan: ReplicaPlan) -> None:
        began = time.monotonic()
        while True:
            try:
                session = await self._open_session(plan)
                self._tried_epochs.add(plan.epoch)
                await self._hand_over(session)
                break
            except LinkError as error:
                self._on_failure(str(error))
                self._tried_epochs.add(plan.epoch)
                pause = _MIN_REDIAL_SECONDS + (time.monotonic() - began) * _REDIAL_SLOWDOWN
                await asyncio.sleep(min(pause, _MAX_REDIAL_SECONDS))
            except Exception:  # no reason to restart the replica, which may be serving on an older plan
                log.exception("connecting to epoch %d failed", plan.epoch)
                self._on_failure(OWN_FAILURE)
                await asyncio.sleep(_REDIAL_AFTER_BUG_SECONDS)
        del self._attempts[plan.epoch]
        self._on_session(session)
