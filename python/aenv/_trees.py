"""Starting sandboxes, and all that is done with checkpoints."""

from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, TypeAlias, TypeVar
from urllib.parse import urlencode

from e2b import AsyncSandbox, ConnectionConfig, Sandbox
from packaging.version import Version

from . import _faults
from ._io import Call
from ._server import LONG, Server, config_of, refusal, segment
from .errors import AenvError
from .options import Forking, Starting
from .results import Change, Checkpoint, Copied, Diff, Dropped, Leaf, Tree

S = TypeVar("S")
Source: TypeAlias = Sandbox | AsyncSandbox | Checkpoint
Paths: TypeAlias = str | Iterable[str] | Mapping[str, str]
FIELDS = {
    "image": "image",
    "timeout": "timeout",
    "cpu_count": "cpuCount",
    "memory_mb": "memoryMB",
    "disk_mb": "diskSizeMB",
    "allow_internet_access": "allow_internet_access",
    "network": "network",
    "idle_pause_seconds": "idlePauseSeconds",
    "on_fault": "onFault",
}


def _sandbox(make: Callable[..., S], server: Server, started: Mapping[str, Any]) -> S:
    token = started.get("envdAccessToken")
    headers = {
        "E2b-Sandbox-Id": started["sandboxID"],
        "E2b-Sandbox-Port": str(ConnectionConfig.envd_port),
    }
    headers.update({"X-Access-Token": token} if token else {})
    return make(
        sandbox_id=started["sandboxID"],
        sandbox_domain=started["domain"],
        envd_version=Version(started["envdVersion"]),
        envd_access_token=token,
        traffic_access_token=started.get("trafficAccessToken"),
        connection_config=ConnectionConfig(
            extra_sandbox_headers=headers, **server.config.get_api_params()
        ),
    )


def _body(options: Forking) -> dict[str, Any]:
    metadata = {
        **options.get("metadata", {}),
        **({"run": options["run"]} if "run" in options else {}),
    }
    return {"metadata": metadata, **{FIELDS[k]: v for k, v in options.items() if k in FIELDS}}


def _checkpoint(it: Mapping[str, Any]) -> Checkpoint:
    ids = it["parentID"], it["sandboxID"], it["treeID"]
    return Checkpoint(
        it["checkpointID"], it["name"], it["labels"], *ids, datetime.fromisoformat(it["createdAt"])
    )


def start(make: Callable[..., S], template: str | None, options: Starting) -> Call[S]:
    server = Server(config_of(options, Starting.__optional_keys__))
    drives = [
        {"checkpoint" if isinstance(source, Checkpoint) else "template": str(source), "path": path}
        for path, source in options.get("drives", {}).items()
    ]
    body = {
        **_body(options),
        **({} if template is None else {"templateID": template}),
        "envVars": dict(options.get("envs", {})),
        "drives": drives,
    }
    started = yield from server.call("POST", "/v2/sandboxes", body, timeout=LONG)
    return _sandbox(make, server, started)


def fork(
    make: Callable[..., S], checkpoint: Checkpoint | str, count: int, options: Forking
) -> Call[list[S | AenvError]]:
    server = Server(config_of(options, Forking.__optional_keys__))
    path, body = (
        f"/aenv/v1/checkpoints/{segment(checkpoint)}/fork",
        {**_body(options), "count": count},
    )
    children = yield from server.call("POST", path, body, timeout=LONG)
    return [
        refusal(it["error"]["code"], it["error"])
        if "error" in it
        else _sandbox(make, server, it["sandbox"])
        for it in children
    ]


def checkpoint(
    server: Server, sandbox: str, name: str | None, labels: Mapping[str, str] | None
) -> Call[Checkpoint]:
    body = {"name": name, "labels": dict(labels or {})}
    return _checkpoint(
        (yield from server.call("POST", f"/aenv/v1/sandboxes/{sandbox}/checkpoints", body))
    )


def rollback(server: Server, sandbox: str, to: Checkpoint | str) -> Call[None]:
    yield from server.call(
        "POST", f"/aenv/v1/sandboxes/{sandbox}/rollback", {"checkpointID": str(to)}
    )


def tree(server: Server, member: str) -> Call[Tree]:
    it = yield from server.call("GET", f"/aenv/v1/trees/{segment(member)}")
    leaves = [
        Leaf(s["sandboxID"], s["paused"], s["checkpointID"], s["forkedFrom"])
        for s in it["sandboxes"]
    ]
    return Tree(it["treeID"], [_checkpoint(c) for c in it["checkpoints"]], leaves, it["truncated"])


def prune(server: Server, root: Checkpoint | str, sandboxes: bool) -> Call[None]:
    path = f"/aenv/v1/checkpoints/{segment(root)}?sandboxes={str(sandboxes).lower()}"
    yield from server.call("DELETE", path, timeout=LONG)


def diff(
    server: Server, before: Checkpoint | str, after: Checkpoint | str, below: str
) -> Call[Diff]:
    path = (
        f"/aenv/v1/checkpoints/{segment(before)}/diff/{segment(after)}?{urlencode({'path': below})}"
    )
    it = yield from server.call("GET", path, timeout=LONG)
    return Diff(
        [Change(c["path"], c["change"], c["directory"]) for c in it["changes"]], it["truncated"]
    )


def copy(server: Server, sandbox: str, source: Source, paths: Paths) -> Call[Copied]:
    if not isinstance(source, Checkpoint):
        yield from _faults.check(server, source.sandbox_id, lambda it: it.lasting)
    if not isinstance(paths, Mapping):
        paths = {path: path for path in ([paths] if isinstance(paths, str) else paths)}
    body = {
        "from": {"checkpoint": source.id}
        if isinstance(source, Checkpoint)
        else {"sandbox": source.sandbox_id},
        "paths": [{"path": path, "to": to} for path, to in paths.items()],
    }
    it = yield from server.call("POST", f"/aenv/v1/sandboxes/{sandbox}/copies", body, timeout=LONG)
    copied = Copied(it["missing"])
    copied.dropped = [Dropped(dropped["path"], dropped["what"]) for dropped in it["dropped"]]
    return copied
