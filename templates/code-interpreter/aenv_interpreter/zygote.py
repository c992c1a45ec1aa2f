"""Imports the libraries once and forks each kernel, which so starts at once and shares memory.

A request on standard input carries a socket. On it go the kernel's pid and later its exit code.
"""

import contextlib
import gc
import importlib
import json
import os
import signal
import socket
import sys
import traceback
from collections.abc import Callable
from functools import partial

from . import kernel

PRELOADED = ["numpy", "pandas", "matplotlib.pyplot", "matplotlib.backends.backend_agg"]


def installations() -> list[int]:
    """Changes when a package is installed or removed."""
    return [os.stat(path).st_mtime_ns for path in sys.path if os.path.isdir(path)]


def fork(child: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        child()
    except BaseException:  # noqa: BLE001 - a child must never return to its parent's loop
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def become_kernel(status: int, arguments: list[str], is_stale: bool) -> None:
    os.setsid()
    os.write(status, b"%d\n" % os.getpid())
    os.close(status)
    if is_stale:
        os.execv(sys.executable, [sys.executable, "-m", kernel.__name__, *arguments])
    kernel.main(*arguments)


def supervise(status: int, arguments: list[str], is_stale: bool) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    _, outcome = os.waitpid(fork(partial(become_kernel, status, arguments, is_stale)), 0)
    os.write(status, b"%d\n" % os.waitstatus_to_exitcode(outcome))


def main() -> None:
    kernel.prepare_interpreter()
    loaded = installations()
    for name in PRELOADED:
        # A library that the user has broken fails in the cell that imports it.
        with contextlib.suppress(Exception):
            importlib.import_module(name)
    # Or each kernel's first collection would copy every page.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while True:
        with socket.socket(fileno=os.dup(0)) as requests:
            request, descriptors, _, _ = socket.recv_fds(requests, 1 << 16, 1)
        if not request:
            return
        fork(partial(supervise, descriptors[0], json.loads(request), installations() != loaded))
        os.close(descriptors[0])


main()
