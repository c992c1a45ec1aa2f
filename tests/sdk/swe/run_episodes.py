"""A scripted episode of mini-swe-agent, and one of SWE-ReX."""

import asyncio
import time

from docker_cli import GUEST, docker
from minisweagent.agents.default import DefaultAgent
from minisweagent.environments.docker import DockerEnvironment
from minisweagent.models.test_models import DeterministicModel, make_output
from swerex.deployment.docker import DockerDeployment
from swerex.runtime.abstract import BashAction, CreateBashSessionRequest, ReadFileRequest

DOCKERFILE = """FROM base
USER root
RUN --mount=target=/wheels pip install --no-index --find-links /wheels swe-rex
"""
docker("build", "--tag=team/agent:1", "--file=-", GUEST / "wheels", input=DOCKERFILE)

commands = [
    "echo 'print(6 * 9)' > answer.py; python3 answer.py; pkill sleep; exit 3",
    "sed -i s/9/7/ answer.py",
    "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT; pwd; python3 answer.py",
]
model = DeterministicModel(outputs=[make_output("", [{"command": it}]) for it in commands])
environment = DockerEnvironment(image="team/agent:1", cwd="/testbed")
agent = DefaultAgent(
    model, environment, system_template="Work.", instance_template="{{task}}", cost_limit=0
)
ended = agent.run("Print 42.")
assert (ended["exit_status"], ended["submission"]) == ("Submitted", "/testbed\n42\n"), ended
assert "<returncode>3</returncode>\n<output>\n54\n" in agent.messages[3]["content"], agent.messages
environment.cleanup()


async def episode():
    deployment = DockerDeployment(image="team/agent:1")
    await deployment.start()
    runtime = deployment.runtime
    await runtime.create_session(CreateBashSessionRequest())
    await runtime.run_in_session(BashAction(command="cd /tmp; export N=7"))
    seen = await runtime.run_in_session(BashAction(command="echo $((6 * N)) | tee answer"))
    assert (seen.output.strip(), seen.exit_code) == ("42", 0), seen
    assert (await runtime.read_file(ReadFileRequest(path="/tmp/answer"))).content == "42\n"
    await deployment.stop()


asyncio.run(episode())
deadline = time.monotonic() + 60
while docker("ps", "--all", "--quiet"):
    assert time.monotonic() < deadline, "a container is left"
    time.sleep(0.2)
