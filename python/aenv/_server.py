"""Calls to the control plane: which are tried again, and which error a refusal becomes."""

import os
import random
import time
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx
from e2b import ConnectionConfig

from ._io import Call, Outcome, Send
from .errors import (
    AenvError,
    GuestCrashed,
    OutOfMemory,
    PlatformError,
    RequestError,
    TimeLimit,
    Unresponsive,
)
from .options import Connection

ERRORS: Mapping[str, type[AenvError]] = {
    "platform_fault": PlatformError,
    "timed_out": TimeLimit,
    "out_of_memory": OutOfMemory,
    "crashed": GuestCrashed,
    "shut_down": GuestCrashed,
    "sandbox_snapshot_guest_agent_unresponsive": Unresponsive,
}
# For calls whose time grows with their size.
LONG = 1800.0


class Patience:
    """How long something may keep failing: `AENV_PATIENCE` seconds, or 120."""

    def __init__(self) -> None:
        self._since: float | None = None

    def rest(self) -> float | None:
        """After a failure: how long to wait before the next try, or None to give up."""
        self._since = self._since or time.monotonic()
        failing = time.monotonic() - self._since
        if failing >= float(os.environ.get("AENV_PATIENCE", "120")):
            return None
        return min(failing / 4 + 0.02, 2) * random.uniform(0.5, 1)


def segment(value: object) -> str:
    """Text as one segment of a path. Dots alone would be taken for a step up."""
    return quote(str(value), safe="").replace(".", "%2E")


def body_of(reply: httpx.Response) -> dict[str, Any]:
    try:
        body = reply.json()
    except ValueError:
        body = None
    return body if isinstance(body, dict) else {"message": reply.text[:200]}


def refusal(status: int, body: Mapping[str, Any]) -> AenvError:
    usual = PlatformError if status in (408, 429) or status >= 500 else RequestError
    message = "; ".join(str(body[field]) for field in ("message", "hint") if body.get(field))
    return ERRORS.get(str(body.get("error_code")), usual)(message or f"status {status}")


def error_of(outcome: Outcome) -> AenvError:
    if isinstance(outcome, httpx.Response):
        return refusal(outcome.status_code, body_of(outcome))
    return PlatformError(f"no answer from the server: {outcome!r}")


def config_of(options: Mapping[str, Any], known: frozenset[str]) -> ConnectionConfig:
    check_options(options, known)
    return ConnectionConfig(
        **{k: v for k, v in options.items() if k in Connection.__optional_keys__}
    )


def check_options(options: Mapping[str, Any], known: frozenset[str]) -> None:
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"unknown arguments: {', '.join(unknown)}")


class Server:
    def __init__(self, config: ConnectionConfig) -> None:
        if httpx.URL(config.api_url).host in ("api.e2b.app", "api.e2b.dev"):
            raise RequestError('no aenv server is named; run `eval "$(aenv env)"`, or give api_url')
        self.config = config

    def send(self, request: httpx.Request, timeout: float | None, after: float) -> Send:
        request.extensions["timeout"] = httpx.Timeout(timeout, connect=10).as_dict()
        return Send(request, self.config.proxy, after)

    def call(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        repeatable: bool = True,
        timeout: float | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> Call[Any]:
        """One that is not `repeatable` is sent again only if it is known to have done nothing."""
        config, patience, after = self.config, Patience(), 0.0
        headers = {**config.headers, "X-API-Key": config.api_key or "", **(headers or {})}
        while True:
            request = httpx.Request(
                method, config.api_url.rstrip("/") + path, json=body, headers=headers
            )
            outcome = yield self.send(request, timeout or config.request_timeout, after)
            if isinstance(outcome, httpx.Response):
                if outcome.is_success:
                    return outcome.json() if outcome.content else None
                status = outcome.status_code
                again = status in (429, 503) or (repeatable and status in (502, 504))
            else:
                again = repeatable or isinstance(outcome, httpx.ConnectError | httpx.ConnectTimeout)
            rest = patience.rest()
            if not again or rest is None:
                raise error_of(outcome)
            after = rest
