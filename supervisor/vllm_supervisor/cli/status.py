"""The `status` command."""

import json
import os
import shutil
import sys
import time
from typing import NoReturn

from vllm_supervisor.cli.finding import NotDoneError, Search, ask, fetch, parser_for, target_at
from vllm_supervisor.cli.output import warn
from vllm_supervisor.cli.running import Status
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.model.target import DEFAULT_PORT, Address, Target, WireProtocol
from vllm_supervisor.report.status import summary
from vllm_supervisor.settings.loader import load

_WATCH_INTERVAL = 1.0
_GONE_AFTER_REFUSALS = 2
"""One refusal proves nothing, because a supervisor makes its socket again if that is removed."""
_CLEAR_SCREEN = "\x1b[H\x1b[J"
# The other fields hold clocks and counts of requests, which change all the time.
_NEWS = ["state", "ready", "reason", "detail", "startup_phase", "restarts", "engine_pid", "model"]
_NEWS += ["paused", "cordoned", "bad_output", "degraded", "pinned", "incident", "command", "group"]


def status(flags: dict[str, str], words: list[str]) -> int:
    parser = parser_for(
        "status", "Show the state of the engine. The exit code is 1 if no supervisor answers."
    )
    parser.add_argument("--host", help="Ask the supervisor on this host, over the network.")
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--check",
        action="store_true",
        help="Exit with 1 unless the engine is serving. Use this as a health check.",
    )
    mode.add_argument(
        "--watch",
        action="store_true",
        help="Keep the status up to date. In a pipe or with --json, print it at each change.",
    )
    options = parser.parse_args(words)
    search = Search(load(flags).settings, options.port)
    socket = None if options.host or "listen" in flags else search.socket()
    if socket and os.access(socket, os.W_OK):
        supervisor, document = target_at(socket), ask(socket, "/status").json()
    else:
        port = socket.parent.name if socket else options.port
        supervisor = _admin_port(search.settings, options.host or "127.0.0.1", port)
        document = _status_by_http(supervisor)
    if options.watch:
        _watch(supervisor, document, options.json)
    print(json.dumps(document) if options.json else summary(document))
    return ExitCode.GAVE_UP if options.check and not document["ready"] else ExitCode.OK


def _admin_port(settings: Settings, host: str, port: str | None) -> Target:
    if port is not None and not port.isdecimal():
        raise NotDoneError(f"no supervisor answers for {port[:80]}")
    engine = Target(WireProtocol.HTTP, Address(host, int(port or DEFAULT_PORT)))
    supervisor = Target(WireProtocol.HTTP, engine.admin_address(settings.listen))
    if problem := engine.problem or supervisor.problem:
        raise UsageError(f"status: {problem}")
    return supervisor


def _status_by_http(supervisor: Target) -> Status:
    reply = fetch(supervisor, "/status")
    if "supervisor_version" not in (document := reply.json()):
        raise NotDoneError(
            f"found no control socket, and no supervisor at {supervisor.address} ({reply})"
        )
    return document


def _watch(supervisor: Target, document: Status, as_json: bool) -> NoReturn:
    redraws = sys.stdout.isatty() and not as_json and os.environ.get("TERM") != "dumb"
    shown: object = None
    refusals, problem = 0, ""
    while refusals < _GONE_AFTER_REFUSALS:
        if "supervisor_version" in document:
            if redraws:
                print(_CLEAR_SCREEN + _top_of(summary(document)), flush=True)
            elif _news(document) != shown:
                print(json.dumps(document) if as_json else f"{summary(document)}\n", flush=True)
            shown = _news(document)
        elif shown is not None and not refusals:
            warn(f"the supervisor does not answer ({problem}), so the last status is out of date")
            shown = None
        time.sleep(_WATCH_INTERVAL)
        reply = fetch(supervisor, "/status")
        document, problem = reply.json(), str(reply)
        refusals = refusals + 1 if reply.refused else 0
    raise NotDoneError("the supervisor has exited; `vllm-supervisor events` says why")


def _news(document: Status) -> object:
    standby = document.get("standby") or {}
    return (
        [document.get(name) for name in _NEWS],
        standby.get("state"),
        standby.get("startup_phase"),
    )


def _top_of(text: str) -> str:
    """Keep the lines that fit on the screen, or the state would scroll out of sight."""
    columns, rows = shutil.get_terminal_size()
    kept = []
    for line in text.split("\n"):
        rows -= max(1, -(-len(line) // columns))
        if rows < 1:
            break
        kept.append(line)
    return "\n".join(kept)
