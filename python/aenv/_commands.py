"""Commands and sessions, which the guest's agent keeps. Every request here may be sent twice."""

import base64
import uuid
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httpx

from ._io import Call
from ._server import Patience, Server, check_options, error_of, segment
from .errors import AenvError, OutOfMemory, PlatformError, RequestError, TimeLimit, Unresponsive
from .options import Command, Launching, Limits, Listening, Reading, SessionCommand, Shell
from .results import Result

WAIT_SECONDS = 20
STREAMS = ("stdout", "stderr")
# No stream keeps more, so an agent that sends more is not ours.
MOST_BYTES = 16 << 20


def _shell(options: Shell) -> dict[str, object]:
    return {
        "user": options.get("user"),
        "cwd": options.get("cwd"),
        "env": dict(options.get("envs", {})),
    }


def _job(
    command: str, options: Limits, place: Mapping[str, object]
) -> tuple[str, dict[str, object]]:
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
        yield from self._ask("PUT", f"/commands/{segment(key)}", job)
        return key

    def exec(self, command: str, options: Command) -> Call[Result]:
        check_options(options, Command.__optional_keys__)
        return self._follow(*_job(command, options, {"shell": _shell(options)}), [0, 0], options)

    def exec_in(self, session: str, command: str, options: SessionCommand) -> Call[Result]:
        check_options(options, SessionCommand.__optional_keys__)
        return self._follow(*_job(command, options, {"session": session}), [0, 0], options)

    def wait(self, key: str, options: Reading) -> Call[Result]:
        check_options(options, Reading.__optional_keys__)
        offsets = [options.get("stdout_offset", 0), options.get("stderr_offset", 0)]
        return self._follow(key, None, offsets, options)

    def stop(self, key: str) -> Call[None]:
        yield from self._ask("DELETE", f"/commands/{segment(key)}")

    def open(self, name: str | None, options: Shell) -> Call[str]:
        check_options(options, Shell.__optional_keys__)
        name = name or uuid.uuid4().hex
        yield from self._ask("PUT", f"/sessions/{segment(name)}", _shell(options))
        return name

    def close(self, name: str) -> Call[None]:
        yield from self._ask("DELETE", f"/sessions/{segment(name)}")

    def _follow(
        self, key: str, job: object, offsets: list[int], options: Listening
    ) -> Call[Result]:
        listeners = options.get("on_stdout"), options.get("on_stderr")
        output, dropped, seen, end = [bytearray(), bytearray()], 0, False, None
        if job:
            # It does not wait. Sent again late, it could run the command in a guest that has
            # lost its record.
            yield from self._ask("PUT", f"/commands/{segment(key)}", job)
            seen = True
        while end is None:
            query = f"stdout={offsets[0]}&stderr={offsets[1]}&wait={WAIT_SECONDS}"
            reply = yield from self._ask("GET", f"/commands/{segment(key)}?{query}", None, seen)
            seen = True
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

    def _ask(
        self, method: str, path: str, body: object = None, must_exist: bool = False
    ) -> Call[httpx.Response]:
        patience, after = Patience(), 0.0
        headers = self.server.config.sandbox_headers
        timeout = WAIT_SECONDS + (self.server.config.request_timeout or 60)
        while True:
            request = httpx.Request(method, self.url + path, json=body, headers=headers)
            outcome = yield self.server.send(request, timeout, after)
            status = outcome.status_code if isinstance(outcome, httpx.Response) else None
            if isinstance(outcome, httpx.Response) and outcome.is_success:
                return outcome
            is_lost = must_exist and status == 404
            if status and status < 500 and status != 429 and not is_lost:
                raise error_of(outcome)
            # This raises the cause if the sandbox has ended.
            info = yield from self.server.call("GET", f"/sandboxes/{self.sandbox}")
            if is_lost and info["rollbacks"]:
                raise PlatformError("a fault returned the sandbox to a state without the command")
            if is_lost:
                raise Unresponsive("the guest's agent has lost the command")
            rest = patience.rest()
            if rest is None:
                raise _blame(info, outcome)
            after = rest


def _blame(info: Mapping[str, Any], outcome: httpx.Response | httpx.RequestError) -> AenvError:
    if info["state"] == "paused":
        return RequestError("the sandbox stays paused; resume it, and wait for the command's key")
    is_refused = isinstance(outcome, httpx.Response) and outcome.status_code == 502
    # The server puts this header on each reply that is the guest's own.
    is_guests = isinstance(outcome, httpx.Response) and "content-security-policy" in outcome.headers
    if is_refused or is_guests or isinstance(outcome, httpx.ReadTimeout):
        return Unresponsive(f"the guest's agent does not answer: {error_of(outcome)}")
    return error_of(outcome)


def _progress(reply: httpx.Response) -> tuple[list[tuple[int, bytes]], tuple[int, str] | None]:
    try:
        it = reply.json()
        pieces = [(int(it[name]["offset"]), base64.b64decode(it[name]["data"])) for name in STREAMS]
        return pieces, (int(it["end"]["exitCode"]), it["end"]["outcome"]) if it["end"] else None
    except (ValueError, KeyError, TypeError) as error:
        raise Unresponsive(f"the guest's agent answers nonsense: {error!r}") from error
