"""The `list` command."""

import json
import os
from pathlib import Path
from typing import Any

from vllm_supervisor.admin import control_socket
from vllm_supervisor.cli.finding import Search, parser_for, state_dir_behind, survey
from vllm_supervisor.cli.output import print_lines
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.text import printable
from vllm_supervisor.settings.loader import load
from vllm_supervisor.util.client import Reply

Entry = dict[str, Any]


def list_supervisors(flags: dict[str, str], words: list[str]) -> int:
    description = "Show every supervisor of this user, with its model, port, state and steps."
    options = parser_for("list", description).parse_args(words)
    found = control_socket.under(Search(load(flags).settings, options.port).root)
    if "state-dir" not in flags:  # A variable or a settings file must not hide the others.
        found += control_socket.anywhere()
    # A state folder may be reached through a link, so one socket can have two paths.
    unique = {os.path.realpath(path): path for path in found}.values()
    sockets = [p for p in unique if os.access(p, os.W_OK) and options.port in {None, p.parent.name}]
    sockets.sort(key=lambda path: (len(path.parent.name), path.parent.name, path))
    statuses = survey(sockets)
    entries = [_entry(socket, status) for socket, status in zip(sockets, statuses, strict=True)]
    if options.json:
        print(json.dumps({"supervisors": entries}))
    else:
        print_lines(_table(entries) if entries else ["No supervisor is running."])
    return ExitCode.OK


def _entry(socket: Path, reply: Reply) -> Entry:
    status, name = reply.json() if reply.ok else {}, socket.parent.name
    return {
        "name": name,
        "port": status.get("port") or (int(name) if name.isdecimal() else None),
        "model": status.get("model"),
        "state": status.get("state"),
        "paused": status.get("paused", False),
        "cordoned": status.get("cordoned", False),
        "steps": status.get("degraded", []),
        "supervisor_pid": status.get("supervisor_pid"),
        "state_dir": str(state_dir_behind(socket) if status else socket.parent.parent),
        "problem": None if status else str(reply),
    }


def _table(entries: list[Entry]) -> list[str]:
    rows = [["PORT", "MODEL", "STATE", "STEPS", "STATE-DIR"], *map(_row, entries)]
    if len({entry["state_dir"] for entry in entries}) == 1:
        rows = [row[:-1] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _row(entry: Entry) -> list[str]:
    notes = "".join(f" ({note})" for note in ("paused", "cordoned") if entry[note])
    state = f"{entry['state']}{notes}" if entry["state"] else "does not answer"
    steps = ", ".join(entry["steps"]) or ("none" if entry["state"] else "-")
    cells = (entry["name"], entry["model"] or "-", state, steps, entry["state_dir"])
    return [printable(cell) for cell in cells]
