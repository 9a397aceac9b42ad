"""The collectives of a tensor-parallel group: the all-reduce of partial sums, and gathering logits on rank 0."""

import numpy as np

from shardwright.api.slices import token_ids
from shardwright.api.spec import Precision
from shardwright.protocol import codecs
from shardwright.protocol.codecs import Floats
from shardwright.protocol.frames import LinkError, PartialSum
from shardwright.protocol.wire import HEADER, partial_sum_header
from shardwright_worker.tensor_parallel.communicator import OUT_OF_STEP, Communicator


class _PartialSumBuffer:
    """The bytes of one PartialSum frame, which are used again for each all-reduce."""

    def __init__(self, epoch: int, rows: int, columns: int, precision: Precision) -> None:
        size = codecs.size(rows, columns, precision)
        self.header = partial_sum_header(epoch, size)
        self.data = bytearray(HEADER.size + size)
        self.data[: HEADER.size] = self.header
        self.is_exact = precision is Precision.FULL
        self._encoding = (rows, columns, precision)
        self._payload = memoryview(self.data)[HEADER.size :]
        self.values = codecs.unpack(self._payload, *self._encoding)  # if it is exact, these are its own bytes

    def pack(self, values: Floats) -> None:
        self._payload[:] = codecs.pack(values, self._encoding[2])

    def decode(self) -> Floats:
        if not self.data.startswith(self.header):
            raise LinkError(OUT_OF_STEP)
        try:
            return self.values if self.is_exact else codecs.unpack(self._payload, *self._encoding)
        except (ValueError, IndexError):
            raise LinkError("a PartialSum frame is damaged") from None


class AllReduce:
    """An all-reduce in which each rank sends its partial sum to all others.

    One object serves a whole step, since each all-reduce finds the processor's caches cold and every call counts.
    """

    def __init__(self, communicator: Communicator, rows: int, columns: int) -> None:
        frames = [
            _PartialSumBuffer(communicator.epoch, rows, columns, shard.group_link) for shard in communicator.group
        ]
        self._transfer = communicator.transfer
        self._sent = frames[communicator.rank]
        self._first, *self._rest = frames
        self._transfers = [communicator.sending(rank, self._sent.data) for rank in communicator.links]
        self._transfers += [communicator.receiving(rank, frames[rank].data) for rank in communicator.links]
        self.partial_sum = self._sent.values
        self.total = np.empty((rows, columns), np.float32)

    def run(self) -> None:
        """Fill `total`. All ranks add in one order, their own `partial_sum` as the others get it, so all agree."""
        if not self._sent.is_exact:
            self._sent.pack(self.partial_sum)
        self._transfer(self._transfers)
        total = self._first.decode()
        for frame in self._rest:
            total = np.add(total, frame.decode(), self.total)


def all_reduce(communicator: Communicator, partial_sum: Floats) -> Floats:
    reducer = AllReduce(communicator, *partial_sum.shape)
    reducer.partial_sum[:] = partial_sum
    reducer.run()
    return reducer.total


def send_logits(communicator: Communicator, logits: Floats, greedy: bool) -> None:
    """Send logits to rank 0, unrounded so that the same token wins. If `greedy`, only each row's best and its index."""
    if greedy:
        logits = np.array(
            [(row[best], best) for row, best in zip(logits, logits.argmax(axis=1), strict=True)], np.float32
        )
    communicator.send(0, PartialSum(codecs.pack(logits, Precision.FULL)))


def gather_logits(communicator: Communicator, rows: int, vocab_size: int, greedy: bool) -> list[Floats]:
    """On rank 0, return the logits of the others, by rank."""
    widths = [len(token_ids(shard.slice.vocabulary, vocab_size)) for shard in communicator.group[1:] if shard.slice]
    frames = [_PartialSumBuffer(communicator.epoch, rows, 2 if greedy else width, Precision.FULL) for width in widths]
    communicator.transfer([communicator.receiving(rank, frame.data) for rank, frame in enumerate(frames, start=1)])
    return [
        _spread(frame.decode(), width) if greedy else frame.decode()
        for frame, width in zip(frames, widths, strict=True)
    ]


def _spread(maxima: Floats, width: int) -> Floats:
    logits = np.full((len(maxima), width), -np.inf, np.float32)
    for row, (value, index) in zip(logits, maxima.tolist(), strict=True):
        if not 0 <= index < width:
            raise LinkError("a PartialSum frame is damaged")
        row[int(index)] = value
    return logits
