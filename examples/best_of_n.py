"""Sets a task up once, tries whole rollouts side by side from there, and keeps the best."""

import asyncio
import uuid

import aenv
import task


async def rollout(start: aenv.Checkpoint, edits: list[str]) -> tuple[int, str]:
    """Gives the reward and the patch. A fault of the platform is tried again, and never scored."""
    for _ in range(3):
        try:
            (sandbox,) = await aenv.AsyncSandbox.from_checkpoint(start)
            if isinstance(sandbox, aenv.AenvError):
                raise sandbox
            for edit in edits:
                await sandbox.exec(edit, cwd=task.HOME, time_limit=60)
            passed = await sandbox.exec(task.TEST, cwd=task.HOME, time_limit=60)
            return int(passed.text or 0), (await sandbox.exec("git diff", cwd=task.HOME)).text
        except aenv.AgentError:
            return 0, ""
        except aenv.PlatformError as fault:
            print("trying again:", fault)
    raise RuntimeError("the platform keeps failing")


async def main() -> None:
    async with aenv.AsyncRun(f"best-of-n-{uuid.uuid4()}") as run:
        sandbox = await aenv.AsyncSandbox.start(run=run.name)
        for name, text in task.FILES.items():
            await sandbox.files.write(f"{task.HOME}/{name}", text)
        assert (await sandbox.exec(task.SET_UP, cwd=task.HOME)).exit_code == 0
        start = await sandbox.checkpoint()
        results = await asyncio.gather(*(rollout(start, it) for it in task.whole_attempts()))

    print("rewards:", [reward for reward, _ in results])
    reward, patch = max(results)
    print(patch)
    assert reward == 2 and patch, "no rollout has repaired the repository"


if __name__ == "__main__":
    asyncio.run(main())
