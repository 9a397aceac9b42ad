"""One connection that carries frames. Blocking, because a thread wakes sooner than an event loop."""

import select
import socket
import ssl
import threading
from contextlib import suppress

from shardwright.api.spec import Precision
from shardwright.protocol import frames, wire
from shardwright.protocol.control import Address
from shardwright.protocol.frames import Frame, LinkError
from shardwright.runtime.tcp import tune
from shardwright.runtime.tls import Credentials

_NOT_NOW = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)
_HANG_UP = getattr(select, "POLLRDHUP", 0)


class Link:
    """A TCP connection, with or without TLS, that carries the frames of one epoch."""

    def __init__(self, sock: socket.socket, epoch: int = 0, tls: ssl.SSLContext | None = None, server: bool = False):
        """TLS lets only one thread use it at a time, but any may wait for it to close, or close it."""
        tune(sock)
        if tls:
            sock = tls.wrap_socket(sock, server_side=server)
        self.epoch = epoch
        self.version = wire.PROTOCOL_VERSION  # a callee answers in that of the caller
        self._socket = sock
        self._reader = sock.makefile("rb")
        self._sending = threading.Lock()

    @classmethod
    def dial(
        cls,
        address: Address,
        hello: frames.Hello,
        epoch: int,
        connect_seconds: float,
        credentials: Credentials | None,
        version: int = wire.PROTOCOL_VERSION,
    ) -> "Link":
        """Connect and greet. Returns once the callee, and all after it, have answered."""
        failure: Exception = LinkError("it has no address yet")
        for host in address.hosts:
            link = None
            try:
                tls = credentials.context(server=False) if credentials else None
                link = cls(socket.create_connection((host, address.port), connect_seconds), epoch, tls)
                link.version = version
                link.send(hello)
                # Each later worker may need as long; the gateway, which knows how many there are, gives up first.
                link.set_timeout(connect_seconds * 8)
                link.receive()
                link.set_timeout(None)
                return link
            except (OSError, LinkError) as error:
                if link or host == address.host:
                    failure = error
                if link:
                    link.close()
        raise LinkError(f"{hello.to.rpartition('/')[2]}: {failure}")

    def set_timeout(self, seconds: float | None) -> None:
        self._socket.settimeout(seconds)

    def send(self, frame: Frame, precision: Precision = Precision.FULL) -> None:
        self.send_bytes(wire.encode(frame, self.epoch, precision, self.version))

    def send_bytes(self, data: bytes) -> None:
        with self._sending:
            self._socket.sendall(data)

    def receive_any(self) -> tuple[Frame, int]:
        """Return the next frame, and the epoch that it is for."""
        header = self.read_exactly(wire.HEADER.size)
        kind, epoch, length = wire.decode_header(header)
        version = wire.version_of(header)
        frame = wire.decode_body(kind, self.read_exactly(length), version)
        if isinstance(frame, frames.Hello):
            self.version = version
        return frame, epoch

    def receive(self) -> Frame:
        return wire.admit(*self.receive_any(), self.epoch)

    def read_exactly(self, size: int) -> bytes:
        try:
            data = self._reader.read(size)
        except ValueError:  # closed by another thread
            data = b""
        if len(data) < size:
            raise ConnectionResetError("the connection closed")
        return data

    def offer(self, data: memoryview) -> int:
        """Send what fits at once, and return how many bytes that was. The timeout must be 0."""
        try:
            return self._socket.send(data)
        except _NOT_NOW:
            return 0

    def take(self, into: memoryview) -> int:
        """Read what has arrived, and return its length. The timeout must be 0, and `receive` is not used after."""
        try:
            count = self._socket.recv_into(into)
        except _NOT_NOW:
            return 0
        if not count:
            raise ConnectionResetError("the connection closed")
        return count

    def fileno(self) -> int:
        return self._socket.fileno()

    def wait_until_closed(self, *others: "Link") -> None:
        """Wait until any closes. Nothing is expected on this one; `others` may have frames that are not read yet."""
        _wait({**dict.fromkeys(others, _HANG_UP), self: select.POLLIN})

    def wait_for_hang_up(self) -> None:
        """Wait until it closes, while another thread uses it."""
        _wait({self: _HANG_UP})

    def refuse(self, message: str) -> None:
        with suppress(OSError):
            self.send(frames.Refusal(message))

    def close(self) -> None:
        """Close it, which also wakes any thread that waits on it."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # an SSLSocket's own would first turn TLS off
        self._reader.close()
        self._socket.close()


def _wait(events: dict[Link, int]) -> None:
    watched = select.poll()
    with suppress(OSError, ValueError):
        for link, wanted in events.items():
            watched.register(link, wanted)
        watched.poll()
