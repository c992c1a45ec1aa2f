"""The server's hold on kernel processes, which `zygote` forks for it."""

import asyncio
import contextlib
import json
import os
import signal
import socket
import subprocess
import sys


class Process:
    def __init__(self, pid: int, status: asyncio.StreamReader, owner: asyncio.StreamWriter) -> None:
        self._pid = pid
        # Gives the cause of the end, in words.
        self.ended = asyncio.create_task(self._wait(status, owner))

    def send(self, number: signal.Signals) -> None:
        """Signals the kernel and the programs that it runs."""
        if not self.ended.done():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._pid, number)

    async def _wait(self, status: asyncio.StreamReader, owner: asyncio.StreamWriter) -> str:
        line = await status.readline()
        owner.close()
        if not line:
            self.send(signal.SIGKILL)
            return "the kernel's parent process was killed"
        code = int(line)
        if code >= 0:
            return f"the kernel exited with status {code}"
        hint = ", as happens when memory runs out" if -code == signal.SIGKILL else ""
        return f"the kernel was ended by signal {-code} ({signal.strsignal(-code)}){hint}"


class Launcher:
    def __init__(self) -> None:
        self._start_zygote()

    def _start_zygote(self) -> None:
        self._requests, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            command = [sys.executable, "-m", f"{__package__}.zygote"]
            self._zygote = subprocess.Popen(command, stdin=theirs.fileno(), cwd="/")

    async def launch(self, directory: str, cwd: str) -> Process:
        if self._zygote.poll() is not None:
            self._requests.close()
            self._start_zygote()
        ours, theirs = socket.socketpair()
        status, owner = await asyncio.open_connection(sock=ours)
        with theirs:
            request = json.dumps([directory, cwd]).encode()
            socket.send_fds(self._requests, [request], [theirs.fileno()])
        if pid := await status.readline():
            return Process(int(pid), status, owner)
        owner.close()
        raise ChildProcessError("the process that forks kernels has ended")
