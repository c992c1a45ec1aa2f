"""smolagents with a scripted model, through E2B's code interpreter."""

import os

from smolagents import ChatMessage, CodeAgent, Model

assert "E2B_API_URL" in os.environ, "the SDK's default is E2B's cloud"
steps = iter(["import os\nfactor = 6", "final_answer([factor * 7, os.getcwd()])"])


class Scripted(Model):
    def generate(self, messages, **options):
        return ChatMessage("assistant", f"<code>\n{next(steps)}\n</code>")


with CodeAgent(tools=[], model=Scripted(), executor_type="e2b", max_steps=2) as agent:
    assert agent.run("Give 42.") == [42, "/home/user"]
