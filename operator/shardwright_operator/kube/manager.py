"""One loop for each InferenceCluster, woken by what the watches see."""

import asyncio
import logging
import time
from collections.abc import Sequence

from shardwright.api import labels
from shardwright.records import Json, digest
from shardwright.runtime import logs
from shardwright_operator.kube.cache import trimming
from shardwright_operator.kube.cache.lists import Lists
from shardwright_operator.kube.certificate_store import KeyStore
from shardwright_operator.kube.client.api import KubeApi, KubeApiError
from shardwright_operator.kube.platform import KubePlatform
from shardwright_operator.kube.specs.templates import ChartSettings
from shardwright_operator.reconciler import Reconciler
from shardwright_operator.waiting import nap

log = logging.getLogger(__name__)
_RETRY_SECONDS = 2
_REWATCH_SECONDS = 4  # within which watches that expired together have all started again


class Manager:
    def __init__(self, api: KubeApi, settings: ChartSettings, namespaces: Sequence[str] = ()) -> None:
        self.lists = Lists(api, namespaces)
        self.is_running = False
        self._api, self._settings = api, settings
        self._planning = asyncio.Lock()
        self._changed = asyncio.Event()
        self._loops: dict[str, tuple[tuple[str, str], Reconciler, asyncio.Task[None]]] = {}
        self._clusters: dict[str, Json] = {}
        self._nodes: dict[str, str] = {}
        self._listed = self._doubt_at = 0.0

    def supervised(self) -> list[tuple[Json, Reconciler]]:
        """Each InferenceCluster as it was last listed, with its loop."""
        return [(self._clusters[uid], loop) for uid, (_, loop, _) in self._loops.items()]

    def stuck(self, since: float) -> list[str]:
        """What has ended, or has been at one turn since that time."""
        found = [
            "/".join(name)
            for name, loop, task in self._loops.values()
            if task.done() or (loop.busy_since or since) < since
        ]
        return found + ["the list of InferenceClusters"] * (self.is_running and self._listed < since)

    def doubt(self) -> None:
        """After a time in which the watches may have missed something."""
        self.lists.expire()
        self._changed.set()

    async def run(self) -> None:
        """It may be run again after it was cancelled."""
        self.is_running = True
        self.doubt()
        keys = KeyStore(self._api, self._settings)  # anew, since another replica may have renewed them
        try:
            while True:
                self._listed = time.monotonic()
                self._changed.clear()
                try:
                    self._keep(await self.lists.clusters.items(), keys)
                except KubeApiError as error:
                    log.warning("cannot list InferenceClusters: %s", error)
                await nap(self._changed, _RETRY_SECONDS)
        finally:
            self.is_running = False
            tasks = [task for _, _, task in self._loops.values()]
            self._keep([], keys)
            await asyncio.gather(*tasks, return_exceptions=True)

    def _keep(self, clusters: list[Json], keys: KeyStore) -> None:
        # Owner references clean up after a deleted one, so there is no finalizer to hang on.
        live = {item["metadata"]["uid"]: item for item in clusters if "deletionTimestamp" not in item["metadata"]}
        self._clusters = live
        for uid in self._loops.keys() - live.keys():
            self._loops.pop(uid)[2].cancel()
        for uid in live.keys() - self._loops.keys():
            loop = Reconciler(KubePlatform(self._api, self.lists, self._settings, self._planning, uid, keys))
            namespace, name = live[uid]["metadata"]["namespace"], live[uid]["metadata"]["name"]
            with logs.fields(namespace=namespace, model=name):
                self._loops[uid] = ((namespace, name), loop, asyncio.create_task(loop.run()))

    def notice(self, body: Json, deleted: bool, relisted: bool = False) -> None:
        """Mark what an event makes stale, and wake the loops that it concerns.

        A watch that expired lists its objects again, and says nothing of those that went meanwhile. If none is
        left it says nothing at all, so one that lists again casts doubt on every kind.
        """
        if relisted and time.monotonic() > self._doubt_at:
            self._doubt_at = time.monotonic() + _REWATCH_SECONDS
            asyncio.get_running_loop().call_later(_REWATCH_SECONDS, self.doubt)
        kind, metadata = body["kind"], body["metadata"]
        concerned = (metadata.get("namespace"), metadata.get("labels", {}).get(labels.CLUSTER))
        if kind == "Node":
            if self._is_heartbeat(body, deleted) and not relisted:
                return
            self.lists.nodes.expire()
        elif kind == "Pod":
            self.lists.our_pods.expire()
            if deleted:  # another InferenceCluster may be waiting for its GPU
                self.lists.all_pods.expire()
        elif kind in self.lists.owned:
            self.lists.owned[kind].expire()
        else:
            self.lists.clusters.expire()
            self._changed.set()
            concerned = (metadata["namespace"], metadata["name"])
        for key, loop, _ in self._loops.values():
            if kind == "Node" or key == concerned:
                loop.wake()

    def _is_heartbeat(self, node: Json, deleted: bool) -> bool:
        name = node["metadata"]["name"]
        before = self._nodes.pop(name, None)
        if not deleted:
            self._nodes[name] = digest(trimming.node(node))
        return not deleted and before == self._nodes[name]
