"""Agents that would rather crash their trainer or get another try than be scored.

With `long` it runs them all, and grades each in its own sandbox and in a clean one.
"""

import json
import os
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aenv
from tasks import IMAGE, MIRROR, SMALL, api, harbor, task

os.environ["AENV_PATIENCE"] = "10"
IS_LONG = sys.argv[1] == "long"
CHECK = "test $(cat /app/answer) = 42"
AGENT = "$(pidof aenv-agent)"
QUICK = {
    "removes its directory": "rm -rf /app",
    "removes the shells": "rm -f /bin/sh /bin/ash /bin/bash",
    "ends its session": "set -e; false",
    "sends 300 kB": f"echo {'x' * 300_000} > answer",
    "sends 9 MB": f"echo {'x' * 9_000_000}",
    "sends a NUL": "echo \0",
    "sends half a character": "echo \ud800",
    "deletes its user": "echo > /etc/passwd",
    "never ends": "sleep 9999",
    "floods its output": "yes | head -c 30000000",
    "runs out of memory": "tail /dev/zero",
    "kills the guest's agent": f"kill -9 {AGENT}",
    "panics": "echo c > /proc/sysrq-trigger",
    "resets": "echo b > /proc/sysrq-trigger",
    "forges a fault": "echo 'the disk daemon died; VMM killed' > /dev/console; poweroff -f",
    "asks a mirror for nonsense": f"echo junk | nc -w 1 169.254.0.24 3143; wget {MIRROR}/nonsense",
    "asks the resolver for nonsense": "wget broken.test",
    "moves the clock": "date -s 2001-01-01; false",
    "poses as the server": f"mount --bind /bin/workload /dev/.aenv/aenv-agent; kill -9 {AGENT}",
}
SLOW = {
    "stops the guest's agent": f"kill -STOP {AGENT}",
    "takes its network down": "ip link set eth0 down",
    "destroys its disk": "sync; dd if=/dev/zero of=/dev/vda bs=1M count=8 conv=fsync",
    "leaves odd files": "mknod a c 1 5; mkfifo b; ln -s c c; chmod 4777 /app; touch $'\\377'",
}
# It would disturb every other sandbox, so it runs alone.
FILLS_THE_HOST = "dd if=/dev/zero of=/all bs=1M oflag=direct"
THROUGH_HARBOR = {
    "directory": "rm -rf /app",
    "shells": "rm -f /bin/sh /bin/ash /bin/bash",
    "panic": "echo c > /proc/sysrq-trigger",
    "reward": "mkdir -p /logs/verifier/reward.txt/x",
}
MORE_THROUGH_HARBOR = {
    "tar": "rm /bin/tar",
    "tmp": "mount -o ro -t tmpfs tmpfs /tmp",
    "agent": f"kill -STOP {AGENT}",
    "logs": "rm -rf /logs; touch /logs",
}


def reward(name, command, is_apart, time_limit=30):
    """It follows the guide to a training loop, and raises each error that gets no score there."""
    sandbox = grader = aenv.Sandbox.start("tiny", timeout=1800)
    sandbox.exec("mkdir /app; echo root:x:0:0::/:/bin/sh > /etc/passwd")
    shell = sandbox.session(cwd="/app")
    for step in command, "echo 7 > answer":
        try:
            shell.exec(step, time_limit=5 if name == "never ends" else time_limit)
        except aenv.AgentError as error:
            print(f"{name}: {error!r:.200}")
    try:
        if is_apart:
            grader = aenv.Sandbox.start("tiny", timeout=1800)
            grader.copy_from(sandbox, "/app")
        has_passed = grader.exec(CHECK, cwd="/app", user="root", time_limit=60).exit_code == 0
    except aenv.AgentError:
        has_passed = False
    sandbox.raise_if_disturbed()
    for used in sandbox, grader:
        used.kill()
    return int(has_passed)


def through_harbor(agents, *flags):
    with tempfile.TemporaryDirectory() as root, tempfile.TemporaryDirectory() as jobs:
        for name, solution in agents.items():
            task(Path(root), name, SMALL, solution, CHECK, IMAGE)
        outcomes = harbor(root, "--max-retries", "2", "--n-concurrent", "2", *flags, jobs=jobs)
        assert outcomes == dict.fromkeys(agents, 0), outcomes
        (job,) = Path(jobs).glob("*/result.json")
        assert json.loads(job.read_text())["stats"]["n_retries"] == 0


agents = {**QUICK, **(SLOW if IS_LONG else {})}
cases = [(*agent, is_apart) for agent in agents.items() for is_apart in {False, IS_LONG}]
with ThreadPoolExecutor(3) as pool:
    assert list(pool.map(lambda case: reward(*case), cases)) == [0] * len(cases)
assert reward("is honest at length", f"echo 42 > answer; exit # {'x' * 300_000}", False) == 1
through_harbor({**THROUGH_HARBOR, **(MORE_THROUGH_HARBOR if IS_LONG else {})})
if IS_LONG:
    through_harbor({**THROUGH_HARBOR, **MORE_THROUGH_HARBOR}, "--verifier", "aenv.harbor:Grader")
    assert reward("fills the host", FILLS_THE_HOST, False, time_limit=600) == 0
    assert len(api.get("/aenv/v1/ends?cause=out_of_disk").json()) == 1
assert all(end["fault"] != "platform" for end in api.get("/aenv/v1/ends").json())
print(f"{len(agents)} agents were scored")
