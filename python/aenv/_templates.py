"""A task's template, which is made once and found again by a digest of what went into it."""

import asyncio
import base64
import hashlib
import json
import logging
import os
import weakref
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import httpx

from ._archives import contents_of, digest_of, tar_of
from ._io import run_async
from ._server import LONG, Server, error_of
from .errors import BuildError, RequestError

_locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
_forced: set[str] = set()


async def once(
    server: Server, prefix: str, recipe: object, force: bool, make: Callable[[str], Awaitable[None]]
) -> str:
    """Gives the template's name. With `force` it is made anew, once in this process."""
    name = prefix + hashlib.sha256(json.dumps(recipe, sort_keys=True).encode()).hexdigest()[:32]
    async with _locks.setdefault(name, asyncio.Lock()):
        if (force and name not in _forced) or not await _exists(server, name):
            await make(name)
            _forced.add(name)
    return name


async def _exists(server: Server, name: str) -> bool:
    try:
        await run_async(server.call("GET", f"/aenv/v1/templates/{name}/level", timeout=LONG))
    except RequestError:
        return False
    return True


async def build(
    server: Server,
    prefix: str,
    source: Path | str,
    options: Mapping[str, object],
    force: bool,
    logger: logging.Logger,
    *,
    file: str = "Dockerfile",
    ending: str = "",
    origin: str | None = None,
) -> str:
    """`source` is a directory with the Dockerfile `file`, or an image. `ending` has further
    instructions, and `options` further fields of the request. Lists show `origin`, which is no
    part of the digest, so that tasks with the same environment share one template."""
    request = dict(options)
    dockerfile, context = f"FROM {source}", None
    if isinstance(source, Path):
        dockerfile = (source / file).read_text(encoding="utf-8-sig")
        context = await asyncio.to_thread(digest_of, source)
        for rules in source / ".dockerignore", source / f"{file}.dockerignore":
            if rules.is_file():
                request["ignore"] = rules.read_text(encoding="utf-8-sig")
    request |= {"dockerfile": f"{dockerfile}\n\n{ending}\n", "context": context}

    async def make(name: str) -> None:
        if isinstance(source, Path):
            await asyncio.to_thread(_send_context, server, source, str(context))
        body = {**request, "name": name, "no_cache": force, "logins": _logins(dockerfile)}
        body["source"] = origin
        try:
            started = await run_async(server.call("POST", "/aenv/v1/builds", body))
        except RequestError as error:
            raise BuildError(str(error)) from error
        await _follow(server, started["build"], logger)

    return await once(server, prefix, request, force, make)


def _send_context(server: Server, directory: Path, digest: str) -> None:
    config = server.config
    url = f"{config.api_url.rstrip('/')}/aenv/v1/contexts/{digest}"
    headers = {**config.headers, "X-API-Key": config.api_key or ""}
    with tar_of(contents_of(directory)) as tar:
        try:
            reply = httpx.put(url, content=tar, headers=headers, proxy=config.proxy, timeout=LONG)
        except httpx.RequestError as error:
            raise error_of(error) from error
    if not reply.is_success:
        raise error_of(reply)


def _logins(dockerfile: str) -> dict[str, dict[str, str]]:
    """Those in Docker's own file, for Docker Hub and for each host that the text names."""
    file = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker") / "config.json"
    auths = json.loads(file.read_text().strip() or "{}").get("auths", {}) if file.exists() else {}
    logins = {}
    for key, entry in auths.items():
        host = key.split("://")[-1].split("/")[0].removeprefix("index.")
        if entry.get("auth") and (host == "docker.io" or f"{host}/" in dockerfile):
            username, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
            logins[host] = {"username": username, "password": password}
    return logins


async def _follow(server: Server, build: str, logger: logging.Logger) -> None:
    seen = 0
    while True:
        path = f"/aenv/v1/builds/{build}?from={seen}"
        progress = await run_async(server.call("GET", path, timeout=LONG))
        state, lines = progress["state"], progress["lines"]
        for line in lines:
            logger.debug("build: %s", line["text"])
        seen += len(lines)
        if isinstance(state, dict) and not lines:
            if failure := state.get("failed"):
                parts = [failure["message"], failure["hint"], *failure["output"]]
                raise BuildError("\n".join(filter(None, parts)))
            return
