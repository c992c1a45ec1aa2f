"""A reverse port forward, by which programs in a sandbox call their trainer."""

import asyncio
import collections
import concurrent.futures
import contextlib
import json
import logging
import socket
import threading
from collections.abc import Mapping
from typing import Any, Self, Unpack

import httpx

from ._server import Patience, Server, config_of, error_of, segment
from .async_sandbox import AsyncSandbox
from .errors import AenvError, PlatformError
from .options import Connection
from .runs import AsyncRun, Run
from .sandbox import Sandbox

# One sandbox must not use up this process's descriptors. Its further connections wait.
MOST_PER_SANDBOX = 256
# The server sends an empty line every 15 s.
SILENCE_SECONDS = 60
RETRY_AFTER = 0.2
CHUNK_BYTES = 64 << 10
UPGRADE = {"Connection": "upgrade", "Upgrade": "tcp"}
logger = logging.getLogger("aenv")


class ReverseForward:
    """In a `with` or `async with` block, `port` on a guest's loopback leads to an address here.

    `source` is a sandbox, whose later forks have the port too; a run; or one pair of metadata that
    sandboxes have. The address is `to`, or else the same port of this machine. The forward has a
    thread of its own, so it works while the caller's is blocked.
    """

    def __init__(
        self,
        source: Sandbox | AsyncSandbox | Run | AsyncRun | Mapping[str, str],
        port: int,
        to: tuple[str, int] | None = None,
        **options: Unpack[Connection],
    ) -> None:
        self._port, self._to = port, to or ("localhost", port)
        if isinstance(source, Mapping):
            [(key, value)] = source.items()
            self._query = {"metadata": f"{key}={value}"}
        elif isinstance(source, Run | AsyncRun):
            self._query = {"metadata": f"run={source.name}"}
        else:
            self._query = {"sandbox": source.sandbox_id}
        if isinstance(source, Mapping) or options:
            self._config = Server(config_of(options, Connection.__optional_keys__)).config
        else:
            self._config = source._server.config

    def __enter__(self) -> Self:
        self._opened: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._closed: concurrent.futures.Future[None] = concurrent.futures.Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve()), daemon=True)
        self._thread.start()
        try:
            self._opened.result()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set_result(None)
        self._thread.join()

    async def __aenter__(self) -> Self:
        return await asyncio.to_thread(self.__enter__)

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.__exit__)

    async def _serve(self) -> None:
        config = self._config
        async with (
            httpx.AsyncClient(
                base_url=config.api_url,
                headers={**config.headers, "X-API-Key": config.api_key or ""},
                proxy=config.proxy,
                timeout=SILENCE_SECONDS,
                limits=httpx.Limits(max_connections=None),
            ) as self._client,
        ):
            self._open: collections.Counter[str] = collections.Counter()
            self._tasks = {asyncio.create_task(self._keep_listening())}
            await asyncio.wrap_future(self._closed)
            for task in self._tasks:
                task.cancel()
            await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _keep_listening(self) -> None:
        patience = Patience()
        while True:
            error = await self._listen()
            is_final = not isinstance(error, PlatformError)
            if not self._opened.done() and (is_final or patience.rest() is None):
                return self._opened.set_exception(error)
            if is_final:
                return logger.warning("the forward of port %s has ended: %s", self._port, error)
            await asyncio.sleep(RETRY_AFTER)

    async def _listen(self) -> AenvError:
        """Serves calls until their stream ends, and gives the reason."""
        query: dict[str, str | int] = {**self._query, "port": self._port}
        query["again"] = self._opened.done()
        try:
            async with self._client.stream("GET", "/aenv/v1/forwards", params=query) as reply:
                if not reply.is_success:
                    await reply.aread()
                    return error_of(reply)
                if not self._opened.done():
                    self._opened.set_result(None)
                async for line in reply.aiter_lines():
                    if line:
                        self._answer(**json.loads(line))
        except httpx.RequestError as error:
            return error_of(error)
        return PlatformError("the server has ended the forward")

    def _answer(self, sandbox: str, error: str | None = None) -> None:
        if error:
            logger.warning("the sandbox %s does not have port %s: %s", sandbox, self._port, error)
        elif self._open[sandbox] < MOST_PER_SANDBOX:
            self._open[sandbox] += 1
            task = asyncio.create_task(self._carry(sandbox))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _carry(self, sandbox: str) -> None:
        path = f"/aenv/v1/sandboxes/{segment(sandbox)}/calls/{self._port}"
        try:
            async with self._client.stream("GET", path, headers=UPGRADE) as reply:
                # Any other status means that it was taken, or will be told of again.
                if reply.status_code == 101:
                    reader, writer = await asyncio.open_connection(*self._to)
                    with contextlib.closing(writer):
                        await _splice(reply.extensions["network_stream"], reader, writer)
        except (OSError, httpx.RequestError) as error:
            logger.warning("cannot carry a connection from the sandbox %s: %r", sandbox, error)
        finally:
            self._open -= collections.Counter([sandbox])


async def _splice(guest: Any, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    async def from_guest() -> None:
        while data := await guest.read(CHUNK_BYTES):
            writer.write(data)
            await writer.drain()
        writer.write_eof()

    async def to_guest() -> None:
        while data := await reader.read(CHUNK_BYTES):
            await guest.write(data)
        guest.get_extra_info("socket").shutdown(socket.SHUT_WR)

    # A reset by either end is those two programs' business.
    with contextlib.suppress(ExceptionGroup):
        async with asyncio.TaskGroup() as both:
            both.create_task(from_guest())
            both.create_task(to_guest())
