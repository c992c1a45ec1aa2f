"""From Jupyter's messages to the lines that `/execute` streams."""

import time
from typing import Any

Event = dict[str, Any]

TABLE = "application/vnd.aenv.table+json"
FORMATS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    TABLE: "data",
}


def stream(name: str, text: str) -> Event:
    return {"type": name, "text": text, "timestamp": time.time_ns()}


def error(name: str, value: str, traceback: str) -> Event:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def result(bundle: dict[str, Any], is_main: bool) -> Event:
    event = {FORMATS[kind]: value for kind, value in bundle.items() if kind in FORMATS}
    if extra := {kind: value for kind, value in bundle.items() if kind not in FORMATS}:
        event["extra"] = extra
    # Code written for E2B compares `text` with a string's content, without the quotes.
    text = event.get("text")
    if isinstance(text, str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        event["text"] = text[1:-1]
    return {"type": "result", "is_main_result": is_main, **event}


def translate(kind: str, content: dict[str, Any]) -> Event | None:
    match kind:
        case "stream":
            return stream(content["name"], content["text"])
        case "execute_result" | "display_data" | "update_display_data" if content["data"]:
            return result(content["data"], is_main=kind == "execute_result")
        case "error":
            return error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
    return None
