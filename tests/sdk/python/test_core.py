"""The main path, on `pulled`: an image from a registry, with neither bash nor `user`."""

import asyncio
import random

import httpx
import pytest
from e2b import AsyncSandbox, CommandExitException, Sandbox, SandboxState

TEMPLATE = "pulled"
DATA = random.Random(1).randbytes(300_000)
# It prints a value that is only in its memory, each time it is given a line.
REMEMBER = 'read -r value; while read -r file; do echo "$value" > "$file"; done'
RECALL = "until [ -s /tmp/answer ]; do sleep 0.1; done; cat /tmp/answer; rm /tmp/answer"


@pytest.fixture(scope="module")
def sandbox():
    with Sandbox.create(TEMPLATE, timeout=3600) as sandbox:
        yield sandbox


def test_a_command_gives_both_outputs_and_its_exit_code(sandbox):
    with pytest.raises(CommandExitException) as exit:
        sandbox.commands.run('echo "$WORD"; pwd >&2; exit 3', envs={"WORD": "é $x"}, cwd="/bin")
    assert (exit.value.stdout, exit.value.stderr, exit.value.exit_code) == ("é $x\n", "/bin\n", 3)


def test_a_file_is_written_moved_listed_read_and_removed(sandbox):
    sandbox.files.write("/srv/new/a b", DATA)
    sandbox.files.rename("/srv/new/a b", "/srv/new/c&d")
    assert [(e.name, e.size) for e in sandbox.files.list("/srv/new")] == [("c&d", len(DATA))]
    assert sandbox.files.read("/srv/new/c&d", format="bytes") == DATA
    sandbox.files.remove("/srv/new")
    assert not sandbox.files.exists("/srv/new/c&d")


def test_a_signed_url_finds_its_own_sandbox(sandbox, create):
    other = create(TEMPLATE)
    for each in (sandbox, other):
        each.files.write("/tmp/id", each.sandbox_id)
    for each in (sandbox, other):
        assert httpx.get(each.download_url("/tmp/id"), timeout=60).text == each.sandbox_id


def test_memory_and_disk_come_through_pause_snapshot_and_fork(create):
    parent = create(TEMPLATE)
    parent.files.write("/data", DATA)
    process = parent.commands.run(REMEMBER, background=True, stdin=True, timeout=0)
    parent.commands.send_stdin(process.pid, "remembered\n")

    assert parent.pause()
    assert not parent.pause()
    assert parent.get_info().state == SandboxState.PAUSED
    resumed = Sandbox.connect(parent.sandbox_id)
    family = [resumed, create(resumed.create_snapshot().snapshot_id), *resumed.fork(count=2)]

    assert len({sandbox.sandbox_id for sandbox in family}) == 4
    for sandbox in family:
        sandbox.commands.send_stdin(process.pid, "/tmp/answer\n")
        assert sandbox.commands.run(RECALL).stdout == "remembered\n"
        assert sandbox.files.read("/data", format="bytes") == DATA
        sandbox.files.write("/data", sandbox.sandbox_id)
    for sandbox in family:
        assert sandbox.files.read("/data") == sandbox.sandbox_id
        assert sandbox.kill()


def test_the_async_client_takes_the_same_path():
    async def check(sandbox, pid):
        await sandbox.commands.send_stdin(pid, "/tmp/answer\n")
        assert (await sandbox.commands.run(RECALL)).stdout == "remembered\n"
        assert await sandbox.files.read("/data", format="bytes") == DATA
        assert await sandbox.kill()

    async def story():
        parent = await AsyncSandbox.create(TEMPLATE, timeout=3600)
        await parent.files.write("/data", DATA)
        process = await parent.commands.run(REMEMBER, background=True, stdin=True, timeout=0)
        await parent.commands.send_stdin(process.pid, "remembered\n")
        await process.disconnect()

        assert await parent.pause()
        assert not await parent.is_running()
        await parent.connect()
        snapshot = await parent.create_snapshot()
        family = [parent, await AsyncSandbox.create(snapshot.snapshot_id), *await parent.fork()]
        await asyncio.gather(*(check(sandbox, process.pid) for sandbox in family))

    asyncio.run(story())
