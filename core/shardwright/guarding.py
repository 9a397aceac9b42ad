"""Making an HTTP server deaf to all but the operator."""

import asyncio
import ssl
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from shardwright.tls import OPERATOR, Credentials, role_of

_WHY = b"only the operator's certificate is accepted here\n"
_FORBIDDEN = b"HTTP/1.1 403 Forbidden\r\nconnection: close\r\ncontent-length: %d\r\n\r\n%b" % (len(_WHY), _WHY)


class _OperatorOnly(HttpToolsProtocol):
    def data_received(self, data: bytes) -> None:
        if role_of(self.transport.get_extra_info("ssl_object")) == OPERATOR:
            super().data_received(data)
        elif not self.transport.is_closing():
            self.transport.write(_FORBIDDEN)
            self.transport.close()


def operator_only(credentials: Credentials) -> dict[str, Any]:
    """Options for uvicorn."""

    class Renewing(ssl.SSLContext):
        """A server keeps one context for life, so this one hands each connection to the newest."""

        def wrap_bio(self, *arguments: Any, **options: Any) -> ssl.SSLObject:
            return credentials.context(server=True).wrap_bio(*arguments, **options)

    protocol: type[asyncio.Protocol] = _OperatorOnly
    return {"http": protocol, "ws": "none", "ssl_context_factory": lambda *_: Renewing(ssl.PROTOCOL_TLS_SERVER)}
