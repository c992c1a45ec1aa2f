"""Commands and sessions, which the guest's agent keeps. Every request here may be sent twice."""

import base64
import time
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import httpx

from ._faults import judged
from ._io import Call, Outcome
from ._server import ERRORS, Patience, Server, body_of, check_options, error_of, segment
from .errors import (
    AenvError,
    AgentError,
    CannotRun,
    OutOfMemory,
    RequestError,
    TimeLimit,
    Unresponsive,
)
from .options import Command, Launching, Limits, Listening, Reading, SessionCommand, Shell
from .results import Result

T = TypeVar("T")
WAIT_SECONDS = 20
STREAMS = ("stdout", "stderr")
# No stream keeps more, so an agent that sends more is not ours.
MOST_BYTES = 16 << 20


def _shell(options: Shell) -> dict[str, object]:
    return {
        "user": options.get("user"),
        "cwd": options.get("cwd"),
        "env": dict(options.get("envs", {})),
        **({} if options.get("login", True) else {"login": False}),
    }


def _job(
    command: str, options: Limits, place: Mapping[str, object]
) -> tuple[str, dict[str, object]]:
    try:
        command.encode()
    except UnicodeEncodeError as error:
        raise CannotRun(f"the command is not valid Unicode: {error}") from error
    limit = options.get("time_limit")
    job = {
        "command": command,
        "timeLimitMs": None if limit is None else round(limit * 1000),
        "outputLimit": options.get("output_limit"),
    }
    return options.get("key") or uuid.uuid4().hex, {**job, **place}


@dataclass(frozen=True)
class Agent:
    server: Server
    sandbox: str
    url: str

    def launch(self, command: str, options: Launching) -> Call[str]:
        check_options(options, Launching.__optional_keys__)
        key, job = _job(command, options, {"shell": _shell(options)})
        yield from self._judged(key, self._ask("PUT", f"/commands/{segment(key)}", job))
        return key

    def exec(self, command: str, options: Command) -> Call[Result]:
        check_options(options, Command.__optional_keys__)
        key, job = _job(command, options, {"shell": _shell(options)})
        return self._judged(key, self._follow(key, job, [0, 0], options))

    def exec_in(self, session: str, command: str, options: SessionCommand) -> Call[Result]:
        check_options(options, SessionCommand.__optional_keys__)
        key, job = _job(command, options, {"session": session})
        return self._judged(key, self._follow(key, job, [0, 0], options))

    def wait(self, key: str, options: Reading) -> Call[Result]:
        check_options(options, Reading.__optional_keys__)
        offsets = [options.get("stdout_offset", 0), options.get("stderr_offset", 0)]
        return self._judged(key, self._follow(key, None, offsets, options))

    def stop(self, key: str) -> Call[None]:
        yield from self._judged(key, self._ask("DELETE", f"/commands/{segment(key)}"))

    def open(self, name: str | None, options: Shell) -> Call[str]:
        check_options(options, Shell.__optional_keys__)
        name = name or uuid.uuid4().hex
        opening = self._ask("PUT", f"/sessions/{segment(name)}", _shell(options))
        yield from self._judged(None, opening)
        return name

    def close(self, name: str) -> Call[None]:
        yield from self._judged(None, self._ask("DELETE", f"/sessions/{segment(name)}"))

    def _judged(self, key: str | None, work: Call[T]) -> Call[T]:
        return judged(self.server, self.sandbox, key, work)

    def _follow(
        self, key: str, job: object, offsets: list[int], options: Listening
    ) -> Call[Result]:
        listeners = options.get("on_stdout"), options.get("on_stderr")
        output, dropped, end = [bytearray(), bytearray()], 0, None
        if job:
            # It does not wait. Sent again late, it could run the command in a guest that has
            # lost its record.
            yield from self._ask("PUT", f"/commands/{segment(key)}", job)
        while end is None:
            query = f"stdout={offsets[0]}&stderr={offsets[1]}&wait={WAIT_SECONDS}"
            reply = yield from self._ask("GET", f"/commands/{segment(key)}?{query}")
            pieces, end = _progress(reply)
            for n, (offset, data) in enumerate(pieces):
                dropped += offset - offsets[n]
                offsets[n] = offset + len(data)
                output[n] += data
                if len(output[n]) > MOST_BYTES:
                    raise Unresponsive("the guest's agent sends more output than it can have kept")
                if data and (listener := listeners[n]):
                    listener(data)
        exit_code, outcome = end
        result = Result(exit_code, bytes(output[0]), bytes(output[1]), dropped)
        if outcome == "time_limit":
            raise TimeLimit("the command reached its time limit", result)
        if outcome == "out_of_memory":
            raise OutOfMemory("the guest's kernel killed the command for lack of memory", result)
        return result

    def _ask(self, method: str, path: str, body: object = None) -> Call[httpx.Response]:
        patience, after = Patience(), 0.0
        headers = self.server.config.sandbox_headers
        timeout = WAIT_SECONDS + min(self.server.config.request_timeout or 60, patience.seconds)
        while True:
            request = httpx.Request(method, self.url + path, json=body, headers=headers)
            sent = time.monotonic() + after
            outcome = yield self.server.send(request, timeout, after)
            if isinstance(outcome, httpx.Response):
                if outcome.is_success:
                    return outcome
                if outcome.status_code < 500 and outcome.status_code not in (408, 429):
                    raise _error_of(outcome, CannotRun if method == "PUT" else Unresponsive)
            late_by = max(0, time.monotonic() - sent - WAIT_SECONDS)
            # This raises the cause if the sandbox has ended.
            info = yield from self.server.call("GET", f"/sandboxes/{self.sandbox}")
            rest = patience.rest(late_by)
            if rest is None:
                raise _give_up(info, outcome)
            after = rest


def _error_of(reply: httpx.Response, agents: type[AgentError]) -> AenvError:
    """The body may be the guest's own, and only the header is the server's word."""
    if "aenv-fault" not in reply.headers:
        return error_of(reply)
    error = ERRORS[reply.headers["aenv-fault"]]
    message = str(body_of(reply).get("message"))[:2000]
    return (agents if error is AgentError else error)(message)


def _give_up(info: Mapping[str, Any], outcome: Outcome) -> AenvError:
    """The server has just answered another request, so the silence is not its own."""
    if info["state"] == "paused":
        return RequestError("the sandbox stays paused; resume it, and wait for the command's key")
    if isinstance(outcome, httpx.Response):
        return _error_of(outcome, Unresponsive)
    if isinstance(outcome, httpx.ReadTimeout | httpx.WriteTimeout):
        return Unresponsive("the guest's agent does not answer")
    return error_of(outcome)


def _progress(reply: httpx.Response) -> tuple[list[tuple[int, bytes]], tuple[int, str] | None]:
    try:
        it = reply.json()
        pieces = [(int(it[name]["offset"]), base64.b64decode(it[name]["data"])) for name in STREAMS]
        return pieces, (int(it["end"]["exitCode"]), it["end"]["outcome"]) if it["end"] else None
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise Unresponsive(f"the guest's agent answers nonsense: {error!r}") from error
