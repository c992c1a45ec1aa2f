"""Asking the server whether the platform may be the cause of a failure."""

from collections.abc import Callable
from datetime import datetime
from typing import TypeVar
from urllib.parse import urlencode

from ._io import Call
from ._server import Server
from .errors import AgentError, PlatformError
from .results import Disturbance, Result

T = TypeVar("T")


def disturbances(server: Server, sandbox: str, key: str | None = None) -> Call[list[Disturbance]]:
    """With a `key`, only those that its command may have felt."""
    query = f"?{urlencode({'command': key})}" if key else ""
    listed = yield from server.call("GET", f"/aenv/v1/sandboxes/{sandbox}/disturbances{query}")
    return [
        Disturbance(
            it["kind"],
            datetime.fromisoformat(it["from"]),
            datetime.fromisoformat(it["until"]),
            it["lasting"],
            it["detail"],
        )
        for it in listed
    ]


def check(
    server: Server,
    sandbox: str,
    counts: Callable[[Disturbance], bool],
    key: str | None = None,
    result: Result | None = None,
) -> Call[None]:
    """Raises `PlatformError` if the sandbox has a disturbance that `counts`."""
    for found in (yield from disturbances(server, sandbox, key)):
        if counts(found):
            raise PlatformError(f"the sandbox was disturbed: {found.detail}", result)


def any_kind(_: Disturbance) -> bool:
    """For a time limit or a silence, which are the agent's only if the guest was being watched."""
    return True


def can_fail_a_command(disturbance: Disturbance) -> bool:
    return disturbance.kind != "server_away"


def can_spoil_a_rollout(disturbance: Disturbance) -> bool:
    """A busy host often puts sandboxes to sleep between their commands, and that does no harm."""
    return disturbance.kind not in ("server_away", "sleep")


def judged(server: Server, sandbox: str, key: str | None, work: Call[T]) -> Call[T]:
    """Gives the outcome of `work`, unless that is a failure which overlapped a disturbance."""
    try:
        outcome = yield from work
    except AgentError as error:
        yield from check(server, sandbox, any_kind, key, error.result)
        raise
    if isinstance(outcome, Result) and outcome.exit_code:
        yield from check(server, sandbox, can_fail_a_command, key, outcome)
    return outcome
