"""The template `code-interpreter-v1`, through `e2b-code-interpreter`."""

import asyncio
import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from e2b import NotFoundException, SandboxException, TimeoutException
from e2b_code_interpreter import AsyncSandbox, Sandbox

DRAW = "import random, numpy; [random.random(), numpy.random.random()]"


def wait_for(path):
    return f"import os, time\nwhile not os.path.exists({path!r}): time.sleep(0.02)\n"


def value(sandbox, code, **options):
    execution = sandbox.run_code(code, **options)
    assert execution.error is None, execution.error.traceback
    return execution.text


def getenv(sandbox, name, **options):
    return value(sandbox, f"import os; os.getenv({name!r}, 'unset')", **options)


@pytest.fixture(scope="module")
def interpreter():
    with Sandbox.create(timeout=600, envs={"OF_SANDBOX": "one"}) as sandbox:
        yield sandbox


def test_state_is_kept_and_executions_are_counted(interpreter):
    first = interpreter.run_code("x = 41")
    second = interpreter.run_code("x + 1", language="python")
    assert (first.results, second.text) == ([], "42")
    assert second.execution_count == first.execution_count + 1


def test_an_error_has_its_name_value_and_a_plain_traceback(interpreter):
    error = interpreter.run_code("def fail(): raise ValueError('no good')\nfail()").error
    assert (error.name, error.value) == ("ValueError", "no good")
    assert "fail()" in error.traceback and "\x1b" not in error.traceback
    assert interpreter.run_code("1 +").error.name == "SyntaxError"


def test_output_reaches_callbacks_while_the_cell_runs(interpreter):
    out, err, results = [], [], []

    def release(message):
        out.append(message.line)
        interpreter.files.write("/tmp/heard", "")

    interpreter.run_code(
        "import sys; print('é\\u2028', flush=True)\n"
        + wait_for("/tmp/heard")
        + "print('late', file=sys.stderr); 7",
        on_stdout=release,
        on_stderr=lambda message: err.append(message.line),
        on_result=lambda result: results.append(result.text),
    )
    assert ("".join(out), "".join(err), results) == ("é\u2028\n", "late\n", ["7"])


def test_a_shell_command_prints_to_the_cell(interpreter):
    assert "".join(interpreter.run_code("!id -un; pwd").logs.stdout).split() == [
        "user",
        "/home/user",
    ]


def test_a_plot_comes_back_as_a_png(interpreter):
    execution = interpreter.run_code(
        "import matplotlib.pyplot as plt; plt.plot([1, 3]); plt.show()"
    )
    (plot,) = execution.results
    assert base64.b64decode(plot.png).startswith(b"\x89PNG") and not plot.is_main_result
    assert execution.logs.stderr == []


def test_a_data_frame_comes_back_as_html_and_data(interpreter):
    code = "import pandas; pandas.DataFrame({'n': [0.1, None], 't': pandas.Timestamp(2020, 1, 2)})"
    (frame,) = interpreter.run_code(code).results
    assert frame.data == {"n": [0.1, None], "t": ["2020-01-02T00:00:00"] * 2}
    assert "<table" in frame.html


def test_each_format_has_its_field(interpreter):
    fields = {
        "text/markdown": "markdown",
        "text/latex": "latex",
        "image/svg+xml": "svg",
        "image/jpeg": "jpeg",
        "application/pdf": "pdf",
        "application/javascript": "javascript",
    }
    bundle = {**fields, "text/csv": "a,b"}
    shown, main = interpreter.run_code(f"display({bundle}, raw=True); {{'a': [1]}}").results
    assert [shown[field] for field in fields.values()] == list(fields.values())
    assert (shown.extra, main.json) == ({"text/csv": "a,b"}, {"a": [1]})


def test_a_cell_sees_the_sandboxes_variables_and_its_own(interpreter):
    assert getenv(interpreter, "E2B_SANDBOX_ID") == interpreter.sandbox_id
    envs = {"OF_SANDBOX": "two", "OF_CELL": "'$x\""}
    code = "import os; [os.environ['OF_SANDBOX'], os.environ['OF_CELL']]"
    assert interpreter.run_code(code, envs=envs).results[0].json == list(envs.values())
    assert [getenv(interpreter, name) for name in envs] == ["one", "unset"]


