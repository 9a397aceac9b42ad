"""The uvicorn set-up that members share, and the guards on their health port and their operator port.

uvicorn is used only through its Config, `Server.serve`, `should_exit`, and the interfaces of asyncio and ASGI.
"""

import asyncio
import signal
import socket
import ssl
from typing import Any, ClassVar, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shardwright.runtime.tls import OPERATOR, Credentials, role_of

# The limits of the health port, which is open to anyone.
MAX_OPEN_BYTES = 16384
MAX_OPEN_CONNECTIONS = 128

_KEEP_ALIVE_SECONDS = 75
_END_OF_HEAD = b"\r\n\r\n"
_REASON = b"only the operator's certificate is accepted here\n"
_FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(_REASON), _REASON)


class ProtocolGuard(asyncio.Protocol):
    """An asyncio protocol that stands in front of uvicorn's, so that a subclass can choose what reaches it.

    uvicorn creates one for each connection, with arguments that are passed on unread.
    """

    def __init__(self, **uvicorn_arguments: Any) -> None:
        self.inner: asyncio.Protocol = HttpToolsProtocol(**uvicorn_arguments)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.inner.connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self.inner.connection_lost(exc)

    def pause_writing(self) -> None:
        self.inner.pause_writing()

    def resume_writing(self) -> None:
        self.inner.resume_writing()


class _OperatorPortGuard(ProtocolGuard):
    """A connection that answers 403 to any certificate but the operator's, without parsing what was sent."""

    def data_received(self, data: bytes) -> None:
        if role_of(self.transport.get_extra_info("ssl_object")) == OPERATOR:
            self.inner.data_received(data)
        elif not self.transport.is_closing():
            self.transport.write(_FORBIDDEN)
            self.transport.close()


class _HealthPortGuard(ProtocolGuard):
    """A connection that takes one small request. The oldest is closed first, so idle ones cannot shut a kubelet out."""

    _connections: ClassVar[list["_HealthPortGuard"]] = []  # oldest first; a process has one health port

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._received = bytearray()
        self._connections.append(self)
        if len(self._connections) > MAX_OPEN_CONNECTIONS:
            self._connections.pop(0).transport.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        if self in self._connections:
            self._connections.remove(self)
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        start = len(self._received)
        if start + len(data) > MAX_OPEN_BYTES:
            self.transport.abort()
            return
        self._received += data
        # No route here reads a body, and uvicorn would queue any further requests, so it gets only the first head.
        request = self._received.lstrip(b"\r\n")  # HTTP allows empty lines before it
        skipped = len(self._received) - len(request)
        head, end, _ = request.partition(_END_OF_HEAD)
        if unseen := (head + end)[max(start - skipped, 0) :]:
            self.inner.data_received(bytes(unseen))


def make_server(app: ASGIApp, guard: type[ProtocolGuard], **options: Any) -> uvicorn.Server:
    """Return a quiet uvicorn server that puts a guard in front of each connection."""
    config = uvicorn.Config(
        app,
        http=guard,
        ws="none",
        log_config=None,
        log_level="warning",
        access_log=False,
        lifespan="off",
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        **options,
    )
    return uvicorn.Server(config)


def start_server(server: uvicorn.Server, listener: socket.socket) -> asyncio.Task[None]:
    """Run a server in a new task, and leave the process's signal handlers as they are.

    `Server.serve` begins by taking over SIGINT and SIGTERM, and no option prevents it. But a process has several
    servers, and decides itself in what order they stop.
    """
    handlers = {}

    async def serve() -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            handlers[number] = signal.getsignal(number)
        await server.serve([listener])

    def restore_handlers() -> None:
        for number, handler in handlers.items():
            if signal.getsignal(number) is not handler:
                signal.signal(number, handler)

    # The loop runs these two back to back, so no other server can mistake this one's handlers for the process's.
    task = asyncio.create_task(serve())
    asyncio.get_running_loop().call_soon(restore_handlers)
    return task


def health_server(app: ASGIApp) -> uvicorn.Server:
    """Return a server for the port that is open to anyone, on which a stranger can hold little memory."""
    return make_server(app, _HealthPortGuard, headers=[("connection", "close")])


def operator_server(app: ASGIApp, credentials: Credentials) -> uvicorn.Server:
    """Return a server that requires mutual TLS and the operator's certificate."""

    class RenewingContext(ssl.SSLContext):
        """A context that hands each connection to the newest one, since a server keeps one context for life."""

        def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
            return credentials.context(server=True).wrap_bio(*arguments, **options)

    context = RenewingContext(ssl.PROTOCOL_TLS_SERVER)
    return make_server(app, _OperatorPortGuard, ssl_context_factory=lambda *_: context)
