"""Where a task's commands run and its files are: a sandbox itself, or a container in one."""

import asyncio
import contextlib
import io
import shlex
import shutil
import tempfile
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import IO

import e2b
import httpx

from . import _faults
from ._archives import contents_of, tar_of
from ._commands import MOST_BYTES
from ._io import run_async
from .async_sandbox import AsyncSandbox
from .errors import (
    AenvError,
    AgentError,
    CannotRun,
    OutOfMemory,
    PlatformError,
    TimeLimit,
    Unresponsive,
)
from .options import Command
from .results import Result

# An agent that has replaced `tar` or the shell must not hold its trial for ever.
TRANSFER_SECONDS = 600
TRANSFER_TRIES = 3
# Only root can list it, so a file in it is read only by whom its name is given to.
INPUTS = "/run/aenv-inputs"


@dataclass(frozen=True)
class Call:
    command: str
    cwd: str | None = None
    env: Mapping[str, str] = field(default_factory=dict)
    time_limit: float | None = None
    user: str | None = "0"
    input: bytes | None = None


def said(result: Result) -> str:
    return (result.stdout + result.stderr).decode(errors="replace").strip()[-2000:]


class Machine:
    def __init__(self, sandbox: AsyncSandbox) -> None:
        self.sandbox = sandbox
        self._silence: Unresponsive | None = None
        self._has_inputs = False

    async def run(self, call: Call) -> Result:
        if call.input is None:
            return await self._run(call)
        if not self._has_inputs:
            await self.must(f"mkdir -p -m 711 {INPUTS}", "make a directory for input")
            self._has_inputs = True
        async with self._staging(INPUTS) as staged:
            await self.write(staged, call.input)
            command = f'exec <"$AENV_INPUT"; unset AENV_INPUT; {call.command}'
            env = {**call.env, "AENV_INPUT": staged}
            return await self._run(replace(call, command=command, env=env))

    async def _run(self, call: Call) -> Result:
        if self._silence:
            raise self._silence
        key = uuid.uuid4().hex
        # Harbor's own backend runs `bash -c`, which reads no profile.
        options: Command = {"key": key, "envs": call.env, "login": False}
        options["output_limit"] = MOST_BYTES
        if call.cwd:
            options["cwd"] = call.cwd
        if call.user:
            options["user"] = call.user
        if call.time_limit:
            options["time_limit"] = call.time_limit
        try:
            return await self.sandbox.exec(call.command, **options)
        except asyncio.CancelledError:
            # An agent whose time is up must not go on working while it is graded.
            with contextlib.suppress(AenvError, TimeoutError):
                await asyncio.wait_for(self.sandbox.stop(key), 10)
            await self._raise_if_ever_disturbed(key)
            raise
        except Unresponsive as error:
            # Each later call would wait as long again, and the verifier's time would run out.
            self._silence = error
            with contextlib.suppress(e2b.SandboxException, httpx.HTTPError):
                if await self.sandbox.is_running(request_timeout=10):
                    self._silence = None
            raise
        except OutOfMemory as error:
            if error.result is None:
                raise
            return error.result
        except TimeLimit as error:
            if error.result is None:
                raise PlatformError(f"the sandbox was not renewed in time: {error}") from error
            raise TimeLimit(f"Command timed out after {call.time_limit} seconds") from error

    async def _raise_if_ever_disturbed(self, key: str | None = None) -> None:
        sandbox = self.sandbox
        await run_async(_faults.check(sandbox._server, sandbox.sandbox_id, _faults.any_kind, key))

    async def must(self, command: str, what: str) -> Result:
        result = await self.run(Call(command, cwd="/", time_limit=TRANSFER_SECONDS))
        if result.exit_code:
            raise AgentError(f"cannot {what}: {said(result)}")
        return result

    async def upload_file(self, source: Path, target: str) -> None:
        path = PurePosixPath(target)
        await self._upload({path.name: source.resolve()}, str(path.parent))

    async def upload_dir(self, source: Path, target: str) -> None:
        await self._upload(contents_of(source), target)

    async def download_file(self, source: str, target: Path) -> None:
        with tempfile.TemporaryFile() as file:
            await self._fetch_file(source, file)
            target.parent.mkdir(parents=True, exist_ok=True)
            # An earlier download may have left a link there.
            target.unlink(missing_ok=True)
            with target.open("xb") as out:
                shutil.copyfileobj(file, out)

    async def download_tar(
        self, source: str, into: IO[bytes], is_whole: Callable[[Result], bool]
    ) -> None:
        """`is_whole` judges the result of `tar`, which also fails when a file merely changes."""
        async with self._staging() as staged:
            if not is_whole(result := await self._pack(source, staged)):
                raise AgentError(f"cannot read {source}: {said(result)}")
            await self._read(staged, into)

    async def write(self, path: str, data: IO[bytes] | bytes) -> None:
        source, files = io.BytesIO(data) if isinstance(data, bytes) else data, self.sandbox.files

        async def write() -> None:
            source.seek(0)
            await files.write(path, source, user="0", request_timeout=TRANSFER_SECONDS)

        await self._transfer(path, write)

    async def _upload(self, members: dict[str, Path], directory: str) -> None:
        with await asyncio.to_thread(tar_of, members) as tar:
            staged = _staged()
            await self.write(staged, tar)
        unpack = self._unpack_command(staged, shlex.quote(directory))
        await self.must(f"{unpack}; status=$?; rm -f {staged}; exit $status", f"write {directory}")

    def _unpack_command(self, staged: str, directory: str) -> str:
        # Some refuse a tar with nothing in it.
        unpack = f"tar -xf {staged} -C {directory}"
        return f"mkdir -p {directory} && {{ {unpack} || ! tr -d '\\0' <{staged} | grep -q .; }}"

    async def _pack(self, source: str, staged: str) -> Result:
        pack = f"tar -cf {staged} -C {shlex.quote(source)} ."
        return await self.run(Call(pack, cwd="/", time_limit=TRANSFER_SECONDS))

    async def _fetch_file(self, source: str, into: IO[bytes]) -> None:
        await self._read(source, into)

    async def _read(self, path: str, into: IO[bytes]) -> None:
        files = self.sandbox.files

        async def read() -> None:
            into.truncate(into.seek(0))
            chunks = await files.read(path, "stream", user="0", request_timeout=TRANSFER_SECONDS)
            async for chunk in chunks:
                into.write(chunk)
            into.seek(0)

        await self._transfer(path, read)

    @contextlib.asynccontextmanager
    async def _staging(self, directory: str = "/tmp") -> AsyncIterator[str]:
        staged = _staged(directory)
        try:
            yield staged
        finally:
            with contextlib.suppress(Exception):
                await self.sandbox.files.remove(staged, user="0")

    async def _transfer(self, path: str, attempt: Callable[[], Awaitable[None]]) -> None:
        """The errors of E2B's SDK do not say whose fault they are."""
        for _ in range(TRANSFER_TRIES):
            # A command waits for a server that is away, and names the cause if the guest has gone.
            with contextlib.suppress(CannotRun):
                await self._run(Call(":", cwd="/", time_limit=TRANSFER_SECONDS))
            try:
                return await attempt()
            except (e2b.SandboxException, e2b.AuthenticationException, httpx.HTTPError) as error:
                if isinstance(error, e2b.FileNotFoundException):
                    raise FileNotFoundError(path) from error
                failure = error
        await self._raise_if_ever_disturbed()
        raise AgentError(f"cannot move {path}: {failure!r}") from failure


