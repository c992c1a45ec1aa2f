"""Sandboxes that last as long as the process which uses them, and a little longer."""

import asyncio
import logging

from ._io import run_async
from ._places import Machine
from ._server import Server
from .async_sandbox import AsyncSandbox
from .errors import AenvError
from .options import Starting

# A sandbox outlives a trainer that dies by this long at most.
LEASE_SECONDS = 900
RENEW_EVERY = 120


class Leases:
    def __init__(self, server: Server, logger: logging.Logger, options: Starting) -> None:
        """Every sandbox is started with `options`."""
        self.server, self._logger, self._options = server, logger, options
        self._renewals: dict[str, asyncio.Task[None]] = {}

    async def start(self, template: str, options: Starting) -> Machine:
        options = {**self._options, **options, "timeout": LEASE_SECONDS}
        sandbox = await AsyncSandbox.start(template, **options)
        self._logger.debug("its sandbox is %s", sandbox.sandbox_id)
        self._renewals[sandbox.sandbox_id] = asyncio.create_task(self._renew(sandbox.sandbox_id))
        return Machine(sandbox)

    async def _renew(self, sandbox: str) -> None:
        while True:
            await asyncio.sleep(RENEW_EVERY)
            path, body = f"/sandboxes/{sandbox}/timeout", {"timeout": LEASE_SECONDS}
            try:
                await run_async(self.server.call("POST", path, body))
            except AenvError as error:
                self._logger.warning("cannot renew the sandbox %s: %s", sandbox, error)

    async def release(self, sandbox: str, delete: bool = True) -> None:
        """Deletes it, or else pauses it."""
        self._renewals.pop(sandbox).cancel()
        method, rest = ("DELETE", "") if delete else ("POST", "/pause")
        try:
            await run_async(self.server.call(method, f"/sandboxes/{sandbox}{rest}"))
        except AenvError as error:
            # It has ended already, or will when its time runs out.
            self._logger.debug("cannot end the sandbox %s: %s", sandbox, error)

    async def release_all(self, delete: bool = True) -> None:
        for sandbox in list(self._renewals):
            await self.release(sandbox, delete)
