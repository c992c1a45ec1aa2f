"""Best-first search with one sandbox, which rolls back to whichever state looks best."""

import uuid

import aenv
import task


def search(sandbox: aenv.Sandbox, root: aenv.Checkpoint) -> aenv.Checkpoint:
    frontier: list[tuple[int, list[str], aenv.Checkpoint]] = [(0, [], root)]
    while frontier:
        frontier.sort(key=lambda state: state[0])
        _, history, state = frontier.pop()
        for edit in task.next_edits(history):
            sandbox.rollback(state).exec(edit, cwd=task.HOME, time_limit=60)
            result = sandbox.exec(task.TEST, cwd=task.HOME, time_limit=60)
            score = int(result.text or 0)
            reached = sandbox.checkpoint(labels={"score": str(score)})
            print(f"{'  ' * len(history)}{score}  {edit}")
            if result.exit_code == 0:
                return reached
            frontier.append((score, [*history, edit], reached))
    raise RuntimeError("no path repairs the repository")


def main() -> None:
    with aenv.Run(f"tree-search-{uuid.uuid4()}") as run:
        sandbox = aenv.Sandbox.start(run=run.name)
        for name, text in task.FILES.items():
            sandbox.files.write(f"{task.HOME}/{name}", text)
        assert sandbox.exec(task.SET_UP, cwd=task.HOME).exit_code == 0
        root = sandbox.checkpoint()
        changed = sandbox.diff(root, search(sandbox, root), task.HOME).changes
        print(sandbox.exec("git diff", cwd=task.HOME).text)
        assert [change.path for change in changed] == [f"{task.HOME}/stats.py"]


if __name__ == "__main__":
    main()
