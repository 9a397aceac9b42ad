"""Linking the ranks of a tensor-parallel group, each with each, once for all sessions of an epoch.

Only rank 0 knows of sessions. It lends the cache and tells the others where each step goes, so they cannot disagree.
"""

import logging
import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack, suppress

from shardwright.api.plan import Shard
from shardwright.errors import ShardwrightError
from shardwright.protocol import frames
from shardwright.protocol.frames import Hello, LinkError, LinkRole, Ping, RankStep
from shardwright_worker.loading.shard_manager import ShardManager
from shardwright_worker.runner.model_runner import ModelRunner
from shardwright_worker.tensor_parallel.communicator import Communicator
from shardwright_worker.transport.link import Link

log = logging.getLogger(__name__)
GRACE_SECONDS = 5  # beyond a step's limit, by when the rank that is slow has been restarted
Dial = Callable[[Shard, Hello, int], Link]


class Groups:
    def __init__(self, holder: ShardManager, dial: Dial) -> None:
        self._holder, self._dial = holder, dial
        self._peers: dict[int, Communicator] = {}  # by epoch
        self._forming: dict[int, threading.Lock] = {}
        self._early: dict[tuple[str, int, int], Link] = {}  # from lower ranks, until rank 0 calls

    def end_stale(self) -> None:
        for epoch in [*self._forming, *self._peers]:
            if self._holder.stage(epoch) is None:
                self._forming.pop(epoch, None)
                if peers := self._peers.pop(epoch, None):
                    peers.close()

    def lead(self, epoch: int, stage: ModelRunner) -> Communicator:
        """On rank 0, for a new session. Returns once every rank has answered."""
        with self._forming.setdefault(epoch, threading.Lock()):
            if peers := self._peers.get(epoch):
                with suppress(LinkError):
                    stage.ping(peers)
                    return peers
            return self._link_up(epoch, uuid.uuid4().hex, {})

    def serve(self, link: Link, hello: Hello, stage: ModelRunner) -> None:
        """A link from a lower rank. Rank 0 calls each in turn, and each first calls all after it."""
        name, epoch, rank = hello.session, link.epoch, self._place(link.epoch)[1]
        if not 0 <= hello.rank < rank:
            raise LinkError(f"rank {hello.rank} has no link to this shard")
        if hello.rank:
            self._early[name, epoch, hello.rank] = link
            try:
                link.send(frames.Welcome())
                link.wait_for_hang_up()
            finally:
                self._early.pop((name, epoch, hello.rank), None)
            return
        lower = {other: self._early.get((name, epoch, other)) for other in range(1, rank)}
        if not all(lower.values()):
            raise LinkError("a link within the group has closed")
        peers = self._link_up(epoch, name, {0: link} | {other: each for other, each in lower.items() if each})
        try:
            peers.send(0, frames.Welcome())
            follow(peers, stage)
        except ShardwrightError as error:
            log.log(logging.INFO if isinstance(error, LinkError) else logging.WARNING, "leaving a group: %s", error)
        finally:
            peers.close()

    def _place(self, epoch: int) -> tuple[list[Shard], int]:
        plan, name = self._holder.plan(epoch), self._holder.name
        return next((group, rank) for group in plan.groups for rank, it in enumerate(group) if it.worker == name)

    def _link_up(self, epoch: int, name: str, links: dict[int, Link]) -> Communicator:
        (group, rank), assignment = self._place(epoch), self._holder.assignment
        assert assignment is not None
        with ExitStack() as undo:
            for other in range(rank + 1, len(group)):
                links[other] = self._dial(
                    group[other], Hello(role=LinkRole.PEER, to="", session=name, rank=rank), epoch
                )
                undo.callback(links[other].close)
            peers = Communicator(group, rank, links, assignment.timeouts.request_seconds + GRACE_SECONDS)
            undo.pop_all()
        if earlier := self._peers.get(epoch):
            earlier.close()
        self._peers[epoch] = peers
        self.end_stale()  # the epoch may have ended meanwhile
        return peers


def follow(peers: Communicator, stage: ModelRunner) -> None:
    while True:
        match frame := peers.receive(0, idle=True):
            case RankStep():
                stage.obey(frame, peers)
            case Ping():
                peers.send(0, frame)
            case _:
                raise LinkError(f"a {type(frame).__name__} frame has no place on this link")
