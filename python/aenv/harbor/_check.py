"""Runs each task with the oracle agent and the no-op agent, and compares their rewards."""

import asyncio
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from harbor.models.task.task import Task
from harbor.models.trial.config import TrialConfig
from harbor.models.trial.result import TrialResult
from harbor.trial.queue import TrialQueue

# The oracle runs the task's own solution, and the no-op agent does nothing.
EXPECTED_REWARDS = {"oracle": 1, "nop": 0}


@dataclass(frozen=True)
class Outcome:
    """The result of one trial, which has either a reward or an error."""

    agent: str
    reward: float | None = None
    error: str | None = None
    seconds: float | None = None
    logs: Path | None = None

    @property
    def passed(self) -> bool:
        return self.reward == EXPECTED_REWARDS[self.agent]

    @property
    def reward_text(self) -> str:
        return "error" if self.reward is None else str(self.reward).removesuffix(".0")

    @property
    def time_text(self) -> str:
        return "-" if self.seconds is None else f"{self.seconds:.1f} s"


@dataclass(frozen=True)
class CheckedTask:
    name: str
    category: str
    outcomes: Sequence[Outcome]

    @property
    def passed(self) -> bool:
        return all(outcome.passed for outcome in self.outcomes)

    @property
    def verdict(self) -> str:
        if any(outcome.error for outcome in self.outcomes):
            return "error"
        return "ok" if self.passed else "wrong reward"


async def check(
    tasks: Sequence[Task], queue: TrialQueue, configure: Callable[[Task, str], TrialConfig]
) -> list[CheckedTask]:
    """`configure` returns the settings of the trial for a task and an agent's name."""

    async def run(task: Task, agent: str) -> Outcome:
        config = configure(task, agent)
        try:
            outcome = _outcome_of(await queue.submit(config))
        except Exception as error:  # noqa: BLE001
            # Harbor raises if it cannot even begin a trial, as for a task that needs a GPU.
            # The other tasks are still worth checking.
            outcome = Outcome(agent, error=f"{type(error).__name__}: {error}")
        print(f"{task.paths.task_dir.name}, {agent}: {outcome.reward_text}", file=sys.stderr)
        return outcome

    async def check_task(task: Task) -> CheckedTask:
        # The agents run in turn, so that the no-op agent does not hold a slot during the build.
        outcomes = [await run(task, agent) for agent in EXPECTED_REWARDS]
        category = str(task.config.metadata.get("category") or "-")
        return CheckedTask(task.paths.task_dir.name, category, outcomes)

    return await asyncio.gather(*map(check_task, tasks))


def _outcome_of(trial: TrialResult) -> Outcome:
    reward = error = None
    rewards = trial.verifier_result.rewards if trial.verifier_result else None
    # Harbor still grades after some errors, such as an agent's timeout. That reward is not shown.
    if exceptions := trial.recorded_exceptions():
        error = f"{exceptions[0].exception_type}: {exceptions[0].exception_message}"
    elif not rewards:
        error = "the verifier gave no reward"
    elif "reward" in rewards:
        reward = rewards["reward"]
    elif len(rewards) == 1:
        [reward] = rewards.values()
    else:
        error = f"the verifier gave several rewards, and none is named 'reward': {rewards}"
    seconds = (trial.finished_at - trial.started_at).total_seconds()
    logs = trial.config.trials_dir / trial.trial_name
    return Outcome(trial.config.agent.name, reward, error, seconds, logs)


def print_report(tasks: Sequence[CheckedTask]) -> None:
    """Prints a table of all tasks, and then the reason for each trial that failed the check."""
    rows = [["TASK", "CATEGORY", "ORACLE", "TIME", "NOP", "TIME", "RESULT"]]
    for task in tasks:
        cells = [text for trial in task.outcomes for text in (trial.reward_text, trial.time_text)]
        rows.append([task.name, task.category, *cells, task.verdict])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())

    for task in tasks:
        for trial in task.outcomes:
            if not trial.passed:
                wrong = f"the reward is {trial.reward_text}, not {EXPECTED_REWARDS[trial.agent]}"
                reason = (trial.error or wrong).strip().replace("\n", "\n  ")
                print(f"\n{task.name}, {trial.agent}: {reason}")
                if trial.logs:
                    print(f"  logs: {trial.logs}")

    passed = sum(task.passed for task in tasks)
    print(f"\n{passed} of {len(tasks)} tasks give 1 with the oracle and 0 with the no-op agent.")
