"""What calls give back."""

from dataclasses import dataclass
from datetime import datetime
from typing import Literal


@dataclass(frozen=True)
class Checkpoint:
    id: str
    name: str | None
    labels: dict[str, str]
    parent_id: str | None
    sandbox_id: str
    tree_id: str
    created_at: datetime

    def __str__(self) -> str:
        return self.id


@dataclass(frozen=True)
class Leaf:
    """A sandbox of a tree, and the last checkpoint that its state has passed through."""

    sandbox_id: str
    paused: bool
    checkpoint_id: str | None
    forked_from: str | None


@dataclass(frozen=True)
class Tree:
    id: str
    checkpoints: list[Checkpoint]
    sandboxes: list[Leaf]
    truncated: bool


@dataclass(frozen=True)
class Change:
    path: str
    change: Literal["added", "removed", "modified"]
    directory: bool


@dataclass(frozen=True)
class Diff:
    changes: list[Change]
    truncated: bool


@dataclass(frozen=True)
class Dropped:
    """What a copied file lacks, such as `the set-uid bit`."""

    path: str
    what: str


class Copied(list[str]):
    """The paths that the source of a copy does not have."""

    dropped: list[Dropped]


@dataclass(frozen=True)
class Disturbance:
    """Something that the platform did, and that the sandbox's programs may have felt."""

    kind: str
    began: datetime
    ended: datetime
    lasting: bool
    """The sandbox still lacks what it lost then."""
    detail: str


@dataclass(frozen=True)
class Result:
    """How a command ended. An exit code other than zero is a result, and raises nothing."""

    exit_code: int
    stdout: bytes
    stderr: bytes
    dropped: int
    """How many bytes are missing from the middle of the two streams."""

    @property
    def text(self) -> str:
        """Standard output, as text."""
        return self.stdout.decode(errors="replace")
