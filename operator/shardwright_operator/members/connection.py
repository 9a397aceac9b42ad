"""The operator's lasting connection to one member: HTTP under mutual TLS.

An HTTP library would not do. It tells a handshake that hangs (a frozen member) from a connection that does (a dead
node) by no public means, and asyncio's TLS holds 256 KiB for each connection.
"""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from httptools import HttpParserError, HttpResponseParser

MAX_ANSWER_BYTES = 8 * 2**20
_CHUNK = 16384
T = TypeVar("T")


class UnreachableError(Exception):
    """No connection came about, and none was refused."""


class _Answer:
    def __init__(self) -> None:
        self.body, self.is_whole = bytearray(), False

    def on_body(self, data: bytes) -> None:
        self.body += data

    def on_message_complete(self) -> None:
        self.is_whole = True


class MemberConnection:
    def __init__(self, host: str, port: int, role: str) -> None:
        self._address, self._role = (host, port), role
        self._socket: socket.socket | None = None

    async def call(self, context: ssl.SSLContext, seconds: float, method: str, path: str, body: bytes = b"") -> bytes:
        """Waits `seconds` for each step. Raises UnreachableError, OSError, or ValueError for a bad answer."""
        self._seconds = seconds
        head = f"{method} {path} HTTP/1.1\r\nhost: {self._role}\r\ncontent-type: application/json\r\n"
        try:
            async with asyncio.timeout(10 * seconds):
                if not self._socket:
                    await self._open(context)
                await self._drive(lambda: self._tls.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body))
                return await self._read_answer()
        except BaseException:
            self.close()
            raise

    async def _open(self, context: ssl.SSLContext) -> None:
        self._socket = socket.socket(socket.AF_INET6 if ":" in self._address[0] else socket.AF_INET)
        self._socket.setblocking(False)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            async with asyncio.timeout(self._seconds):
                await asyncio.get_running_loop().sock_connect(self._socket, self._address)
        except ConnectionRefusedError:
            raise
        except OSError:
            raise UnreachableError from None
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, server_hostname=self._role)
        await self._drive(self._tls.do_handshake)

    async def _drive(self, step: Callable[[], T]) -> T:
        """Carry bytes between TLS and the socket until `step` succeeds. What it writes leaves before the next wait."""
        loop, sock = asyncio.get_running_loop(), self._socket
        assert sock is not None
        while True:
            try:
                return step()
            except ssl.SSLWantReadError:
                pass
            if self._outgoing.pending:
                await loop.sock_sendall(sock, self._outgoing.read())
            async with asyncio.timeout(self._seconds):
                data = await loop.sock_recv(sock, _CHUNK)
            if not data:
                raise ConnectionResetError("the connection closed")
            self._incoming.write(data)

    async def _read_answer(self) -> bytes:
        answer, size = _Answer(), 0
        parser = HttpResponseParser(answer)
        while not answer.is_whole:
            if not (data := await self._drive(lambda: self._tls.read(_CHUNK))):
                raise ConnectionResetError("the connection closed")
            if (size := size + len(data)) > MAX_ANSWER_BYTES:
                raise ValueError(f"its answer is over {MAX_ANSWER_BYTES // 2**20} MiB")
            try:
                parser.feed_data(data)
            except HttpParserError as error:
                raise ValueError(f"its answer is not HTTP: {error}") from None
        if (status := parser.get_status_code()) != 200:
            raise ValueError(f"it answers {status}: {answer.body[:200].decode(errors='replace')!r}")
        return bytes(answer.body)

    def close(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None
