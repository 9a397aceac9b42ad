"""The interfaces through which the KV cache and the decoder use a mixer or a feed-forward block of any kind."""

import functools
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from shardwright.api.capacity import ShardCapacity
from shardwright.model.layers.moe import MixtureOfExperts
from shardwright.model.layers.sparsity import Sparsity
from shardwright.model.storage import F16, TensorType
from shardwright_worker.ggml import AttentionShape, Graph, Tensor
from shardwright_worker.layers.builder import ModuleBuilder

SPARSE_TENSORS = 704  # the `extra_tensors` of sparse attention, most of which are those of its tiles


class CacheTensor(NamedTuple):
    """What a KV cache tensor holds for each head, as far as moving its pages to another kind of cache must know."""

    head_size: int  # values for each token
    is_keys: bool = False  # our CPU kernels keep those transposed
    rotation: int = 0  # the size of the Hadamard matrix that its values are multiplied by when the cache is quantized


@functools.cache
def hadamard_matrix(size: int) -> tuple[float, ...]:
    """Return Sylvester's Hadamard matrix, made orthonormal, row after row."""
    return tuple((-1) ** (row & column).bit_count() * size**-0.5 for row in range(size) for column in range(size))


@dataclass(frozen=True)
class StateSpec:
    """The tensors that a mixer needs on the device beside its weights. KvStorage allocates and manages them."""

    kv_cache: tuple[int, ...] = ()  # for each tensor, the values that a token takes; paged, or a sliding window
    cache_type: TensorType = F16  # of those tensors
    attention: AttentionShape | None = None  # what it asks of the attention back end, if it attends
    recurrent: tuple[int, ...] = ()  # for each F32 tensor, the values that a request takes; zeros at its start
    constants: tuple[tuple[float, ...], ...] = ()  # F32 vectors; layers share those that are equal
    last_tokens: int = 0  # of how many of a request's last tokens the recurrent state keeps the inputs
    cache_layout: tuple[CacheTensor, ...] = ()  # for each of `kv_cache`
    # Each of `recurrent` is a series of runs, and each run has so many values of one head after another.
    recurrent_layout: tuple[tuple[int, ...], ...] = ()
    variant: str = ""  # names what the capacity changes in its arithmetic, apart from rounding
    sparsity: Sparsity | None = None  # see `made_sparse`

    def made_sparse(self, sparsity: Sparsity) -> "StateSpec":
        """Add the entries and the recurrent state of sparse attention. All heads share those, so they count as one."""
        layouts = zip(self.cache_layout, self.kv_cache, strict=True)
        return replace(
            self,
            sparsity=sparsity,
            recurrent=sparsity.state_sizes,
            recurrent_layout=tuple((size,) for size in sparsity.state_sizes),
            cache_layout=tuple(layout._replace(head_size=size) for layout, size in layouts),
        )


class CacheAccess(Protocol):
    """An attention back end within one graph: where a step's keys and values go, and what its tokens attend to."""

    def write(self, shape: AttentionShape, kv_cache: list[Tensor], *rows: Tensor) -> None:
        """`rows` are the step's keys and its values, or its latents alone."""

    def attend(
        self, shape: AttentionShape, kv_cache: list[Tensor], queries: Tensor, sinks: Tensor | None
    ) -> Tensor: ...


