"""A task's sandbox configuration, as the Compose file that Inspect's Docker provider would use."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from inspect_ai.util import is_dockerfile

from ..errors import RequestError

# Inspect's own settings for a task that has no Compose file.
USUAL = {"command": "tail -f /dev/null", "network_mode": "none"}
USUAL_IMAGE = "python:3.12-bookworm"
VARIABLE = re.compile(r"\$(?:(\$)|(\w+)|\{(\w+)(?:(:?)([-?+])([^{}]*))?\})")


@dataclass(frozen=True)
class Config:
    text: str
    file: Path | None
    """Where the text is from, if it is from a Compose file."""
    directory: Path
    variables: dict[str, str]
    """The values of those that the text names."""

    @classmethod
    def read(cls, config: Any, metadata: Mapping[str, object]) -> "Config":
        file, directory = None, Path.cwd()
        if config is None:
            text = json.dumps({"services": {"default": {**USUAL, "image": USUAL_IMAGE}}})
        elif not isinstance(config, str):
            text = config.model_dump_json(by_alias=True, exclude_none=True)
        elif is_dockerfile(config):
            directory, build = Path(config).resolve().parent, {"dockerfile": Path(config).name}
            text = json.dumps({"services": {"default": {**USUAL, "build": build}}})
        else:
            file = Path(config).resolve()
            text, directory = file.read_text(encoding="utf-8-sig"), file.parent
        known = dict(os.environ)
        for key, value in metadata.items():
            known[f"SAMPLE_METADATA_{key.replace(' ', '_').upper()}"] = str(value)
        named = re.findall(r"\$\{?(\w+)", text)
        return cls(text, file, directory, {name: known[name] for name in named if name in known})

    def document(self) -> dict[str, Any]:
        """Its contents, with the variables replaced."""
        document = self._expanded(yaml.safe_load(self.text))
        if not isinstance(document, dict) or not isinstance(document.get("services"), dict):
            raise RequestError(f"{self.file} has no `services`")
        return document

    def _expanded(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._expanded(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._expanded(item) for item in value]
        return VARIABLE.sub(self._value, value) if isinstance(value, str) else value

    def _value(self, match: re.Match[str]) -> str:
        dollar, plain, braced, colon, operator, word = match.groups()
        value = self.variables.get(plain or braced)
        is_set = bool(value) if colon else value is not None
        if operator == "?" and not is_set:
            raise RequestError(f"{self.file} needs the variable {braced}: {word}")
        return str(word if operator == ("+" if is_set else "-") else dollar or value or "")

    def needs_nested_variables(self) -> bool:
        """Whether it has `${A:-${B}}`, which only Compose itself replaces rightly."""
        return bool(re.search(r"\$\{[^}]*\$\{", self.text))


def default_service(services: Mapping[str, Mapping[str, Any]]) -> str:
    marked = [name for name, service in services.items() if service.get("x-default")]
    if not marked and "default" not in services:
        raise RequestError("no service is called `default`, and none has `x-default: true`")
    return marked[0] if marked else "default"
