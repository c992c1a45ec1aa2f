"""Volumes."""

import asyncio
import os
import random

import pytest
from e2b import (
    AsyncVolume,
    Volume,
    VolumeFileType,
    VolumeNotFoundException,
    VolumePathNotFoundException,
)
from waiting import eventually

DATA = random.Random(3).randbytes(200_000)


@pytest.fixture
def volume():
    volume = Volume.create("data")
    yield volume
    Volume.destroy(volume.volume_id)


def test_a_volume_is_found_under_the_servers_domain_until_it_is_destroyed(volume):
    domain = os.environ["E2B_API_URL"].removeprefix("https://api.")
    assert Volume.get_info(volume.volume_id).domain == domain
    assert [info.name for info in Volume.list()] == ["data"]
    assert Volume.destroy(volume.volume_id)
    assert not Volume.destroy(volume.volume_id)
    with pytest.raises(VolumeNotFoundException):
        Volume.connect(volume.volume_id)


def test_its_files_are_written_listed_changed_and_removed(volume):
    volume.make_dir("/a/b", force=True)
    volume.write_file("/a/b/c d", DATA, mode=0o600)
    entries = {entry.path: entry.type for entry in volume.list("/a", depth=2)}
    assert entries == {"/a/b": VolumeFileType.DIRECTORY, "/a/b/c d": VolumeFileType.FILE}
    changed = volume.update_metadata("/a/b/c d", uid=7)
    assert (changed.uid, changed.mode & 0o777, changed.size) == (7, 0o600, len(DATA))
    assert Volume.connect(volume.volume_id).read_file("/a/b/c d", format="bytes") == DATA
    volume.remove("/a")
    with pytest.raises(VolumePathNotFoundException):
        volume.read_file("/a/b/c d")


def test_the_async_client_reads_what_it_wrote(volume):
    async def story():
        connected = await AsyncVolume.connect(volume.volume_id)
        await connected.write_file("/file", DATA)
        assert await connected.read_file("/file", format="bytes") == DATA

    asyncio.run(story())


def test_a_sandbox_and_its_fork_share_a_mounted_volume(volume, create):
    volume.write_file("/given", "from outside")
    sandbox = create(volume_mounts={"/mnt/data": volume})
    assert sandbox.get_info().volume_mounts == [{"name": "data", "path": "/mnt/data"}]
    [child] = sandbox.fork()
    with child:
        child.commands.run("cp /mnt/data/given /mnt/data/copied")
    assert volume.read_file("/copied") == "from outside"
    eventually(lambda: sandbox.files.exists("/mnt/data/copied"))
