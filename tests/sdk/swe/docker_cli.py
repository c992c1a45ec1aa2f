"""Docker's command line and the guests' packages, for the scripts beside this one."""

import os
import subprocess
import sys
from pathlib import Path

assert "DOCKER_HOST" in os.environ, "the clients' default is the machine's own Docker"
os.environ["PATH"] += os.pathsep + os.environ["DOCKER_BIN"]
GUEST = Path(sys.prefix).parent / "guest"


def docker(*words, **options):
    return subprocess.run(
        ["docker", *words], check=True, stdout=subprocess.PIPE, text=True, **options
    ).stdout
