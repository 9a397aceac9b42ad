"""An InferenceCluster's fleet, of which only the nodes that changed are read again."""

import time

from shardwright.planning.fleet import Fleet, read_fleet
from shardwright.records import Json
from shardwright.spec import Spec
from shardwright_operator.kube.lists import Lists
from shardwright_operator.kube.sites import Name, Site


class FleetReader:
    def __init__(self, lists: Lists) -> None:
        self._lists = lists
        self._looked = 0.0
        self._spec: Spec | None = None
        self._sites: dict[str, Site] = {}
        self._parts: dict[str, Fleet] = {}
        self._fleet = Fleet(())

    async def read(self, own: Name, spec: Spec, clusters: list[Json], fresh: bool) -> Fleet:
        """With `fresh`, from lists read since the last look. So those that queue for the planning lock share one."""
        lists = self._lists
        for listing in (lists.nodes, lists.all_pods) * fresh:
            listing.expire(before=self._looked)
        sites = lists.sites.read(await lists.nodes.items(), await lists.all_pods.items(), clusters)
        self._looked = time.monotonic()
        if spec != self._spec:
            self._spec, self._sites = spec, {}
        elif sites is self._sites:
            return self._fleet
        parts = {}
        for name, site in sites.items():
            is_known = site is self._sites.get(name)
            parts[name] = self._parts[name] if is_known else read_fleet([site.node], site.claims(own), spec)
        pools = tuple(pool for part in parts.values() for pool in part.pools)
        excluded = tuple(item for part in parts.values() for item in part.excluded)
        self._sites, self._parts, self._fleet = sites, parts, Fleet(pools, excluded)
        return self._fleet
