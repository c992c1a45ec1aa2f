"""Jupyter's protocol with one kernel. Nothing polls: the process's end is an event."""

import asyncio
import contextlib
import signal
import tempfile
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import zmq
import zmq.asyncio
from jupyter_client.connect import write_connection_file
from jupyter_client.session import Session

from . import events
from .process import Launcher, Process

# IPython swallows an interrupt that comes while it prepares the cell.
SECONDS_BETWEEN_INTERRUPTS = 2


class KernelDied(Exception):
    pass


@dataclass
class Cell:
    code: str
    env_vars: dict[str, str]
    emit: Callable[[events.Event], Awaitable[None]]
    abandoned: asyncio.Event = field(default_factory=asyncio.Event)
    started: asyncio.Event = field(default_factory=asyncio.Event)
    finished: asyncio.Event = field(default_factory=asyncio.Event)


class Connection:
    def __init__(
        self, process: Process, directory: tempfile.TemporaryDirectory[str], info: dict[str, Any]
    ) -> None:
        def connect(kind: int, port: str) -> Any:
            channel = zmq.asyncio.Context.instance().socket(kind)
            channel.linger, channel.reconnect_ivl = 0, 20
            channel.connect(f"ipc://{info['ip']}-{info[port]}")
            return channel

        self._process = process
        self._directory = directory
        self._session = Session(key=b"")
        self._shell = connect(zmq.DEALER, "shell_port")
        self._output = connect(zmq.SUB, "iopub_port")
        self._output.subscribe(b"")
        self._cells: dict[str, Cell] = {}
        self._subscribed = asyncio.Event()
        self._stopped_for: str | None = None
        self._death_is_reported = False
        self._life = asyncio.create_task(self._live())

    @classmethod
    async def start(cls, launcher: Launcher, cwd: str) -> "Connection":
        # Only its owner can reach the sockets in it, so messages need no signature.
        directory = tempfile.TemporaryDirectory(
            prefix="kernel-", dir="/dev/shm", ignore_cleanup_errors=True
        )
        try:
            _, info = write_connection_file(
                f"{directory.name}/connection.json", transport="ipc", ip=f"{directory.name}/socket"
            )
            process = await launcher.launch(directory.name, cwd)
        except OSError as error:
            directory.cleanup()
            raise KernelDied(f"cannot start a kernel: {error}") from error
        connection = cls(process, directory, dict(info))
        await connection._while_alive(connection._subscribed)
        return connection

    def is_alive(self) -> bool:
        return not self._process.ended.done()

    def unreported_death(self) -> str | None:
        if self.is_alive() or self._death_is_reported:
            return None
        self._death_is_reported = True
        return self._process.ended.result()

    async def stop(self, cause: str) -> None:
        self._stopped_for = cause
        self._process.send(signal.SIGKILL)
        await self._life

    async def warm_up(self) -> None:
        async def check(event: events.Event) -> None:
            if event["type"] == "error":
                print(event["traceback"], flush=True)

        code = f"__import__('{__package__}.display').display.rehearse()"
        await self.execute(Cell(code, {}, check), silent=True)

    async def execute(self, cell: Cell, silent: bool = False) -> None:
        content = {
            "code": cell.code,
            "silent": silent,
            "allow_stdin": False,
            "stop_on_error": False,
        }
        request = self._send("execute_request", content, {"env_vars": cell.env_vars})
        self._cells[request] = cell
        interrupter = asyncio.create_task(self._interrupt_if_abandoned(cell))
        try:
            await self._while_alive(cell.finished)
        finally:
            interrupter.cancel()
            del self._cells[request]

    def _send(self, kind: str, content: dict[str, Any], metadata: dict[str, Any]) -> str:
        message = self._session.msg(kind, content, metadata=metadata)
        self._shell.send_multipart(self._session.serialize(message))
        return str(message["msg_id"])

    async def _while_alive(self, event: asyncio.Event) -> None:
        waiter = asyncio.create_task(event.wait())
        await asyncio.wait([waiter, self._life], return_when=asyncio.FIRST_COMPLETED)
        waiter.cancel()
        if not event.is_set():
            self._death_is_reported = True
            raise KernelDied(self._life.result())

    async def _interrupt_if_abandoned(self, cell: Cell) -> None:
        await cell.abandoned.wait()
        await cell.started.wait()
        while True:
            self._process.send(signal.SIGINT)
            await asyncio.sleep(SECONDS_BETWEEN_INTERRUPTS)

    async def _live(self) -> str:
        """Reads both channels until the kernel ends, then cleans up and gives the cause."""
        readers = [asyncio.create_task(self._read_shell()), asyncio.create_task(self._relay())]
        cause = await self._process.ended
        # Its last output may still be on the way through ZeroMQ's thread.
        await asyncio.sleep(0.05)
        for reader in readers:
            reader.cancel()
        self._shell.close()
        self._output.close()
        with contextlib.suppress(OSError):
            cause += ": " + Path(self._directory.name, "failure").read_text()
        self._directory.cleanup()
        return self._stopped_for or cause

    async def _read_shell(self) -> None:
        # Output is dropped until the subscription has arrived, so ask until some comes.
        while not self._subscribed.is_set():
            self._send("kernel_info_request", {}, {})
            await self._shell.recv_multipart()
            await asyncio.sleep(0.02)
        # Replies repeat what the output has said.
        while True:
            await self._shell.recv_multipart()

    async def _relay(self) -> None:
        while True:
            frames = await self._output.recv_multipart()
            self._subscribed.set()
            # A cell can publish anything, and the ones after it must still be heard.
            with contextlib.suppress(LookupError, TypeError, ValueError, AttributeError):
                _, parts = self._session.feed_identities(frames)
                header, parent, _, content = map(self._session.unpack, parts[1:5])
                if cell := self._cells.get(parent.get("msg_id")):
                    await self._deliver(cell, header["msg_type"], content)
            # A receive that need not wait does not yield, and a flood would starve all else.
            await asyncio.sleep(0)

    @staticmethod
    async def _deliver(cell: Cell, kind: str, content: dict[str, Any]) -> None:
        if kind == "execute_input":
            cell.started.set()
        if kind == "status" and content["execution_state"] == "idle":
            cell.finished.set()
        elif not cell.abandoned.is_set() and (event := events.translate(kind, content)):
            await cell.emit(event)
