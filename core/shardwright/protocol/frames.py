"""The frames on links. docs/protocol.md describes the protocol, and wire.py has their byte layout."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from numpy.typing import NDArray

from shardwright.api.capacity import PAGE_CELLS
from shardwright.errors import ShardwrightError
from shardwright.protocol.drafts import Draft, DraftParams
from shardwright.protocol.kv_pages import PageFrame, Restore, Seal
from shardwright.protocol.sampling_params import SamplingParams
from shardwright.records import Record

MAX_STEP_TOKENS = 2048  # that a frame can hold; each plan has a limit of its own
PAGE_TOKENS = PAGE_CELLS  # the KV cache is allocated in pages of this size


class LinkError(ShardwrightError):
    """A link broke, or its peer refused or misbehaved."""

    reason = "LinkFailed"


class LinkRole(IntEnum):
    """What a connection to a worker is for."""

    STEPS = 0  # from the gateway or the worker before
    RESULTS = 1  # from the gateway to the last worker, which answers on it
    PEER = 2  # from a lower rank of the same tensor-parallel group
    LOADING = 3  # from a gateway that holds requests, to hear whether the worker's load advances
    WEIGHTS = 4  # from a member that reads this worker's weight cache; see weight_transfer.py
    LOOKUPS = 5  # from a gateway to any rank, to ask which pages it has; see kv_pages.py
    PAGES = 6  # from another worker's KV store to this one's


class Hello(Record):
    """The first frame on a link, in which the caller says what it wants."""

    role: LinkRole
    to: str  # the identity that the caller expects
    session: str = ""
    rank: int = 0  # a peer's


@dataclass(frozen=True)
class Welcome:
    """The answer to a Hello when the callee, and every worker after it, holds this epoch."""


@dataclass(frozen=True)
class Refusal:
    """The last frame on a link that cannot be served, with the reason."""

    message: str


@dataclass(frozen=True)
class Ping:
    """A frame that is passed along like a step, to show that an idle pipeline is whole."""


NOT_FINITE = -2  # the model's output held NaN or infinity
NO_ROOM = -3  # another gateway holds the cache
MUST_WAIT = -4  # its Reserve was refused. Nothing was computed, and it keeps what it had


@dataclass(frozen=True)
class BatchEntry:
    """One request's tokens in a step. They replace whatever the request had from `position` on."""

    request: int
    position: int
    tokens: int
    wanted: int = 0  # a token is chosen after each of this many of its last
    sampling: SamplingParams = field(default=SamplingParams())
    fault: int = 0  # if a worker could not run it; then it has no tokens
    logits_params: bytes = b""  # see shardwright.protocol.sampling_params
    # How many of the request's tokens, back from this entry's end, are drafts that a later entry may replace. These
    # are all of its own, and more, if it continues the drafts of entries whose results the gateway has not seen yet.
    drafts: int = 0
    draft_params: DraftParams | None = None

    @property
    def following(self) -> tuple[int, ...]:
        """The token after each of its own, as far as `draft_params` tells."""
        params = self.draft_params
        return params.tokens[self.position + 1 - params.start :][: self.tokens] if params else ()


@dataclass(frozen=True)
class Step:
    """A batch for the pipeline, with one row for each token of its entries: a token id, or activations."""

    entries: tuple[BatchEntry, ...]
    data: NDArray[Any]
    alone: bool = True  # no other shard has work meanwhile
    busy_seconds: float = field(default=0.0, compare=False)  # that the shards so far have spent on it
    leads: bool = False  # no step is ahead of it, so the first shard has it while the others wait
    trails: bool = False  # no step will follow before its result, so the last shard has it while the others wait

    def rows(self) -> Iterator[tuple[BatchEntry, slice]]:
        """Yields each entry with its rows of `data`."""
        start = 0
        for entry in self.entries:
            yield entry, slice(start, start + entry.tokens)
            start += entry.tokens


class TokenLogprobs(NamedTuple):
    """The logprob of one token, and those of the likeliest tokens in its place."""

    logprob: float
    top_logprobs: tuple[tuple[int, float], ...]  # the likeliest first


