"""A member's HTTP servers: one is deaf to all but the operator, and the open one lets a stranger hold little."""

import asyncio
import ssl
import time
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shardwright.runtime.tls import OPERATOR, Credentials, role_of

MAX_OPEN_BYTES, MAX_OPEN_CONNECTIONS = 16384, 128
_WHY = b"only the operator's certificate is accepted here\n"
_FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(_WHY), _WHY)


class _OperatorOnly(HttpToolsProtocol):
    def data_received(self, data: bytes) -> None:
        if role_of(self.transport.get_extra_info("ssl_object")) == OPERATOR:
            super().data_received(data)
        elif not self.transport.is_closing():
            self.transport.write(_FORBIDDEN)
            self.transport.close()


class _Open(HttpToolsProtocol):
    """One small request on each connection. The oldest gives way, so idle ones cannot shut a kubelet out."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.deadline, self._received = time.monotonic(), 0
        if len(self.connections) > MAX_OPEN_CONNECTIONS:
            oldest = min(cast(set[_Open], self.connections), key=lambda connection: connection.deadline)
            self.connections.discard(oldest)
            oldest.transport.abort()

    def data_received(self, data: bytes) -> None:
        self._received += len(data)
        if self._received > MAX_OPEN_BYTES:
            self.transport.abort()
        else:
            super().data_received(data)

    def on_headers_complete(self) -> None:
        if self.cycle is None:
            super().on_headers_complete()


OPEN_TO_ALL: dict[str, Any] = {"http": _Open, "ws": "none"}  # options for uvicorn


def operator_only(credentials: Credentials) -> dict[str, Any]:
    """Options for uvicorn."""

    class Renewing(ssl.SSLContext):
        """A server keeps one context for life, so this one hands each connection to the newest."""

        def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
            return credentials.context(server=True).wrap_bio(*arguments, **options)

    protocol: type[asyncio.Protocol] = _OperatorOnly
    return {"http": protocol, "ws": "none", "ssl_context_factory": lambda *_: Renewing(ssl.PROTOCOL_TLS_SERVER)}
