"""Starting from `IMAGE`, which is in a registry that demands `LOGIN`.

Pytest collects this file only when it is named, which `crates/aenv/tests/e2e/from_image` does.
"""

import asyncio
import os

import aenv
import pytest
from e2b import Sandbox, SandboxException, SandboxQuery, Secret, ServiceBusyException

IMAGE = os.environ["IMAGE"]
# Nothing listens on this port in the test's network namespace.
UNREACHABLE = "127.0.0.1:1/app"


@pytest.fixture(scope="module", autouse=True)
def login():
    registry = IMAGE.split("/")[0]
    Secret.create("login." + registry.replace(":", "_"), os.environ["LOGIN"])


def test_an_image_stands_in_the_templates_place(create):
    sandbox = create(IMAGE, memory_mb=128)
    assert sandbox.files.read("/version") == "17"
    listed = Sandbox.list(SandboxQuery(template=IMAGE)).next_items()
    assert [it.sandbox_id for it in listed] == [sandbox.sandbox_id]


def test_metadata_names_an_image_and_the_first_creates_size_is_not_the_default(create):
    sandbox = create(metadata={"aenv.image": IMAGE})
    assert sandbox.files.read("/version") == "17"
    info = sandbox.get_info()
    assert (info.metadata, info.memory_mb) == ({"aenv.image": IMAGE}, 512)


def test_the_sdk_tells_a_missing_image_from_a_registry_that_is_down():
    with pytest.raises(SandboxException, match=r"404: .* has no swe/task-17:v20"):
        Sandbox.create(IMAGE + "0")
    with pytest.raises(ServiceBusyException, match="cannot reach"):
        Sandbox.create(UNREACHABLE, retries=0)


def test_our_package_takes_an_image_with_and_without_asyncio():
    async def read():
        async with await aenv.AsyncSandbox.start(image=IMAGE, memory_mb=128) as sandbox:
            return (await sandbox.exec("cat /version")).text

    assert asyncio.run(read()) == "17"
    with aenv.Sandbox.start(image=IMAGE, memory_mb=128) as sandbox:
        assert sandbox.exec("cat /version").text == "17"


def test_our_package_says_whose_fault_a_failure_is(monkeypatch):
    monkeypatch.setenv("AENV_PATIENCE", "0")
    with pytest.raises(aenv.RequestError, match="has no"):
        aenv.Sandbox.start(image=IMAGE + "0")
    with pytest.raises(aenv.RequestError, match="`templateID` names `base`"):
        aenv.Sandbox.start("base", image=IMAGE)
    with pytest.raises(aenv.PlatformError, match="cannot reach"):
        aenv.Sandbox.start(image=UNREACHABLE)
    with pytest.raises(TypeError, match="image"):
        aenv.Sandbox.create(image=IMAGE)