@dataclass(frozen=True)
class StepResult:
    """The last worker's answer to a step: for each entry, the tokens that it wanted or its fault."""

    tokens: tuple[tuple[int, ...], ...]
    logprobs: dict[int, list[TokenLogprobs]] = field(
        default_factory=dict
    )  # by the index of each entry that asked for them
    drafts: tuple[Draft, ...] = ()
    busy_seconds: float = field(default=0.0, compare=False)  # of all shards, without drafting; 0 if it is not known
    drafting_seconds: float = field(default=0.0, compare=False)
    was_delayed: bool = False  # the step may have waited behind the draft model's prefill, for an unknown time


@dataclass(frozen=True)
class PooledResult(StepResult):
    """The answer to a step of an embedding model, whose `tokens` hold only faults."""

    sums: tuple[bytes, ...] = ()  # for each entry, of its wanted tokens' final hidden states, in float32


@dataclass(frozen=True)
class Release:
    """A notice that a request has ended. Its KV cache is freed, or kept for prefix caching until a later Release."""

    request: int
    keep: bool = False


@dataclass(frozen=True)
class SharePrefix:
    """A notice that a new request begins with the first pages of another, or with all of a checkpoint.

    A checkpoint's slot is copied only at the request's first step, so the checkpoint must be kept until that is sent.
    """

    request: int
    source: int
    pages: int


@dataclass(frozen=True)
class SaveCheckpoint:
    """An order to keep a running request as it is now, under a new id: its pages shared, and its slot copied."""

    checkpoint: int  # from then on it is like the id of a request that has ended and is kept
    request: int
    pages: int  # that the request has filled, with no token beyond them
    in_ram: bool  # or else in a slot of the device that no request is using


@dataclass(frozen=True)
class Trim:
    """A notice that a request which has ended is now kept only as far as its first pages."""

    request: int
    pages: int


@dataclass(frozen=True)
class Reserve:
    """A claim on the KV cache for a whole prompt. It precedes the request's first step, which fails if it does."""

    request: int
    cached_tokens: int  # what the request should have already
    tokens: int  # what it needs in all
    arrived_at: int  # in nanoseconds of Unix time. When pages are short, the oldest request wins


@dataclass(frozen=True)
class Loading:
    """A worker's word on what it has still to do. A figure is 0 when it has no such work."""

    load_bytes: int  # of the shard that it is loading
    fetch_bytes: int  # of the weights that it is fetching to its node's cache, if a plan waits for them


class PlacedEntry(NamedTuple):
    """A batch entry with its block table, which rank 0 has allocated for the whole group."""

    position: int
    tokens: int
    slot: int
    pages: tuple[int, ...]  # more than it needs, after it has gone back
    drafts: int = 0


@dataclass(frozen=True)
class RankStep:
    """Rank 0's order to the rest of its group: rows for the layers or, with no entries, for the LM head."""

    data: NDArray[Any]
    entries: tuple[PlacedEntry, ...] = ()
    swaps: tuple[tuple[int, int], ...] = ()  # pages whose contents first change places
    alone: bool = True
    greedy: bool = False  # only the best of each row's logits is wanted


@dataclass(frozen=True)
class CopySlot:
    """Rank 0's order to the rest of its group to save or restore a checkpoint. Slots in host RAM are numbered last."""

    source: int
    target: int
    tokens: int  # that the slot has seen


@dataclass(frozen=True)
class PartialSum:
    """One rank's input to an all-reduce, or its share of the logits. The RankStep and the plan give its shape."""

    payload: bytes


CacheNotice = Release | SharePrefix | Reserve | SaveCheckpoint | Trim | Seal | Restore
GroupFrame = RankStep | CopySlot | PartialSum
Frame = Hello | Welcome | Refusal | Ping | Step | StepResult | Draft | CacheNotice | GroupFrame | Loading | PageFrame


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def is_short(new_pages: int, total_pages: int) -> bool:
    """Tells whether a request may pass an older one that waits for pages. Gateways and workers go by the same rule."""
    return new_pages <= max(total_pages // 8, 1)