class SparseAccess(Protocol):
    """One layer of sparse attention within one graph. `Sparsity` has the terms, and shapes are in ggml's order.

    The graph has room for as many groups as its tokens can complete. What it makes of the others is thrown away.
    """

    @property
    def group_count(self) -> int: ...

    @property
    def group_positions(self) -> Tensor:
        """The position of each group's own first token."""

    def groups(self, number: int, x: Tensor) -> Tensor:
        """Take (`pooled[number]`, tokens), and return the inputs of each entry: (`pooled[number]`, span, groups)."""

    def pool(self, values: Tensor, gates: Tensor | None) -> Tensor:
        """Average (size, span, groups) into (size, 1, groups), weighted by the softmax of any gates of that shape."""

    def pick(self, keys: Tensor, queries: Tensor, weights: Tensor | None) -> Tensor:
        """Store the groups' index keys, and return each token's picks.

        An entry's score is the sum over heads of weight * ReLU(query . key). `queries` are (index_dim, heads, tokens),
        and `weights` are (heads, tokens) or all 1. A positive factor on either changes no pick.
        """

    def over_tokens(self, picks: Tensor) -> CacheAccess:
        """Return the layer's KV cache, in which each token attends to its picked groups and its unfinished one."""

    def attend_entries(
        self, queries: Tensor, recent: Tensor, entries: Tensor | None, picks: Tensor | None, sinks: Tensor | None
    ) -> Tensor:
        """Store the tokens' `recent` keys and the groups' `entries`, and attend to the window and the entries.

        `queries` and the result are (head_dim, heads, tokens). Without picks, a token sees every complete entry.
        """


@dataclass(frozen=True)
class PrefillPadding:
    """The inputs that tell a recurrent layer where one request's tokens end and the padding begins."""

    is_token: Tensor  # for each row, 1 or 0
    last_rows: Tensor  # the rows of the last `StateSpec.last_tokens` tokens


@dataclass(frozen=True)
class DraftRows:
    """Where a recurrent layer keeps the inputs of a step with draft tokens, and which of those it runs on."""

    logs: list[Tensor]  # for each input of its recurrence
    written: Tensor  # the log's row for each row of the step
    replayed: Tensor  # the log's rows for the tokens that the state lacks, and then padding
    replayed_rows: int
    own: Tensor  # for each row of the step, its number among those


@dataclass(frozen=True)
class MixerState:
    """The tensors of a mixer's StateSpec, and the inputs of a graph that say where in them a step's tokens belong."""

    spec: StateSpec
    kv_cache: list[Tensor]  # those of its `kv_source_layer`, if it has one
    recurrent: list[Tensor]  # each has a row for each slot
    constants: list[Tensor]
    access: CacheAccess
    positions: Tensor | None  # of each token, if any layer attends
    slots: Tensor | None  # of each request, if any layer is recurrent
    requests: int  # in a recurrent layer; if there are several, each has one token
    padding: PrefillPadding | None  # if the layer is recurrent, and the last rows may be no tokens
    sparse: SparseAccess | None = None  # if its spec has a sparsity
    drafts: DraftRows | None = None  # if the layer is recurrent, and the step has draft tokens

    def write(self, graph: Graph, number: int, rows: Tensor) -> None:
        """Replace the requests' rows in one tensor of `recurrent`, unless some tokens may yet be taken back."""
        assert self.slots is not None
        if self.drafts is None:
            graph.set_rows(self.recurrent[number], rows, self.slots)


class MixerModule(ABC):
    """The worker's half of a kind of mixer: its state tensors and its graph."""

    extra_tensors = 0  # an upper bound on how many more it adds to a graph than attention does

    @abstractmethod
    def state_spec(self, capacity: ShardCapacity) -> StateSpec: ...

    @abstractmethod
    def build(self, builder: ModuleBuilder, state: MixerState, x: Tensor) -> Tensor:
        """Add its nodes for the normalized input `x`. The caller all-reduces the result."""

    def enter(self, builder: ModuleBuilder, state: MixerState, streams: Tensor) -> Tensor:
        """Add what it does to a model's several residual streams before its input is read from them."""
        return streams


class FeedForwardModule(ABC):
    """The worker's half of a kind of feed-forward block: its graph."""

    extra_tensors = 0  # an upper bound on how many more it adds to a graph than an MLP does
    moe: MixtureOfExperts | None = None  # its routed experts, if it has any

    @abstractmethod
    def build(self, builder: ModuleBuilder, x: Tensor) -> Tensor:
        """Add its nodes for the residual stream `x`, from its input norm to its last all-reduce."""
