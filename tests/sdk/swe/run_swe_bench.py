"""SWE-bench's harness on an instance that is made of two releases of click."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from docker_cli import GUEST, docker

os.chdir(tempfile.mkdtemp(dir=Path.home()))
for version, name in ("8.1.2", "a"), ("8.1.3", "b"):
    shutil.unpack_archive(GUEST / f"click-{version}.tar.gz")
    Path(f"click-{version}").rename(name)


def patch(path):
    return subprocess.run(
        ["diff", "-u", f"a/{path}", f"b/{path}"], check=False, capture_output=True, text=True
    ).stdout


shutil.copytree("a", "context/testbed")
shutil.copytree(GUEST / "wheels", "context/wheels")
Path("context/Dockerfile").write_text("""FROM base
USER root
RUN --mount=source=wheels,target=/wheels pip install --no-index --find-links /wheels pytest
COPY testbed /testbed
WORKDIR /testbed
ENV PYTHONPATH=/testbed/src
RUN git init -q && git add -A && git -c user.name=none -c user.email=none commit -qm base
""")
IMAGE = "swebench/sweb.eval.x86_64.pallets_1776_click-1:latest"
docker("build", "--tag", IMAGE, "context")

TESTS = "tests/test_options.py"
instance = {
    "instance_id": "pallets__click-1",
    "repo": "pallets/click",
    "version": "8.1",
    "image": IMAGE,
    "log_parser": "parse_log_pytest",
    "eval_type": "pass_and_fail",
    "FAIL_TO_PASS": [f"{TESTS}::test_invalid_flag_combinations[kwargs2-'multiple'"],
    "PASS_TO_PASS": [f"{TESTS}::test_counting", f"{TESTS}::test_multiple_required"],
    "eval_script": f"""#!/bin/bash
set -uxo pipefail
cd /testbed
git apply - <<'END_OF_PATCH'
{patch(TESTS)}
END_OF_PATCH
: '>>>>> Start Test Output'
python3 -m pytest -rA {TESTS}
: '>>>>> End Test Output'
git checkout {TESTS}
""",
}
Path("dataset.json").write_text(json.dumps([instance]))


def grade(name, model_patch):
    prediction = {
        "instance_id": "pallets__click-1",
        "model_name_or_path": name,
        "model_patch": model_patch,
    }
    Path(f"{name}.jsonl").write_text(json.dumps(prediction))
    options = [
        "--dataset_name=dataset.json",
        f"--predictions_path={name}.jsonl",
        f"--run_id={name}",
    ]
    subprocess.run([sys.executable, "-m", "swebench.harness.run_evaluation", *options], check=True)
    logs = next(Path("logs").rglob(f"{name}/{name}/*"))
    print((logs / "run_instance.log").read_text()[-3000:])
    return json.loads((logs / "report.json").read_text())["pallets__click-1"]


gold, wrong = (
    grade("gold", patch("src/click/core.py")),
    grade("wrong", patch("src/click/__init__.py")),
)
assert gold["resolved"], gold
assert wrong["patch_successfully_applied"] and not wrong["resolved"], wrong
assert wrong["tests_status"]["FAIL_TO_PASS"]["failure"] == instance["FAIL_TO_PASS"], wrong
assert not wrong["tests_status"]["PASS_TO_PASS"]["failure"], wrong
assert docker("ps", "--all", "--quiet") == ""
