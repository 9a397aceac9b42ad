"""The small HTTP server for the operator's own health checks and metrics."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from aiohttp import web


@asynccontextmanager
async def serve(routes: list[web.RouteDef], host: str | None, port: int) -> AsyncIterator[int]:
    """Serve the routes while the context is open, and yield the port that was bound."""
    app = web.Application()
    app.add_routes(routes)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, host, port).start()
        yield runner.addresses[0][1]
    finally:
        await runner.cleanup()
