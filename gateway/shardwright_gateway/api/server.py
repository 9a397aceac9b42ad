"""The API's HTTP server: uvicorn, with limits on what a connection may hold, and a gentle way to stop."""

import asyncio
import json
import resource
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import cast

import httptools
import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from shardwright.protocol.control import DRAIN_SECONDS
from shardwright.quantity import KIB, MIB, format_bytes
from shardwright_gateway.errors import ApiError

MAX_CONNECTIONS = 2048
MAX_HEAD_BYTES, MAX_HEADERS = 32 * KIB, 128
MAX_UNSENT_BYTES = 128 * MIB  # of answers that wait for their readers, all together
PATIENCE_SECONDS = 60  # for a whole request to arrive, and for a reader to take any more of its answer
IDLE_SECONDS = 75
ENDPOINT_LAG_SECONDS = 5  # a Service goes on sending connections to a pod for a moment after it is told to stop
DRAINING_IDLE_SECONDS = 16  # aiohttp uses an idle connection for 15 s, and httpx for 5
_LINGER_SECONDS = 2
_OPEN_FILES = 4 * MAX_CONNECTIONS


class _Lingering:
    """A transport for an answer, which may end before its request has arrived."""

    def __init__(self, transport: asyncio.Transport, close: Callable[[], None]) -> None:
        self.write, self.is_closing, self.close = transport.write, transport.is_closing, close


class _Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._since = time.monotonic()  # when it fell idle, or its request began
        self._is_receiving = self._is_deaf = False
        self._head_bytes = 0
        self.unsent, self._last_sent = 0, self._since
        self._refused_at: float | None = None
        if len(self.connections) > MAX_CONNECTIONS:
            self._make_room()

    def _make_room(self) -> None:
        """Whoever has kept the gateway waiting longest gives way, so that doing nothing shuts nobody out."""
        others = [each for each in cast(set[_Connection], self.connections) if each is not self]
        if waits := {each: since for each in others if (since := each.waiting_since()) is not None}:
            min(waits, key=waits.__getitem__).drop()
        else:
            message = f"the gateway is answering on {MAX_CONNECTIONS} connections, its limit; try again shortly"
            self._refuse(ApiError(429, message, retry_after=1))

    def waiting_since(self) -> float | None:
        """None while it is the client that waits."""
        if self._refused_at is not None:
            return 0
        if self._is_receiving or not self._is_answering:
            return self._last_sent if self.unsent else self._since
        return self._last_sent if self.unsent and time.monotonic() - self._last_sent > _LINGER_SECONDS else None

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def check(self, now: float, idle_seconds: float) -> None:
        unsent = self.transport.get_write_buffer_size()
        if not unsent or unsent != self.unsent:
            self.unsent, self._last_sent = unsent, now
        if self._refused_at is not None:
            if now - self._refused_at > _LINGER_SECONDS:
                self.drop()
        elif unsent:
            if now - self._last_sent > PATIENCE_SECONDS:
                self.drop()
        elif self._is_receiving:
            if now - self._since > PATIENCE_SECONDS:
                self._refuse(ApiError(408, f"the request did not arrive within {PATIENCE_SECONDS} s; send it again"))
        elif not self._is_answering and now - self._since > idle_seconds:
            self.transport.close()

    def drop(self) -> None:
        self.connections.discard(self)
        self._abandon()
        self.transport.abort()

    def _abandon(self) -> None:
        self._is_deaf = True
        if self._is_answering:
            self.cycle.disconnected = True
            self.cycle.message_event.set()

    def _refuse(self, error: ApiError | None) -> None:
        """It stays open for a moment, since closing on unread data would reset it before the refusal is read."""
        self._abandon()
        self._refused_at = time.monotonic()
        if self.transport.is_closing():
            return
        is_begun = self.cycle is not None and self.cycle.response_started and self.cycle.scope is self.scope
        if error and not (is_begun and self._is_receiving):
            body = json.dumps(error.to_json())
            headers = {"Content-Type": "application/json", "Content-Length": len(body), "Connection": "close"}
            lines = "".join(f"{name}: {value}\r\n" for name, value in (headers | error.headers()).items())
            self.transport.write(STATUS_LINE[error.status] + f"{lines}\r\n{body}".encode())
        self.transport.write_eof()
        self.flow.resume_reading()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        left = memoryview(data)
        while left and not self._is_deaf:
            # The parser keeps a header to itself until it is whole, so it is given no more than may still come.
            allowed = MAX_HEAD_BYTES - self._head_bytes
            piece, left = left[:allowed], left[allowed:]
            self._head_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserUpgrade as upgrade:
                if not self._asks_upgrade:
                    return
                left = memoryview(self._plain_head() + piece[upgrade.args[0] :] + left)
                self.parser, self._head_bytes = httptools.HttpRequestParser(self), 0
                self.parser.set_dangerous_leniencies(lenient_data_after_close=True)
            except httptools.HttpParserError as error:
                if not self._is_deaf:
                    cause = error.__context__
                    self._refuse(cause if isinstance(cause, ApiError) else ApiError(400, "this is not valid HTTP/1.1"))
                return
            if self._head_bytes >= MAX_HEAD_BYTES:
                self._refuse(ApiError(400, f"the headers are larger than the limit of {format_bytes(MAX_HEAD_BYTES)}"))

    @property
    def _asks_upgrade(self) -> bool:
        return self.parser.should_upgrade() and any(name == b"upgrade" for name, _ in self.headers)

    def _plain_head(self) -> bytes:
        """Java's client always offers HTTP/2, and the parser would pass over the body of such a request."""
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([first, *(b":".join(pair) for pair in self.headers if pair[0] != b"upgrade"), b"", b""])

    def on_message_begin(self) -> None:
        if self._is_answering:
            # Requests that are sent ahead could pile up without end. HTTP has the client send them again.
            self._is_deaf, self.cycle.keep_alive = True, False
            raise httptools.HttpParserError
        self._is_receiving, self._since = True, time.monotonic()
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            raise ApiError(400, f"the request has more than the limit of {MAX_HEADERS} headers")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if not self._asks_upgrade:
            super().on_headers_complete()
            self.cycle.transport = cast(asyncio.Transport, _Lingering(self.transport, self._close))

    def _close(self) -> None:
        self._refuse(None) if self._is_receiving else self.transport.close()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes, self._is_receiving = 0, False
        if not self._asks_upgrade:
            super().on_message_complete()

    def on_response_complete(self) -> None:
        if not self._is_receiving:
            self._since = time.monotonic()
        super().on_response_complete()


