"""The process that runs cells: IPython's kernel, in the sandbox's environment."""

import asyncio
import os
import signal
import sys
import traceback
from pathlib import Path
from typing import Any

import zmq
from ipykernel.ipkernel import IPythonKernel
from ipykernel.kernelapp import IPKernelApp

from . import display
from .environment import Environment


class Kernel(IPythonKernel):  # type: ignore[misc]
    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._environment = Environment()

    def start(self) -> None:
        super().start()
        # Any handler makes every signal wake the loop. A cell in `await` would miss its interrupt.
        asyncio.get_event_loop().add_signal_handler(signal.SIGURG, lambda: None)

    async def execute_request(self, stream: Any, ident: Any, parent: dict[str, Any]) -> None:
        with self._environment.of_cell(parent["metadata"].get("env_vars", {})):
            await super().execute_request(stream, ident, parent)


class App(IPKernelApp):  # type: ignore[misc]
    def init_iopub(self, context: Any) -> None:
        # With a limit, output that a slow client has not taken yet would be dropped.
        context.setsockopt(zmq.SNDHWM, 0)
        super().init_iopub(context)


def prepare_interpreter() -> None:
    """Comes before matplotlib is imported."""
    os.environ["MPLBACKEND"] = "module://matplotlib_inline.backend_inline"
    # `python -m` put it there. IPython adds the context's own directory.
    sys.path[:] = [path for path in sys.path if path != os.getcwd()]


def main(directory: str, cwd: str) -> None:
    try:
        os.chdir(cwd)
        # When memory runs out, the server must be left to say so.
        Path("/proc/self/oom_score_adj").write_text("500")
        # A shell starts background jobs with interrupts ignored, which programs would inherit.
        signal.signal(signal.SIGINT, signal.default_int_handler)
        # The kernel copies all that programs print to these, and nobody reads them.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 1)
            os.dup2(nowhere.fileno(), 2)
        sys.argv = sys.argv[:1]
        app = App.instance(kernel_class=Kernel)
        app.initialize(
            [
                f"--f={directory}/connection.json",
                "--InteractiveShell.colors=NoColor",
                "--HistoryManager.enabled=False",
            ]
        )
        display.install(app.shell)
    except Exception as error:
        Path(directory, "failure").write_text(traceback.format_exception_only(error)[-1].strip())
        raise
    app.start()


if __name__ == "__main__":
    prepare_interpreter()
    main(*sys.argv[1:])
