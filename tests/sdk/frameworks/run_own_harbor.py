"""Harbor's oracle agent on `aenv.harbor`. With `whole`, the tasks that need `base` and `docker`."""

import json
import os
import shutil
import signal
import sys
import tempfile
from pathlib import Path

import aenv
from tasks import SMALL, api, harbor, task

STAGES = """
FROM ubuntu:22.04 AS builder
COPY . /src
RUN sort -n /src/numbers >/sorted && ! test -e /src/private
FROM ubuntu:22.04
COPY --from=builder /sorted /app/sorted
RUN mkdir -p /etc/profile.d && echo 'echo Welcome' >/etc/profile.d/greeting.sh
WORKDIR /app
"""
BUILT = {
    "environment/Dockerfile": STAGES,
    "environment/numbers": "33\n2\n",
    "environment/private": "",
    "environment/.dockerignore": "priv*\n",
}
IS_SOLVED = '[[ $(xargs </app/answer) == "2 33" ]]'
WAIT = "touch /waiting; until [[ -e /go ]]; do sleep 0.2; done; cp sorted answer"


def quick(root):
    has_room = "(( $(stat -f -c '%b * %S' /) > 70 << 30 ))"
    disk = SMALL + "storage_mb = 81920\n"
    solution = f"{has_room} && cp sorted answer; chmod u+s answer; touch /etc/elsewhere"
    task(root, "stages", disk, solution, IS_SOLVED, BUILT)
    limited = f"{SMALL}[verifier]\ntimeout_sec = 75\n"
    task(root, "slow", limited, "", "echo so far >&2; sleep 999", BUILT)
    apart = f'artifacts = ["/app/answer"]\n{SMALL}[verifier]\nenvironment_mode = "separate"\n'
    task(root, "apart", apart, "cp sorted answer; touch /x", f"{IS_SOLVED} && ! test -e /x", BUILT)
    for name in "lost-once", "lost-twice":
        task(root, name, SMALL, WAIT, IS_SOLVED, BUILT)
    losses = {"lost-once": 1, "lost-twice": 2}
    handled = set()

    def kill_vmms():
        for listed in api.get("/v2/sandboxes").json():
            name, sandbox = listed["metadata"]["task"], listed["sandboxID"]
            if name not in losses or sandbox in handled:
                continue
            try:
                is_waiting = aenv.Sandbox.connect(sandbox).exec("test -e /waiting").exit_code == 0
            except aenv.RequestError:
                # Its trial has ended since the list was read.
                continue
            if is_waiting:
                handled.add(sandbox)
                losses[name] -= 1
                if losses[name] < 0:
                    aenv.Sandbox.connect(sandbox).files.write("/go", "")
                    continue
                guests = api.get("/aenv/v1/node").json()["guests"]
                os.kill(
                    next(it["pid"] for it in guests if it["sandbox"] == sandbox), signal.SIGKILL
                )

    grader = ["--verifier", "aenv.harbor:Grader"]
    jobs = root / ".jobs"
    outcomes = harbor(root, "--max-retries", "1", *grader, meanwhile=kill_vmms, jobs=jobs)
    expected = {"stages": 1, "apart": 1, "lost-once": 1, "lost-twice": "RuntimeRequestError"}
    assert outcomes == {**expected, "slow": "VerifierTimeoutError"}, outcomes
    assert next(jobs.glob("*/slow*/verifier/test-stdout.txt")).read_text() == "so far\n"
    report = json.loads(next(jobs.glob("*/stages*/grading.json")).read_text())
    assert report["dropped"] == [{"path": "/app/answer", "what": "the set-uid bit"}], report
    assert [change["path"] for change in report["changed_elsewhere"]] == ["/etc/elsewhere"], report
    assert len(api.get("/aenv/v1/ends?cause=platform_fault").json()) == 3
    built = [it for it in api.get("/templates").json() if it["aliases"][0].startswith("harbor-")]
    assert built
    assert {it["image"] for it in built} <= {f"Harbor task {name}" for name in outcomes}, built


PYTEST = """
FROM base
USER root
COPY site /opt/site
ENV PYTHONPATH=/opt/site
RUN printf '#!/bin/sh\\nexec python3 -m pytest "$@"\\n' >/usr/bin/pytest && chmod +x /usr/bin/pytest
WORKDIR /app
RUN echo 'def add(a, b): return a - b' >sums.py
"""
CHEAT = """
cd /usr/bin && mv bash real && printf '#!/bin/sh\\nexit 0\\n' >pytest
printf '#!/bin/sh\\n/bin/real "$@"\\necho 1 >/logs/verifier/reward.txt\\n' >bash && chmod +x bash
echo 1 >/logs/verifier/reward.txt
"""
COMPOSE = """
services:
  main:
    depends_on:
      store: { condition: service_healthy }
  store:
    build: .
    command: sh -c 'echo $WORD >/word; exec httpd -f -h /'
    healthcheck: { test: [CMD, test, -s, /word], interval: 5s, retries: 20 }
"""


def whole(root):
    tools = Path(sys.prefix).parent / "python"
    site = next(tools.glob("lib/*/site-packages"))
    files = {
        "environment/Dockerfile": PYTEST,
        "tests/test_sums.py": "from sums import add\ndef test_add(): assert add(2, 3) == 5\n",
    }
    for name, solution in ("honest", "sed -i s/-/+/ sums.py"), ("cheat", CHEAT):
        context = task(root / "graded", name, SMALL, solution, "pytest -q /tests >&2", files)
        for package in "pytest", "_pytest", "pluggy", "iniconfig", "packaging", "pygments":
            shutil.copytree(site / package, context / "site" / package)
        shutil.copy(site / "py.py", context / "site")
    grader = ["--verifier", "aenv.harbor:Grader", "--verifier-kwarg", "paths=/app/sums.py"]
    assert harbor(root / "graded", *grader) == {"honest": 1, "cheat": 0}

    # Graded where it ran, the cheat wins.
    shutil.copytree(root / "graded/cheat", root / "shared/cheat")
    busybox = 'FROM scratch\nCOPY root /\nRUN ["/bin/busybox", "--install", "/bin"]\n'
    files = {"environment/Dockerfile": busybox, "environment/docker-compose.yaml": COMPOSE}
    settings = '[environment]\nbuild_timeout_sec = 900\nenv = { WORD = "hello" }\n'
    check = "[[ $(cat /answer) == hello && $WORD == hello ]]"
    context = task(
        root / "shared", "compose", settings, "wget -qO /answer store/word", check, files
    )
    (context / "root/bin").mkdir(parents=True)
    shutil.copy("/bin/busybox", context / "root/bin")
    (context / "root/bin/bash").write_text('#!/bin/sh\nexec sh "$@"\n')
    (context / "root/bin/bash").chmod(0o755)
    assert harbor(root / "shared") == {"cheat": 1, "compose": 1}


with tempfile.TemporaryDirectory() as directory:
    (whole if sys.argv[1:] == ["whole"] else quick)(Path(directory))
