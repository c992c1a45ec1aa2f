"""Serves until the sandbox ends."""

import asyncio

from .contexts import Contexts
from .routes import application

PORT = 49999


async def serve() -> None:
    contexts = Contexts()
    warm = asyncio.create_task(contexts.default().warm_up())
    application(contexts, warm).listen(PORT, "0.0.0.0")
    await warm
    await asyncio.Event().wait()


asyncio.run(serve())
