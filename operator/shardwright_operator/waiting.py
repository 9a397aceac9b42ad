"""A sleep that an event can cut short."""

import asyncio
from contextlib import suppress


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    """Sleep until the event is set, or for `seconds` at most."""
    # asyncio.wait_for is not used, because in Python 3.11 it can swallow a cancellation.
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
