"""An InferenceCluster's inventory of devices, built incrementally: only the nodes that changed are read again."""

import time
from collections.abc import Callable, Iterable
from functools import lru_cache

from shardwright.api.spec import Spec
from shardwright.records import Json
from shardwright_operator.kube.cache.lists import Lists
from shardwright_operator.kube.cache.nodes import NamespacedName, NodeState
from shardwright_operator.planner.inventory.nodes import read_inventory
from shardwright_operator.planner.inventory.pools import Inventory

# Any change to its inventory makes an InferenceCluster plan again, and every new plan changes the others' inventories.
# So a change to nodes that it does not use waits this long for each node and InferenceCluster: 25 s with 500 and 50.
_DEBOUNCE_SECONDS = 0.001


class InventoryReader:
    """The source of one InferenceCluster's inventory. It returns the same object until something has changed."""

    def __init__(self, lists: Lists, architectures: tuple[str, ...] = ()) -> None:
        """`architectures` are those that the workers' image runs on. If there are none, any will do."""
        self._lists = lists
        self._architectures = architectures
        self._read_at = 0.0
        self._rebuilt_at = 0.0
        self._spec: Spec | None = None
        self._nodes: dict[str, NodeState] = {}
        self._by_node: dict[str, Inventory] = {}
        self._inventory = Inventory(())

    async def read(self, own: NamespacedName, spec: Spec, clusters: list[Json], fresh: bool) -> Inventory:
        """Return the inventory of the InferenceCluster `own`.

        With `fresh`, the lists must be newer than this reader's last call. They need not be newer than this call, so
        the reconcilers that queue for the planning lock share one request.
        """
        lists = self._lists
        if fresh:
            lists.nodes.expire(before=self._read_at)
            lists.all_pods.expire(before=self._read_at)
        nodes = lists.node_states.read(await lists.nodes.items(), await lists.all_pods.items(), clusters)
        self._read_at = time.monotonic()
        if spec != self._spec:
            self._spec = spec
            self._nodes = {}
        elif nodes is self._nodes or (not fresh and self._can_debounce(own, nodes, len(clusters))):
            return self._inventory
        self._rebuild(own, spec, nodes)
        return self._inventory

    def vacated(self, own: NamespacedName) -> Callable[[frozenset[str]], Inventory]:
        """Return a function that gives the last inventory without the workers of some models, named NAMESPACE/NAME."""
        spec, nodes, by_node = self._spec, self._nodes, self._by_node
        assert spec is not None

        def inventory(full_names: frozenset[str]) -> Inventory:
            gone = {(namespace, name) for namespace, _, name in (each.partition("/") for each in full_names)}
            return _joined(
                self._read_node(own, spec, state.without(gone)) if state.tenants & gone else by_node[name]
                for name, state in nodes.items()
            )

        return inventory

    def _read_node(self, own: NamespacedName, spec: Spec, state: NodeState) -> Inventory:
        return _interned(read_inventory([state.node], state.claims(own), spec, self._architectures))

    def _rebuild(self, own: NamespacedName, spec: Spec, nodes: dict[str, NodeState]) -> None:
        by_node = {}
        for name, state in nodes.items():
            if state is self._nodes.get(name):
                by_node[name] = self._by_node[name]
            else:
                by_node[name] = self._read_node(own, spec, state)
        self._nodes = nodes
        self._by_node = by_node
        self._inventory = _joined(by_node.values())
        self._rebuilt_at = self._read_at

    def _can_debounce(self, own: NamespacedName, nodes: dict[str, NodeState], cluster_count: int) -> bool:
        """Say whether the changes may wait. They may not if a node is gone, or if one that `own` uses has changed."""
        is_overdue = self._read_at - self._rebuilt_at >= _DEBOUNCE_SECONDS * len(nodes) * cluster_count
        if is_overdue or self._nodes.keys() - nodes.keys():
            return False
        in_use = (name for name, state in nodes.items() if own in state.tenants)
        return all(name in self._nodes and self._nodes[name].node == nodes[name].node for name in in_use)


@lru_cache(maxsize=4096)
def _interned(inventory: Inventory) -> Inventory:
    """Return one object for all equal inventories. Most InferenceClusters see a node as the others do."""
    return inventory


def _joined(inventories: Iterable[Inventory]) -> Inventory:
    parts = list(inventories)
    pools = tuple(pool for inventory in parts for pool in inventory.pools)
    return Inventory(pools, tuple(item for inventory in parts for item in inventory.excluded))
