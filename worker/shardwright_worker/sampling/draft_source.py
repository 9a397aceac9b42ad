"""What a draft model and a model's MTP layers have in common."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from shardwright_worker.sampling.sampler import Logits


class DraftQuery(NamedTuple):
    """A question for the logits of the token that follows a request's text."""

    request: int
    tokens: list[int]  # all that were accepted, the one that was just sampled included, and then the drafts so far
    accepted: int  # how many of them are not drafts
    needs_all: bool  # or else the TOP_K largest logits are enough
    alone: bool  # no other shard has work meanwhile


class DraftSource(ABC):
    """One session's way to a cheap estimate of the model's next logits. A poor estimate costs only time."""

    # Whether its drafts depend on the tokens alone, so that those beyond an accepted one are as good as new ones.
    keeps_drafts = False

    @abstractmethod
    def next_logits(self, query: DraftQuery) -> Logits | None:
        """Return the logits, which last until the next call, or None if it cannot draft any further just now."""

    def catch_up(self, query: DraftQuery) -> bool:
        """Do a bounded part of the work that keeps `next_logits` from answering, and return whether any was done.

        The result of the last step has left by then, but the next step may have to wait.
        """
        return False

    @abstractmethod
    def release(self, request: int) -> None:
        """Forget a request, which it may never have seen."""
