"""E2B's sandbox, extended. The methods here raise only the errors of this package."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, Unpack

import e2b

from . import _faults, _trees
from ._commands import Agent
from ._io import run
from ._server import Server
from .errors import AenvError
from .options import Command, Forking, Launching, Reading, SessionCommand, Shell, Starting
from .results import Checkpoint, Copied, Diff, Disturbance, Result, Tree


@dataclass(frozen=True)
class Session:
    """A shell that keeps its directory, variables and jobs between commands."""

    name: str
    _agent: Agent

    def exec(self, command: str, **options: Unpack[SessionCommand]) -> Result:
        """Runs after the session's earlier commands. A time limit ends this command alone."""
        return run(self._agent.exec_in(self.name, command, options))

    def close(self) -> None:
        """Ends the shell and its jobs."""
        run(self._agent.close(self.name))


class Sandbox(e2b.Sandbox):
    @property
    def _server(self) -> Server:
        return Server(self.connection_config)

    @property
    def _agent(self) -> Agent:
        return Agent(self._server, self.sandbox_id, self.envd_api_url)

    @classmethod
    def start(cls, template: str | None = None, **options: Unpack[Starting]) -> Self:
        """As `create`, with aenv's own options and errors. It waits for room.

        Without a template or an `image`, it starts `base`.
        """
        return run(_trees.start(cls, template, options))

    @classmethod
    def from_checkpoint(
        cls, checkpoint: Checkpoint | str, count: int = 1, **options: Unpack[Forking]
    ) -> list[Self | AenvError]:
        """Starts up to 1,000 copies, and gives each one or the reason that it did not start."""
        return run(_trees.fork(cls, checkpoint, count, options))

    def checkpoint(
        self, name: str | None = None, *, labels: Mapping[str, str] | None = None
    ) -> Checkpoint:
        """Keeps memory and disk. Without a name it lasts while its tree has sandboxes."""
        return run(_trees.checkpoint(self._server, self.sandbox_id, name, labels))

    def rollback(self, checkpoint: Checkpoint | str) -> Self:
        """Returns this same sandbox to any checkpoint of its tree."""
        run(_trees.rollback(self._server, self.sandbox_id, checkpoint))
        return self

    def tree(self) -> Tree:
        return run(_trees.tree(self._server, self.sandbox_id))

    def prune(self, checkpoint: Checkpoint | str, *, sandboxes: bool = False) -> None:
        """Deletes a checkpoint and all below it, and if asked the sandboxes that stand on them."""
        run(_trees.prune(self._server, checkpoint, sandboxes))

    def diff(self, before: Checkpoint | str, after: Checkpoint | str, path: str = "/") -> Diff:
        """The files at or below `path` that changed between two checkpoints."""
        return run(_trees.diff(self._server, before, after, path))

    def copy_from(self, source: _trees.Source, paths: _trees.Paths) -> Copied:
        """Replaces paths here with the source's, and gives those that the source does not have."""
        return run(_trees.copy(self._server, self.sandbox_id, source, paths))

    def disturbances(self) -> list[Disturbance]:
        """What the platform did that the sandbox's programs may have felt, oldest first."""
        return run(_faults.disturbances(self._server, self.sandbox_id))

    def raise_if_disturbed(self) -> None:
        """Raises `PlatformError` if a failure of the rollout so far may be the platform's."""
        run(_faults.check(self._server, self.sandbox_id, _faults.can_spoil_a_rollout))

    def exec(self, command: str, **options: Unpack[Command]) -> Result:
        """Runs a command once, whatever happens to the connection or the server meanwhile."""
        return run(self._agent.exec(command, options))

    def launch(self, command: str, **options: Unpack[Launching]) -> str:
        """Starts a command, and gives its key."""
        return run(self._agent.launch(command, options))

    def wait(self, key: str, **options: Unpack[Reading]) -> Result:
        """Reads a command to its end, also in a fork or from another process."""
        return run(self._agent.wait(key, options))

    def stop(self, key: str) -> None:
        """Kills a command and what it has started."""
        run(self._agent.stop(key))

    def session(self, name: str | None = None, **options: Unpack[Shell]) -> Session:
        """Opens a shell, or finds the one of this name, as in a fork."""
        return Session(run(self._agent.open(name, options)), self._agent)
