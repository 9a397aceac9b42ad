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
from shardwright.protocol import wire
from shardwright.protocol.frames import Frame, LinkError, Ping, RankStep
from shardwright.protocol.wire import HEADER
from shardwright_worker.transport.link import Link

OUT_OF_STEP = "the shards of a group are out of step"
# A sleeping core takes longer to wake than most all-reduces take. While it spins, any other thread may have the core.
_SPIN_SECONDS = 0.002
_LOOK_UP_SECONDS = 1  # in case another thread closed the link just before the wait began
Transfer = tuple[Callable[[memoryview], int], memoryview, int, int]  # how, what is left, the rank, what to poll for


class Communicator:
    """One rank's end of a tensor-parallel group: a non-blocking link to each other rank."""

    def __init__(self, group: Sequence[Shard], rank: int, links: dict[int, Link], timeout: float) -> None:
        """`links` are by rank. `timeout` is for how many seconds it waits for a peer within a step."""
        self.group = group
        self.rank = rank
        self.links = links
        self._timeout = timeout
        self.epoch = next(iter(links.values())).epoch
        self.precision = group[rank].group_link
        for link in links.values():
            link.set_timeout(0)

    def close(self) -> None:
        for link in self.links.values():
            link.close()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A rank that stops halfway would leave the others at another all-reduce, so the whole group starts again."""
        try:
            with np.errstate(over="ignore", invalid="ignore"):  # a sum that is not finite is reported with its step
                yield
        except BaseException:
            self.close()
            raise

    def broadcast(self, step: RankStep) -> RankStep:
        """Send a step from rank 0 to all others, and return it as the others decode it."""
        precision = self.precision if step.entries else Precision.FULL  # as in a pipeline, the LM head's rows are exact
        frame = wire.encode(step, self.epoch, precision)
        self.transfer([self.sending(rank, frame) for rank in self.links])
        if precision is Precision.FULL:
            return step
        decoded = wire.decode_body(wire.decode_header(frame[: HEADER.size])[0], frame[HEADER.size :])
        assert isinstance(decoded, RankStep)
        return decoded

    def ping(self) -> None:
        """From rank 0, ping all others and wait until they have answered."""
        with self.in_step():
            for rank in self.links:
                self.send(rank, Ping())
            if not all(isinstance(self.receive(rank), Ping) for rank in self.links):
                raise LinkError(OUT_OF_STEP)

    def send(self, rank: int, frame: Frame) -> None:
        self.transfer([self.sending(rank, wire.encode(frame, self.epoch))])

    def receive(self, rank: int, idle: bool = False) -> Frame:
        """Receive a frame. If `idle`, no step is under way, so there is no timeout."""
        header = bytearray(HEADER.size)
        self.transfer([self.receiving(rank, header)], idle)
        kind, epoch, length = wire.decode_header(bytes(header))
        if body := bytearray(length):
            self.transfer([self.receiving(rank, body)])
        return wire.admit(wire.decode_body(kind, bytes(body)), epoch, self.epoch)

    def sending(self, rank: int, data: bytes | bytearray) -> Transfer:
        return self.links[rank].offer, memoryview(data), rank, select.POLLOUT

    def receiving(self, rank: int, into: bytearray) -> Transfer:
        return self.links[rank].take, memoryview(into), rank, select.POLLIN

    def transfer(self, transfers: list[Transfer], idle: bool = False) -> None:
        """Carry out all the transfers at once, and return when they are complete."""
        since = 0.0
        while True:
            unfinished = []
            moved = 0
            for carry, data, rank, event in transfers:
                try:
                    count = carry(data)
                except (OSError, ValueError):
                    raise LinkError(f"the link to {self.group[rank].name} closed") from None
                if count < len(data):
                    unfinished.append((carry, data[count:], rank, event))
                    moved += count
            if not unfinished:
                return
            transfers = unfinished
            now = time.monotonic()
            if moved or not since:
                since = now
            elif now - since < _SPIN_SECONDS:
                os.sched_yield()
            elif idle or now - since < self._timeout:
                self._sleep(transfers, min(self._timeout, _LOOK_UP_SECONDS))
            else:
                raise LinkError(f"{self.group[transfers[0][2]].name} did not answer in {self._timeout:g} s")

    def _sleep(self, transfers: list[Transfer], seconds: float) -> None:
        events = Counter[int]()
        for _, _, rank, event in transfers:
            events[self.links[rank].fileno()] |= event
        if min(events) >= 0:
            watched = select.poll()
            for number, wanted in events.items():
                watched.register(number, wanted)
            watched.poll(seconds * 1000)
