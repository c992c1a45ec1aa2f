"""Commands, terminals, files and git inside one sandbox."""

import hashlib
import random

import httpx
import pytest
from e2b import (
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    FilesystemEventType,
    FileType,
    PtySize,
    TimeoutException,
)
from waiting import eventually

DATA = random.Random(2).randbytes(200_000)
# Answers one request with its own bytes.
ECHO = r"""
import socket
client, _ = socket.create_server(("", 8080)).accept()
client.sendall(b"HTTP/1.0 200 OK\r\n\r\n" + client.recv(65536))
"""


def test_commands_run_as_the_user_that_is_asked_for(shared):
    assert shared.commands.run("whoami; pwd; sudo whoami").stdout == "user\n/home/user\nroot\n"
    assert shared.commands.run("whoami", user="root", shell=["/bin/sh", "-c"]).stdout == "root\n"
    with pytest.raises(AuthenticationException, match="stranger"):
        shared.commands.run("true", user="stranger")


def test_streamed_input_arrives_whole_and_in_order(shared):
    process = shared.commands.run("sha256sum", background=True, stdin=True)
    chunks = (DATA[at : at + 7000] for at in range(0, len(DATA), 7000))
    shared.commands.stream_input(process.pid, chunks)
    shared.commands.close_stdin(process.pid)
    assert process.wait().stdout.split()[0] == hashlib.sha256(DATA).hexdigest()


def test_a_command_ends_at_its_deadline_or_when_it_is_killed(shared):
    with pytest.raises(TimeoutException):
        shared.commands.run("sleep 3600", timeout=1)
    process = shared.commands.run("sleep 3600", background=True)
    assert process.kill()
    with pytest.raises(CommandExitException):
        process.wait()
    eventually(lambda: not shared.commands.list())


def test_a_terminal_takes_keys_and_a_new_size(shared):
    terminal, screen = shared.pty.create(PtySize(rows=24, cols=80)), bytearray()
    shared.pty.resize(terminal.pid, PtySize(rows=31, cols=117))
    shared.pty.stream_input(terminal.pid, [b"stty size\n", b"exit\n"])
    assert terminal.wait(on_pty=screen.extend).exit_code == 0
    assert b"31 117" in screen


def test_a_file_keeps_its_bytes_and_metadata_through_gzip(shared):
    shared.files.write("packed", DATA, gzip=True, metadata={"origin": "test"})
    assert shared.files.read("packed", format="bytes", gzip=True) == DATA
    assert b"".join(shared.files.read("packed", format="stream")) == DATA
    info = shared.files.get_info("packed")
    assert (info.path, info.owner) == ("/home/user/packed", "user")
    assert info.metadata == {"origin": "test"}
    with pytest.raises(FileNotFoundException):
        shared.files.read("missing")


def test_a_link_is_listed_with_its_target(shared):
    shared.commands.run("mkdir links && ln -s /etc links/good && ln -s /nowhere links/broken")
    entries = {e.name: (e.type, e.symlink_target_type) for e in shared.files.list("links")}
    assert entries == {"good": (FileType.SYMLINK, FileType.DIR), "broken": (FileType.SYMLINK, None)}


def test_a_signed_url_gives_one_operation_on_one_file_for_a_time(shared):
    upload = shared.upload_url("/tmp/signed", use_signature_expiration=600)
    download = shared.download_url("/tmp/signed", use_signature_expiration=600)
    with httpx.Client(timeout=60) as stranger:
        assert stranger.post(upload, files={"file": DATA}).status_code == 200
        assert stranger.get(download).content == DATA
        part = stranger.get(download, headers={"Range": "bytes=10-19"})
        assert (part.status_code, part.content) == (206, DATA[10:20])

        assert stranger.get(upload).status_code == 401
        assert stranger.post(download, files={"file": b""}).status_code == 401
        assert stranger.get(download.replace("signed", "other")).status_code == 401
        expired = stranger.get(shared.download_url("/tmp/signed", use_signature_expiration=-60))
        assert expired.json() == {"code": 401, "message": "signature is already expired"}


def test_a_watcher_reports_what_happens_below_a_directory(shared):
    def saw(kind):
        events.extend(watcher.get_new_events())
        return [event for event in events if (event.name, event.type) == ("deep/file", kind)]

    shared.files.make_dir("watched/deep")
    watcher, events = shared.files.watch_dir("watched", recursive=True, include_entry=True), []
    shared.files.write("watched/deep/file", "text")
    written = eventually(lambda: saw(FilesystemEventType.WRITE))
    assert written[0].entry.path == "/home/user/watched/deep/file"
    shared.files.remove("watched/deep/file")
    eventually(lambda: saw(FilesystemEventType.REMOVE))
    watcher.stop()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_the_git_helpers_commit_push_and_clone(shared):
    git = shared.git
    git.init("/tmp/remote.git", bare=True, initial_branch="main")
    git.init("/tmp/work", initial_branch="main")
    shared.files.write("/tmp/work/README", "hello")
    assert git.status("/tmp/work").untracked_count == 1
    git.add("/tmp/work")
    git.commit("/tmp/work", "First", author_name="A", author_email="a@example.test")
    git.remote_add("/tmp/work", "origin", "/tmp/remote.git")
    git.push("/tmp/work", "origin", "main")
    git.clone("/tmp/remote.git", "/tmp/clone")
    assert git.branches("/tmp/clone").current_branch == "main"
    assert shared.files.read("/tmp/clone/README") == "hello"


def test_a_port_is_reached_by_the_host_name_that_the_sdk_gives(shared):
    url = f"https://{shared.get_host(8080)}/page"
    assert "port is not open" in httpx.get(url, timeout=60).json()["message"]
    shared.files.write("echo.py", ECHO)
    shared.commands.run("python3 echo.py", background=True, timeout=0)
    seen = eventually(lambda: (reply := httpx.get(url, timeout=60)).is_success and reply.text)
    assert seen.startswith("GET /page HTTP/1.1\r\n")
    assert f"\r\nHost: {shared.get_host(8080)}\r\n" in seen


def test_a_quote_in_a_name_arrives_escaped_only_in_a_batch(shared):
    shared.files.write('/tmp/names/6" disk.txt', "")
    batch = ['/tmp/names/5" disk.txt', "/tmp/names/kept%22.txt"]
    shared.files.write_files([{"path": path, "data": ""} for path in batch])
    names = sorted(entry.name for entry in shared.files.list("/tmp/names"))
    assert names == ["5%22 disk.txt", '6" disk.txt', "kept%22.txt"]
