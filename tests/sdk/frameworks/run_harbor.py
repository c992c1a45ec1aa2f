"""Harbor's oracle agent on the tasks beside this file, against the server that E2B_* names."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

assert "E2B_API_URL" in os.environ, "the SDK's default is E2B's cloud"
os.environ.update(HARBOR_TELEMETRY="0", LITELLM_LOCAL_MODEL_COST_MAP="True")

with tempfile.TemporaryDirectory() as jobs:
    command = ["harbor", "run", "--path", "harbor", "--agent", "oracle", "--env", "e2b"]
    subprocess.run([*command, "--n-concurrent", "4", "--jobs-dir", jobs], check=True)
    trials = [json.loads(path.read_text()) for path in Path(jobs).glob("*/*/result.json")]

assert not [trial["exception_info"] for trial in trials if trial["exception_info"]], trials
rewards = {trial["task_name"]: trial["verifier_result"]["rewards"]["reward"] for trial in trials}
assert rewards == {
    "own-tool": 1,
    "prebuilt-image": 1,
    "sort-numbers": 1,
    "unprivileged": 1,
    "wrong-solution": 0,
}, rewards
