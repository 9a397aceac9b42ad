"""Taking requests in: reading, parsing and preparing them in bounded memory, with the costly ones kept apart."""

import asyncio
import contextvars
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from fastapi import Request, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from shardwright.quantity import KIB, MIB, format_bytes
from shardwright_gateway.body_limits import MAX_BODY_BYTES, weigh
from shardwright_gateway.dialects.requests import Body
from shardwright_gateway.errors import ApiError

CLIENT_GONE = 499
ROOM_BYTES: int = 64 * MIB  # for all requests together, from their first byte until they are answered
SMALL_BYTES = 32 * KIB  # of each that do not count, so a small request always gets in
_UPLOAD_SECONDS = 2  # after which a body that is still arriving gives way to another
B = TypeVar("B", bound=Body)
T = TypeVar("T")


class _Lane:
    """A thread. What waits for it waits here, where a request whose client has gone leaves nothing behind."""

    def __init__(self) -> None:
        self._turn, self._thread = asyncio.Lock(), ThreadPoolExecutor(1)

    async def run(self, work: Callable[[], T]) -> T:
        await self._turn.acquire()
        running = asyncio.get_running_loop().run_in_executor(self._thread, contextvars.copy_context().run, work)
        running.add_done_callback(self._end_turn)
        return await asyncio.shield(running)

    def _end_turn(self, running: asyncio.Future[T]) -> None:
        self._turn.release()
        running.exception()  # or asyncio logs it, if its client has gone


class Admission:
    """Middleware that gives each request a `Ticket`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self.plain, self.schemas, self.large = _Lane(), _Lane(), _Lane()
        self.held = 0
        self.uploads: dict[Ticket, tuple[float, asyncio.Timeout]] = {}  # oldest first

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["ticket"] = ticket = Ticket(self)
        try:
            await self._app(scope, receive, send)
        finally:
            ticket.hold(0)

    def make_room(self, wanted: int, asker: "Ticket") -> bool:
        for ticket, (began, limit) in list(self.uploads.items()):
            if self.held + wanted <= ROOM_BYTES or time.monotonic() - began < _UPLOAD_SECONDS:
                break
            if ticket is not asker and ticket.is_large:
                del self.uploads[ticket]
                ticket.hold(0)
                limit.reschedule(0)
        return self.held + wanted <= ROOM_BYTES


class Ticket:
    """One request's share of the room, and its way to a thread."""

    def __init__(self, intake: Admission) -> None:
        self._intake, self._held = intake, 0

    @staticmethod
    def of(request: Request) -> "Ticket":
        ticket: Ticket = request.scope["ticket"]
        return ticket

    @property
    def is_large(self) -> bool:
        return self._held > 0

    def hold(self, size: int) -> None:
        more = max(size - SMALL_BYTES, 0) - self._held
        if more > 0 and not self._intake.make_room(more, self):
            raise _crowded()
        self._held += more
        self._intake.held += more

    async def read(self, request: Request, kind: type[B]) -> B:
        body = await self._receive(request)
        self.hold(weigh(body))
        return await self.run(lambda: kind.parse(body)) if self.is_large else kind.parse(body)

    async def run(self, work: Callable[[], T], has_schema: bool = False) -> T:
        intake = self._intake
        return await (intake.large if self.is_large else intake.schemas if has_schema else intake.plain).run(work)

    async def _receive(self, request: Request) -> bytes:
        _check_size(int(request.headers.get("content-length", 0)))
        body = bytearray()
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(None) as limit:
                    self._intake.uploads[self] = time.monotonic(), limit
                    async for chunk in request.stream():
                        _check_size(len(body) + len(chunk))
                        self.hold(len(body) + len(chunk))
                        body += chunk
                    return bytes(body)
            raise _crowded()
        finally:
            self._intake.uploads.pop(self, None)
            body.clear()  # an error's traceback would keep it


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise ApiError(413, f"the request is larger than the limit of {format_bytes(MAX_BODY_BYTES)}")


def _crowded() -> ApiError:
    message = f"large requests already take the {format_bytes(ROOM_BYTES)} that they may; try again shortly"
    return ApiError(429, message, retry_after=1)


async def unless_gone(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Stop the work if the client hangs up."""
    working, leaving = asyncio.create_task(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        return working.result() if working.done() else Response(status_code=CLIENT_GONE)
    finally:
        working.cancel()
        leaving.cancel()
