"""Lists from the API server, shared by all InferenceClusters.

A watch only marks a list as stale. One that was patched from events would keep objects deleted during a gap.
"""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Sequence
from http import HTTPStatus

from shardwright.api import labels
from shardwright.records import Json
from shardwright_operator.kube.cache import trimming
from shardwright_operator.kube.cache.nodes import NodeStates
from shardwright_operator.kube.client.api import (
    CLUSTERS,
    FIELD_MANAGER,
    NODES,
    OWNED,
    PODS,
    KubeApi,
    KubeApiError,
    ResourceKind,
    without_managers,
)

log = logging.getLogger(__name__)
OURS = f"{labels.MANAGED_BY}={FIELD_MANAGER}"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_RESYNC_SECONDS = 300
_UNWATCHED_SECONDS = 20
_PASSING_SECONDS = 60  # an API server that has just started forbids everything, and so does a Role that is made anew
_FORBIDDEN_RETRY_SECONDS = 3
_REST = 50  # a list that nothing made stale rests for this many times as long as it took to read


class Listing:
    def __init__(
        self,
        api: KubeApi,
        kind: ResourceKind,
        namespaces: Sequence[str] = (),
        trim: Callable[[Json], Json] = without_managers,
        max_age: float = _RESYNC_SECONDS,
        **selectors: str,
    ) -> None:
        """With no namespaces, of all."""
        self._api, self._kind, self._namespaces, self._trim = api, kind, namespaces, trim
        self._max_age, self._selectors = max_age, selectors
        self._items: list[Json] = []
        self._began, self._took, self._is_stale = 0.0, 0.0, True
        self._forbidden: dict[str, float] = {}  # since when, by namespace
        self._kept_on = False  # whether some items are from before that
        self._lock = asyncio.Lock()
        self._by_owner: dict[str, list[Json]] | None = None

    def expire(self, before: float = math.inf) -> None:
        """If reading it began before that time."""
        self._is_stale |= self._began < before

    async def items(self) -> list[Json]:
        """The same list object until something in it changes."""
        async with self._lock:
            max_age = min(max(self._max_age, _REST * self._took), _RESYNC_SECONDS)
            if self._kept_on:
                max_age = _FORBIDDEN_RETRY_SECONDS
            if self._is_stale or time.monotonic() - self._began >= max_age:
                # Set first, so that a change during the request is not lost.
                self._began, self._is_stale = time.monotonic(), False
                try:
                    items = await self._read()
                except BaseException:
                    self.expire()
                    raise
                self._took = time.monotonic() - self._began
                if items != self._items:
                    self._items, self._by_owner = items, None
            return self._items

    async def owned_by(self, uid: str) -> list[Json]:
        items = await self.items()
        if self._by_owner is None:
            self._by_owner = {}
            for item in items:
                for owner in item["metadata"].get("ownerReferences", []):
                    self._by_owner.setdefault(owner["uid"], []).append(item)
        return self._by_owner.get(uid, [])

    async def _read(self) -> list[Json]:
        if not self._namespaces:
            return await self._api.list(self._kind, trim=self._trim, **self._selectors)
        items, self._kept_on = list[Json](), False
        for namespace in self._namespaces:
            try:
                items += await self._api.list(self._kind, namespace, trim=self._trim, **self._selectors)
                self._forbidden.pop(namespace, None)
            except KubeApiError as error:
                if error.status != HTTPStatus.FORBIDDEN:  # a deleted namespace takes its Role along
                    raise
                if time.monotonic() - self._forbidden.setdefault(namespace, time.monotonic()) < _PASSING_SECONDS:
                    items += [item for item in self._items if item["metadata"]["namespace"] == namespace]
                    self._kept_on = True
                log.warning("%s; make the namespace and run helm upgrade, or take it out of `namespaces`", error)
        return items


class Lists:
    def __init__(self, api: KubeApi, namespaces: Sequence[str] = ()) -> None:
        self.clusters = Listing(api, CLUSTERS, namespaces)
        self.nodes = Listing(api, NODES, trim=trimming.node)
        self.our_pods = Listing(api, PODS, namespaces, label_selector=OURS, field_selector=UNFINISHED)
        # Watching every pod would cost more than it gives: a new plan lists them afresh anyway.
        placed = f"spec.nodeName!=,{UNFINISHED}"
        self.all_pods = Listing(api, PODS, namespaces, trimming.pod, _UNWATCHED_SECONDS, field_selector=placed)
        self.owned = {name: Listing(api, kind, namespaces, label_selector=OURS) for name, kind in OWNED.items()}
        self.sites = NodeStates()

    def expire(self) -> None:
        for listing in (self.clusters, self.nodes, self.our_pods, self.all_pods, *self.owned.values()):
            listing.expire()
