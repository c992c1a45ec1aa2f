"""A kernel is older than its sandbox, so it takes on the sandbox's variables before each cell."""

import contextlib
import json
import os
import random
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

# The agent writes it at every start and resume.
DEFAULTS = Path("/dev/.aenv/env.json")
SANDBOX_ID = "E2B_SANDBOX_ID"


def assign(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def reseed() -> None:
    random.seed()
    if generator := sys.modules.get("numpy.random"):
        generator.seed()


class Environment:
    def __init__(self) -> None:
        self._defaults: dict[str, str] = {}
        self._hidden: dict[str, str | None] = {}

    @contextlib.contextmanager
    def of_cell(self, overrides: dict[str, str]) -> Iterator[None]:
        # An interrupt may have cut the last one short.
        self._restore()
        self._follow_sandbox()
        self._hidden = {name: os.environ.get(name) for name in overrides}
        assign(overrides)
        try:
            yield
        finally:
            self._restore()

    def _restore(self) -> None:
        assign(self._hidden)
        self._hidden = {}

    def _follow_sandbox(self) -> None:
        try:
            now: dict[str, str] = json.loads(DEFAULTS.read_bytes())
        except (OSError, ValueError):
            # As when a cell has used up the descriptors: the one that closes them must still run.
            return
        before, self._defaults = self._defaults, now
        # Only what changed, so that what cells have set stays.
        assign({name: now.get(name) for name in before | now if now.get(name) != before.get(name)})
        # Sandboxes of a template must differ, while a fork goes on from its parent's state.
        if now.get(SANDBOX_ID) and not before.get(SANDBOX_ID):
            reseed()
