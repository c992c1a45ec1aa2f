"""Our provider for Inspect. With `stack`, it runs a task of two services under Docker."""

import asyncio
import os
import signal
import sys
import tempfile
from pathlib import Path

import httpx
import inspect_ai
from aenv.inspect import Environment
from inspect_ai.dataset import Sample
from inspect_ai.model import ModelOutput
from inspect_ai.scorer import match
from inspect_ai.solver import solver
from inspect_ai.util import sandbox
from inspect_ai.util._sandbox import self_check

assert "E2B_API_URL" in os.environ, "the SDK's default is E2B's cloud"
root = Path(tempfile.mkdtemp(dir=Path.home()))


def write(name, text):
    (root / name).parent.mkdir(exist_ok=True)
    (root / name).write_text(text)
    return str(root / name)


def evaluate(config, work, *samples):
    """Gives each sample's answer, or its error."""

    @solver
    def scripted():
        async def solve(state, generate):
            state.output = ModelOutput.from_content("sandbox", await work())
            return state

        return solve

    task = inspect_ai.Task(
        list(samples), solver=scripted(), scorer=match(), sandbox=("aenv", config)
    )
    options = {"log_dir": str(root / "logs"), "display": "plain", "fail_on_error": False}
    [log] = inspect_ai.eval(task, "mockllm/model", **options)
    assert all(bool(it.scores) != bool(it.error) for it in log.samples)
    return [it.error.message if it.error else it.output.completion for it in log.samples]


async def shell(script, service=None, **options):
    result = await sandbox(service).exec(["sh", "-c", script], **options)
    return (result.stdout + result.stderr).strip()


if sys.argv[1:] == ["stack"]:
    install = 'RUN ["/bin/busybox", "--install", "/bin"]'
    write("stack/Dockerfile", f"FROM scratch\nCOPY busybox /bin/\n{install}\nWORKDIR /work")
    (root / "stack/busybox").write_bytes(Path("/bin/busybox").read_bytes())
    (root / "stack/busybox").chmod(0o755)
    stack = write(
        "stack/compose.yaml",
        """services:
  default: {build: ., command: tail -f /dev/null}
  store:
    build: .
    command: sh -c 'echo ${SAMPLE_METADATA_WORD} > word; exec httpd -f'
""",
    )

    async def ask_the_store():
        await sandbox("store").write_file("more", "-more")
        try:
            await shell("sleep 601", timeout=5)
        except TimeoutError:
            left = "ps | grep '[s]leep 601'"
            return await shell(f"wget -qO- store/word store/more; cat given; {left}")

    sample = Sample("Ask.", metadata={"word": "one"}, files={"given": "-given"})
    answers = evaluate(stack, ask_the_store, sample)
    assert answers == ["one\n-more-given"], answers
    sys.exit()


async def check_itself():
    dockerfile = "FROM base\nUSER user\nWORKDIR /home/user"
    places = await Environment.sample_init("check", write("check/Dockerfile", dockerfile), {})
    failed = []
    for name in self_check.__all__:
        check = getattr(self_check, name)(places["default"])
        [error] = await asyncio.gather(check, return_exceptions=True)
        failed += [f"{name}: {error!r:.300}"] if error else []
    await Environment.sample_cleanup("check", None, places, False)
    print(len(self_check.__all__) - len(failed), "of", len(self_check.__all__), "checks pass")
    assert not failed and len(self_check.__all__) >= 50, "\n".join(failed)


asyncio.run(check_itself())


async def multiply():
    info = await sandbox().as_type(Environment)._place.machine.sandbox.get_info()
    product = await shell("echo $(($(cat factor) * $(cat /work/number)))")
    return f"{product} {info.allow_internet_access}"


stages = """FROM ubuntu:22.04 AS first
RUN echo 6 > /f
FROM ubuntu:22.04
WORKDIR /work
COPY --from=first /f factor"""
samples = [Sample("Multiply.", files={"number": str(n)}) for n in (7, 8)]
answers = evaluate(write("stages/Dockerfile", stages), multiply, *samples)
assert answers == ["42 False", "48 False"], answers

service = write(
    "service/compose.yaml",
    """services:
  main:
    x-default: true
    image: ${SAMPLE_METADATA_IMAGE:-absent}
    command: sh -c 'echo $$WORD > started; sleep 999'
    environment: [WORD=set]
    working_dir: /made
    mem_limit: 300m
""",
)
started = "until test -s started; do sleep 0.1; done; cat /made/started"
samples = [Sample("Start.", metadata={"image": "busybox"})]
assert evaluate(service, lambda: shell(started, timeout=60), *samples) == ["set"]


async def lose_the_vmm():
    own = sandbox().as_type(Environment)._place.machine.sandbox.sandbox_id
    command = asyncio.create_task(shell("touch running; sleep 600"))
    await shell("until test -e running; do sleep 0.1; done")
    key = {"X-API-Key": os.environ["E2B_API_KEY"]}
    async with httpx.AsyncClient(base_url=os.environ["E2B_API_URL"], headers=key) as api:
        guests = (await api.get("/aenv/v1/node")).json()["guests"]
    os.kill(next(it["pid"] for it in guests if it["sandbox"] == own), signal.SIGKILL)
    return await command


[error] = evaluate(service, lose_the_vmm, *samples)
assert error.startswith("PlatformError"), error
