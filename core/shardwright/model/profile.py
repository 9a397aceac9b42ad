"""What a model weighs, part by part: all that the planner knows of it."""

from shardwright.records import Record
from shardwright.spec import Precision

Sizes = dict[Precision, int]


class LayerProfile(Record):
    weights: Sizes
    idle: Sizes | None = None  # of those, the experts that one token does not use
    cache_bytes_per_token: int
    window: int | None = None
    state_bytes: int = 0  # recurrent, for each request
    can_start_shard: bool = True  # not if it, or a later layer, reads the cache of an earlier one

    def work(self, precision: Precision) -> int:
        """The bytes of weights that are read for one token."""
        return self.weights[precision] - (self.idle[precision] if self.idle else 0)


class ModelProfile(Record):
    layers: list[LayerProfile]
    embedding: Sizes
    head: Sizes
    tied: Sizes  # what is saved when one shard holds both
    staging: Sizes  # the most that loading one matrix takes beside it
    working_bytes_per_token: int
    vocab_size: int
    max_seq_len: int

    @property
    def needs_slots(self) -> bool:
        """Whether its memory depends on how many requests run at once."""
        return any(layer.window or layer.state_bytes for layer in self.layers)

    @property
    def is_recurrent(self) -> bool:
        return any(layer.state_bytes for layer in self.layers)

    @property
    def cuts(self) -> list[int]:
        """Where a shard may start or end."""
        return [*(index for index, layer in enumerate(self.layers) if layer.can_start_shard), len(self.layers)]
