"""What the async client does by other calls than the sync one, or many at a time."""

import asyncio

import pytest
from e2b import AsyncSandbox, FilesystemEventType, PtySize, SandboxNotRunningException
from waiting import soon


@pytest.fixture
def run(shared):
    """Runs a story on an async connection to the shared sandbox."""

    async def connected(story):
        await story(await AsyncSandbox.connect(shared.sandbox_id))

    return lambda story: asyncio.run(connected(story))


def test_concurrent_commands_each_get_their_own_output(run):
    async def story(sandbox):
        results = await asyncio.gather(*(sandbox.commands.run(f"echo {n}") for n in range(12)))
        assert [result.stdout for result in results] == [f"{n}\n" for n in range(12)]

    run(story)


def test_a_streaming_watcher_reports_a_new_file(run):
    async def story(sandbox):
        events = []
        await sandbox.files.make_dir("streamed")
        watcher = await sandbox.files.watch_dir("streamed", events.append)
        await sandbox.files.write("streamed/file", "text")
        await soon(lambda: events)
        await watcher.stop()
        assert (events[0].name, events[0].type) == ("file", FilesystemEventType.CREATE)

    run(story)


def test_a_terminal_outlives_its_connection(run):
    async def story(sandbox):
        before, after = bytearray(), bytearray()
        terminal = await sandbox.pty.create(PtySize(rows=24, cols=80), before.extend)
        await sandbox.pty.send_stdin(terminal.pid, b"x=$((6 * 7)); echo first $x\n")
        await soon(lambda: b"first 42" in before)
        await terminal.disconnect()

        again = await sandbox.pty.connect(terminal.pid, after.extend)
        await sandbox.pty.send_stdin(terminal.pid, b"echo second $x; exit\n")
        assert (await again.wait()).exit_code == 0
        assert b"second 42" in after

    run(story)


def test_a_command_whose_sandbox_is_killed_gives_a_typed_error():
    async def story():
        sandbox = await AsyncSandbox.create()
        sleeper = await sandbox.commands.run("sleep 3600", background=True, timeout=0)
        await sandbox.kill()
        with pytest.raises(SandboxNotRunningException):
            await sleeper.wait()

    asyncio.run(story())
