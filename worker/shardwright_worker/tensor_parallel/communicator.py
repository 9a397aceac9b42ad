"""One rank's links to the others of its tensor-parallel group.

All ranks send at once, and a frame may be larger than a socket's buffers, so nothing here blocks on one link.
"""

import os
import select
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from shardwright.api.plan import Shard
from shardwright.api.spec import Precision
from shardwright.protocol import frames
from shardwright.protocol.frames import HEADER, Frame, LinkError, Ping, RankStep
from shardwright_worker.transport.link import Link

OUT_OF_STEP = "the shards of a group are out of step"
# A sleeping core takes longer to wake than most sums take. While it spins, any other thread may have the core.
_SPIN_SECONDS = 0.002
_LOOK_UP_SECONDS = 1  # in case another thread closed the link just before the wait began
Transfer = tuple[Callable[[memoryview], int], memoryview, int, int]  # how, what is left, the rank, what to poll for


class Communicator:
    def __init__(self, group: Sequence[Shard], rank: int, links: dict[int, Link], patience: float) -> None:
        """`links` are by rank. `patience` is for how many seconds it waits for a peer within a step."""
        self.group, self.rank, self.links, self._patience = group, rank, links, patience
        self.epoch, self.precision = next(iter(links.values())).epoch, group[rank].group_link
        for link in links.values():
            link.set_timeout(0)

    def close(self) -> None:
        for link in self.links.values():
            link.close()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A rank that stops halfway would leave the others at another sum, so the whole group starts again."""
        try:
            with np.errstate(over="ignore", invalid="ignore"):  # a sum that is not finite is reported with its step
                yield
        except BaseException:
            self.close()
            raise

    def give(self, order: RankStep) -> RankStep:
        """From rank 0. Returns the order as the others decode it."""
        precision = self.precision if order.entries else Precision.FULL  # as in a pipeline, the head's rows are exact
        frame = frames.encode(order, self.epoch, precision)
        self.move([self.sending(rank, frame) for rank in self.links])
        if precision is Precision.FULL:
            return order
        decoded = frames.decode_body(frames.decode_header(frame[: HEADER.size])[0], frame[HEADER.size :])
        assert isinstance(decoded, RankStep)
        return decoded

    def ping(self) -> None:
        """From rank 0. Returns once all have answered."""
        with self.in_step():
            for rank in self.links:
                self.send(rank, Ping())
            if not all(isinstance(self.receive(rank), Ping) for rank in self.links):
                raise LinkError(OUT_OF_STEP)

    def send(self, rank: int, frame: Frame) -> None:
        self.move([self.sending(rank, frames.encode(frame, self.epoch))])

    def receive(self, rank: int, idle: bool = False) -> Frame:
        """`idle` is whether it may be any time in coming."""
        header = bytearray(HEADER.size)
        self.move([self.receiving(rank, header)], idle)
        kind, epoch, length = frames.decode_header(bytes(header))
        if body := bytearray(length):
            self.move([self.receiving(rank, body)])
        return frames.admit(frames.decode_body(kind, bytes(body)), epoch, self.epoch)

    def sending(self, rank: int, data: bytes | bytearray) -> Transfer:
        return self.links[rank].offer, memoryview(data), rank, select.POLLOUT

    def receiving(self, rank: int, into: bytearray) -> Transfer:
        return self.links[rank].take, memoryview(into), rank, select.POLLIN

    def move(self, transfers: list[Transfer], idle: bool = False) -> None:
        """Returns once all are complete."""
        since = 0.0
        while True:
            left, moved = [], 0
            for carry, data, rank, event in transfers:
                try:
                    count = carry(data)
                except (OSError, ValueError):
                    raise LinkError(f"the link to {self.group[rank].name} closed") from None
                if count < len(data):
                    left.append((carry, data[count:], rank, event))
                    moved += count
            if not left:
                return
            transfers, now = left, time.monotonic()
            if moved or not since:
                since = now
            elif now - since < _SPIN_SECONDS:
                os.sched_yield()
            elif idle or now - since < self._patience:
                self._sleep(transfers, min(self._patience, _LOOK_UP_SECONDS))
            else:
                raise LinkError(f"{self.group[transfers[0][2]].name} did not answer in {self._patience:g} s")

    def _sleep(self, transfers: list[Transfer], seconds: float) -> None:
        events = Counter[int]()
        for _, _, rank, event in transfers:
            events[self.links[rank].fileno()] |= event
        if min(events) >= 0:
            watched = select.poll()
            for number, wanted in events.items():
                watched.register(number, wanted)
            watched.poll(seconds * 1000)
