"""An evaluation of 8 samples in Inspect's E2B sandbox, against the server that E2B_* names."""

import os
import tempfile
from pathlib import Path

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox

assert "E2B_API_URL" in os.environ, "the SDK's default is E2B's cloud"


@solver
def multiply():
    async def solve(state, generate):
        await sandbox().write_file("/work/mine", "$(($(cat factor) * $(cat /work/number)))")
        result = await sandbox().exec(["bash", "-c", 'eval "echo $(cat mine)" > answer'])
        assert result.success, result.stderr
        state.output = ModelOutput.from_content(
            "sandbox", await sandbox().read_file("/work/answer")
        )
        return state

    return solve


# The last target is wrong, so that a scorer that always agrees would be found out.
targets = [6, 12, 18, 24, 30, 36, 42, 0]
task = inspect_ai.Task(
    dataset=[
        Sample(id=n, input="Multiply.", target=str(target), files={"/work/number": str(n)})
        for n, target in enumerate(targets, 1)
    ],
    solver=multiply(),
    scorer=match(numeric=True),
    sandbox=("e2b", str(Path(__file__).parent / "inspect/Dockerfile")),
)
with tempfile.TemporaryDirectory() as logs:
    [log] = inspect_ai.eval(task, "mockllm/model", max_samples=4, log_dir=logs, display="plain")
    assert log.status == "success", log.error
    scores = "".join(sample.scores["match"].value for sample in log.samples)
assert scores == "CCCCCCCI", scores
