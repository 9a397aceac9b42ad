"""What the ranks of a group send each other within a step: summands, and at last their logits."""

import numpy as np

from shardwright.api.slices import token_ids
from shardwright.api.spec import Precision
from shardwright.protocol import codecs
from shardwright.protocol import frames as wire
from shardwright.protocol.codecs import Floats
from shardwright.protocol.frames import HEADER, LinkError
from shardwright_worker.tensor_parallel.communicator import OUT_OF_STEP, Communicator


class _Frame:
    """Room for a Summand frame."""

    def __init__(self, epoch: int, rows: int, columns: int, precision: Precision) -> None:
        size = codecs.size(rows, columns, precision)
        self.header, self.data = wire.partial_sum_header(epoch, size), bytearray(HEADER.size + size)
        self.data[: HEADER.size] = self.header
        self.is_exact, self._form = precision is Precision.FULL, (rows, columns, precision)
        self._payload = memoryview(self.data)[HEADER.size :]
        self.values = codecs.unpack(self._payload, *self._form)  # if it is exact, these are its own bytes

    def pack(self, values: Floats) -> None:
        self._payload[:] = codecs.pack(values, self._form[2])

    def open(self) -> Floats:
        if not self.data.startswith(self.header):
            raise LinkError(OUT_OF_STEP)
        try:
            return self.values if self.is_exact else codecs.unpack(self._payload, *self._form)
        except (ValueError, IndexError):
            raise LinkError("a Summand frame is damaged") from None


class AllReduce:
    """Made once for all sums of a step, for each finds the processor's caches cold and every call counts."""

    def __init__(self, peers: Communicator, rows: int, columns: int) -> None:
        frames = [_Frame(peers.epoch, rows, columns, shard.group_link) for shard in peers.group]
        self._move, self._sent, (self._first, *self._rest) = peers.move, frames[peers.rank], frames
        self._transfers = [peers.sending(rank, self._sent.data) for rank in peers.links]
        self._transfers += [peers.receiving(rank, frames[rank].data) for rank in peers.links]
        self.own, self.total = self._sent.values, np.empty((rows, columns), np.float32)

    def add_up(self) -> None:
        """From `own` to `total`. All ranks add in one order, their own as the others get it, so all agree."""
        if not self._sent.is_exact:
            self._sent.pack(self.own)
        self._move(self._transfers)
        total = self._first.open()
        for frame in self._rest:
            total = np.add(total, frame.open(), self.total)


def add_up(peers: Communicator, own: Floats) -> Floats:
    once = AllReduce(peers, *own.shape)
    once.own[:] = own
    once.add_up()
    return once.total


def hand_in(peers: Communicator, logits: Floats, greedy: bool) -> None:
    """To rank 0, and exactly: rounding would change which token wins. If `greedy`, each row's best and its place."""
    if greedy:
        logits = np.array([(row[best := row.argmax()], best) for row in logits], np.float32)
    peers.send(0, wire.PartialSum(codecs.pack(logits, Precision.FULL)))


def collect(peers: Communicator, rows: int, vocab_size: int, greedy: bool) -> list[Floats]:
    """On rank 0: the logits of the others, by rank."""
    widths = [len(token_ids(shard.slice.vocabulary, vocab_size)) for shard in peers.group[1:] if shard.slice]
    frames = [_Frame(peers.epoch, rows, 2 if greedy else width, Precision.FULL) for width in widths]
    peers.move([peers.receiving(rank, frame.data) for rank, frame in enumerate(frames, start=1)])
    return [_spread(f.open(), width) if greedy else f.open() for f, width in zip(frames, widths, strict=True)]


def _spread(bests: Floats, width: int) -> Floats:
    logits = np.full((len(bests), width), -np.inf, np.float32)
    for row, (value, place) in zip(logits, bests.tolist(), strict=True):
        if not 0 <= place < width:
            raise LinkError("a Summand frame is damaged")
        row[int(place)] = value
    return logits
