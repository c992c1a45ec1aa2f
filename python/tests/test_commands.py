import contextlib
import hashlib
import os
import random
import select
import socket
import socketserver
import threading
import time
from urllib.parse import urlsplit

import aenv
import pytest

# The second half is for gVisor, which has no sysrq.
CRASH = "echo c > /proc/sysrq-trigger || kill -9 1"


@contextlib.contextmanager
def cutting(times):
    """A way to the server that breaks `times` connections, each at some byte of a reply."""
    server, dice, cuts = urlsplit(os.environ["E2B_SANDBOX_URL"]), random.Random(1), []

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            left = dice.choice([0, 100, dice.randrange(80_000)])
            with socket.create_connection((server.hostname, server.port)) as far:
                while data := (source := select.select([self.request, far], [], [])[0][0]).recv(
                    65536
                ):
                    if source is not far:
                        far.sendall(data)
                    elif len(cuts) < times and (left := left - len(data)) < 0:
                        cuts.append(self.request.sendall(data[:left]))
                        return
                    else:
                        self.request.sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as relay:
        relay.daemon_threads = True
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{relay.server_address[1]}", cuts
        relay.shutdown()


def test_output_is_the_same_when_the_connection_is_cut_twenty_times(shared):
    script = """cd /tmp; echo >> starts
    for n in $(seq 40); do
        head -c 50000 /dev/urandom | tee -a out; echo $n >&2; sleep 0.1
    done; exit 7"""
    heard = []
    with cutting(20) as (url, cuts):
        far = aenv.Sandbox.connect(shared.sandbox_id, sandbox_url=url, timeout=3600)
        result = far.exec(script, key="cut", on_stdout=heard.append)
    assert len(cuts) == 20
    assert (result.exit_code, len(result.stdout), b"".join(heard)) == (7, 2_000_000, result.stdout)
    assert result.stderr.split() == [b"%d" % n for n in range(1, 41)]
    sums = shared.exec("cd /tmp; sha256sum < out; wc -l < starts").text.split()
    assert sums == [hashlib.sha256(result.stdout).hexdigest(), "-", "1"]

    assert shared.exec(script, key="cut") == result
    assert shared.wait("cut", stdout_offset=1_999_990).stdout == result.stdout[-10:]
    with pytest.raises(aenv.RequestError, match="another command"):
        shared.exec("true", key="cut")


def test_a_command_is_read_after_a_pause_and_in_a_fork(sandbox):
    key = sandbox.launch("echo one; until [ -e /tmp/go ]; do sleep 0.2; done; cat /tmp/go")
    (child,) = sandbox.fork()
    sandbox.pause()
    threading.Timer(
        1, lambda: sandbox.connect().exec("echo parent > /tmp/a; mv /tmp/a /tmp/go")
    ).start()
    assert sandbox.wait(key).text == "one\nparent\n"
    child.exec("echo child > /tmp/a; mv /tmp/a /tmp/go")
    assert child.wait(key).text == "one\nchild\n"


def test_limits_keep_both_ends_and_leave_no_process(shared):
    result = shared.exec("seq 100000", output_limit=20)
    assert (result.stdout, result.dropped) == (b"1\n2\n3\n4\n5\n99\n100000\n", 588_875)
    with pytest.raises(aenv.TimeLimit) as late:
        shared.exec("echo began; sleep 601 | sleep 601", time_limit=5)
    assert late.value.result.stdout == b"began\n"
    key = shared.launch("sleep 601")
    shared.stop(key)
    assert shared.wait(key).exit_code == 137
    assert shared.exec("grep -la '60[1]' /proc/[0-9]*/cmdline").stdout == b""
    with pytest.raises(aenv.CannotRun, match="does not exist"):
        shared.exec("true", cwd="/absent")


def test_a_session_keeps_its_state_through_failures_and_time_limits(shared):
    shell = shared.session(cwd="/tmp", envs={"GIVEN": "yes"}, user="nobody")
    shell.exec("cd /dev; n=1; twice() { echo $1$1; }; sleep 600 & job=$!")
    assert shell.exec("echo out; echo err > /dev/stderr; cat; false") == aenv.Result(
        1, b"out\n", b"err\n", 0
    )
    assert shell.exec("if then 'unclosed").exit_code != 0
    for endless in ["sleep 600; n=2", "while :; do :; done", "while :; do sleep 1; done"]:
        with pytest.raises(aenv.TimeLimit):
            shell.exec(endless, time_limit=1)
    assert shell.exec("seq 1000", output_limit=4).stdout == b"1\n0\n"
    said = shell.exec("kill -0 $job && twice $n; echo $PWD $GIVEN $(id -u)").text
    assert said == "11\n/dev yes 65534\n"

    assert shell.exec("exit 5").exit_code == 5
    with pytest.raises(aenv.CannotRun, match="has ended"):
        shell.exec("true")


def test_a_command_may_be_longer_than_an_argument_and_may_skip_the_profile(shared):
    long = f"printf %s {'x' * 300_000} | wc -c"
    assert shared.exec(long).text == shared.commands.run(long).stdout == "300000\n"
    assert shared.exec("ls /dev/.aenv/commands").text == ""
    asked = [shared.exec("shopt -q login_shell", login=login).exit_code for login in (True, False)]
    assert asked == [0, 1]


def test_the_callers_own_mistakes_are_not_scored(sandbox):
    for mistake in {"key": "a b"}, {"output_limit": 1 << 30}, {"envs": {"A=B": ""}}:
        with pytest.raises(aenv.RequestError):
            sandbox.exec("true", **mistake)
    with pytest.raises(aenv.RequestError, match="no command has the key"):
        sandbox.wait("never-sent")
    before = sandbox.checkpoint()
    key = sandbox.launch("sleep 600")
    threading.Timer(1, sandbox.rollback, [before]).start()
    with pytest.raises(aenv.RequestError):
        sandbox.wait(key)


def test_closing_a_session_ends_its_jobs(shared):
    shell = shared.session()
    job = shell.exec("sleep 600 & echo $!").text.strip()
    shell.close()
    while shared.exec(f"kill -0 {job}", user="root").exit_code == 0:
        time.sleep(0.2)


def test_what_the_agent_causes_is_never_the_platforms_fault(sandbox, monkeypatch):
    with pytest.raises(aenv.OutOfMemory):
        sandbox.exec("tail /dev/zero")
    whole = sandbox.checkpoint()
    with pytest.raises(aenv.Unresponsive):
        sandbox.exec("sleep 2; kill -9 $PPID", user="root")
    with pytest.raises(aenv.GuestCrashed):
        sandbox.rollback(whole).exec(CRASH, user="root")

    monkeypatch.setenv("AENV_PATIENCE", "1")
    with socket.socket() as closed, pytest.raises(aenv.PlatformError):
        closed.bind(("127.0.0.1", 0))
        aenv.Sandbox.start(api_url=f"http://127.0.0.1:{closed.getsockname()[1]}")
