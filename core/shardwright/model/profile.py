"""What a model weighs, part by part: all that the planner knows of it."""

from shardwright.api.slices import Slice, token_ids
from shardwright.api.spec import Precision
from shardwright.records import Record

Sizes = dict[Precision, int]


class Divisible(Record):
    """Weights that a tensor-parallel group can share out, in so many equal units."""

    units: int = 1
    weights: Sizes = dict.fromkeys(Precision, 0)


class LayerProfile(Record):
    weights: Sizes
    idle: Sizes | None = None  # of those, the experts that one token does not use
    cache_bytes_per_token: int
    window: int | None = None
    state_bytes: int = 0  # recurrent, for each request
    can_start_shard: bool = True  # not if it, or a later layer, reads the cache of an earlier one
    heads: Divisible = Divisible()  # its cache and state go with them
    feed: list[Divisible] = [Divisible()]  # routed experts come last
    sums: int = 2  # that a group makes for one token

    def work(self, precision: Precision) -> int:
        """The bytes of weights that are read for one token."""
        return self.weights[precision] - (self.idle[precision] if self.idle else 0)

    def sliced(self, own: Slice) -> "LayerProfile":
        weights, idle, heads = dict(self.weights), self.idle, self.heads
        for share, block in [(own.heads, heads), *((own.feed, block) for block in self.feed)]:
            for precision, size in block.weights.items():
                weights[precision] -= size - share.scaled(size, block.units)
        update = {
            "weights": weights,
            "idle": idle and {key: own.feed.scaled(size, self.feed[-1].units) for key, size in idle.items()},
            "cache_bytes_per_token": own.heads.scaled(self.cache_bytes_per_token, heads.units),
            "state_bytes": own.heads.scaled(self.state_bytes, heads.units),
        }
        return self.model_copy(update=update)


class ModelProfile(Record):
    layers: list[LayerProfile]
    embedding: Sizes
    head: Sizes
    tied: Sizes  # what is saved when one shard holds both
    staging: Sizes  # the most that loading one matrix takes beside it
    working_bytes_per_token: int
    vocab_size: int
    max_seq_len: int
    link_bytes_per_token: int = 0
    beside_embedding: int = 0  # what is not cut by vocabulary
    beside_head: int = 0

    def sliced(self, own: Slice) -> "ModelProfile":
        """As one shard of a tensor-parallel group sees it."""
        ids = len(token_ids(own.vocabulary, self.vocab_size))

        def rows(sizes: Sizes, beside: int) -> Sizes:
            return {key: beside + (size - beside) * ids // self.vocab_size for key, size in sizes.items()}

        update = {
            "layers": [layer.sliced(own) for layer in self.layers],
            "embedding": rows(self.embedding, self.beside_embedding),
            "head": rows(self.head, self.beside_head),
            "tied": rows(self.tied, 0),
            # Its own summand as values and as a frame, the total, and one from each other shard.
            "working_bytes_per_token": self.working_bytes_per_token + (3 + own.heads.of) * self.link_bytes_per_token,
        }
        return self.model_copy(update=update)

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
