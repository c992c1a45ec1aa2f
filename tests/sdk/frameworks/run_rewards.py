"""A trainer whose platform keeps failing. Half of its rollouts are correct, and must score 1.

It takes a directory for signs to the test that causes the faults, the number of rollouts to run
through the package, and the number to run through Harbor.
"""

import collections
import contextlib
import itertools
import os
import random
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aenv
from tasks import IMAGE, MIRROR, SMALL, harbor, task

signs, rollouts, trials = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
SEED = int(os.environ.get("AENV_MODEL_SEED", "1"))
MOST_TRIES = 40
# Neither script says by its exit code that a download has failed.
GET = "timeout 10 wget -qO"
SOLVE = f"{GET} answer {MIRROR}/answer; sleep 0.5; sync answer; true"
SPOIL = "echo 7 > answer"
INSTALL = f"{GET} /expected {MIRROR}/expected; {GET} /dev/null tools.test"
CHECK = f"{INSTALL} && sync /expected && test -s /expected && cmp -s /expected /app/answer"
retries = collections.Counter()


def attempt(run, dice, is_correct):
    """It follows docs/guides/training-loop.md."""
    on_fault = dice.choice(["end", "restore"])
    sandbox = grader = aenv.Sandbox.start("tiny", run=run.name, on_fault=on_fault, timeout=900)
    try:
        try:
            shell = sandbox.session()
            shell.exec(f"mkdir /app; cd /app; {SOLVE}", time_limit=20)
            if dice.random() < 0.3:
                solved = sandbox.checkpoint()
                shell.exec(SPOIL, time_limit=20)
                sandbox.rollback(solved)
                assert len(sandbox.tree().checkpoints) == 1
            if not is_correct:
                shell.exec(SPOIL, time_limit=20)
            if dice.random() < 0.1:
                grader = aenv.Sandbox.start("tiny", run=run.name, timeout=900)
                grader.copy_from(sandbox, "/app")
            has_passed = grader.exec(CHECK, time_limit=20).exit_code == 0
        except aenv.AgentError as error:
            print(f"{sandbox.sandbox_id}: {error!r}")
            has_passed = False
        if not has_passed:
            sandbox.raise_if_disturbed()
            grader.raise_if_disturbed()
        assert has_passed == is_correct, (sandbox.sandbox_id, sandbox.disturbances())
    finally:
        for used in sandbox, grader:
            # What is left goes with the run.
            with contextlib.suppress(Exception):
                used.kill()


def rollout(run, number):
    for tries in range(MOST_TRIES):
        try:
            return attempt(run, random.Random(f"{SEED} {number} {tries}"), number % 2 == 0)
        except aenv.PlatformError as error:
            retries[str(error).rpartition("disturbed: ")[2].rpartition(": ")[2][:60]] += 1
    raise AssertionError(f"rollout {number} has failed {MOST_TRIES} times")


def through_the_package():
    numbers, failed = itertools.count(), threading.Event()

    def work(run):
        while (number := next(numbers)) < rollouts or not (signs / "struck").exists():
            try:
                rollout(run, number)
            except BaseException:
                failed.set()
                raise
            if failed.is_set():
                return

    with aenv.Run("faults", lease=10) as run, ThreadPoolExecutor(2) as pool:
        list(pool.map(work, [run, run]))
    return next(numbers) - 2


def through_harbor(root, count):
    for number in range(count):
        solution = SOLVE if number % 2 == 0 else f"{SOLVE}; {SPOIL}"
        task(root, str(number), SMALL, solution, CHECK, IMAGE)
    seen = []

    def let_some_finish():
        """Faults come too often for a whole trial, so the last part of each minute has none."""
        seen.append(None)
        calm = signs / "wants-calm"
        calm.touch() if len(seen) % 120 > 40 else calm.unlink(missing_ok=True)

    flags = ["--max-retries", str(MOST_TRIES), "--n-concurrent", "2"]
    outcomes = harbor(root, *flags, meanwhile=let_some_finish)
    assert outcomes == {str(number): 1 - number % 2 for number in range(count)}, outcomes


with tempfile.TemporaryDirectory() as first, tempfile.TemporaryDirectory() as rest:
    # This builds the tasks' image.
    through_harbor(Path(first), 1)
    (signs / "wants-calm").unlink(missing_ok=True)
    (signs / "ready").touch()
    done = through_the_package()
    through_harbor(Path(rest), trials)
print(f"{done} rollouts and {trials} trials, after {retries.total()} retries: {dict(retries)}")
assert retries.total() > 0
