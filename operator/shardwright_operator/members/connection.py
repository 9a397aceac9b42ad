"""The operator's lasting connection to one member: HTTP under mutual TLS.

aiohttp's client would not do. It raises the same timeout for a handshake that hangs (a frozen member) as for a TCP
connection that does (a dead node). It also runs on asyncio's TLS, which holds 256 KiB for each connection: 200 members
took 58 MiB against 6 MiB here, and each check 1.5 to 2.2 times the processor time.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from httptools import HttpParserError, HttpParserUpgrade, HttpResponseParser

MAX_ANSWER_BYTES = 8 * 2**20
_READ_BYTES = 16384
_STEPS_PER_CALL = 10  # a whole call gets this many timeouts, so that a member cannot drag it out byte by byte
T = TypeVar("T")


class UnreachableError(Exception):
    """A TCP connection that was neither accepted nor refused, as when a node is down."""


class _ResponseBody:
    """The body of one response, which httptools' parser fills through its callbacks."""

    def __init__(self) -> None:
        self.data = bytearray()
        self.is_complete = False

    def on_body(self, data: bytes) -> None:
        self.data += data

    def on_message_complete(self) -> None:
        self.is_complete = True


class MemberConnection:
    """A keep-alive connection to one member. It opens on the first call, and again after a call that failed."""

    def __init__(self, host: str, port: int, role: str) -> None:
        self._host = host
        self._port = port
        self._role = role
        self._socket: socket.socket | None = None

    async def call(self, context: ssl.SSLContext, seconds: float, method: str, path: str, body: bytes = b"") -> bytes:
        """Send a request and return the body of its response, waiting up to `seconds` for each step.

        It raises UnreachableError, TimeoutError if the member is connected but silent, another OSError if the
        connection is refused or breaks, and ValueError for a bad response.
        """
        self._step_seconds = seconds
        head = (
            f"{method} {path} HTTP/1.1\r\nhost: {self._role}\r\n"
            f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        )
        try:
            async with asyncio.timeout(_STEPS_PER_CALL * seconds):
                if not self._socket:
                    await self._open(context)
                await self._run_tls(lambda: self._tls.write(head.encode() + body))
                return await self._read_response()
        except BaseException:
            self.close()
            raise

    async def _open(self, context: ssl.SSLContext) -> None:
        self._socket = socket.socket(socket.AF_INET6 if ":" in self._host else socket.AF_INET)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            async with asyncio.timeout(self._step_seconds):
                await asyncio.get_running_loop().sock_connect(self._socket, (self._host, self._port))
        except ConnectionRefusedError:
            raise
        except OSError:  # which includes the timeout
            raise UnreachableError from None
        self._incoming = ssl.MemoryBIO()
        self._outgoing = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=self._role)
        await self._run_tls(self._tls.do_handshake)

    async def _run_tls(self, step: Callable[[], T]) -> T:
        """Carry bytes between TLS and the socket until `step` succeeds. What it writes leaves before the next wait."""
        assert self._socket is not None
        sock = self._socket
        loop = asyncio.get_running_loop()
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                pass
            if self._outgoing.pending:
                await loop.sock_sendall(sock, self._outgoing.read())
            async with asyncio.timeout(self._step_seconds):
                data = await loop.sock_recv(sock, _READ_BYTES)
            if not data:
                raise ConnectionResetError("the connection closed")
            self._incoming.write(data)

    async def _read_response(self) -> bytes:
        body = _ResponseBody()
        parser = HttpResponseParser(body)
        received_bytes = 0
        while not body.is_complete:
            data = await self._run_tls(lambda: self._tls.read(_READ_BYTES))
            if not data:
                raise ConnectionResetError("the connection closed")
            received_bytes += len(data)
            if received_bytes > MAX_ANSWER_BYTES:
                raise ValueError(f"its answer is over {MAX_ANSWER_BYTES // 2**20} MiB")
            try:
                parser.feed_data(data)
            except (HttpParserError, HttpParserUpgrade) as error:
                raise ValueError(f"its answer is not HTTP: {error}") from None
        status = parser.get_status_code()
        if status != 200:
            raise ValueError(f"it answers {status}: {body.data[:200].decode(errors='replace')!r}")
        return bytes(body.data)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
