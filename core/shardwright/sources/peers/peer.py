"""The connections to one worker's weight cache, and what is known of its health."""

import logging
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from shardwright.protocol import wire
from shardwright.protocol.control import Address
from shardwright.protocol.frames import Hello, LinkError, LinkRole
from shardwright.protocol.weight_transfer import PeerAnswer, PeerRequest, ReadRequest, packet, read_packet
from shardwright.quantity import MIB
from shardwright.runtime.tls import Credentials
from shardwright.sources.base import Chunks

log = logging.getLogger(__name__)

CONNECT_SECONDS = 0.5  # a kernel accepts a connection however busy its processes are
ANSWER_SECONDS = 2.5
SLOWEST_BYTES_PER_SECOND = MIB
_BACKGROUND_SECONDS = 10.0  # for a peer that nobody waits for
_OVERDUE_SECONDS = 12.0  # longer than that, so a dead peer that is asked again and again stays overdue
_FIRST_REST_SECONDS = 1.0  # it doubles with each failed transfer
_LONGEST_REST_SECONDS = 30.0
_FAILURES = (OSError, LinkError, ValueError)


class _PeerConnection:
    """A socket on which every read must end by a deadline, so that a trickle counts as silence."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.deadline = 0.0

    def allow(self, seconds: float) -> None:
        self.deadline = time.monotonic() + seconds
        self.socket.settimeout(max(seconds, 0.001))

    def read(self, size: int) -> bytes:
        data = bytearray(size)
        rest = memoryview(data)
        while rest:
            if (seconds := self.deadline - time.monotonic()) <= 0:
                raise TimeoutError("it is too slow")
            self.socket.settimeout(seconds)
            if not (count := self.socket.recv_into(rest)):
                raise ConnectionResetError("the connection closed")
            rest = rest[count:]
        return bytes(data)

    def has_closed(self) -> bool:
        """Say whether an idle connection has become useless, as when the worker restarted."""
        self.socket.settimeout(0)
        try:
            socket.socket.recv(self.socket, 1, socket.MSG_PEEK)  # beneath TLS
        except BlockingIOError:
            return False
        except OSError:
            pass
        return True


class Peer:
    """One worker as a source of bytes. Its failures are never errors, since the server can be asked instead."""

    def __init__(self, identity: str, address: Address, credentials: Credentials | None) -> None:
        self.address = address
        self._overdue_until = 0.0
        self._identity = identity
        self._credentials = credentials
        self._idle: list[_PeerConnection] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self._rests_until = 0.0
        self._next_rest = _FIRST_REST_SECONDS

    @property
    def is_resting(self) -> bool:
        """Whether it is left alone after a failure."""
        return time.monotonic() < self._rests_until

    @property
    def is_overdue(self) -> bool:
        """Whether it has lately let a deadline pass. It is still asked, but nobody waits for it."""
        return time.monotonic() < self._overdue_until

    def mark_overdue(self) -> None:
        self._overdue_until = time.monotonic() + _OVERDUE_SECONDS

    def ask(self, request: PeerRequest) -> PeerAnswer:
        """Return its answer, which is empty if it gives none."""
        try:
            with self._connection(request, _BACKGROUND_SECONDS) as connection:
                answer = PeerAnswer.model_validate_json(read_packet(connection.read) or b"")
        except _FAILURES as error:
            log.debug("%s does not answer for its weights: %s", self._identity, error)
            # A worker that refuses is of another release, which will not change soon. Any other may be starting.
            rest = _LONGEST_REST_SECONDS if isinstance(error, LinkError) else _FIRST_REST_SECONDS
            self._rests_until = max(self._rests_until, time.monotonic() + rest)
            return PeerAnswer()
        self._overdue_until = 0.0
        return answer

    def read(self, request: ReadRequest) -> Chunks:
        """Yield the beginning of a range, or all of it."""
        position = request.start
        try:
            with self._connection(request, ANSWER_SECONDS) as connection:
                credit = ANSWER_SECONDS  # waiting spends it, and bytes earn it back
                while True:
                    connection.allow(credit)
                    data = read_packet(connection.read)
                    if data is None and request.standby:
                        credit = ANSWER_SECONDS
                        yield b""  # so that the reader can stop meanwhile
                        continue
                    if data is None or position + len(data) > request.end:
                        raise LinkError("it sent what was not asked for")
                    if not data:
                        break
                    earned = len(data) / SLOWEST_BYTES_PER_SECOND
                    credit = min(connection.deadline - time.monotonic() + earned, ANSWER_SECONDS)
                    position += len(data)
                    yield data
            if position == request.start:
                raise LinkError("it no longer has what it offered")
            self._next_rest = _FIRST_REST_SECONDS
        except _FAILURES as error:
            if not self.is_resting:  # transfers that run together fail together
                log.info("cannot take weights from %s: %s", self._identity.rpartition("/")[2], error)
                is_slow = isinstance(error, TimeoutError)
                rest = max(self._next_rest, 4 * ANSWER_SECONDS if is_slow else 0)
                self._rests_until = time.monotonic() + rest
                self._next_rest = min(2 * rest, _LONGEST_REST_SECONDS)

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
            while self._idle:
                self._idle.pop().socket.close()

    @contextmanager
    def _connection(self, request: PeerRequest, seconds: float) -> Iterator[_PeerConnection]:
        """Send a request. The connection is used again if the block ends normally, with the whole answer read."""
        connection = self._take_idle() or self._dial(seconds)
        try:
            connection.allow(seconds)
            connection.socket.sendall(packet(request))
            yield connection
        except BaseException:
            connection.socket.close()
            raise
        with self._lock:
            if self._is_closed:
                connection.socket.close()
            else:
                self._idle.append(connection)

    def _take_idle(self) -> _PeerConnection | None:
        with self._lock:
            while self._idle:
                connection = self._idle.pop()
                if not connection.has_closed():
                    return connection
                connection.socket.close()
        return None

    def _dial(self, seconds: float) -> _PeerConnection:
        failure: Exception = ConnectionError("it has no address yet")
        for host in self.address.hosts:
            try:
                sock = socket.create_connection(
                    (host, self.address.port), seconds if self.is_overdue else CONNECT_SECONDS
                )
                return self._greet(_PeerConnection(sock), seconds)
            except _FAILURES as error:
                if isinstance(error, TimeoutError):
                    self.mark_overdue()
                failure = error
        raise failure

    def _greet(self, connection: _PeerConnection, seconds: float) -> _PeerConnection:
        try:
            connection.allow(seconds)
            connection.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self._credentials:
                connection.socket = self._credentials.context(server=False).wrap_socket(connection.socket)
            connection.socket.sendall(wire.encode(Hello(role=LinkRole.WEIGHTS, to=self._identity), 0))
            kind, epoch, length = wire.decode_header(connection.read(wire.HEADER.size))
            wire.admit(wire.decode_body(kind, connection.read(length)), epoch, 0)
        except BaseException:
            with suppress(OSError):
                connection.socket.close()
            raise
        return connection