def test_calls_to_one_context_wait_their_turn(interpreter):
    running = threading.Event()
    code = "order = []; print(flush=True)\n" + wait_for("/tmp/turn") + "order.append(1)"
    with ThreadPoolExecutor() as pool:
        first = pool.submit(interpreter.run_code, code, on_stdout=lambda _: running.set())
        assert running.wait(60)
        with pytest.raises(TimeoutException):
            interpreter.run_code("order.append('given up')", timeout=1)
        second = pool.submit(value, interpreter, "order + [2]")
        interpreter.files.write("/tmp/turn", "")
        assert (first.result().error, second.result()) == (None, "[1, 2]")


@pytest.mark.parametrize("sleep", ["time.sleep(600)", "await asyncio.sleep(600)"])
def test_a_timeout_interrupts_the_cell_and_keeps_the_state(interpreter, sleep):
    value(interpreter, "kept = 5")
    with pytest.raises(TimeoutException):
        interpreter.run_code(f"import asyncio, time; {sleep}", timeout=1)
    assert value(interpreter, "kept", timeout=30) == "5"


def test_a_context_has_its_own_state_and_directory_until_it_is_removed(interpreter):
    value(interpreter, "outside = 1")
    context = interpreter.create_code_context(cwd="/tmp")
    assert context in interpreter.list_code_contexts()
    code = "import os; inside = 1; [os.getcwd(), os.environ['OF_SANDBOX'], 'outside' in dir()]"
    assert value(interpreter, code, context=context) == "['/tmp', 'one', False]"

    interpreter.restart_code_context(context)
    assert value(interpreter, "'inside' in dir()", context=context) == "False"

    interpreter.remove_code_context(context)
    assert context not in interpreter.list_code_contexts()
    with pytest.raises(NotFoundException):
        interpreter.run_code("1", context=context)


def test_a_kernel_that_dies_gives_an_error_and_is_replaced(interpreter):
    error = interpreter.run_code("import os; os._exit(3)").error
    assert (error.name, error.value) == ("KernelDied", "the kernel exited with status 3")
    assert getenv(interpreter, "OF_SANDBOX") == "one"


def test_what_cannot_be_done_is_refused_with_the_reason(interpreter):
    with pytest.raises(SandboxException, match="'r' is not supported"):
        interpreter.run_code("1", language="r")
    with pytest.raises(SandboxException, match="'java' is not supported"):
        interpreter.create_code_context(language="java")
    with pytest.raises(SandboxException, match="'/nowhere' is not a directory"):
        interpreter.create_code_context(cwd="/nowhere")
    with pytest.raises(SandboxException, match="no environment can hold"):
        interpreter.run_code("1", envs={"A=B": ""})


def test_a_fork_has_the_variables_and_generators_and_an_id_of_its_own(interpreter):
    value(interpreter, "inherited = [1]")
    (fork,) = interpreter.fork()
    with fork:
        assert value(fork, "inherited.append(2); inherited") == "[1, 2]"
        assert value(interpreter, "inherited") == "[1]"
        assert getenv(fork, "E2B_SANDBOX_ID") == fork.sandbox_id != interpreter.sandbox_id
        assert value(fork, DRAW) == value(interpreter, DRAW)


def test_variables_survive_a_pause(interpreter):
    value(interpreter, "asleep = 8")
    interpreter.pause()
    assert value(interpreter.connect(), "asleep") == "8"


def test_async_sandboxes_of_the_template_draw_different_numbers():
    async def draw():
        async with await AsyncSandbox.create() as sandbox:
            execution = await sandbox.run_code(DRAW)
            assert execution.execution_count == 1
            return execution.results[0].json

    async def both():
        return [*await draw(), *await draw()]

    assert len(set(asyncio.run(both()))) == 4
