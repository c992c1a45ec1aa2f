"""A task's Compose stack, under the Docker of one sandbox."""

import asyncio
import json
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from harbor.environments.base import HealthcheckError, SandboxBuildFailedError

from ..results import Result
from ._places import Call, Container, Machine, said
from ._templates import IDLE

MAIN = "main"
CONTEXT = "/harbor/environment"
BASE, VARIABLES = "/harbor/base.json", "/harbor/variables.json"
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
    directory: Path
    extra_files: list[Path]
    image: str | None
    """Of the main service, unless that is built."""
    variables: Mapping[str, str]
    """For the Compose files to read."""

    async def prepare(self, machine: Machine) -> None:
        """Leaves every image built or pulled, and no container."""
        await machine.upload_dir(self.directory, CONTEXT)
        for n, file in enumerate(self.extra_files):
            await machine.write(f"/harbor/extra-{n}.yaml", file.read_bytes())
        main: dict[str, object] = {"command": IDLE}
        if self.image:
            main["image"] = self.image
        elif (self.directory / "Dockerfile").is_file():
            main["build"] = {"context": CONTEXT}
        await machine.write(BASE, _override(main))
        await machine.write(VARIABLES, _override({}))
        for arguments in "up --no-start", "down --volumes":
            if (result := await self._compose(machine, arguments)).exit_code:
                raise SandboxBuildFailedError(f"Compose failed: {said(result)}")

    async def start(self, machine: Machine, env: Mapping[str, str]) -> dict[str, Container]:
        """Gives the services, once each is healthy or has done its work."""
        escaped = {name: value.replace("$", "$$") for name, value in env.items()}
        await machine.write(VARIABLES, _override({"environment": escaped}))
        started = await self._compose(machine, "up --detach --no-build")
        while True:
            listed = (await machine.must(LIST, "list the services")).text.splitlines()
            services = [line.split(" ", 2) for line in listed]
            for name, container, status in services:
                has_failed = not status.startswith(("Up", "Created", "Exited (0)"))
                if has_failed or "(unhealthy)" in status or (name == MAIN and "Exited" in status):
                    log = await machine.run(Call(f"docker logs --tail 20 {shlex.quote(container)}"))
                    raise HealthcheckError(
                        f"the service {name} did not come up ({status}): {said(log)}"
                    )
            if started.exit_code:
                raise HealthcheckError(f"Compose failed: {said(started)}")
            if not any("health: starting" in status for *_, status in services):
                break
            await asyncio.sleep(1)
        return {
            name: Container(
                machine.sandbox, container, ["bash", "-lc"] if name == MAIN else ["sh", "-c"]
            )
            for name, container, _ in services
        }

    async def _compose(self, machine: Machine, arguments: str) -> Result:
        has_own = (self.directory / "docker-compose.yaml").is_file()
        own = [f"{CONTEXT}/docker-compose.yaml"] if has_own else []
        extra = [f"/harbor/extra-{n}.yaml" for n in range(len(self.extra_files))]
        files = " ".join(f"--file {file}" for file in [BASE, *own, *extra, VARIABLES])
        line = (
            f"{COMPOSE} --project-name {PROJECT} --project-directory {CONTEXT} {files} {arguments}"
        )
        # The older Compose gives up on Docker after a minute.
        return await machine.run(
            Call(line, CONTEXT, {"COMPOSE_HTTP_TIMEOUT": "600", **self.variables})
        )


def _override(main: Mapping[str, object]) -> bytes:
    return json.dumps({"services": {MAIN: main}}).encode()
