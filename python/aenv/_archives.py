"""Directories on the trainer's own machine, as digests and as tars."""

import hashlib
import json
import os
import tarfile
import tempfile
from pathlib import Path
from typing import IO


def digest_of(directory: Path) -> str:
    """Of names, modes, links and contents."""
    digest = hashlib.sha256()
    for path in sorted(directory.rglob("*")):
        content = None
        if path.is_symlink():
            content = os.readlink(path)
        elif path.is_file():
            with path.open("rb") as file:
                content = hashlib.file_digest(file, "sha256").hexdigest()
        entry = [str(path.relative_to(directory)), path.lstat().st_mode, content]
        digest.update(json.dumps(entry).encode())
    return digest.hexdigest()


def _as_root(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def tar_of(members: dict[str, Path]) -> IO[bytes]:
    """A nameless file with these under their names, all root's."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    with tarfile.open(fileobj=file, mode="w") as tar:
        for name, path in members.items():
            tar.add(path, name, filter=_as_root)
    file.seek(0)
    return file


def contents_of(directory: Path) -> dict[str, Path]:
    return {path.name: path for path in sorted(directory.iterdir())}
