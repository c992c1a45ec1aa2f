"""The server is the one that the E2B_* variables name; `crates/aenv/tests/e2e/sdk.rs` starts it."""

import contextlib
import os

import httpx
import pytest
from e2b import Sandbox

pytest.register_assert_rewrite("waiting")

HOUR = 3600


def pytest_configure():
    if "E2B_API_URL" not in os.environ:
        raise pytest.UsageError("E2B_API_URL is not set, and the SDK's default is E2B's cloud")


@pytest.fixture(scope="session")
def shared():
    """One `base` sandbox for all the tests that leave it running."""
    with Sandbox.create(timeout=HOUR) as sandbox:
        yield sandbox


@pytest.fixture
def create():
    """`Sandbox.create`, for sandboxes that end with the test."""
    with contextlib.ExitStack() as stack:
        yield lambda *template, **options: stack.enter_context(
            Sandbox.create(*template, **{"timeout": HOUR, **options})
        )


@pytest.fixture(scope="session")
def api():
    """For what the SDK does not show."""
    headers = {"X-API-KEY": os.environ["E2B_API_KEY"]}
    with httpx.Client(base_url=os.environ["E2B_API_URL"], headers=headers, timeout=120) as client:
        yield client
