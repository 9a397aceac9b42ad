"""The layers of one model that each node has, so that a plan can avoid fetching and requantizing."""

from collections import defaultdict
from collections.abc import Iterable

from shardwright.api.caches import NodeCache, WeightRange
from shardwright.api.slices import Slice
from shardwright.api.spec import Precision


class CachedLayers:
    """An index of what the nodes' weight caches hold of one model."""

    def __init__(self, caches: Iterable[NodeCache] = (), model_digest: str = "") -> None:
        self.nodes: set[str] = set()  # that have any of it
        self.unreliable: set[str] = set()  # the nodes whose caches cannot be filled ahead of a load
        self._layers: dict[tuple[str, Precision, Slice | None], set[int]] = defaultdict(set)
        for cache in caches:
            if cache.problem:
                self.unreliable.add(cache.node)
            for held in cache.ranges:
                if held.model_digest == model_digest:
                    self.nodes.add(cache.node)
                    self._layers[cache.node, held.weights, held.slice].update(held.layers)

    def layers(self, node: str, precision: Precision, part: Slice | None = None) -> set[int]:
        found = self._layers.get((node, precision, part), set())
        if part and precision is Precision.FULL:  # a slice is read from the whole tensor
            return found | self.layers(node, precision)
        return found

    def holders(self, layer: int) -> set[str]:
        """Returns the nodes that have all of a layer, at any precision."""
        return {node for (node, _, part), layers in self._layers.items() if layer in layers and not part}

    def covers(self, node: str, wanted: WeightRange) -> bool:
        return self.layers(node, wanted.weights, wanted.slice).issuperset(wanted.layers)


def spans(layers: Iterable[int]) -> list[tuple[int, int]]:
    """Returns the start and the end of each run of consecutive layers."""
    runs: list[tuple[int, int]] = []
    for layer in sorted(set(layers)):
        if runs and runs[-1][1] == layer:
            runs[-1] = (runs[-1][0], layer + 1)
        else:
            runs.append((layer, layer + 1))
    return runs
