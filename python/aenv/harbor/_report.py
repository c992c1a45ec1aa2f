"""What a clean sandbox did not get from the agent's, for the trial's results."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from ..async_sandbox import AsyncSandbox
from ..errors import AenvError
from ..results import Checkpoint, Copied

# Harbor and this package write there themselves.
OWN = ("/logs", "/solution", "/tests", "/installed-agent", "/etc/hosts", "/etc/hostname")


@dataclasses.dataclass(frozen=True)
class Report:
    paths: Sequence[str]
    copied: Copied
    sandbox: AsyncSandbox
    graded: Checkpoint
    """The clean sandbox as the tests found it."""
    left: Checkpoint
    """The agent's sandbox as the agent left it."""

    async def write(self, file: Path) -> None:
        """Comparing the two disks takes seconds, so it must not count against the verifier."""
        report: dict[str, object] = {
            "copied": list(self.paths),
            "missing": list(self.copied),
            "dropped": [dataclasses.asdict(it) for it in self.copied.dropped],
        }
        try:
            diff = await self.sandbox.diff(self.graded, self.left)
            known = [*self.paths, *OWN]
            report["changed_elsewhere"] = [
                dataclasses.asdict(change)
                for change in diff.changes
                if not any(PurePosixPath(change.path).is_relative_to(path) for path in known)
            ]
            report["truncated"] = diff.truncated
            for checkpoint in self.graded, self.left:
                await self.sandbox.prune(checkpoint)
        except AenvError as error:
            report["error"] = str(error)
        file.write_text(json.dumps(report, indent=2) + "\n")
