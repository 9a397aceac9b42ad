"""Leader election among the operator's replicas, on a Kubernetes Lease.

The Python client's own election is not used. It goes by the wall clock, leads on past its deadline while a request
hangs, ends at the first refused connection, and never releases the Lease.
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
    """The election's periods, in seconds.

    A leader stops well before another may start, so their clocks need neither agree nor run equally fast.
    """

    lease_duration: float = 15  # another replica takes over a Lease that it has seen unchanged for this long
    renew_deadline: float = 10  # the leader stops if it could not renew for this long
    renew_period: float = 2
    retry_period: float = 1


class LeaderElection:
    """One replica's part in the election: it acquires, renews and releases the Lease."""

    def __init__(self, api: KubeApi, namespace: str, name: str, identity: str, timing: ElectionTiming) -> None:
        self.attempted_at = time.monotonic()  # when it last asked the API server
        self.failed_at = self.attempted_at  # when it last asked in vain
        self.has_read_lease = False
        self._api = api
        self._namespace = namespace
        self._name = name
        self._identity = identity
        self._timing = timing
        self._leads_until = 0.0
        self._is_disconnected = False
        self._observed_spec: Json = {}
        self._observed_since = 0.0

    def is_leader(self) -> bool:
        return time.monotonic() < self._leads_until

    async def run(self, work: Callable[[], Coroutine[None, None, None]], on_reconnect: Callable[[], None]) -> None:
        """Run `work` whenever this replica leads, until cancelled.

        `on_reconnect` is called when the API server answers again after a failure.
        """
        try:
            while True:
                await self._attempt(on_reconnect)
                if not self.is_leader():
                    await asyncio.sleep(self._timing.retry_period)
                    continue
                log.info("%s leads", self._identity)
                async with asyncio.TaskGroup() as tasks:
                    working = tasks.create_task(work())
                    try:
                        await self._renew_until_lost(on_reconnect)
                    finally:
                        self._leads_until = 0
                        working.cancel()
                log.warning("%s has lost the Lease, and stands by", self._identity)
        finally:
            await self._release()

    async def _renew_until_lost(self, on_reconnect: Callable[[], None]) -> None:
        with suppress(TimeoutError):
            while self.is_leader():
                period = self._timing.retry_period if self._is_disconnected else self._timing.renew_period
                async with asyncio.timeout(self._leads_until - time.monotonic()):
                    await asyncio.sleep(period)
                    await self._attempt(on_reconnect)

    async def _attempt(self, on_reconnect: Callable[[], None]) -> None:
        began = time.monotonic()
        self.attempted_at = began
        try:
            is_ours = await self._acquire_or_renew()
        except KubeApiError as error:
            if error.status == HTTPStatus.CONFLICT:  # the next attempt will show who was faster
                return
            if not self._is_disconnected:
                log.warning("cannot read or write the Lease %s/%s: %s", self._namespace, self._name, error)
            self._is_disconnected = True
            self.failed_at = time.monotonic()
            return
        self._leads_until = began + self._timing.renew_deadline if is_ours else 0
        if self._is_disconnected:
            log.info("the API server answers again")
            on_reconnect()
        self._is_disconnected = False
        self.has_read_lease = True

    async def _acquire_or_renew(self) -> bool:
        lease = await self._api.get(LEASES, self._namespace, self._name)
        # A Lease that was deleted still counts, since its holder may not know yet.
        spec = lease.get("spec", {}) if lease else self._observed_spec
        if spec != self._observed_spec:
            self._observed_spec = spec
            self._observed_since = time.monotonic()
        holder = spec.get("holderIdentity")
        has_expired = time.monotonic() - self._observed_since >= self._timing.lease_duration
        if holder and holder != self._identity and not has_expired:
            return False

        now = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        spec = spec | {"holderIdentity": self._identity, "renewTime": now}
        spec["leaseDurationSeconds"] = max(round(self._timing.lease_duration), 1)
        if holder != self._identity:
            spec |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        if lease:
            await self._api.replace(LEASES, lease | {"spec": spec})
        else:
            metadata = {"namespace": self._namespace, "name": self._name}
            await self._api.create(LEASES, {"metadata": metadata, "spec": spec})
        self._observed_spec = spec
        return True

    async def _release(self) -> None:
        """Give the Lease up, so that another replica need not wait for it to expire."""
        self._leads_until = 0
        with suppress(KubeApiError, TimeoutError):
            async with asyncio.timeout(self._timing.renew_period):
                lease = await self._api.get(LEASES, self._namespace, self._name)
                if lease and lease.get("spec", {}).get("holderIdentity") == self._identity:
                    await self._api.replace(LEASES, lease | {"spec": lease["spec"] | {"holderIdentity": ""}})
