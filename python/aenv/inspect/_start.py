"""Starting a sample's services: one as a sandbox of its own, or several under Docker in one."""

import json
import logging
import math
import os
import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from .. import _templates
from .._compose import Stack
from .._io import run_async
from .._leases import Leases
from .._places import Call, Container, Machine
from ..errors import RequestError, ServiceError
from ..options import Launching
from ._config import Config, default_service

PREFIX = "inspect-"
USUAL_CPUS, USUAL_MEMORY = 2, "4g"
# The fields of a service that a sandbox honours by itself. A sandbox always has an init.
SIMPLE = {"image", "build", "command", "entrypoint", "environment", "user", "working_dir"}
SIMPLE |= {"cpus", "mem_limit", "network_mode", "init", "stop_grace_period"}
SIMPLE_BUILD = {"context", "dockerfile"}
logger = logging.getLogger("aenv")


class Place(NamedTuple):
    machine: Machine
    user: str | None
    directory: str


async def start(config: Config, leases: Leases) -> dict[str, Place]:
    """Gives the services, the default one first."""
    document = config.document()
    main = default_service(document["services"])
    if _is_simple(document) and not config.needs_nested_variables():
        return {main: await _start_sandbox(document["services"][main], config.directory, leases)}
    has_files = config.file or "build" in document["services"][main] or "volumes" in config.text
    files: list[str | Path] = [Path(config.file.name) if config.file else config.text]
    stack = Stack(config.directory if has_files else None, files, main, config.variables)
    base = os.environ.get("AENV_DOCKER_TEMPLATE", "docker")
    machine = await leases.start(await stack.template(leases, PREFIX, base, {}, False), {})
    containers, places = await stack.start(machine, {}), {}
    for name in sorted(containers, key=lambda name: name != main):
        container = Container(machine.sandbox, containers[name], ["/bin/sh", "-c"])
        asked = f"docker inspect --format '{{{{.Config.WorkingDir}}}}' {containers[name]}"
        directory = (await machine.must(asked, "inspect a service")).text.strip()
        places[name] = Place(container, None, directory or "/")
    return places


def _is_simple(document: Mapping[str, Any]) -> bool:
    def fields(mapping: Any) -> set[str]:
        return {name for name in mapping if not name.startswith("x-")}

    service, *others = document["services"].values()
    build = service.get("build")
    return (
        not others
        and fields(document) <= {"services", "version", "name"}
        and fields(service) <= SIMPLE
        and service.get("network_mode", "bridge") in ("none", "bridge")
        and (not isinstance(build, dict) or fields(build) <= SIMPLE_BUILD)
    )


async def _start_sandbox(service: Mapping[str, Any], directory: Path, leases: Leases) -> Place:
    build = service.get("build")
    build = {"context": build} if isinstance(build, str) else build
    source = service["image"] if build is None else directory / build.get("context", ".")
    options = {
        "cpus": math.ceil(float(service.get("cpus", USUAL_CPUS))),
        "memory_mib": _mib(str(service.get("mem_limit", USUAL_MEMORY))),
        # Its command runs in each sample, with that sample's variables and network.
        "start_command": "",
    }
    file = (build or {}).get("dockerfile", "Dockerfile")
    name = await _templates.build(leases.server, PREFIX, source, options, False, logger, file=file)
    [image] = await run_async(leases.server.call("GET", f"/aenv/v1/images?name={name}"))
    is_online = service.get("network_mode") != "none"
    machine = await leases.start(
        name,
        {
            "envs": _variables(service.get("environment") or {}),
            "allow_internet_access": is_online,
            "network": {"allowMirrors": is_online, "allowPublicTraffic": False},
        },
    )
    user = str(service["user"]) if "user" in service else None
    place = Place(machine, user, service.get("working_dir") or image["defaults"]["workdir"] or "/")
    if "working_dir" in service:
        await machine.must(f"mkdir -p -- {shlex.quote(place.directory)}", "make its directory")
    await _launch(_command(service, image["defaults"]), place)
    return place


async def _launch(words: list[str], place: Place) -> None:
    if not words:
        return
    found = await place.machine.run(Call(f"command -v {shlex.quote(words[0])}", place.directory))
    if found.exit_code:
        raise ServiceError(f"the image does not have the service's command, {json.dumps(words[0])}")
    options: Launching = {"cwd": place.directory, "login": False}
    if place.user:
        options["user"] = place.user
    await place.machine.sandbox.launch(f"exec {shlex.join(words)}", **options)


def _command(service: Mapping[str, Any], image: Mapping[str, Any]) -> list[str]:
    def words(value: Any) -> list[str]:
        return shlex.split(value) if isinstance(value, str) else list(map(str, value))

    entrypoint, command = service.get("entrypoint"), service.get("command")
    if command is None:
        command = image.get("cmd", []) if entrypoint is None else []
    return words(image.get("entrypoint", []) if entrypoint is None else entrypoint) + words(command)


def _variables(environment: Mapping[str, Any] | list[str]) -> dict[str, str]:
    """A name without a value takes this process's, if it has one."""
    if isinstance(environment, list):
        parts = [entry.partition("=") for entry in environment]
        environment = {name: value if equals else None for name, equals, value in parts}
    values = {name: os.environ.get(name) if it is None else it for name, it in environment.items()}
    return {
        name: value if isinstance(value, str) else json.dumps(value)
        for name, value in values.items()
        if value is not None
    }


def _mib(size: str) -> int:
    match = re.fullmatch(r"([\d.]+) ?([kmgt]?)i?b?", size.lower())
    if not match:
        raise RequestError(f"`mem_limit` is not a size: {size}")
    mib = float(match[1]) * 1024.0 ** (" kmgt".index(match[2] or " ") - 2)
    return 2 * math.ceil(mib / 2)
