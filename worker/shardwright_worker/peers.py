"""One rank's links to the others of its tensor-parallel group, and the sums that go over them.

All ranks send at once, and a frame may be larger than a socket's buffers, so nothing here blocks on one link.
"""

import math
import os
import select
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from shardwright import codecs, wire
from shardwright.codecs import Floats
from shardwright.plan import Shard
from shardwright.slices import token_ids
from shardwright.spec import Precision
from shardwright.wire import Frame, LinkError, Order, Ping
from shardwright_worker.link import Link

# A sleeping core takes longer to wake than most sums take. While it spins, any other thread may have the core.
_SPIN_SECONDS = 0.002
_LOOK_UP_SECONDS = 1  # in case another thread closed the link just before the wait began
_START = wire.HEADER.size


@dataclass(slots=True)
class _Transfer:
    rank: int
    sending: bool
    left: memoryview


class Peers:
    def __init__(self, group: Sequence[Shard], rank: int, links: dict[int, Link], patience: float) -> None:
        """`links` are by rank. `patience` is for how many seconds it waits for a peer within a step."""
        self.group, self.rank, self.links, self._patience = group, rank, links, patience
        self._epoch, self._precision = next(iter(links.values())).epoch, group[rank].link
        for link in links.values():
            link.set_timeout(0)

    def close(self) -> None:
        for link in self.links.values():
            link.close()

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """A rank that stops halfway would leave the others at another sum, so the whole group starts again."""
        try:
            yield
        except BaseException:
            self.close()
            raise

    def give(self, order: Order) -> Order:
        """From rank 0. Returns the order as the others decode it."""
        frame = wire.encode(order, self._epoch, self._precision)
        self._move([_Transfer(rank, True, memoryview(frame)) for rank in self.links])
        if self._precision is Precision.FULL:
            return order
        decoded = wire.decode_body(wire.decode_header(frame[:_START])[0], frame[_START:])
        assert isinstance(decoded, Order)
        return decoded

    def ping(self) -> None:
        """From rank 0. Returns once all have answered."""
        with self.in_step():
            for rank in self.links:
                self.send(rank, Ping())
            if not all(self.receive(rank, self._patience) == Ping() for rank in self.links):
                raise LinkError("the shards of a group are out of step")

    def send(self, rank: int, frame: Frame) -> None:
        self._move([_Transfer(rank, True, memoryview(wire.encode(frame, self._epoch)))])

    def receive(self, rank: int, patience: float = math.inf) -> Frame:
        header = bytearray(_START)
        self._move([_Transfer(rank, False, memoryview(header))], patience)
        kind, epoch, length = wire.decode_header(bytes(header))
        body = bytearray(length)
        self._move([_Transfer(rank, False, memoryview(body))] * bool(length))
        return wire.admit(wire.decode_body(kind, bytes(body)), epoch, self._epoch)

    def add_up(self, own: Floats) -> Floats:
        """Each adds the same values in the same order, its own as the others get it, so all hold the same bits."""
        rows, columns = own.shape
        frames = {rank: self._room_for(rows, columns, self.group[rank].link) for rank in self.links}
        payload = codecs.pack(own, self._precision)
        frame = memoryview(wire.summand_header(self._epoch, len(payload)) + payload)
        sending = [_Transfer(rank, True, frame) for rank in frames]
        self._move(sending + [_Transfer(rank, False, each) for rank, each in frames.items()])
        frames[self.rank] = frame
        total = self._open(frames[0], rows, columns, self.group[0].link)
        with np.errstate(all="ignore"):
            for rank in range(1, len(frames)):
                total = total + self._open(frames[rank], rows, columns, self.group[rank].link)
        return total

    def hand_in(self, logits: Floats) -> None:
        """To rank 0, and exactly: rounding would change which token wins."""
        frame = wire.summand_header(self._epoch, logits.nbytes) + codecs.pack(logits, Precision.FULL)
        self._move([_Transfer(0, True, memoryview(frame))])

    def collect(self, rows: int, vocab_size: int) -> list[Floats]:
        """On rank 0: the logits of the others, by rank."""
        slices = {rank: shard.slice for rank, shard in enumerate(self.group) if rank and shard.slice}
        widths = {rank: len(token_ids(own.vocabulary, vocab_size)) for rank, own in slices.items()}
        frames = {rank: self._room_for(rows, width, Precision.FULL) for rank, width in widths.items()}
        self._move([_Transfer(rank, False, frame) for rank, frame in frames.items()])
        return [self._open(frame, rows, widths[rank], Precision.FULL) for rank, frame in frames.items()]

    def _room_for(self, rows: int, columns: int, precision: Precision) -> memoryview:
        return memoryview(bytearray(_START + codecs.size(rows, columns, precision)))

    def _open(self, frame: memoryview, rows: int, columns: int, precision: Precision) -> Floats:
        if frame[:_START] != wire.summand_header(self._epoch, len(frame) - _START):
            raise LinkError("the shards of a group are out of step")
        try:
            return codecs.unpack(frame[_START:], rows, columns, precision)
        except (ValueError, IndexError):
            raise LinkError("a Summand frame is damaged") from None

    def _move(self, transfers: list[_Transfer], patience: float = 0) -> None:
        since = None
        while True:
            for each in transfers:
                link = self.links[each.rank]
                try:
                    while each.left and (count := link.offer(each.left) if each.sending else link.take(each.left)):
                        each.left = each.left[count:]
                except (OSError, ValueError):
                    raise LinkError(f"the link to {self.group[each.rank].name} closed") from None
            if not (transfers := [each for each in transfers if each.left]):
                return
            now = time.monotonic()
            if now - (since := since or now) < _SPIN_SECONDS:
                os.sched_yield()
            elif (left := since + (patience or self._patience) - now) > 0:
                self._wait(transfers, min(left, _LOOK_UP_SECONDS))
            else:
                raise LinkError(f"{self.group[transfers[0].rank].name} did not answer in {self._patience:g} s")

    def _wait(self, transfers: list[_Transfer], seconds: float) -> None:
        events: dict[int, int] = {}
        for each in transfers:
            number = self.links[each.rank].fileno()
            events[number] = events.get(number, 0) | (select.POLLOUT if each.sending else select.POLLIN)
        if min(events) >= 0:
            watched = select.poll()
            for number, wanted in events.items():
                watched.register(number, wanted)
            watched.poll(seconds * 1000)
