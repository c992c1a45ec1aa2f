"""The server is the one that the E2B_* variables name; `crates/aenv/tests/e2e/rl.rs` starts it."""

import os
import uuid

import aenv
import pytest


@pytest.fixture(scope="session")
def template():
    return os.environ["TEMPLATE"]


@pytest.fixture(scope="session")
def run():
    with aenv.Run(uuid.uuid4().hex) as run:
        yield run


@pytest.fixture(scope="session")
def shared(template, run):
    return aenv.Sandbox.start(template, run=run.name, timeout=3600)


@pytest.fixture
def sandbox(template):
    with aenv.Run(uuid.uuid4().hex) as run:
        yield aenv.Sandbox.start(template, run=run.name, timeout=3600)
