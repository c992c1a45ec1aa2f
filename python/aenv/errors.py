"""Whose fault it was. A trainer scores an `AgentError`, and never a `PlatformError`."""

from e2b import SandboxException

from .results import Result


class AenvError(SandboxException):
    """Any of the errors below."""

    def __init__(self, message: str, result: Result | None = None) -> None:
        super().__init__(message)
        self.result = result
        """The command's result or its output so far, if the sandbox has lived to give it."""


class PlatformError(AenvError):
    """It says nothing of the agent, and the rollout is safe to try again."""


class RequestError(AenvError):
    """The caller asked for something that cannot be done, and asking again will not help."""


class BuildError(RequestError):
    """A task's image could not be built or pulled."""


class ServiceError(RequestError):
    """A service of a task's Compose file did not come up."""


class AgentError(AenvError):
    """What ran in the sandbox caused it."""


class TimeLimit(AgentError):
    """The command's time, or the sandbox's, has run out."""


class OutOfMemory(AgentError):
    """The guest's kernel killed the command for lack of memory, or died of it."""


class GuestCrashed(AgentError):
    """The guest's kernel panicked, or it shut down or rebooted."""


class Unresponsive(AgentError):
    """The guest runs, but its agent has been killed, stopped or starved."""


class CannotRun(AgentError):
    """The command's directory, user, shell or session is gone, or no shell can take its text."""
