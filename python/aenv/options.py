"""The keyword arguments that the sync and the async classes share."""

from collections.abc import Callable, Mapping
from typing import Literal, TypedDict

from .results import Checkpoint


class Connection(TypedDict, total=False):
    """As in E2B's SDK, whose environment variables are the defaults."""

    api_url: str
    api_key: str
    sandbox_url: str
    domain: str
    request_timeout: float
    api_headers: dict[str, str]


class Forking(Connection, total=False):
    timeout: int
    """How long the sandbox runs, in seconds. The default is 300."""
    metadata: Mapping[str, str]
    run: str


class Starting(Forking, total=False):
    image: str
    """An OCI image to start from, in place of a template. The first start waits for its pull."""
    envs: Mapping[str, str]
    cpu_count: int
    memory_mb: int
    disk_mb: int
    drives: Mapping[str, str | Checkpoint]
    """What to mount read-only at each path: a template's name, or a checkpoint."""
    allow_internet_access: bool
    network: Mapping[str, object]
    """As the HTTP API has it, with `allowOut`, `denyOut`, `allowMirrors` and so on."""
    idle_pause_seconds: int
    on_fault: Literal["end", "restore"]


class Shell(TypedDict, total=False):
    user: str
    cwd: str
    envs: Mapping[str, str]
    login: bool
    """False leaves `/etc/profile` and the like unread, as `bash -c` does."""


class Limits(TypedDict, total=False):
    key: str
    """A command runs once for its key, however often it is sent. The default is a new one."""
    time_limit: float
    """In seconds, not counting pauses. The default is none."""
    output_limit: int
    """How many bytes of each stream are kept, half from either end. The default is 4 MiB."""


class Listening(TypedDict, total=False):
    on_stdout: Callable[[bytes], object]
    on_stderr: Callable[[bytes], object]


class Reading(Listening, total=False):
    stdout_offset: int
    stderr_offset: int


class Launching(Shell, Limits, total=False):
    pass


class SessionCommand(Limits, Listening, total=False):
    pass


class Command(Launching, Listening, total=False):
    pass
