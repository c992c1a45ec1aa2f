"""Tests `python -m aenv.harbor` on the tasks beside this file, against the server in E2B_*."""

import contextlib
import io
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

from aenv.harbor.__main__ import main

TASKS = Path(__file__).resolve().parent / "harbor"


def run(*arguments, **variables):
    """Runs the command in this process, which saves seconds of imports for each call."""
    out, err = io.StringIO(), io.StringIO()
    with (
        mock.patch.dict(os.environ, variables),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
    return subprocess.CompletedProcess(arguments, status, out.getvalue(), err.getvalue())


def table_of(result):
    """Maps each task to its two rewards and its result."""
    print(result.stderr, result.stdout)
    lines = result.stdout.split("\n\n")[0].splitlines()[1:]
    rows = [[cell.strip() for cell in line.split("  ") if cell] for line in lines]
    return {name: (oracle, nop, verdict) for name, _, oracle, _, nop, _, verdict in rows}


def variant(folder, name, changes):
    """Copies `sort-numbers`, so that no other template is built. None removes a file."""
    task = shutil.copytree(TASKS / "sort-numbers", Path(folder, name))
    for path, text in changes.items():
        if text is None:
            (task / path).unlink()
        else:
            (task / path).write_text(text)


def settings(extra):
    return {"task.toml": (TASKS / "sort-numbers/task.toml").read_text() + extra}


def refused(message, *arguments, **variables):
    result = run(*arguments, **variables)
    assert (result.returncode, result.stdout) == (2, "") and message in result.stderr, result


def bad_input_is_refused_before_any_trial():
    Path("empty").mkdir()
    variant("bad", "unsolved", {"solution/solve.sh": None})
    variant("bad", "untested", {"tests/test.sh": None})
    variant("bad", "unreadable", {"task.toml": "["})
    variant("bad", "unconfigured", {"task.toml": None})
    variant("bad", "curious", settings('env = { COPY = "${TOKEN}" }\n'))
    refused("there is no folder nowhere", "nowhere")
    refused("empty has no tasks", "empty")
    refused("unsolved: it has no solution", "bad")
    for name in "untested", "unreadable", "unconfigured":
        refused(f"\n  {name}: ", "bad")
    refused("needs the variable TOKEN", "bad/curious")
    refused("--allow-env TOKEN", "bad/curious", TOKEN="secret")
    refused("no task matches 'typo'", TASKS, "--task", "sort-*", "--task", "typo")
    refused("at least 1", TASKS, "--n-concurrent", "0")
    refused("positive number", TASKS, "--timeout-multiplier", "nan")
    refused("needs --grader", TASKS, "--grader-path", "/app")
    refused("colour", TASKS, "--ek", "colour=red")
    refused("cannot use the server", TASKS, E2B_API_KEY="e2b_" + "0" * 40)
    with mock.patch("httpx.get", side_effect=AssertionError("it must call no server")):
        refused("no aenv server is named", TASKS, E2B_API_URL="", E2B_DOMAIN="")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        refused(f"cannot reach the server at {url}", TASKS, E2B_API_URL=url)
    assert not Path("jobs").exists()


def a_wrong_solution_fails_the_check():
    command = [sys.executable, "-m", "aenv.harbor", TASKS, "-t", "sort-*", "-t", "wrong-solution"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert table_of(result) == {
        "sort-numbers": ("1", "0", "ok"),
        "wrong-solution": ("0", "0", "wrong reward"),
    }
    assert result.returncode == 1
    logs = Path(result.stdout.split("logs: ")[1].splitlines()[0])
    assert (logs / "verifier/reward.txt").read_text() == "0\n"


def errors_are_never_shown_as_rewards():
    # Harbor grades a trial whose agent ran out of time, and this one would get 1.
    slow = {"solution/solve.sh": "#!/bin/bash\nsort -n numbers.txt >sorted.txt\nsleep 600\n"}
    variant("odd", "slow", slow | settings("[agent]\ntimeout_sec = 1\n"))
    variant("odd", "needs-gpu", settings("gpus = 1\n"))
    variant("odd", "unbuildable", {"environment/Dockerfile": "FORM ubuntu:22.04\n"})
    variant("odd", "lenient", {"tests/test.sh": "#!/bin/bash\necho 1 >/logs/verifier/reward.txt\n"})
    result = run("odd", "--timeout-multiplier", "2")
    assert table_of(result) == {
        "slow": ("error", "0", "error"),
        "needs-gpu": ("error", "error", "error"),
        "unbuildable": ("error", "error", "error"),
        "lenient": ("1", "1", "wrong reward"),
    }
    assert "timed out after 2" in result.stdout
    assert result.returncode == 1


def a_sound_task_passes_with_the_grader():
    # This gives 1 only in a new sandbox that has received nothing but the answer.
    test = "[[ -e sorted.txt && ! -e litter && $COPY == secret ]]"
    changes = {
        "solution/solve.sh": "#!/bin/bash\ntouch sorted.txt litter\n",
        "tests/test.sh": f"#!/bin/bash\n{test}\necho $(($? == 0)) >/logs/verifier/reward.txt\n",
    }
    variant("sound", "apart", changes | settings('env = { COPY = "${TOKEN}" }\n'))
    grader = ["--grader", "--grader-path", "/app/sorted.txt"]
    result = run("sound/apart", *grader, "--allow-env", "TOKEN", TOKEN="secret")
    assert table_of(result) == {"apart": ("1", "0", "ok")}
    assert result.returncode == 0


with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
    bad_input_is_refused_before_any_trial()
    a_wrong_solution_fails_the_check()
    errors_are_never_shown_as_rewards()
    a_sound_task_passes_with_the_grader()
