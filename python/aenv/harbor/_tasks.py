"""Finds the Harbor tasks in a folder, and refuses those that cannot be checked."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from harbor.models.task.task import Task
from harbor.utils.env import get_required_host_vars


def load_tasks(folder: Path, patterns: Sequence[str], allowed_env: Sequence[str]) -> list[Task]:
    """Loads the tasks whose directories match one of `patterns`, or all if there is no pattern.

    Harbor's own loader skips a task that it cannot read, which would let a broken set pass the
    check. This function raises a `ValueError` that lists every such task.
    """
    tasks, problems = [], []
    for directory in _select(_task_directories(folder), patterns):
        try:
            task = Task(directory)
            _require_solution(task)
            _require_allowed_env(task, allowed_env)
            tasks.append(task)
        except (OSError, ValueError, RuntimeError) as error:
            problems.append(f"\n  {directory.name}: {error}")
    if problems:
        raise ValueError("some tasks cannot be checked:" + "".join(problems))
    return tasks


def _task_directories(folder: Path) -> list[Path]:
    if not folder.is_dir():
        raise ValueError(f"there is no folder {folder}")
    if _looks_like_task(folder):
        return [folder.resolve()]
    directories = sorted(filter(_looks_like_task, folder.iterdir()))
    if not directories:
        raise ValueError(f"{folder} has no tasks: no directory in it has a task.toml")
    return directories


def _looks_like_task(directory: Path) -> bool:
    return any((directory / name).is_file() for name in ("task.toml", "instruction.md"))


def _select(directories: list[Path], patterns: Sequence[str]) -> list[Path]:
    selected = set()
    for pattern in patterns or ["*"]:
        matches = {path for path in directories if fnmatchcase(path.name, pattern)}
        if not matches:
            raise ValueError(f"no task matches {pattern!r}")
        selected |= matches
    return sorted(selected)


def _require_solution(task: Task) -> None:
    """The oracle runs a step's own solution if the step has one, and otherwise the task's."""
    paths, system = task.paths, task.config.environment.os
    if paths.discovered_solve_path_for(system):
        return
    if not task.config.steps:
        raise ValueError("it has no solution/solve.sh for the oracle to run")
    for step in task.config.steps:
        if not paths.discovered_step_solve_path_for(step.name, system):
            raise ValueError(f"its step {step.name} has no solution/solve.sh for the oracle to run")


def _require_allowed_env(task: Task, allowed: Sequence[str]) -> None:
    """A task can ask for the user's variables, which may be secrets. `harbor run` also asks."""
    config = task.config
    verifiers = [config.verifier, *(step.verifier for step in config.steps or [])]
    sections = [config.environment, config.solution, *verifiers]
    sections += [verifier.environment for verifier in verifiers if verifier.environment]
    for section in sections:
        for name, default in get_required_host_vars(section.env):
            if name not in os.environ and default is None:
                raise ValueError(f"it needs the variable {name}, which is not set")
            if name in os.environ and name not in allowed:
                raise ValueError(f"it reads your variable {name}; pass --allow-env {name} to agree")
