"""OpenAI's Agents SDK with a scripted model, through E2B's SDK."""

import os

from agents import RunConfig, Runner
from agents.extensions.sandbox import E2BSandboxClient, E2BSandboxClientOptions
from agents.sandbox import Manifest, SandboxAgent, SandboxRunConfig
from agents.sandbox.capabilities import Shell
from agents.sandbox.entries import File
from agents.testing import ScriptedModel, assistant_message, function_call

assert "E2B_API_URL" in os.environ, "the SDK's default is E2B's cloud"

call = function_call("exec_command", {"cmd": "echo answer=$((6 * $(cat factor)))"}, call_id="1")
agent = SandboxAgent(
    name="multiplier",
    model=ScriptedModel([[call], [assistant_message("Done.")]]),
    default_manifest=Manifest(entries={"factor": File(content=b"7")}),
    capabilities=[Shell()],
)
sandbox = SandboxRunConfig(
    client=E2BSandboxClient(), options=E2BSandboxClientOptions(sandbox_type="e2b")
)
result = Runner.run_sync(
    agent, "Multiply.", run_config=RunConfig(sandbox=sandbox, tracing_disabled=True)
)
assert result.final_output == "Done."
assert any("answer=42" in str(getattr(item, "output", "")) for item in result.new_items), (
    result.new_items
)
