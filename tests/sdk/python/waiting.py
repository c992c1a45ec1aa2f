"""Waiting for a condition."""

import asyncio
import time

# Long, because a failure costs it once and an emulated guest on a busy host is very slow.
LIMIT = 120
STEP = 0.1


def eventually(probe):
    """The first true value of `probe()`."""
    deadline = time.monotonic() + LIMIT
    while not (value := probe()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(STEP)
    return value


async def soon(probe):
    """The same, while the event loop runs."""
    async with asyncio.timeout(LIMIT):
        while not (value := probe()):
            await asyncio.sleep(STEP)
    return value
