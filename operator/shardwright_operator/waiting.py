"""Sleeping until there is a reason to wake."""

import asyncio
from contextlib import suppress


async def nap(event: asyncio.Event, seconds: float) -> None:
    # Not wait_for, which in Python 3.11 can swallow a cancellation.
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
