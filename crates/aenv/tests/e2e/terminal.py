"""Types commands into bash on a terminal, and prints the output and the status of each as JSON.

It takes the word that marks a command to interrupt, and the commands as a JSON list.
"""

import json
import os
import pty
import re
import select
import signal
import sys
import termios
import time

# The shell's errors and prompts go to the terminal, and its output to a pipe.
output, writer = os.pipe()
os.set_inheritable(writer, True)
pid, terminal = pty.fork()
if pid == 0:
    settings = termios.tcgetattr(0)
    settings[3] &= ~termios.ECHO
    termios.tcsetattr(0, termios.TCSANOW, settings)
    os.dup2(writer, 1)
    os.execvp("bash", ["bash", "--noediting", "--login"])
os.close(writer)
signal.alarm(30)


def type_line(text: str) -> None:
    os.write(terminal, f"{text}\n".encode())


def finish() -> tuple[str, int | None]:
    """Waits for the command, and has no status if the shell has ended."""
    type_line("report && :")
    said = ""
    while not (found := re.search(r"<status (\d+)>", said)):
        if output in select.select([output, terminal], [], [])[0]:
            if not (more := os.read(output, 4096)):
                return said, None
            said += more.decode()
        else:
            try:
                os.read(terminal, 4096)
            except OSError:
                time.sleep(0.01)
    return said[: found.start()], int(found[1])


type_line('report() { local status=$?; echo -n "<status $status>"; return $status; }')
finish()
results: list[tuple[str, int | str]] = []
for command in json.loads(sys.argv[2]):
    type_line(command)
    if is_endless := sys.argv[1] in command:
        time.sleep(0.5)
        os.write(terminal, b"\x03")
        time.sleep(0.2)
    text, status = finish()
    if status is None:
        results.append((text, os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        break
    results.append((text, "time_limit" if is_endless else status))
print(json.dumps(results))
