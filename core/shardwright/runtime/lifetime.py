"""The ways in which a member's process ends: with its parent, or with a task that it cannot work without."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from typing import Any, NoReturn

from shardwright.runtime import logs

log = logging.getLogger(__name__)


async def run_until_one_ends(*coroutines: Coroutine[Any, Any, None]) -> NoReturn:
    """Run a process's essential tasks, and exit as soon as one ends: with 0 if it returned, and with 1 if it failed."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    try:
        for task in done:
            task.result()
    except BaseException:
        _exit_on_error()
    os._exit(0)


def exit_with_parent() -> NoReturn:
    """Block until standard input closes, and then exit. The pipe closes however the parent ends, even by SIGKILL."""
    try:
        while os.read(0, 1024):
            pass
    except OSError:
        _exit_on_error()  # nothing else would ever end this process
    os._exit(0)


def _exit_on_error() -> NoReturn:
    log.critical("the process cannot go on", exc_info=True, extra=logs.QUOTE_ERROR)
    # An ordinary exit would first wait for any thread that is reading a model, which can take an hour.
    os._exit(1)
