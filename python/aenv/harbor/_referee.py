"""What Harbor is told of a trial's failures.

Harbor chooses by the name of a trial's first error whether to grade it and whether to run it again,
and it runs a trial again for any name that it does not know. So a fault of the platform must
keep the trial from getting a reward, and nothing that the agent has done may reach Harbor under
another name than one that is scored.
"""

import weakref
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar
from uuid import UUID

from harbor.agents.installed.base import NonZeroAgentExitCodeError

from ..errors import AgentError, PlatformError

T = TypeVar("T")
_of_trials: "weakref.WeakValueDictionary[UUID, Referee]" = weakref.WeakValueDictionary()


class RuntimeRequestError(PlatformError):
    """By its name, Harbor retries the trial and never grades it."""


class Referee:
    """Shared by the environments of one trial: the agent's, and that of a separate verifier."""

    def __init__(self) -> None:
        self.fault: RuntimeRequestError | None = None
        self._reward_file: Path | None = None
        self._forfeit: str | None = None

    @classmethod
    def of(cls, trial: UUID | None) -> "Referee":
        return _of_trials.setdefault(trial, cls()) if trial else cls()

    def begin_grading(self, reward_file: Path) -> None:
        self._reward_file, self._forfeit = reward_file, None

    def end_grading(self) -> None:
        self._reward_file = self._forfeit = None

    @property
    def is_grading(self) -> bool:
        return self._reward_file is not None

    @property
    def is_forfeited(self) -> bool:
        return self._forfeit is not None

    async def watch(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs `work`. After one fault of the platform all work fails, as Harbor lets some pass."""
        if self.fault:
            raise self.fault
        try:
            return await work()
        except PlatformError as error:
            self.fault = self.fault or RuntimeRequestError(str(error), error.result)
            raise self.fault from error

    async def step(self, work: Callable[[], Awaitable[T]], skipped: T) -> T:
        """The same for work in a sandbox that the agent may have wrecked.

        If that keeps the verifier from running, its remaining steps are skipped and give `skipped`,
        and the reward that it then reads is 0.
        """
        if not self.is_forfeited:
            try:
                return await self.watch(work)
            except AgentError as error:
                if not self.is_grading:
                    raise NonZeroAgentExitCodeError(str(error)) from error
                self._forfeit = str(error)
        if reward := self._reward_file:
            reward.parent.mkdir(parents=True, exist_ok=True)
            reward.with_suffix(".json").unlink(missing_ok=True)
            for path, text in (reward, "0"), (reward.with_name("forfeit.txt"), self._forfeit):
                # An earlier download may have left a link there.
                path.unlink(missing_ok=True)
                path.write_text(f"{text}\n")
        return skipped
