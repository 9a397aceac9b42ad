"""The cached lists of Kubernetes objects, which all InferenceClusters share.

Unlike in an informer, a watch event only marks a list as stale, and the next reader lists again. A list that was
patched from events would keep the objects that were deleted during a gap in the watch.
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
    without_managed_fields,
)

log = logging.getLogger(__name__)
MANAGED_SELECTOR = f"{labels.MANAGED_BY}={FIELD_MANAGER}"  # the label selector for what the operator made
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_RESYNC_SECONDS = 300
_UNWATCHED_SECONDS = 20
# An API server that has just started forbids everything for a while, and so does a Role that is made anew.
_FORBIDDEN_GRACE_SECONDS = 60
_FORBIDDEN_RETRY_SECONDS = 3
_AGE_PER_READ_TIME = 50  # a list that nothing made stale is kept for this many times as long as it took to read


class Listing:
    """The cached list of one kind of object, in the given namespaces or, if none is given, in all."""

    def __init__(
        self,
        api: KubeApi,
        kind: ResourceKind,
        namespaces: Sequence[str] = (),
        trim: Callable[[Json], Json] = without_managed_fields,
        max_age: float = _RESYNC_SECONDS,
        **selectors: str,
    ) -> None:
        self._api = api
        self._kind = kind
        self._namespaces = namespaces
        self._trim = trim
        self._max_age = max_age
        self._selectors = selectors
        self._items: list[Json] = []
        self._read_began = 0.0
        self._read_seconds = 0.0
        self._is_stale = True
        self._forbidden_since: dict[str, float] = {}  # by namespace
        self._has_old_items = False  # whether some items date from before their namespace was forbidden
        self._lock = asyncio.Lock()
        self._by_owner: dict[str, list[Json]] | None = None

    def expire(self, before: float = math.inf) -> None:
        """Mark the list as stale, if its last read began before that time."""
        if self._read_began < before:
            self._is_stale = True

    async def items(self) -> list[Json]:
        """Return the items, listing again if need be. The list stays the same object until something in it changes."""
        async with self._lock:
            if self._is_stale or time.monotonic() - self._read_began >= self._allowed_age():
                await self._refresh()
            return self._items

    async def owned_by(self, uid: str) -> list[Json]:
        items = await self.items()
        if self._by_owner is None:
            self._by_owner = {}
            for item in items:
                for owner in item["metadata"].get("ownerReferences", []):
                    self._by_owner.setdefault(owner["uid"], []).append(item)
        return self._by_owner.get(uid, [])

    def _allowed_age(self) -> float:
        if self._has_old_items:
            return _FORBIDDEN_RETRY_SECONDS
        return min(max(self._max_age, _AGE_PER_READ_TIME * self._read_seconds), _RESYNC_SECONDS)

    async def _refresh(self) -> None:
        # These are set first, so that a change during the request is not lost.
        self._read_began = time.monotonic()
        self._is_stale = False
        try:
            items = await self._list()
        except BaseException:
            self.expire()
            raise
        self._read_seconds = time.monotonic() - self._read_began
        if items != self._items:
            self._items = items
            self._by_owner = None

    async def _list(self) -> list[Json]:
        if not self._namespaces:
            return await self._api.list(self._kind, trim=self._trim, **self._selectors)
        items: list[Json] = []
        self._has_old_items = False
        for namespace in self._namespaces:
            try:
                items += await self._api.list(self._kind, namespace, trim=self._trim, **self._selectors)
                self._forbidden_since.pop(namespace, None)
            except KubeApiError as error:
                if error.status != HTTPStatus.FORBIDDEN:  # a deleted namespace takes its Role along
                    raise
                since = self._forbidden_since.setdefault(namespace, time.monotonic())
                if time.monotonic() - since < _FORBIDDEN_GRACE_SECONDS:
                    items += [item for item in self._items if item["metadata"]["namespace"] == namespace]
                    self._has_old_items = True
                log.warning("%s; make the namespace and run helm upgrade, or take it out of `namespaces`", error)
        return items


class Lists:
    """Every list that the operator caches."""

    def __init__(self, api: KubeApi, namespaces: Sequence[str] = ()) -> None:
        self.clusters = Listing(api, CLUSTERS, namespaces)
        self.nodes = Listing(api, NODES, trim=trimming.node)
        self.our_pods = Listing(api, PODS, namespaces, label_selector=MANAGED_SELECTOR, field_selector=UNFINISHED)
        # Watching every pod would cost more than it gives: a new plan lists them afresh anyway.
        scheduled = f"spec.nodeName!=,{UNFINISHED}"
        self.all_pods = Listing(api, PODS, namespaces, trimming.pod, _UNWATCHED_SECONDS, field_selector=scheduled)
        self.owned = {
            name: Listing(api, kind, namespaces, label_selector=MANAGED_SELECTOR) for name, kind in OWNED.items()
        }
        self.node_states = NodeStates()

    def expire(self) -> None:
        for listing in (self.clusters, self.nodes, self.our_pods, self.all_pods, *self.owned.values()):
            listing.expire()
