"""E2B's sandbox with checkpoints, rollback and commands that survive, for an aenv server."""

from .async_sandbox import AsyncSandbox, AsyncSession
from .errors import (
    AenvError,
    AgentError,
    CannotRun,
    GuestCrashed,
    OutOfMemory,
    PlatformError,
    RequestError,
    TimeLimit,
    Unresponsive,
)
from .forward import ReverseForward
from .results import Change, Checkpoint, Copied, Diff, Disturbance, Dropped, Leaf, Result, Tree
from .runs import AsyncRun, Run
from .sandbox import Sandbox, Session

__all__ = [
    "AenvError",
    "AgentError",
    "AsyncRun",
    "AsyncSandbox",
    "AsyncSession",
    "CannotRun",
    "Change",
    "Checkpoint",
    "Copied",
    "Diff",
    "Disturbance",
    "Dropped",
    "GuestCrashed",
    "Leaf",
    "OutOfMemory",
    "PlatformError",
    "RequestError",
    "Result",
    "ReverseForward",
    "Run",
    "Sandbox",
    "Session",
    "TimeLimit",
    "Tree",
    "Unresponsive",
]
