"""Background tasks and threads whose failures are logged at once.

Left to asyncio, the exception of a task that nobody awaits is reported only when the task is garbage collected, which
is never for one that the gateway keeps. Errors go to the log as tracebacks, from which `shardwright.runtime.logs`
leaves out their texts, since those may quote a prompt.
"""

import asyncio
import contextvars
import logging
from collections.abc import Callable, Coroutine
from concurrent.futures import Executor
from typing import Any, TypeVar

from shardwright.errors import ShardwrightError
from shardwright_gateway.errors import ApiError

log = logging.getLogger(__name__)
T = TypeVar("T")


def start_task(work: Coroutine[Any, Any, None], name: str, on_failure: Callable[[], None]) -> asyncio.Task[None]:
    """Starts a task that nobody awaits. If it raises, that is logged, and `on_failure` must make up for its loss."""

    def check(task: asyncio.Task[None]) -> None:
        if not task.cancelled() and (error := task.exception()):
            log.error("%s failed", name, exc_info=error)
            on_failure()

    task = asyncio.create_task(work, name=name)
    task.add_done_callback(check)
    return task


def abandon(future: asyncio.Future[Any], name: str) -> None:
    """Gives up on a result. If the work fails all the same, other than by refusing its input, that is logged."""

    def check(_: object) -> None:
        error = None if future.cancelled() else future.exception()
        if error and not isinstance(error, ApiError | ShardwrightError):
            log.error("%s failed", name, exc_info=error)

    future.add_done_callback(check)


async def run_in_thread(
    work: Callable[[], T], name: str, executor: Executor | None = None, on_done: Callable[[], None] | None = None
) -> T:
    """Runs blocking work. Unlike `asyncio.to_thread`, it logs an error that comes after the caller was cancelled.

    A thread cannot be stopped, so `on_done` is called when the work has really ended.
    """
    running = asyncio.get_running_loop().run_in_executor(executor, contextvars.copy_context().run, work)
    if on_done:
        running.add_done_callback(lambda _: on_done())
    try:
        return await asyncio.shield(running)
    except asyncio.CancelledError:
        abandon(running, name)
        raise
