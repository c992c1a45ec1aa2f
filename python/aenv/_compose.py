"""A task's Compose stack, under the Docker of one sandbox."""

import asyncio
import json
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from . import _templates
from ._archives import digest_of
from ._io import run_async
from ._leases import Leases
from ._places import Call, Machine, said
from ._server import LONG
from .errors import BuildError, ServiceError
from .options import Starting
from .results import Result

CONTEXT = "/compose/environment"
VARIABLES = "/compose/variables.json"
PROJECT = "task"
# Distributions have one or the other.
COMPOSE = (
    'compose() { if docker compose version >/dev/null 2>&1; then docker compose "$@"; '
    'else docker-compose "$@"; fi; }; compose'
)
LIST = (
    f"docker ps --all --filter label=com.docker.compose.project={PROJECT} "
    """--format '{{.Label "com.docker.compose.service"}} {{.ID}} {{.Status}}'"""
)


@dataclass(frozen=True)
class Stack:
    directory: Path | None
    files: Sequence[str | Path]
    """The Compose files in their order, each as its text or as its path within the directory."""
    main: str
    """The service that commands run in."""
    variables: Mapping[str, str]
    """For the Compose files to read."""

    async def template(
        self, leases: Leases, prefix: str, base: str, size: Starting, force: bool
    ) -> str:
        """A snapshot of the template `base` that has every image built or pulled."""

        async def make(name: str) -> None:
            builder = await leases.start(base, size)
            try:
                await self._prepare(builder)
                path = f"/sandboxes/{builder.sandbox.sandbox_id}/snapshots"
                await run_async(leases.server.call("POST", path, {"name": name}, timeout=LONG))
            finally:
                await leases.release(builder.sandbox.sandbox_id)

        contents = await asyncio.to_thread(digest_of, self.directory) if self.directory else None
        recipe = [base, contents, list(map(str, self.files)), size, self.variables]
        return await _templates.once(leases.server, prefix, recipe, force, make)

    def _paths(self) -> list[str]:
        return [
            f"{CONTEXT}/{file}" if isinstance(file, Path) else f"/compose/{n}.yaml"
            for n, file in enumerate(self.files)
        ]

    async def _prepare(self, machine: Machine) -> None:
        await machine.must(f"mkdir -p {CONTEXT}", "make the task's directory")
        if self.directory:
            await machine.upload_dir(self.directory, CONTEXT)
        for path, file in zip(self._paths(), self.files, strict=True):
            if isinstance(file, str):
                await machine.write(path, file.encode())
        await machine.write(VARIABLES, override(self.main, {}).encode())
        for arguments in "up --no-start", "down --volumes":
            if (result := await self._compose(machine, arguments)).exit_code:
                raise BuildError(f"Compose failed: {said(result)}")

    async def start(self, machine: Machine, env: Mapping[str, str]) -> dict[str, str]:
        """Gives each service's container, once all are healthy or have done their work."""
        escaped = {name: value.replace("$", "$$") for name, value in env.items()}
        await machine.write(VARIABLES, override(self.main, {"environment": escaped}).encode())
        started = await self._compose(machine, "up --detach --no-build")
        while True:
            listed = (await machine.must(LIST, "list the services")).text.splitlines()
            services = [line.split(" ", 2) for line in listed]
            for name, container, status in services:
                has_failed = not status.startswith(("Up", "Created", "Exited (0)"))
                has_ended = name == self.main and "Exited" in status
                if has_failed or has_ended or "(unhealthy)" in status:
                    log = await machine.run(Call(f"docker logs --tail 20 {shlex.quote(container)}"))
                    raise ServiceError(
                        f"the service {name} did not come up ({status}): {said(log)}"
                    )
            if started.exit_code:
                raise ServiceError(f"Compose failed: {said(started)}")
            if not any("health: starting" in status for *_, status in services):
                break
            await asyncio.sleep(1)
        return {name: container for name, container, _ in services}

    async def _compose(self, machine: Machine, arguments: str) -> Result:
        files = " ".join(f"--file {shlex.quote(file)}" for file in [*self._paths(), VARIABLES])
        line = (
            f"{COMPOSE} --project-name {PROJECT} --project-directory {CONTEXT} {files} {arguments}"
        )
        # The older Compose gives up on Docker after a minute.
        return await machine.run(
            Call(line, CONTEXT, {"COMPOSE_HTTP_TIMEOUT": "600", **self.variables})
        )


def override(service: str, fields: Mapping[str, object]) -> str:
    """A Compose file that sets some fields of one service."""
    return json.dumps({"services": {service: fields}})
