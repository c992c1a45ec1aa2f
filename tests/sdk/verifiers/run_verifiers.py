"""verifiers' harness in an offline sandbox, with a scripted model behind a reverse forward."""

import asyncio
import json
import os

import verifiers.v1 as vf
from aiohttp import web
from verifiers.v1.interception.server import InterceptionServer, InterceptionServerConfig

assert "E2B_API_URL" in os.environ, "the SDK's default is E2B's cloud"
os.environ["MODEL_KEY"] = "none"
MODEL_PORT, TRAINER_PORT = 9001, 9000


async def complete(request):
    body = await request.json()
    last, arguments = body["messages"][-1], json.dumps({"command": "echo $((6 * 7)) | tee answer"})
    call = {"id": "1", "type": "function", "function": {"name": "bash", "arguments": arguments}}
    said = (
        {"content": f"I saw {last['content']}"}
        if last["role"] == "tool"
        else {"tool_calls": [call]}
    )
    choice = {"index": 0, "finish_reason": "stop" if "content" in said else "tool_calls"}
    reply = {"id": "1", "created": 0, "model": "scripted"}
    reply["usage"] = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    if not body.get("stream"):
        choices = [{**choice, "message": {"role": "assistant", **said}}]
        return web.json_response({**reply, "object": "chat.completion", "choices": choices})
    call["index"] = 0
    choices = [{**choice, "delta": {"role": "assistant", **said}}]
    chunk = json.dumps({**reply, "object": "chat.completion.chunk", "choices": choices})
    return web.Response(text=f"data: {chunk}\n\ndata: [DONE]\n\n", content_type="text/event-stream")


class Multiply(vf.Task):
    @vf.reward
    async def is_right(self, runtime) -> float:
        return float((await runtime.run(["cat", "answer"], {})).stdout == "42\n")


async def main():
    model = web.Application()
    model.router.add_post("/v1/chat/completions", complete)
    await (runner := web.AppRunner(model)).setup()
    await web.TCPSite(runner, "127.0.0.1", MODEL_PORT).start()

    config = vf.AgentConfig(
        model="scripted",
        client={
            "type": "eval",
            "base_url": f"http://127.0.0.1:{MODEL_PORT}/v1",
            "api_key_var": "MODEL_KEY",
        },
        runtime={"type": "e2b", "image": os.environ["IMAGE"], "allow": []},
    )
    tunnel = {"type": "custom", "url": f"http://127.0.0.1:{TRAINER_PORT}", "port": TRAINER_PORT}
    async with (
        InterceptionServer(InterceptionServerConfig(tunnel=tunnel), requires_tunnel=True) as server,
        vf.Agent(config, interception=server) as agent,
    ):
        trace = await agent.run(Multiply(vf.TaskData(prompt="Write 42 to the file answer.")))
    assert trace.ok, trace.errors
    assert trace.reward == 1 and trace.last_reply.startswith("I saw 42"), (
        trace.reward,
        trace.last_reply,
    )
    await runner.cleanup()


asyncio.run(main())
