"""Starting, pausing and ending sandboxes."""

import datetime
import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from e2b import (
    Sandbox,
    SandboxException,
    SandboxNotFoundException,
    SandboxNotRunningException,
    SandboxQuery,
    SandboxState,
)
from waiting import eventually

BOOT_ID = "cat /proc/sys/kernel/random/boot_id"


def lifetime(sandbox):
    return (sandbox.get_info().end_at - datetime.datetime.now(datetime.UTC)).total_seconds()


def time_out(sandbox):
    sandbox.set_timeout(1)
    eventually(lambda: sandbox.get_info().state == SandboxState.PAUSED)


def test_a_sandbox_has_the_size_variables_and_metadata_that_it_was_given(create):
    sandbox = create(cpu_count=2, memory_mb=768, envs={"GREETING": "a 'b'"}, metadata={"k": "v"})
    info = sandbox.get_info()
    assert (info.name, info.cpu_count, info.memory_mb) == ("base", 2, 768)
    assert info.metadata == {"k": "v"}
    script = 'nproc; grep MemTotal /proc/meminfo; echo "$GREETING"; echo "$E2B_SANDBOX_ID"'
    cpus, memory, greeting, own_id = sandbox.commands.run(script).stdout.splitlines()
    assert (cpus, greeting, own_id) == ("2", "a 'b'", sandbox.sandbox_id)
    assert 640 < int(memory.split()[1]) / 1024 <= 768


def test_connect_only_extends_a_life_and_set_timeout_also_shortens_it(create):
    sandbox = create(timeout=None)
    assert 200 < lifetime(sandbox) <= 300
    sandbox.connect(timeout=1000)
    sandbox.connect(timeout=10)
    assert 900 < lifetime(sandbox) <= 1000
    sandbox.set_timeout(1)
    eventually(lambda: not sandbox.is_running())
    with pytest.raises(SandboxNotFoundException):
        sandbox.connect()


def test_connect_answers_201_only_when_it_resumes(create, api):
    sandbox = create()
    sandbox.pause(strict=True)
    path = f"/v2/sandboxes/{sandbox.sandbox_id}/connect"
    assert [api.post(path, json={}).status_code for _ in range(2)] == [201, 200]


def test_a_sandbox_that_pauses_on_timeout_wakes_on_traffic(create):
    sandbox = create(lifecycle={"on_timeout": "pause", "auto_resume": True})
    sleeper = sandbox.commands.run("sleep 3600", background=True, timeout=0)
    time_out(sandbox)

    stranger = httpx.get(f"{sandbox.envd_api_url}/files?path=/etc/hostname")
    assert stranger.status_code == 401
    assert sandbox.get_info().state == SandboxState.PAUSED
    assert [process.pid for process in sandbox.commands.list()] == [sleeper.pid]
    assert sandbox.get_info().state == SandboxState.RUNNING


def test_a_disk_only_pause_keeps_files_and_may_resume_in_another_size(create):
    sandbox = create(lifecycle={"on_timeout": {"action": "pause", "mode": "filesystem"}})
    boot = sandbox.commands.run(f"{BOOT_ID} | tee ~/boot").stdout
    time_out(sandbox)
    with pytest.raises(SandboxNotRunningException):
        sandbox.commands.run("true")

    sandbox.connect(on_resume={"memory_mb": 640})
    assert sandbox.get_info().memory_mb == 640
    assert sandbox.files.read("boot") == boot != sandbox.commands.run(BOOT_ID).stdout


def test_a_pause_with_memory_resumes_only_in_its_own_size(create):
    sandbox = create()
    sandbox.pause()
    with pytest.raises(SandboxException, match="size"):
        sandbox.connect(on_resume={"cpu_count": 2})
    assert sandbox.get_info().state == SandboxState.PAUSED


def test_a_disk_only_snapshot_boots_while_its_sandbox_goes_on(shared, create):
    boot = shared.commands.run(f"{BOOT_ID} | tee ~/boot").stdout
    snapshot = shared.create_snapshot("disk:v1", mode="filesystem")
    assert snapshot.names == ["default/disk:v1"]
    assert shared.list_snapshots(name="disk").next_items() == [snapshot]

    copy = create("disk:v1")
    assert Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert not Sandbox.delete_snapshot(snapshot.snapshot_id)
    assert copy.files.read("boot") == boot != copy.commands.run(BOOT_ID).stdout
    assert shared.commands.run(BOOT_ID).stdout == boot


def test_retention_says_when_a_paused_sandbox_is_deleted(create):
    def hours_left():
        expiry = sandbox.get_info().paused_expires_at
        return expiry and round((expiry - datetime.datetime.now(datetime.UTC)).seconds / 3600)

    sandbox = create(lifecycle={"on_timeout": "pause", "paused_retention": 3600})
    assert hours_left() is None
    sandbox.pause()
    assert hours_left() == 1
    sandbox.set_paused_retention(5 * 3600)
    assert hours_left() == 5
    with pytest.raises(SandboxException, match="retention"):
        sandbox.set_paused_retention(60)
    sandbox.set_paused_retention(None)
    assert hours_left() is None


def test_creates_with_one_idempotency_key_make_one_sandbox(create):
    metadata = {"test": "idempotency"}
    with ThreadPoolExecutor() as pool:
        made = list(pool.map(lambda _: create(idempotency_key="once", metadata=metadata), range(3)))
    listed = Sandbox.list(SandboxQuery(metadata=metadata)).next_items()
    assert [info.sandbox_id for info in listed] * 3 == [sandbox.sandbox_id for sandbox in made]
    assert all(sandbox.files.exists("/etc") for sandbox in made)
    assert create(idempotency_key="twice").sandbox_id != made[0].sandbox_id


def test_a_killed_sandbox_gives_typed_errors(create):
    sandbox = create()
    sleeper = sandbox.commands.run("sleep 3600", background=True, timeout=0)
    assert sandbox.kill()
    assert not sandbox.kill()
    assert not sandbox.is_running()
    for call in (sleeper.wait, sandbox.commands.list, lambda: sandbox.files.read("/etc/hostname")):
        with pytest.raises(SandboxNotRunningException):
            call()
    for call in (sandbox.get_info, sandbox.pause, sandbox.fork, sandbox.get_metrics):
        with pytest.raises(SandboxNotFoundException):
            call()


def test_no_reply_lets_the_sdk_fall_back_to_e2bs_hosts(shared, api):
    assert "E2B_DOMAIN" not in os.environ
    domain = os.environ["E2B_API_URL"].removeprefix("https://api.")
    [child] = shared.fork()
    with child:
        child.pause()
        paused = child.get_info()
        resumed, running = (Sandbox.connect(child.sandbox_id) for _ in range(2))
    for each in (shared, shared.get_info(), child, paused, resumed, running):
        assert each.sandbox_domain == domain

    created = api.post("/sandboxes", json={"templateID": "base", "timeout": 60}).json()
    connected = api.post(f"/sandboxes/{created['sandboxID']}/connect", json={"timeout": 60}).json()
    assert Sandbox.kill(created["sandboxID"])
    assert created["domain"] == connected["domain"] == domain
