"""A verifier that runs a task's tests out of the agent's reach."""

from collections.abc import Sequence
from typing import Any

from harbor.models.task.verifier_mode import resolve_verifier_environment_definition
from harbor.models.verifier.result import VerifierResult
from harbor.verifier.verifier import Verifier

from ..errors import AgentError
from ._environment import Environment


class Grader(Verifier):
    """Tests in a new sandbox of the task, which gets `paths` from the agent's and nothing else.

    A task that has a separate verifier of its own is graded by that.
    """

    def __init__(self, *, paths: str | Sequence[str] = (), **kwargs: Any) -> None:
        task = kwargs["task"]
        steps = [step for step in task.config.steps or [] if step.name == kwargs.get("step_name")]
        self._own = resolve_verifier_environment_definition(task.config, task.paths, *steps)
        super().__init__(skip_tests_upload=bool(self._own and self._own.bundled_tests), **kwargs)
        self._paths = paths.split(",") if isinstance(paths, str) else list(paths)

    async def verify(self) -> VerifierResult:
        if self._own:
            return await super().verify()
        if not isinstance(self.environment, Environment):
            raise TypeError("this verifier needs --env aenv.harbor:Environment")
        step = f"-{self.step_name}" if self.step_name else ""
        report = self.trial_paths.trial_dir / f"grading{step}.json"
        try:
            async with self.environment.clean_copy(self._paths, report):
                return await super().verify()
        except AgentError as error:
            self.trial_paths.verifier_dir.mkdir(parents=True, exist_ok=True)
            (self.trial_paths.verifier_dir / "forfeit.txt").write_text(f"{error}\n")
            return VerifierResult(rewards={"reward": 0})
