"""The class that Inspect drives."""

import errno
import logging
import os
import posixpath
import shlex
from typing import Any

from e2b import ConnectionConfig
from inspect_ai.util import (
    ComposeConfig,
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    sandboxenv,
)

from .._commands import MOST_BYTES
from .._leases import Leases
from .._places import TRANSFER_SECONDS, Call, said
from .._server import Server
from ..errors import AgentError, CannotRun, TimeLimit
from ..results import Result
from ._config import Config
from ._start import Place, start

# What `docker exec` gives for a command that it cannot start.
CANNOT_RUN = 126
# Files are moved by the image's own tools, so that its users' permissions hold. Those must not be
# found on a PATH that the agent can write to.
TOOLS = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LC_ALL": "C"}
CAUSES = [errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ENOENT, errno.ENOSPC, errno.EROFS]
logger = logging.getLogger("aenv")


class Environment(SandboxEnvironment):
    def __init__(self, place: Place, leases: Leases) -> None:
        super().__init__()
        self._place, self._leases = place, leases

    @classmethod
    def config_files(cls) -> list[str]:
        names = "compose.yaml compose.yml docker-compose.yaml docker-compose.yml Dockerfile"
        return names.split()

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> Any:
        return ComposeConfig.model_validate(config)

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Any, metadata: dict[str, str]
    ) -> dict[str, "Environment"]:
        labels = {"task": task_name} | ({"run": run} if (run := os.environ.get("AENV_RUN")) else {})
        leases = Leases(Server(ConnectionConfig()), logger, {"metadata": labels})
        try:
            places = await start(Config.read(config, metadata), leases)
        except BaseException:
            await leases.release_all()
            raise
        return {name: cls(place, leases) for name, place in places.items()}

    @classmethod
    async def sample_cleanup(
        cls, task_name: str, config: Any, environments: dict[str, "Environment"], interrupted: bool
    ) -> None:
        for environment in environments.values():
            await environment._leases.release_all()

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = ["aenv", "exec", "--tty", *(["--user", user] if user else [])]
        words += [self._place.machine.sandbox.sandbox_id, "sh"]
        return SandboxConnection(type="aenv", command=shlex.join(words))

    def _path(self, path: str | None) -> str:
        return posixpath.join(self._place.directory, path or "")

    async def _run(self, command: str, user: str | None, **options: Any) -> Result:
        """A fault of the platform raises `PlatformError`, which Inspect does not show to the model
        and does not score. A command can hide such a fault, so every one is followed by a check."""
        machine = self._place.machine
        # An image need have no entry for root.
        user = "0" if user == "root" else user or self._place.user
        try:
            return await machine.run(Call(command, user=user, **options))
        except CannotRun as error:
            return Result(CANNOT_RUN, b"", f"{error}\n".encode(), 0)
        except TimeLimit as error:
            raise SandboxTimeoutError(str(error), reason="command") from error
        except AgentError as error:
            raise SandboxUnavailableError(str(error)) from error
        finally:
            await machine.sandbox.raise_if_disturbed()

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        data = input.encode() if isinstance(input, str) else input
        options = {"cwd": self._path(cwd), "env": env or {}, "time_limit": timeout}
        result = await self._run(f"exec {shlex.join(cmd)}", user, input=data or None, **options)
        stderr, limit = (
            result.stderr.decode(errors="replace"),
            SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
        )
        if result.dropped or max(len(result.stdout), len(result.stderr)) > limit:
            kept = (result.text + stderr)[:limit]
            raise OutputLimitExceededError(SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE_STR, kept)
        if result.exit_code == CANNOT_RUN and f"{cmd[0]}: Permission denied" in stderr:
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, result.text, stderr)

    async def _on_file(self, file: str, script: str, user: str | None, data: bytes | None) -> bytes:
        """Runs a script that has the file's path in `$file`."""
        check = 'if [ -d "$file" ]; then echo Is a directory >&2; exit 1; fi'
        script = f"file={shlex.quote(self._path(file))}; {check}; {script}"
        options = {"cwd": "/", "env": TOOLS, "time_limit": TRANSFER_SECONDS, "input": data}
        result = await self._run(script, user, **options)
        if result.exit_code == 0:
            return result.stdout
        message = result.stderr.decode(errors="replace").strip()
        for cause in CAUSES:
            if message.endswith(os.strerror(cause)):
                raise OSError(cause, os.strerror(cause), file)
        raise OSError(f"cannot move {file}: {said(result)}")

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        data = contents.encode() if isinstance(contents, str) else contents
        script = 'mkdir -p "${file%/*}/" && cat >"$file"'
        await self._on_file(file, script, user, data or None)

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        data, script = b"", f'head -c {MOST_BYTES} "$file"'
        while True:
            piece = await self._on_file(file, script, user, None)
            data += piece
            if len(data) > SandboxEnvironmentLimits.MAX_READ_FILE_SIZE:
                limit = SandboxEnvironmentLimits.MAX_READ_FILE_SIZE_STR
                raise OutputLimitExceededError(limit, None)
            if len(piece) < MOST_BYTES:
                return data.decode() if text else data
            script = f'dd if="$file" bs={MOST_BYTES} skip={len(data) // MOST_BYTES} count=1'


sandboxenv(name="aenv")(Environment)
