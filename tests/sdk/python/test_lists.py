"""Lists, metrics and logs."""

import datetime
import json

import pytest
from e2b import Sandbox, SandboxQuery, SandboxState
from waiting import eventually

SUITE = {"suite": "lists"}
AWKWARD = {"a b&c": "d=e%20+é"}


@pytest.fixture(scope="module")
def three():
    """Ids, oldest first. The second has awkward metadata, and the third is paused."""
    made = [Sandbox.create(timeout=3600, metadata=SUITE | more) for more in ({}, AWKWARD, {})]
    made[2].pause()
    yield [sandbox.sandbox_id for sandbox in made]
    for sandbox in made:
        sandbox.kill()


def listed(metadata=SUITE, **query):
    items = Sandbox.list(SandboxQuery(metadata=metadata, **query), order="asc").next_items()
    return [info.sandbox_id for info in items]


def test_each_filter_narrows_the_list(three):
    assert listed() == three
    assert listed(SUITE | AWKWARD) == [three[1]]
    assert listed({"suite": "list"}) == []
    assert listed(state=[SandboxState.PAUSED]) == three[2:]
    assert listed(state=[SandboxState.RUNNING]) == three[:2]
    assert listed(state=[SandboxState.RUNNING, SandboxState.PAUSED]) == three
    assert listed(started_after=Sandbox.get_info(three[1]).started_at) == three[1:]
    assert listed(template="base") == three
    assert listed(template="another") == []


@pytest.mark.parametrize("order", ["asc", "desc"])
def test_pages_hold_each_sandbox_once(three, order):
    paginator, pages = Sandbox.list(SandboxQuery(metadata=SUITE), limit=2, order=order), []
    while paginator.has_next:
        pages.append([info.sandbox_id for info in paginator.next_items()])
    ids = three if order == "asc" else three[::-1]
    assert pages == [ids[:2], ids[2:]]


def test_metrics_follow_what_the_guest_uses(shared):
    before = eventually(shared.get_metrics)[-1]
    assert before.cpu_count == 1
    assert 0 < before.mem_used < before.mem_total <= 512 << 20

    shared.commands.run("fallocate -l 100M ~/large")
    eventually(lambda: shared.get_metrics()[-1].disk_used >= before.disk_used + (90 << 20))
    shared.files.remove("large")
    assert shared.get_metrics(end=before.timestamp - datetime.timedelta(hours=1)) == []


def test_logs_hold_events_and_commands_and_no_variables(create, api):
    sandbox = create()
    sandbox.commands.run("echo marker", envs={"TOKEN": "not-for-the-log"})
    sandbox.create_snapshot()
    path = f"/sandboxes/{sandbox.sandbox_id}/logs"
    reply = api.get(path)
    _start, command, capture = (json.loads(log["line"])["message"] for log in reply.json()["logs"])
    assert "echo marker" in command
    assert "snapshot" in capture
    assert "not-for-the-log" not in reply.text
    assert api.get(path, params={"start": 2**42}).json()["logs"] == []
