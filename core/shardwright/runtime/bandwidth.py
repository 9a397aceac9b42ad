"""Measuring a link's bandwidth by a train of padding between two signed probes, which the receiver's kernel times.

The kernel's times do not depend on how busy the receiver is, and a sender that is held up abandons its train. The
padding is not signed, so it is dropped unread.
"""

import socket
import struct
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

_DATAGRAM_BYTES = 1200  # it fits the smallest MTU of IPv6, and so is never fragmented
_DATAGRAMS = 48
TRAIN_BYTES = _DATAGRAMS * _DATAGRAM_BYTES
_RECEIVE_BUFFER_BYTES = 2**20  # trains must not crowd out the probes that count packet loss
FIRST_TRAINS = 6  # to each peer, in quick succession
QUICK_ATTEMPTS = 30  # at those, since a sender that is always too slow must not send padding every second
_LONGEST_SENDING_SECONDS = 0.002  # so a sender's own pace never reads as less than 230 Mbit/s
_LEAST_TRAINS = 4
_TRAINS_KEPT = 12
_INTERVAL_SECONDS = 30  # between the later ones
_MOST_BYTES_PER_SECOND = 10e9 / 8  # a faster link passes a train in less time than a network card's batching takes
# Linux's options, which Python has no names for.
_UDP_SEGMENT = 103
_SO_TIMESTAMPNS = 35
_TIMESPEC = struct.Struct("@ll")
TIMESTAMP_BYTES = socket.CMSG_SPACE(_TIMESPEC.size)


@dataclass
class Trains:
    """The trains that have been sent to one peer, and how long those from it took to arrive."""

    _attempts: int = 0
    _attempted_at: float = 0
    _sent: int = 0
    _number: int = 0  # of the latest that began to arrive. A probe that is sent again has no higher one
    _began_at: float | None = None
    _seconds: deque[float] = field(default_factory=lambda: deque(maxlen=_TRAINS_KEPT))

    def is_due(self, now: float) -> bool:
        is_starting = self._sent < FIRST_TRAINS and self._attempts < QUICK_ATTEMPTS
        return is_starting or now - self._attempted_at >= _INTERVAL_SECONDS

    def on_attempt(self, now: float, is_whole: bool) -> None:
        self._attempts += 1
        self._attempted_at = now
        self._sent += is_whole

    def on_head(self, number: int, arrived_at: float) -> None:
        if number > self._number:
            self._number, self._began_at = number, arrived_at

    def on_tail(self, number: int, arrived_at: float) -> None:
        if number == self._number and self._began_at is not None:
            self._seconds.append(arrived_at - self._began_at)
            self._began_at = None

    @property
    def bytes_per_second(self) -> int | None:
        """Other traffic stretches many trains, and a late head shortens a few, so this goes by the first quartile."""
        if len(self._seconds) < _LEAST_TRAINS:
            return None
        seconds = sorted(self._seconds)[len(self._seconds) // 4]
        return int(TRAIN_BYTES / max(seconds, TRAIN_BYTES / _MOST_BYTES_PER_SECOND))


def prepare_for_trains(sock: socket.socket) -> None:
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, _RECEIVE_BUFFER_BYTES)
        if sys.platform == "linux":
            sock.setsockopt(socket.SOL_SOCKET, _SO_TIMESTAMPNS, 1)


def arrival_time(ancillary: list[tuple[int, int, bytes]]) -> float:
    """Return the Unix time at which the kernel received a datagram or, if it does not say, the present."""
    for level, kind, data in ancillary:
        if (level, kind, len(data)) == (socket.SOL_SOCKET, _SO_TIMESTAMPNS, _TIMESPEC.size):
            seconds, nanoseconds = _TIMESPEC.unpack(data)
            return float(seconds + nanoseconds / 1e9)
    return time.time()


def send_train(sock: socket.socket, address: Any, head: bytes, tail: bytes) -> bool:
    """Return whether all of the train was sent. The receiver ignores one that has no tail.

    After each send this thread may wait for a core or for the interpreter's lock, as it does while weights load. That
    wait would pass for the link's.
    """
    deadline = time.monotonic() + _LONGEST_SENDING_SECONDS
    try:
        sock.sendto(head, address)
        if time.monotonic() > deadline:
            return False
        _send_padding(sock, address)
        if time.monotonic() > deadline:
            return False
        sock.sendto(tail, address)
    except OSError:
        return False
    return True


def _send_padding(sock: socket.socket, address: Any) -> None:
    """It goes in one call where the kernel can do that, since Python's pace would pass for the link's."""
    padding, segmenting = bytes(TRAIN_BYTES), [(socket.IPPROTO_UDP, _UDP_SEGMENT, struct.pack("=H", _DATAGRAM_BYTES))]
    try:
        sock.sendmsg([padding], segmenting, 0, address)
    except BlockingIOError:
        raise
    except OSError:
        for _ in range(_DATAGRAMS):
            sock.sendto(padding[:_DATAGRAM_BYTES], address)
