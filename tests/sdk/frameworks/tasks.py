"""Writing Harbor tasks, and running the oracle agent on them."""

import json
import os
import subprocess
import tempfile
import time
from pathlib import Path

import httpx

os.environ.update(HARBOR_TELEMETRY="0", LITELLM_LOCAL_MODEL_COST_MAP="True")
api = httpx.Client(
    base_url=os.environ["E2B_API_URL"], headers={"X-API-Key": os.environ["E2B_API_KEY"]}, timeout=60
)
SMALL = "[environment]\ncpus = 1\nmemory_mb = 256\nbuild_timeout_sec = 900\n"
IMAGE = {"environment/Dockerfile": "FROM ubuntu:22.04\nWORKDIR /app\n"}
# The Python index of the tests that have one, as guests reach it.
MIRROR = "http://169.254.0.24:3143/simple"


def task(root, name, settings, solution, check, files):
    reward = f"if {check}; then echo 1; else echo 0; fi >/logs/verifier/reward.txt"
    for path, text in {
        "task.toml": f'schema_version = "1.4"\n{settings}',
        "instruction.md": "Solve it.",
        "solution/solve.sh": f"#!/bin/bash\n{solution}\n",
        "tests/test.sh": f"#!/bin/bash\n{reward}\n",
        **files,
    }.items():
        (root / name / path).parent.mkdir(parents=True, exist_ok=True)
        (root / name / path).write_text(text)
    return root / name / "environment"


def harbor(tasks, *flags, meanwhile=lambda: None, jobs=None):
    """Each task's reward, or else the name of its error."""
    with tempfile.TemporaryDirectory() as scratch:
        jobs = jobs or scratch
        line = ["harbor", "run", "--path", tasks, "--agent", "oracle", "--jobs-dir", jobs]
        with subprocess.Popen([*line, "--env", "aenv.harbor:Environment", *flags]) as job:
            while job.poll() is None:
                meanwhile()
                time.sleep(0.5)
        assert job.returncode == 0
        trials = [json.loads(path.read_text()) for path in Path(jobs).glob("*/*/result.json")]
    outcomes = {}
    for trial in trials:
        if error := trial["exception_info"]:
            print(error["exception_traceback"])
        if trial["reward_valid"]:
            outcomes[trial["task_name"]] = trial["verifier_result"]["rewards"]["reward"]
        else:
            assert not trial["verifier_result"], trial
            outcomes[trial["task_name"]] = error["exception_type"]
    return outcomes
