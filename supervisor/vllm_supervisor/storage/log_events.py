"""The stored form of the supervisor's events: one JSON object on each line, with a version."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vllm_supervisor.logs.records import SUPERVISOR
from vllm_supervisor.model.text import CUT_MARK
from vllm_supervisor.report.incident import timestamp
from vllm_supervisor.storage.files import VERSION
from vllm_supervisor.storage.folder import Folder
from vllm_supervisor.util.json_objects import parse_object

_LARGEST_EVENT = 2**16
_LONGEST_CUT_FIELD = 1000
_ALWAYS_THERE = ("logger", "timestamp", "level", "event")


def events_folder(folder: Folder) -> Path:
    return folder.logs / "events"


def encode_event(event: Mapping[str, object]) -> bytes:
    # The console's timestamp has no date.
    stored = {**event, "timestamp": timestamp(), "version": VERSION}
    if len(line := json.dumps(stored, default=str)) > _LARGEST_EVENT:
        detail = str(event.get("detail", ""))[:_LONGEST_CUT_FIELD] + CUT_MARK
        kept = {name: stored.get(name) for name in (*_ALWAYS_THERE, "version")}
        line = json.dumps(kept | {"detail": detail}, default=str)
    return f"{line}\n".encode()


def dropped_event(what: str) -> dict[str, str]:
    detail = f"{what} could not be stored, because the disk failed or stalled"
    return {"logger": SUPERVISOR, "level": "warning", "event": "logs_dropped", "detail": detail}


def decode_event(line: str) -> dict[str, Any] | None:
    """Return None for a line that is damaged, or that a newer release wrote."""
    event = parse_object(line) or {}
    is_whole = all(isinstance(event.get(name), str) for name in _ALWAYS_THERE)
    return event if is_whole and event.pop("version", None) == VERSION else None
