"""Lists from the API server, shared by all InferenceClusters.

A watch only marks a list as stale. One that was patched from events would keep objects deleted during a gap.
"""

import asyncio
import time

from shardwright import labels
from shardwright.records import Json
from shardwright_operator.kube.api import CLUSTERS, FIELD_MANAGER, NODES, OWNED, PODS, Api, Kind

OURS = f"{labels.MANAGED_BY}={FIELD_MANAGER}"
UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_RESYNC_SECONDS = 300
_UNWATCHED_SECONDS = 20


class Listing:
    def __init__(self, api: Api, kind: Kind, max_age: float = _RESYNC_SECONDS, **selectors: str) -> None:
        self._api, self._kind, self._max_age, self._selectors = api, kind, max_age, selectors
        self._items: list[Json] = []
        self._expires = 0.0
        self._lock = asyncio.Lock()

    def expire(self) -> None:
        self._expires = 0

    async def items(self) -> list[Json]:
        """The same list object until it is read again."""
        async with self._lock:
            if time.monotonic() >= self._expires:
                # Set first, so that a change during the request is not lost.
                self._expires = time.monotonic() + self._max_age
                try:
                    self._items = await self._api.list(self._kind, **self._selectors)
                except BaseException:
                    self.expire()
                    raise
            return self._items


class Lists:
    def __init__(self, api: Api) -> None:
        self.clusters = Listing(api, CLUSTERS)
        self.nodes = Listing(api, NODES)
        self.our_pods = Listing(api, PODS, label_selector=OURS, field_selector=UNFINISHED)
        # Watching every pod would cost more than it gives: a new plan lists them afresh anyway.
        self.all_pods = Listing(api, PODS, _UNWATCHED_SECONDS, field_selector=f"spec.nodeName!=,{UNFINISHED}")
        self.owned = {name: Listing(api, kind, label_selector=OURS) for name, kind in OWNED.items()}
