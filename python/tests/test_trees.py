import asyncio
import subprocess
import sys
import time

import aenv
import pytest


def test_a_sandbox_moves_about_its_tree_with_its_memory(sandbox):
    shell = sandbox.session("main")
    shell.exec("cd /tmp; place=root")
    root = sandbox.checkpoint(labels={"score": "0"})
    shell.exec("place=left; echo left > note")
    left = sandbox.checkpoint("best")
    assert (root.labels, left.name, left.parent_id) == ({"score": "0"}, "best", root.id)

    assert sandbox.rollback(root) is sandbox
    assert shell.exec("echo $place; cat note").text == "root\n"
    (child,) = aenv.Sandbox.from_checkpoint(left, metadata={"try": "1"})
    assert child.session("main").exec("echo $place; cat note").text == "left\nleft\n"
    assert child.get_info().metadata.keys() == {"run", "try"}
    assert sandbox.rollback(left.id).files.read("/tmp/note") == "left\n"

    assert sandbox.diff(root, left, "/tmp").changes == [aenv.Change("/tmp/note", "added", False)]
    assert child.tree().checkpoints == [root, left]
    sandbox.rollback(root).prune(left, sandboxes=True)
    assert sandbox.tree().sandboxes == [aenv.Leaf(sandbox.sandbox_id, False, root.id, None)]
    with pytest.raises(aenv.RequestError, match="no checkpoint"):
        sandbox.rollback(left)


def test_a_tree_grows_under_asyncio(template):
    async def grow():
        async with aenv.AsyncRun("async") as run:
            parent = await aenv.AsyncSandbox.start(template, run=run.name)
            await (await parent.session("s")).exec("n=40")
            children = await aenv.AsyncSandbox.from_checkpoint(await parent.checkpoint(), 2)
            shells = [await child.session("s") for child in children]
            results = await asyncio.gather(
                *(shell.exec(f"echo $((n + {i}))") for i, shell in enumerate(shells))
            )
            assert [result.text for result in results] == ["40\n", "41\n"]
            assert (await children[0].commands.run("echo e2b")).stdout == "e2b\n"
            assert await run.pause() == 3
        assert await run.sandboxes() == []

    asyncio.run(grow())


def test_a_run_ends_when_its_trainer_dies(template):
    trainer = f"""
import aenv, os
aenv.Run("..", lease=3).__enter__()
print(aenv.Sandbox.start({template!r}, run="..").sandbox_id, flush=True)
os._exit(0)
"""
    started = subprocess.check_output([sys.executable, "-c", trainer], text=True).split()
    assert aenv.Run("..").sandboxes() == started
    while aenv.Run("..").sandboxes():
        time.sleep(0.5)


def test_e2bs_cloud_is_never_called_and_no_option_is_ignored(monkeypatch):
    with pytest.raises(TypeError, match="timeuot"):
        aenv.Sandbox.start(timeuot=3)
    monkeypatch.delenv("E2B_API_URL")
    monkeypatch.delenv("E2B_DOMAIN", raising=False)
    with pytest.raises(aenv.RequestError, match="no aenv server"):
        aenv.Run("any")
