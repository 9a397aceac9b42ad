"""Which replica acts.

Not the client's own election, which goes by the wall clock, leads on past its deadline while a request hangs, ends at
the first refused connection, and never gives a Lease up.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from http import HTTPStatus

from shardwright.records import Json
from shardwright_operator.kube.client.api import LEASES, KubeApi, KubeApiError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ElectionTiming:
    """In seconds. A leader stops well before another may start, so clocks need not agree or run equally fast."""

    takeover: float = 15
    deadline: float = 10
    renewal: float = 2
    poll: float = 1


class LeaderElection:
    def __init__(self, api: KubeApi, namespace: str, name: str, holder: str, pace: ElectionTiming) -> None:
        self.tried = self.failed = time.monotonic()  # when it last asked the API server, and when in vain
        self.was_read = False
        self._api, self._namespace, self._name, self._holder, self._pace = api, namespace, name, holder, pace
        self._until = 0.0
        self._is_away = False
        self._seen: Json = {}  # its spec
        self._seen_since = 0.0

    def is_held(self) -> bool:
        return time.monotonic() < self._until

    async def lead(self, work: Callable[[], Coroutine[None, None, None]], on_return: Callable[[], None]) -> None:
        """Run `work` whenever the Lease is ours, until cancelled. `on_return`: the API server answers again."""
        try:
            while True:
                await self._try(on_return)
                if not self.is_held():
                    await asyncio.sleep(self._pace.poll)
                    continue
                log.info("%s leads", self._holder)
                async with asyncio.TaskGroup() as tasks:
                    working = tasks.create_task(work())
                    try:
                        await self._keep(on_return)
                    finally:
                        self._until = 0
                        working.cancel()
                log.warning("%s has lost the Lease, and stands by", self._holder)
        finally:
            await self._release()

    async def _keep(self, on_return: Callable[[], None]) -> None:
        with suppress(TimeoutError):
            while self.is_held():
                async with asyncio.timeout(self._until - time.monotonic()):
                    await asyncio.sleep(self._pace.poll if self._is_away else self._pace.renewal)
                    await self._try(on_return)

    async def _try(self, on_return: Callable[[], None]) -> None:
        self.tried = began = time.monotonic()
        try:
            self._until = began + self._pace.deadline if await self._claim() else 0
        except KubeApiError as error:
            if error.status != HTTPStatus.CONFLICT:  # the next look will show who was faster
                if not self._is_away:
                    log.warning("cannot read or write the Lease %s/%s: %s", self._namespace, self._name, error)
                self._is_away, self.failed = True, time.monotonic()
            return
        if self._is_away:
            log.info("the API server answers again")
            on_return()
        self._is_away, self.was_read = False, True

    async def _claim(self) -> bool:
        found = await self._api.get(LEASES, self._namespace, self._name)
        # One that was deleted still counts, since its holder may not know yet.
        spec = found.get("spec", {}) if found else self._seen
        if spec != self._seen:
            self._seen, self._seen_since = spec, time.monotonic()
        holder, now = spec.get("holderIdentity"), datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        if holder and holder != self._holder and time.monotonic() - self._seen_since < self._pace.takeover:
            return False
        spec = spec | {"holderIdentity": self._holder, "renewTime": now}
        spec["leaseDurationSeconds"] = max(round(self._pace.takeover), 1)
        if holder != self._holder:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        if found:
            await self._api.replace(LEASES, found | {"spec": spec})
        else:
            await self._api.create(
                LEASES, {"metadata": {"namespace": self._namespace, "name": self._name}, "spec": spec}
            )
        self._seen = spec
        return True

    async def _release(self) -> None:
        """So that another need not wait for it to run out."""
        self._until = 0
        with suppress(KubeApiError, TimeoutError):
            async with asyncio.timeout(self._pace.renewal):
                found = await self._api.get(LEASES, self._namespace, self._name)
                if found and found.get("spec", {}).get("holderIdentity") == self._holder:
                    await self._api.replace(LEASES, found | {"spec": found["spec"] | {"holderIdentity": ""}})
