"""Dealing a model's heads, width and vocabulary out to the shards of one tensor-parallel group."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from shardwright.api.slices import Share, Slice, vocabulary_units
from shardwright.api.spec import MAX_SHARDS, Precision
from shardwright.errors import SpecError
from shardwright.model.profile import ModelProfile
from shardwright_operator.planner.cost.memory import Footprint

_FINEST = 240  # parts; more would even out nothing that shows


@dataclass(frozen=True)
class ShareCounts:
    """How many of each there are to deal. Every shard must get one."""

    heads: int
    feed: int
    vocabulary: int

    @classmethod
    def of(cls, profile: ModelProfile) -> "ShareCounts":
        return cls(
            min(layer.heads.units for layer in profile.layers),
            min(_FINEST, *(block.units for layer in profile.layers for block in layer.feed)),
            min(_FINEST, vocabulary_units(profile.vocab_size)),
        )

    @property
    def largest_group(self) -> int:
        return min(self.heads, self.feed, self.vocabulary, MAX_SHARDS)

    @property
    def thinnest(self) -> Slice:
        heads, feed, vocabulary = (Share(start=0, end=1, of=n) for n in (self.heads, self.feed, self.vocabulary))
        return Slice(heads=heads, feed=feed, vocabulary=vocabulary)

    def check(self, size: int) -> None:
        most = self.largest_group
        if size <= most:
            return
        what = "key-value heads" if most == self.heads else "feed-forward width" if most == self.feed else "vocabulary"
        problem = f"the model cannot be cut for a group of {size}: its {what}, kept in whole quantization blocks, "
        if most == 1:
            raise SpecError(
                f"{problem}cannot be divided, so no group size works; set spec.parallelism.mode to Pipeline"
            )
        sizes = "2" if most == 2 else "2 or 3" if most == 3 else f"2 to {most}"
        raise SpecError(
            f"{problem}can be divided into {most} parts at most; a group of {sizes} would work, so ask for that many "
            "shards, or set spec.parallelism.mode to Hybrid with such a groupSize"
        )


def for_time(parts: ShareCounts, speeds: Sequence[float]) -> tuple[Slice, ...]:
    """All wait for the slowest at every sum, so a shard with more heads gains nothing by having less width."""
    return _slices(*(_deal(count, 1, speeds, [0] * len(speeds)) for count in vars(parts).values()))


def for_memory(
    parts: ShareCounts, profile: ModelProfile, precision: Precision, whole: Footprint, rooms: Sequence[float]
) -> tuple[Slice, ...]:
    """Bytes in proportion to `rooms`. The width evens out what the heads, being few, leave uneven."""
    sizes = (
        whole.cache_bytes + sum(layer.heads.weights[precision] for layer in profile.layers),
        sum(block.weights[precision] for layer in profile.layers for block in layer.feed),
        int(whole.weights[precision][0, -1]) - sum(layer.weights[precision] for layer in profile.layers),
    )
    loads = [0.0] * len(rooms)
    counts = vars(parts).values()
    return _slices(*(_deal(n, max(size, 1) / n, rooms, loads) for n, size in zip(counts, sizes, strict=True)))


def _deal(count: int, size: float, capacities: Sequence[float], loads: list[float]) -> list[Share]:
    """One part each, and then each to the shard that it fills the least. Adds them to `loads`."""
    dealt = [0] * len(loads)
    for part in range(count):
        ranks = [part] if part < len(loads) else range(len(loads))
        rank = min(ranks, key=lambda rank: (loads[rank] + size) / capacities[rank])
        dealt[rank] += 1
        loads[rank] += size
    return [Share(start=start, end=end, of=count) for start, end in pairwise(accumulate(dealt, initial=0))]


def _slices(*kinds: list[Share]) -> tuple[Slice, ...]:
    return tuple(Slice(heads=heads, feed=feed, vocabulary=ids) for heads, feed, ids in zip(*kinds, strict=True))
