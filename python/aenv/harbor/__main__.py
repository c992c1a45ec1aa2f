"""The command `python -m aenv.harbor FOLDER`, which checks a set of tasks before training."""

import argparse
import asyncio
import math
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import httpx
from e2b import ConnectionConfig
from harbor.cli.utils import parse_kwargs
from harbor.models.job.config import RetryConfig
from harbor.models.task.task import Task
from harbor.models.trial.config import (
    AgentConfig,
    EnvironmentConfig,
    TaskConfig,
    TrialConfig,
    VerifierConfig,
)
from harbor.trial.queue import TrialQueue

from .._server import Server, error_of
from ..errors import AenvError
from ._check import check, print_report
from ._environment import Environment
from ._tasks import load_tasks


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m aenv.harbor",
        description="Checks on an aenv server that every Harbor task in a folder gives the reward "
        "1 with the oracle agent and 0 with the no-op agent.",
        epilog="The exit status is 0 if every task does, 1 if any does not, and 2 for bad input.",
    )
    add = parser.add_argument
    add("folder", type=Path, help="a folder of tasks, or one task")

    def add_list(*flags: str, metavar: str, help: str) -> None:
        add(*flags, action="append", default=[], metavar=metavar, help=f"{help} (repeatable)")

    add_list("-t", "--task", metavar="GLOB", help="check only the directories that match")
    add("-n", "--n-concurrent", type=int, default=4, metavar="N", help="trials at once (default 4)")
    add("--timeout-multiplier", type=float, default=1, metavar="X", help="scale all time limits")
    add("--max-retries", type=int, default=0, metavar="N", help="retries after an error")
    add("--grader", action="store_true", help="run the tests in a new sandbox, with Grader")
    add_list("--grader-path", metavar="PATH", help="what Grader copies from the agent's sandbox")
    add_list("--ek", metavar="KEY=VALUE", help="an option of aenv's Harbor environment")
    add_list("--allow-env", metavar="NAME", help="let tasks read this variable of yours")
    add("--jobs-dir", type=Path, default=Path("jobs"), metavar="DIR", help="for logs (./jobs)")

    options = parser.parse_args(arguments)
    if options.n_concurrent < 1:
        parser.error("--n-concurrent must be at least 1")
    if options.max_retries < 0:
        parser.error("--max-retries must not be negative")
    if not 0 < options.timeout_multiplier < math.inf:
        parser.error("--timeout-multiplier must be a positive number")
    if options.grader_path and not options.grader:
        parser.error("--grader-path needs --grader")
    return options


def _require_server() -> None:
    """Asks the server once, because each trial would wait minutes for one that is down."""
    try:
        config = Server(ConnectionConfig()).config
    except AenvError as error:
        raise ValueError('no aenv server is named; run `eval "$(aenv env)"`') from error
    url, headers = config.api_url.rstrip("/"), {"X-API-Key": config.api_key or ""}
    try:
        reply = httpx.get(f"{url}/v2/sandboxes?limit=1", headers=headers, timeout=30)
    except httpx.RequestError as error:
        raise ValueError(f"cannot reach the server at {url}: {error}") from error
    if not reply.is_success:
        raise ValueError(f"cannot use the server at {url}: {error_of(reply)}")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(arguments)
    # These keep Harbor from sending telemetry, and LiteLLM from downloading its list of prices.
    os.environ.update(HARBOR_TELEMETRY="0", LITELLM_LOCAL_MODEL_COST_MAP="True")
    try:
        tasks = load_tasks(options.folder, options.task, options.allow_env)
        environment_options = parse_kwargs(options.ek)
        Environment.parse_options(environment_options)
        _require_server()
        options.jobs_dir.mkdir(parents=True, exist_ok=True)
        prefix = time.strftime("check-%Y-%m-%d-%H-%M-%S-")
        logs = Path(tempfile.mkdtemp(prefix=prefix, dir=options.jobs_dir))
    except (OSError, ValueError, httpx.InvalidURL) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2

    def configure(task: Task, agent: str) -> TrialConfig:
        grader = VerifierConfig(
            import_path="aenv.harbor:Grader", kwargs={"paths": options.grader_path}
        )
        return TrialConfig(
            task=TaskConfig(path=task.paths.task_dir),
            agent=AgentConfig(name=agent),
            environment=EnvironmentConfig(
                import_path="aenv.harbor:Environment", kwargs=environment_options
            ),
            verifier=grader if options.grader else VerifierConfig(),
            timeout_multiplier=options.timeout_multiplier,
            trials_dir=logs,
        )

    print(f"The trials write their logs to {logs}", file=sys.stderr)
    queue = TrialQueue(options.n_concurrent, RetryConfig(max_retries=options.max_retries))
    checked = asyncio.run(check(tasks, queue, configure))
    print_report(checked)
    return 0 if all(task.passed for task in checked) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        # Harbor has ended the sandboxes of the trials that were cancelled.
        sys.exit(130)
