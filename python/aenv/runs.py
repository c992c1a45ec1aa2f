"""A run: all sandboxes that were started with one `run=`, and their forks."""

import asyncio
import contextlib
import logging
import threading
from typing import Self, Unpack

from ._io import Call, run, run_async
from ._server import LONG, Server, config_of, segment
from .errors import AenvError, PlatformError
from .options import Connection

RENEWALS_IN_A_LEASE = 4
logger = logging.getLogger("aenv")


class _Run:
    def __init__(self, name: str, *, lease: int = 60, **options: Unpack[Connection]) -> None:
        self.name, self.lease = name, lease
        self._server = Server(config_of(options, Connection.__optional_keys__))
        self._path = f"/aenv/v1/runs/{segment(name)}"

    def _renew(self) -> Call[None]:
        body, limit = {"seconds": self.lease}, max(self.lease / RENEWALS_IN_A_LEASE, 1)
        yield from self._server.call("PUT", f"{self._path}/lease", body, timeout=limit)

    def _try_to_renew(self) -> Call[None]:
        try:
            yield from self._renew()
        except AenvError as error:
            logger.warning("cannot renew the lease of the run %s: %s", self.name, error)

    def _sandboxes(self) -> Call[list[str]]:
        listed = yield from self._server.call("GET", self._path)
        return [sandbox["sandboxID"] for sandbox in listed["sandboxes"]]

    def _sweep(self, method: str, rest: str) -> Call[int]:
        swept = yield from self._server.call(method, self._path + rest, timeout=LONG)
        for sandbox, why in swept["failed"].items():
            raise PlatformError(f"{len(swept['failed'])} sandboxes are left; {sandbox}: {why}")
        return int(swept["done"])


class Run(_Run):
    """In a `with` block it renews a lease, and deletes its sandboxes at the end.

    If the process dies, the server deletes them after `lease` seconds.
    """

    def __enter__(self) -> Self:
        run(self._renew())
        self._over = threading.Event()
        self._renewer = threading.Thread(target=self._keep, daemon=True)
        self._renewer.start()
        return self

    def _keep(self) -> None:
        while not self._over.wait(self.lease / RENEWALS_IN_A_LEASE):
            run(self._try_to_renew())

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._renewer.join()
        self.delete()

    def sandboxes(self) -> list[str]:
        """Their ids."""
        return run(self._sandboxes())

    def pause(self) -> int:
        """Gives how many it has paused."""
        return run(self._sweep("POST", "/pause"))

    def delete(self) -> int:
        """Gives how many it has deleted."""
        return run(self._sweep("DELETE", ""))


class AsyncRun(_Run):
    """As `Run`. The event loop renews the lease, so it must not be blocked for that long."""

    async def __aenter__(self) -> Self:
        await run_async(self._renew())
        self._renewer = asyncio.create_task(self._keep())
        return self

    async def _keep(self) -> None:
        while True:
            await asyncio.sleep(self.lease / RENEWALS_IN_A_LEASE)
            await run_async(self._try_to_renew())

    async def __aexit__(self, *_: object) -> None:
        self._renewer.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._renewer
        await self.delete()

    async def sandboxes(self) -> list[str]:
        return await run_async(self._sandboxes())

    async def pause(self) -> int:
        return await run_async(self._sweep("POST", "/pause"))

    async def delete(self) -> int:
        return await run_async(self._sweep("DELETE", ""))