class ApiServer(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        config = uvicorn.Config(
            app,
            http=_Connection,
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            timeout_keep_alive=IDLE_SECONDS,
        )
        super().__init__(config)
        self._draining_since: float | None = None
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILES:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (min(_OPEN_FILES, hard) if hard > 0 else _OPEN_FILES, hard))

    @property
    def _connections(self) -> list[_Connection]:
        return list(cast(set[_Connection], self.server_state.connections))

    def drain(self) -> None:
        """From now on each answer closes its connection, and `serve` returns when none is left.

        An idle connection is closed only late, because its client may be sending a request at that very moment.
        """
        self._draining_since = self._draining_since or time.monotonic()
        self.server_state.lame_duck = True
        for connection in self._connections:
            connection.retire(within=0)

    async def on_tick(self, counter: int) -> bool:
        now, since = time.monotonic(), self._draining_since
        if since is not None or counter % 5 == 0:
            for connection in self._connections:
                connection.check(now, IDLE_SECONDS if since is None else DRAINING_IDLE_SECONDS)
            self._limit_unsent()
        if since is not None and now - since > ENDPOINT_LAG_SECONDS:
            was_listening, listeners, self.servers = bool(self.servers), self.servers, []
            for listener in listeners:
                listener.close()
            if not (was_listening or self.server_state.connections) or now - since > DRAIN_SECONDS:
                return True
        return await super().on_tick(counter)

    def _limit_unsent(self) -> None:
        behind = sorted((each for each in self._connections if each.unsent), key=lambda each: each.unsent)
        while len(behind) > 1 and sum(each.unsent for each in behind) > MAX_UNSENT_BYTES:
            behind.pop().drop()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for listener in self.servers:
            listener.close()
        for connection in self._connections:
            connection.drop()

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The process decides itself what a signal means."""
        yield
