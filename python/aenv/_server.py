"""Calls to the control plane: which are tried again, and which error a refusal becomes."""

import os
import random
import time
import uuid
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import httpx
from e2b import ConnectionConfig

from ._io import Call, Outcome, Send
from .errors import (
    AenvError,
    AgentError,
    GuestCrashed,
    OutOfMemory,
    PlatformError,
    RequestError,
    TimeLimit,
    Unresponsive,
)
from .options import Connection

ERRORS: Mapping[str, type[AenvError]] = {
    "caller": RequestError,
    "agent": AgentError,
    "platform": PlatformError,
}
AGENT_ERRORS: Mapping[str, type[AenvError]] = {
    "timed_out": TimeLimit,
    "out_of_memory": OutOfMemory,
    "crashed": GuestCrashed,
    "shut_down": GuestCrashed,
    "sandbox_snapshot_guest_agent_unresponsive": Unresponsive,
}
# For calls whose time grows with their size.
LONG = 1800.0
# A 500 may be a node that died during the request, or a fault that no repeat mends.
MOST_FAULTS = 3


class Patience:
    """How long something may keep failing: `AENV_PATIENCE` seconds, or 120."""

    def __init__(self) -> None:
        self.seconds = float(os.environ.get("AENV_PATIENCE", "120"))
        self._since: float | None = None

    def rest(self, late_by: float = 0) -> float | None:
        """After a failure: how long to wait before the next try, or None to give up.

        `late_by` is for how long the failure had lasted when it was noticed.
        """
        self._since = self._since or time.monotonic() - late_by
        failing = time.monotonic() - self._since
        if failing >= self.seconds:
            return None
        return min(failing / 4 + 0.02, 2) * random.uniform(0.5, 1)


def segment(value: object) -> str:
    """Text as one segment of a path. Dots alone would be taken for a step up."""
    return quote(str(value), safe="").replace(".", "%2E")


def body_of(reply: httpx.Response) -> dict[str, Any]:
    try:
        body = reply.json()
    except (ValueError, RecursionError):
        body = None
    return body if isinstance(body, dict) else {"message": reply.text[:200]}


def refusal(status: int, body: Mapping[str, Any]) -> AenvError:
    # Only a proxy in front of the server gives a reply that names no fault.
    usual = "platform" if status in (408, 429) or status >= 500 else "caller"
    error = ERRORS[body.get("fault", usual)]
    if error is AgentError:
        error = AGENT_ERRORS.get(str(body.get("error_code")), error)
    message = "; ".join(str(body[field]) for field in ("message", "hint") if body.get(field))
    return error(message or f"status {status}")


def error_of(outcome: Outcome) -> AenvError:
    if isinstance(outcome, httpx.Response):
        said = {"fault": fault} if (fault := outcome.headers.get("aenv-fault")) else {}
        return refusal(outcome.status_code, body_of(outcome) | said)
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
        self, method: str, path: str, body: object = None, *, timeout: float | None = None
    ) -> Call[Any]:
        """Sends it until it is answered. Its idempotency key makes it act only once."""
        config, patience, after = self.config, Patience(), 0.0
        headers = {**config.headers, "X-API-Key": config.api_key or ""}
        if method in ("POST", "DELETE"):
            headers["Idempotency-Key"] = uuid.uuid4().hex
        faults, may_be_done = 0, False
        while True:
            request = httpx.Request(
                method, config.api_url.rstrip("/") + path, json=body, headers=headers
            )
            outcome = yield self.send(request, timeout or config.request_timeout, after)
            status = outcome.status_code if isinstance(outcome, httpx.Response) else None
            if isinstance(outcome, httpx.Response) and outcome.is_success:
                return outcome.json() if outcome.content else None
            if may_be_done and (method, status) == ("DELETE", 404):
                return None
            faults += status == 500
            may_be_done |= status not in (429, 503)
            again = status in (None, 408, 429, 500, 502, 503, 504) and faults < MOST_FAULTS
            rest = patience.rest()
            if not again or rest is None:
                raise error_of(outcome)
            after = rest