def _staged(directory: str = "/tmp") -> str:
    return f"{directory}/.aenv-{uuid.uuid4().hex}"


class Container(Machine):
    def __init__(self, sandbox: AsyncSandbox, container: str, shell: list[str]) -> None:
        super().__init__(sandbox)
        self._id, self._shell, self._host = shlex.quote(container), shell, Machine(sandbox)

    async def run(self, call: Call) -> Result:
        # Values stay out of the command line, which the sandbox's history keeps.
        env = {f"AENV_{n}": f"{name}={value}" for n, (name, value) in enumerate(call.env.items())}
        options = [f'-e "${name}"' for name in env]
        options += [f"-w {shlex.quote(call.cwd)}"] if call.cwd else []
        options += [f"-u {shlex.quote(call.user)}"] if call.user else []
        options += [] if call.input is None else ["-i"]
        mark = f"AENV_CALL={uuid.uuid4().hex}"
        words = shlex.join([*self._shell, call.command])
        line = f"docker exec -e {mark} {' '.join(options)} {self._id} {words}"
        try:
            return await self._host.run(Call(line, "/", env, call.time_limit, input=call.input))
        except (TimeLimit, asyncio.CancelledError):
            # Only Docker's client has been ended, and the command would go on.
            kill = f"grep -lzs '^{mark}' /proc/[0-9]*/environ | cut -d/ -f3 | xargs -r kill -9"
            with contextlib.suppress(AenvError, TimeoutError):
                await asyncio.wait_for(self._host.run(Call(kill, "/")), 10)
            raise

    async def must(self, command: str, what: str) -> Result:
        """Runs outside the container."""
        return await self._host.must(command, what)

    async def stop(self) -> None:
        await self.must(f"docker stop {self._id}", "stop a service")

    def _unpack_command(self, staged: str, directory: str) -> str:
        make = f"docker exec -u 0 {self._id} mkdir -p {directory}"
        return f"{make} && docker cp - {self._id}:{directory} <{staged}"

    async def _pack(self, source: str, staged: str) -> Result:
        return await self.must(
            f"docker cp {self._id}:{shlex.quote(source)}/. - >{staged}", f"read {source}"
        )

    async def _fetch_file(self, source: str, into: IO[bytes]) -> None:
        async with self._staging() as staged:
            await self.must(
                f"docker cp -L {self._id}:{shlex.quote(source)} {staged}", f"read {source}"
            )
            await self._read(staged, into)
