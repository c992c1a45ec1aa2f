"""The classes of `sandbox.py`, which documents them, for asyncio."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self, Unpack

import e2b

from . import _faults, _trees
from ._commands import Agent
from ._io import run_async
from ._server import Server
from .errors import AenvError
from .options import Command, Forking, Launching, Reading, SessionCommand, Shell, Starting
from .results import Checkpoint, Copied, Diff, Disturbance, Result, Tree


@dataclass(frozen=True)
class AsyncSession:
    name: str
    _agent: Agent

    async def exec(self, command: str, **options: Unpack[SessionCommand]) -> Result:
        return await run_async(self._agent.exec_in(self.name, command, options))

    async def close(self) -> None:
        await run_async(self._agent.close(self.name))


class AsyncSandbox(e2b.AsyncSandbox):
    @property
    def _server(self) -> Server:
        return Server(self.connection_config)

    @property
    def _agent(self) -> Agent:
        return Agent(self._server, self.sandbox_id, self.envd_api_url)

    @classmethod
    async def start(cls, template: str | None = None, **options: Unpack[Starting]) -> Self:
        return await run_async(_trees.start(cls, template, options))

    @classmethod
    async def from_checkpoint(
        cls, checkpoint: Checkpoint | str, count: int = 1, **options: Unpack[Forking]
    ) -> list[Self | AenvError]:
        return await run_async(_trees.fork(cls, checkpoint, count, options))

    async def checkpoint(
        self, name: str | None = None, *, labels: Mapping[str, str] | None = None
    ) -> Checkpoint:
        return await run_async(_trees.checkpoint(self._server, self.sandbox_id, name, labels))

    async def rollback(self, checkpoint: Checkpoint | str) -> Self:
        await run_async(_trees.rollback(self._server, self.sandbox_id, checkpoint))
        return self

    async def tree(self) -> Tree:
        return await run_async(_trees.tree(self._server, self.sandbox_id))

    async def prune(self, checkpoint: Checkpoint | str, *, sandboxes: bool = False) -> None:
        await run_async(_trees.prune(self._server, checkpoint, sandboxes))

    async def diff(
        self, before: Checkpoint | str, after: Checkpoint | str, path: str = "/"
    ) -> Diff:
        return await run_async(_trees.diff(self._server, before, after, path))

    async def copy_from(self, source: _trees.Source, paths: _trees.Paths) -> Copied:
        return await run_async(_trees.copy(self._server, self.sandbox_id, source, paths))

    async def disturbances(self) -> list[Disturbance]:
        return await run_async(_faults.disturbances(self._server, self.sandbox_id))

    async def raise_if_disturbed(self) -> None:
        await run_async(_faults.check(self._server, self.sandbox_id, _faults.can_spoil_a_rollout))

    async def exec(self, command: str, **options: Unpack[Command]) -> Result:
        return await run_async(self._agent.exec(command, options))

    async def launch(self, command: str, **options: Unpack[Launching]) -> str:
        return await run_async(self._agent.launch(command, options))

    async def wait(self, key: str, **options: Unpack[Reading]) -> Result:
        return await run_async(self._agent.wait(key, options))

    async def stop(self, key: str) -> None:
        await run_async(self._agent.stop(key))

    async def session(self, name: str | None = None, **options: Unpack[Shell]) -> AsyncSession:
        return AsyncSession(await run_async(self._agent.open(name, options)), self._agent)
