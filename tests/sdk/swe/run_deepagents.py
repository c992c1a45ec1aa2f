"""deepagents with a scripted model, through E2B's SDK."""

import os

from deepagents import create_deep_agent
from e2b import Sandbox
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from langchain_e2b import E2BSandbox

assert "E2B_API_URL" in os.environ, "the SDK's default is E2B's cloud"


class Scripted(GenericFakeChatModel):
    def bind_tools(self, tools, **options):
        return self


calls = [
    ("write_file", {"file_path": "/home/user/answer.py", "content": "print(6 * 9)\n"}),
    ("edit_file", {"file_path": "/home/user/answer.py", "old_string": "9", "new_string": "7"}),
    ("execute", {"command": "python3 answer.py"}),
]
steps = [
    AIMessage("", tool_calls=[{"name": name, "args": args, "id": name}]) for name, args in calls
]
with Sandbox.create() as sandbox:
    model = Scripted(messages=iter([*steps, AIMessage("Done.")]))
    agent = create_deep_agent(model=model, backend=E2BSandbox(sandbox=sandbox))
    messages = agent.invoke({"messages": [("user", "Print 42.")]})["messages"]
    assert messages[-2].content.startswith("42\n"), messages
    assert sandbox.files.read("answer.py") == "print(6 * 7)\n"
