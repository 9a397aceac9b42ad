"""How much each worker's KV store has to hold, by the layers that it runs and those that it keeps copies of."""

from collections import Counter, defaultdict
from dataclasses import dataclass

from shardwright.api.capacity import ShardCapacity, whole_pages
from shardwright.api.holders import holders
from shardwright.api.plan import ReplicaPlan, Shard
from shardwright.api.spec import Spec
from shardwright.model.profile import LayerProfile, ModelProfile

_SNAPSHOTS = 8  # for each request, of sliding-window and recurrent layers
_FEWEST_SNAPSHOTS = 2  # one that has been copied, and one that is on its way
_BOOKKEEPING = 1 / 16  # of the pages' size, for their names and checksums
_Copy = tuple[Shard, range]  # whose layers, and which of them


@dataclass(frozen=True)
class StoreDemand:
    """The sizes at which one worker's KV store does more and more of its job."""

    least: int  # it protects one conversation of the whole context
    one_context: int  # it also has that conversation's earlier snapshots, and room for it after a loss
    wanted: int  # it has the same for the whole KV cache, and is a second tier


def store_demands(plan: ReplicaPlan, profile: ModelProfile, spec: Spec) -> list[StoreDemand]:
    """Returns the demand of each of the plan's shards, in order."""
    capacity = plan.capacity
    copies = _copies_by_holder(plan, spec)

    def held(tokens: int, snapshots: int, after_loss: bool) -> list[int]:
        by_layer = [_layer_bytes(layer, capacity, tokens, snapshots) for layer in profile.layers]
        if capacity.mtp and profile.mtp:  # its KV cache is copied with the last layer's
            by_layer[-1] += _layer_bytes(profile.mtp, capacity, tokens, snapshots)
        sizes = (
            _held_bytes(plan, shard, copies.get(shard.worker, []), profile, by_layer, after_loss)
            for shard in plan.shards
        )
        return [int(size * (1 + _BOOKKEEPING)) for size in sizes]

    least = held(plan.max_seq_len, _FEWEST_SNAPSHOTS, after_loss=False)
    one_context = held(plan.max_seq_len, _SNAPSHOTS, after_loss=True)
    whole_cache = held(plan.cache_tokens, _SNAPSHOTS * spec.max_concurrency, after_loss=True)
    # A small model computes a lost prefix quickly, so its second tier is not worth more RAM than its weights.
    weights = sum(layer.weights[plan.precision] for layer in profile.layers)
    wanted = [size + min(size, weights) for size in whole_cache]
    return [StoreDemand(*sizes) for sizes in zip(least, one_context, wanted, strict=True)]


def _layer_bytes(layer: LayerProfile, capacity: ShardCapacity, tokens: int, snapshots: int) -> int:
    cells = whole_pages(tokens)
    if window_cells := capacity.checkpoint_cells(layer.window):
        cells = min(snapshots * window_cells, cells)  # snapshots share the pages that they have in common
    return layer.cache_bytes(capacity.cache_precision) * cells + layer.state_bytes * snapshots


def _held_bytes(
    plan: ReplicaPlan, shard: Shard, copies: list[_Copy], profile: ModelProfile, by_layer: list[int], after_loss: bool
) -> int:
    def size(of: Shard, layers: range) -> int:
        if of.slice is None:
            return sum(by_layer[layers.start : layers.stop])
        return sum(of.slice.heads.scaled(by_layer[index], profile.layers[index].heads.units) for index in layers)

    held = size(shard, shard.layers) + sum(size(*copy) for copy in copies)
    if not (after_loss and copies):
        return held
    whole_model = sum(by_layer)
    if len(plan.shards) <= 3:  # two survivors hold all of each other's layers
        return max(held, whole_model)
    lost_by_node = Counter[str]()
    for owner, _ in copies:
        lost_by_node[owner.node] += size(owner, owner.layers)
    return min(held + max(lost_by_node.values()), whole_model)


def _copies_by_holder(plan: ReplicaPlan, spec: Spec) -> dict[str, list[_Copy]]:
    copies = defaultdict(list)
    for shard in plan.shards if spec.kv_cache.copies else []:
        for holder, layers in holders(shard, plan, [plan]).items():
            copies[holder].append((shard, layers))
        if len(plan.shards) == 1 and spec.replicas > 1:  # it holds another replica's copies, which are like its own
            copies[shard.worker].append((shard, shard.layers))
    return copies
