"""What a model weighs, part by part: all that the planner knows of it."""

from shardwright.api.slices import Slice, token_ids
from shardwright.api.spec import Precision
from shardwright.records import Record

Sizes = dict[Precision, int]


class Divisible(Record):
    """Weights that a tensor-parallel group can share out, in so many equal units."""

    units: int = 1
    weights: Sizes = dict.fromkeys(Precision, 0)
    obstacle: str | None = None  # why they are a single unit, if their size is not the cause


class LayerProfile(Record):
    """The memory that one layer takes, and how a tensor-parallel group can split it."""

    weights: Sizes
    experts: Sizes | None = None  # of those, the routed experts, which may be kept in host RAM
    idle: Sizes | None = None  # of those, the experts that one token does not use
    lookup_table: Sizes | None = None  # of those, a table that is always in host RAM
    parameters: int = 0
    cache_bytes_per_token: int
    int8_cache_bytes_per_token: int | None = None
    window: int | None = None
    state_bytes: int = 0  # of recurrent state, for each request
    draft_bytes_per_token: int = 0  # of the inputs that it keeps of a draft token, if it is recurrent and can
    can_start_shard: bool = True  # not without a mixer, nor if it or a later layer reads an earlier one's KV cache
    reads_token_ids: bool = False  # no shard but the first can have it
    lacks_mixer: bool = False  # it is only a feed-forward block
    heads: Divisible = Divisible()  # its KV cache and its state go with them
    feed: list[Divisible] = [Divisible()]  # the feed-forward block; routed experts come last
    sums: int = 2  # the all-reduces that a group makes for one token

    def work(self, precision: Precision) -> int:
        """Return the bytes of weights that are read for one token."""
        return self.weights[precision] - (self.idle[precision] if self.idle else 0) - self.table_bytes(precision)

    def table_bytes(self, precision: Precision) -> int:
        return self.lookup_table[precision] if self.lookup_table else 0

    def expert_work(self, precision: Precision) -> int:
        """Return the part of `work` that is its routed experts."""
        return self.experts[precision] - self.idle[precision] if self.experts and self.idle else 0

    def cache_bytes(self, precision: Precision) -> int:
        """Return the bytes that one token takes in its KV cache."""
        if precision is Precision.INT8 and self.int8_cache_bytes_per_token:
            return self.int8_cache_bytes_per_token
        return self.cache_bytes_per_token

    def sliced(self, rank_slice: Slice) -> "LayerProfile":
        """Return the layer's profile on one rank of a tensor-parallel group."""
        heads, feed = rank_slice.heads, rank_slice.feed
        weights = dict(self.weights)
        for share, divisible in [(heads, self.heads), *((feed, each) for each in self.feed)]:
            for precision, size in divisible.weights.items():
                weights[precision] -= size - share.scaled(size, divisible.units)
        idle = self.idle
        if idle:
            expert_units = self.feed[-1].units
            idle = {precision: feed.scaled(size, expert_units) for precision, size in idle.items()}
        update = {
            "weights": weights,
            "experts": None,  # a group keeps them on its GPUs
            "idle": idle,
            "cache_bytes_per_token": heads.scaled(self.cache_bytes_per_token, self.heads.units),
            "int8_cache_bytes_per_token": heads.scaled(self.cache_bytes(Precision.INT8), self.heads.units),
            "state_bytes": heads.scaled(self.state_bytes, self.heads.units),
            "draft_bytes_per_token": heads.scaled(self.draft_bytes_per_token, self.heads.units),
        }
        return self.model_copy(update=update)


class ModelProfile(Record):
    """The memory that a model takes, in bytes. A gateway reports it to the operator as JSON."""

    layers: list[LayerProfile]
    embedding: Sizes
    head: Sizes  # the LM head
    tied: Sizes  # what is saved when one shard holds both
    staging: Sizes  # the most that loading one matrix takes beside it
    working_bytes_per_token: int
    vocab_size: int
    max_seq_len: int
    default_seq_len: int | None = None  # a shorter limit, unless the spec names a context
    link_bytes_per_token: int = 0
    beside_embedding: int = 0  # the part that is not split by vocabulary
    beside_head: int = 0  # likewise
    # With sparse attention, in place of masks: what each token of a step takes for each page of the longest context.
    sparse_bytes_per_page: int = 0
    mtp: LayerProfile | None = None  # its layer for multi-token prediction, which only an unsliced last shard can run

    def sliced(self, rank_slice: Slice) -> "ModelProfile":
        """Return the model's profile on one rank of a tensor-parallel group."""
        own_tokens = len(token_ids(rank_slice.vocabulary, self.vocab_size))

        def by_vocabulary(sizes: Sizes, unsplit: int) -> Sizes:
            return {
                precision: unsplit + (size - unsplit) * own_tokens // self.vocab_size
                for precision, size in sizes.items()
            }

        # Its own partial sum as values and as a frame, the total, and a partial sum from each other rank.
        all_reduce_bytes = (3 + rank_slice.heads.of) * self.link_bytes_per_token
        update = {
            "layers": [layer.sliced(rank_slice) for layer in self.layers],
            "embedding": by_vocabulary(self.embedding, self.beside_embedding),
            "head": by_vocabulary(self.head, self.beside_head),
            "tied": by_vocabulary(self.tied, 0),
            "mtp": None,
            "working_bytes_per_token": self.working_bytes_per_token + all_reduce_bytes,
        }
        return self.model_copy(update=update)

    @property
    def needs_slots(self) -> bool:
        """Whether its memory depends on how many requests run at once."""
        return any(layer.window or layer.state_bytes for layer in self.layers)

    @property
    def is_complete(self) -> bool:
        """Whether it is from this version. An earlier gateway's lacks the experts and the Int8 KV cache."""
        return all(layer.parameters for layer in self.layers)

    @property
    def has_experts(self) -> bool:
        return any(layer.experts for layer in self.layers)

    @property
    def is_float(self) -> bool:
        """Whether most of its weights are stored with 16 bits or more. A quantized file may have a few such."""
        full, int8 = (sum(layer.weights[each] for layer in self.layers) for each in (Precision.FULL, Precision.INT8))
        return int8 < 0.75 * full

    @property
    def is_recurrent(self) -> bool:
        return any(layer.state_bytes for layer in self.layers)

    @property
    def can_verify_drafts(self) -> bool:
        """Whether every layer can take back draft tokens that turn out to be wrong."""
        return all(layer.draft_bytes_per_token for layer in self.layers if layer.state_bytes)

    @property
    def cuts(self) -> list[int]:
        """The layers before which a shard may start or end."""
        return [*(index for index, layer in enumerate(self.layers) if layer.can_start_shard), len(self.layers)]
