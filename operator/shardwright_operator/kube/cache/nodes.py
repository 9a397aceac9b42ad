"""Each node with what holds a part of it. A site stays the same object while nothing about it changes."""

from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property

from shardwright.api import labels
from shardwright.records import Json
from shardwright_operator.planner.inventory.claims import Claims, read_claims

NamespacedName = tuple[str, str]  # an InferenceCluster's namespace and name
_NOBODY = ("", "")


@dataclass
class NodeState:
    node: Json
    pods: list[Json]
    clusters: list[Json]  # whose plans use it

    def claims(self, own: NamespacedName) -> dict[str, Claims]:
        return read_claims(self.pods, self.clusters, own) if own in self.tenants else self._all_claims

    @cached_property
    def _all_claims(self) -> dict[str, Claims]:
        name = self.node["metadata"]["name"]
        return {name: read_claims(self.pods, self.clusters, _NOBODY).get(name, Claims())}

    @cached_property
    def tenants(self) -> set[NamespacedName]:
        planned = {(item["metadata"]["namespace"], item["metadata"]["name"]) for item in self.clusters}
        tagged = (pod["metadata"] for pod in self.pods)
        return planned | {(item["namespace"], item["labels"].get(labels.CLUSTER, "")) for item in tagged}


class NodeStates:
    def __init__(self) -> None:
        self._sources: list[list[Json]] = [[], [], []]
        self._sites: dict[str, NodeState] = {}
        self._planned: dict[str, tuple[Json, list[str]]] = {}

    def read(self, nodes: list[Json], pods: list[Json], clusters: list[Json]) -> dict[str, NodeState]:
        """In order of name. The same dictionary until one of the lists is another."""
        if all(old is new for old, new in zip(self._sources, (nodes, pods, clusters), strict=True)):
            return self._sites
        pods_on, clusters_on = defaultdict(list), defaultdict(list)
        for pod in pods:
            pods_on[pod["spec"]["nodeName"]].append(pod)
        self._planned = {item["metadata"]["uid"]: self._nodes_of(item) for item in clusters}
        for cluster, names in self._planned.values():
            for name in names:
                clusters_on[name].append(cluster)
        sites = {}
        for name, node in sorted({node["metadata"]["name"]: node for node in nodes}.items()):
            site, old = NodeState(node, pods_on[name], clusters_on[name]), self._sites.get(name)
            sites[name] = old if old is not None and old == site else site
        self._sources, self._sites = [nodes, pods, clusters], sites
        return sites

    def _nodes_of(self, cluster: Json) -> tuple[Json, list[str]]:
        known = self._planned.get(cluster["metadata"]["uid"])
        return known if known and known[0] == cluster else (cluster, list(read_claims([], [cluster], _NOBODY)))
