"""The records of the block manager: a request's block table, and the part of a prompt that is cached."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from shardwright_gateway.engine.checkpoint_policy import PlannedCheckpoint, Reuse


@dataclass(eq=False)
class PageReferences:
    """The reference counts of one page of the KV cache."""

    total: int = 0  # from running requests and from the prefix cache
    running: int = 0


@dataclass(eq=False)
class RequestBlocks:
    """A block table: the pages that the workers hold under one id, and the tokens in them.

    It belongs to a running request, to one that has ended and is in the prefix cache, or to a checkpoint.
    """

    request: int
    scope: bytes  # only prompts of the same scope may reuse it
    tokens: NDArray[np.int32]  # its prompt while it runs, and all that was computed once it is in the prefix cache
    sent: int = 0  # how many tokens are in the KV cache, or on their way there
    high_water: int = 0  # the most that there have been, rejected draft tokens included
    pages: list[PageReferences] = field(default_factory=list)
    unsettled: int = 0  # how far recurrent layers can go back from `high_water`, which is over drafts alone
    # `sent`, `high_water` and `unsettled` as they were when it asked for pages, until the workers have granted them
    before_reserving: tuple[int, int, int] | None = None
    source: "RequestBlocks | None" = None  # whose pages it began with, while it runs

    # The rest is for models with sliding-window or recurrent layers.
    prompt_length: int = 0  # the tokens that came from a client
    min_position: int = 0  # a checkpoint has only one window, so a request cannot go back beyond the one it began with
    parent: "RequestBlocks | None" = None  # the longest checkpoint that shares its pages
    planned: list[PlannedCheckpoint] = field(default_factory=list)  # that its prefill has still to reach, in order
    is_checkpoint: bool = False
    in_ram: bool = False  # any other takes one of the device's slots
    reuse: Reuse = field(default_factory=Reuse)

    def advance(self, tokens: int, end: int = 0) -> None:
        """Counts more tokens as sent. With the draft tokens that follow them they reach `end`."""
        self.sent += tokens
        self.high_water = max(self.high_water, end)
        self.unsettled = self.high_water - self.sent


class CachedPrefix(NamedTuple):
    """The start of a prompt that another request has in the KV cache, or soon will."""

    source: RequestBlocks | None
    length: int

    @property
    def is_being_computed(self) -> bool:
        return self.source is not None and (self.source.sent < self.length or self.source.before_reserving is not None)


NO_PREFIX = CachedPrefix(None, 0)


def common_length(first: NDArray[np.int32], second: NDArray[np.int32]) -> int:
    length = min(len(first), len(second))
    differing = first[:length] != second[:length]
    return int(differing.argmax()) if differing.any() else length
