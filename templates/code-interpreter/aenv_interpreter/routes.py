"""The HTTP interface."""

import asyncio
import contextlib
import json
import os
from typing import Any

from tornado.iostream import StreamClosedError
from tornado.web import Application, HTTPError, RequestHandler

from .connection import Cell, KernelDied
from .contexts import HOME, LANGUAGE, Context, Contexts
from .events import Event


class Refusal(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def text(value: object, name: str) -> str:
    if not isinstance(value, str):
        raise Refusal(400, f"`{name}` must be a string")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise Refusal(400, f"`{name}` is not valid Unicode") from None
    return value


def variables(value: object) -> dict[str, str]:
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise Refusal(400, "`env_vars` must be an object")
    for name, content in value.items():
        whole = text(name, "env_vars") + text(content, f"env_vars[{name!r}]")
        if not name or "=" in name or "\0" in whole:
            raise Refusal(400, f"{name!r} has a name or value that no environment can hold")
    return value


def check_language(value: object) -> None:
    if value is not None and text(value, "language").lower() != LANGUAGE:
        raise Refusal(400, f"the language {value!r} is not supported: this template runs python")


class Handler(RequestHandler):  # type: ignore[misc, unused-ignore]
    def initialize(self, contexts: Contexts, warm: asyncio.Task[None]) -> None:
        self.contexts = contexts
        self.warm = warm

    def body(self) -> dict[str, Any]:
        try:
            body = json.loads(self.request.body or b"{}")
        except ValueError as error:
            raise Refusal(400, f"the body is not JSON: {error}") from None
        if not isinstance(body, dict):
            raise Refusal(400, "the body must be a JSON object")
        return body

    def context(self, context_id: str) -> Context:
        context = self.contexts.find(context_id)
        if context is None:
            raise Refusal(404, f"context {context_id!r} not found")
        return context

    def reply(self, document: object) -> None:
        self.set_header("Content-Type", "application/json")
        self.write(json.dumps(document))

    def write_error(self, status_code: int, **kwargs: Any) -> None:
        _, error, _ = kwargs["exc_info"]
        self.set_status(error.status if isinstance(error, Refusal) else status_code)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.write(str(error))

    def log_exception(self, typ: Any, value: BaseException | None, tb: Any) -> None:
        if not isinstance(value, Refusal | HTTPError | KernelDied):
            super().log_exception(typ, value, tb)


class Health(Handler):
    async def get(self) -> None:
        await self.warm
        self.reply("OK")


class Execute(Handler):
    def prepare(self) -> None:
        self.abandoned = asyncio.Event()

    def on_connection_close(self) -> None:
        self.abandoned.set()

    async def post(self) -> None:
        body = self.body()
        code, env_vars = text(body.get("code"), "code"), variables(body.get("env_vars"))
        check_language(body.get("language"))
        if body.get("context_id") is None:
            context = self.contexts.default()
        else:
            context = self.context(text(body["context_id"], "context_id"))
        self.set_header("Content-Type", "application/x-ndjson")
        # A client's limit on the wait for headers must not count the time in the queue.
        self.flush()
        await context.run(Cell(code, env_vars, self.emit, self.abandoned))

    async def emit(self, event: Event) -> None:
        # ASCII only: clients also end a line at Unicode's separators.
        self.write(json.dumps(event, ensure_ascii=True) + "\n")
        with contextlib.suppress(StreamClosedError):
            await self.flush()


class AllContexts(Handler):
    def get(self) -> None:
        self.reply([context.describe() for context in self.contexts.all()])

    async def post(self) -> None:
        body = self.body()
        check_language(body.get("language"))
        cwd = HOME if body.get("cwd") is None else os.path.join(HOME, text(body["cwd"], "cwd"))
        if not (os.path.isdir(cwd) and os.access(cwd, os.X_OK)):
            raise Refusal(400, f"{cwd!r} is not a directory that the sandbox's user can enter")
        self.reply((await self.contexts.create(cwd)).describe())


class OneContext(Handler):
    async def delete(self, context_id: str) -> None:
        await self.contexts.remove(self.context(context_id))


class Restart(Handler):
    async def post(self, context_id: str) -> None:
        await self.context(context_id).restart()


def application(contexts: Contexts, warm: asyncio.Task[None]) -> Application:
    routes = {
        "/health": Health,
        "/execute": Execute,
        "/contexts": AllContexts,
        "/contexts/([^/]+)": OneContext,
        "/contexts/([^/]+)/restart": Restart,
    }
    shared = {"contexts": contexts, "warm": warm}
    return Application(
        [(path, handler, shared) for path, handler in routes.items()],
        log_function=lambda _: None,
    )
