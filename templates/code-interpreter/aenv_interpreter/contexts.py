"""A context is a queue of cells and a kernel, which is replaced when it ends."""

import asyncio
import os
import uuid

from . import events
from .connection import Cell, Connection, KernelDied
from .process import Launcher

LANGUAGE = "python"
HOME = os.path.expanduser("~")
DEFAULT_ID = "default"


class Context:
    def __init__(self, context_id: str, cwd: str, launcher: Launcher) -> None:
        self.id = context_id
        self._cwd = cwd
        self._launcher = launcher
        self._kernel: Connection | None = None
        self._removed = False
        self._queue = asyncio.Lock()
        # Apart from the queue, so that a restart need not wait for a cell that never ends.
        self._changing = asyncio.Lock()

    def describe(self) -> dict[str, str]:
        return {"id": self.id, "language": LANGUAGE, "cwd": self._cwd}

    async def warm_up(self) -> None:
        async with self._queue:
            await (await self._running()).warm_up()

    async def run(self, cell: Cell) -> None:
        try:
            async with self._queue:
                if cell.abandoned.is_set():
                    return
                if self._kernel and (cause := self._kernel.unreported_death()):
                    await cell.emit(events.stream("stderr", f"{cause}; this is a new one\n"))
                await (await self._running()).execute(cell)
        except KernelDied as death:
            await cell.emit(events.error("KernelDied", str(death), ""))

    async def restart(self) -> None:
        await self._stop("the context was restarted")
        await self._running()

    async def remove(self) -> None:
        self._removed = True
        await self._stop("the context was removed")

    async def _stop(self, cause: str) -> None:
        async with self._changing:
            kernel, self._kernel = self._kernel, None
            if kernel:
                await kernel.stop(cause)

    async def _running(self) -> Connection:
        async with self._changing:
            if self._removed:
                raise KernelDied("the context was removed")
            if not (self._kernel and self._kernel.is_alive()):
                self._kernel = await Connection.start(self._launcher, self._cwd)
            return self._kernel


class Contexts:
    def __init__(self) -> None:
        self._launcher = Launcher()
        self._by_id: dict[str, Context] = {}

    def all(self) -> list[Context]:
        return list(self._by_id.values())

    def find(self, context_id: str) -> Context | None:
        return self._by_id.get(context_id)

    def default(self) -> Context:
        if DEFAULT_ID not in self._by_id:
            self._by_id[DEFAULT_ID] = Context(DEFAULT_ID, HOME, self._launcher)
        return self._by_id[DEFAULT_ID]

    async def create(self, cwd: str) -> Context:
        context = Context(str(uuid.uuid4()), cwd, self._launcher)
        await context.restart()
        self._by_id[context.id] = context
        return context

    async def remove(self, context: Context) -> None:
        del self._by_id[context.id]
        await context.remove()
