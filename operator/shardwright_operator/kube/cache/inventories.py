"""An InferenceCluster's fleet, of which only the nodes that changed are read again."""

import time

from shardwright.api.spec import Spec
from shardwright.records import Json
from shardwright_operator.kube.cache.lists import Lists
from shardwright_operator.kube.cache.nodes import NamespacedName, NodeState
from shardwright_operator.planner.inventory.nodes import Inventory, read_fleet

# Any change to a fleet has every InferenceCluster plan again, and every new plan is such a change. So news of nodes
# that one does not use waits this long for each node and InferenceCluster: 25 s with 500 and 50.
_REST_SECONDS = 0.001


class InventoryReader:
    def __init__(self, lists: Lists) -> None:
        self._lists = lists
        self._looked = self._changed = 0.0
        self._spec: Spec | None = None
        self._sites: dict[str, NodeState] = {}
        self._parts: dict[str, Inventory] = {}
        self._fleet = Inventory(())

    async def read(self, own: NamespacedName, spec: Spec, clusters: list[Json], fresh: bool) -> Inventory:
        """With `fresh`, from lists read since the last look. So those that queue for the planning lock share one."""
        lists = self._lists
        for listing in (lists.nodes, lists.all_pods) * fresh:
            listing.expire(before=self._looked)
        sites = lists.sites.read(await lists.nodes.items(), await lists.all_pods.items(), clusters)
        self._looked = time.monotonic()
        if spec != self._spec:
            self._spec, self._sites = spec, {}
        elif sites is self._sites or (not fresh and self._can_wait(own, sites, len(clusters))):
            return self._fleet
        parts = {}
        for name, site in sites.items():
            is_known = site is self._sites.get(name)
            parts[name] = self._parts[name] if is_known else read_fleet([site.node], site.claims(own), spec)
        pools = tuple(pool for part in parts.values() for pool in part.pools)
        excluded = tuple(item for part in parts.values() for item in part.excluded)
        self._sites, self._parts, self._fleet = sites, parts, Inventory(pools, excluded)
        self._changed = self._looked
        return self._fleet

    def _can_wait(self, own: NamespacedName, sites: dict[str, NodeState], clusters: int) -> bool:
        if self._looked - self._changed >= _REST_SECONDS * len(sites) * clusters or self._sites.keys() - sites.keys():
            return False
        ours = (name for name, site in sites.items() if own in site.tenants)
        return all(name in self._sites and self._sites[name].node == sites[name].node for name in ours)
