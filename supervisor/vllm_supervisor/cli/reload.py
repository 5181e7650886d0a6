"""The `reload` command."""

import argparse
import json
import os
import sys
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from vllm_supervisor.admin.reload_request import ReloadRequest
from vllm_supervisor.cli.finding import NotDoneError, Search, ask, parser_for
from vllm_supervisor.cli.flags import split_ours
from vllm_supervisor.cli.output import print_done, remark
from vllm_supervisor.cli.progress import follow_start
from vllm_supervisor.cli.running import Running, Status
from vllm_supervisor.engines.vllm.installation import find_vllm
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.model.names import ReloadState, State
from vllm_supervisor.model.settings import ENV_PREFIX, FLAG_PREFIX, Settings
from vllm_supervisor.model.text import printable
from vllm_supervisor.report.diagnosis import describe

_DESCRIPTION = (
    "Read the supervisor's config file and the engine's --config file again, and apply them. "
    "ARGUMENTS after -- are what follows `serve`, and replace the engine's arguments. "
    "If the new launch does not serve, go back to the last good arguments and exit with 1."
)
_LINES_OF_A_DIAGNOSIS = 4


def reload(words: list[str]) -> int:
    split = words.index("--") if "--" in words else len(words)
    (own_flags, own), (flags, arguments) = split_ours(words[:split]), split_ours(words[split + 1 :])
    options = _parse(own)
    if misplaced := sorted(own_flags.keys() - {"state-dir"}):
        raise UsageError(f"reload: to change {FLAG_PREFIX}{misplaced[0]}, put it after --")
    if options.cancel and (flags or arguments):
        raise UsageError("reload: --cancel takes no arguments")
    # The config file is not read here. It is the supervisor that must be able to read it.
    state_dir = (flags | own_flags).get("state-dir") or os.environ.get(f"{ENV_PREFIX}STATE_DIR")
    socket = _find(Search(Settings(state_dir=state_dir), options.port), options.pid)
    if options.cancel:
        ask(socket, "/reload/cancel", body={})
        done = "The reload is cancelled. The last good arguments and settings stay."
        if not ask(socket, "/status").json()["ready"]:
            done += (
                " The engine is being launched with them; `vllm-supervisor status` shows how far."
            )
        print_done("reload", done, options.json)
        return ExitCode.OK

    supervisor = Running(socket)
    began = ask(socket, "/reload", body=asdict(_request(options, flags, arguments))).json()
    remark(f"    0s  {began['detail']}")
    try:
        result, is_serving = _await_result(supervisor, began["number"])
    except KeyboardInterrupt:
        remark("The reload goes on. `vllm-supervisor reload --cancel` ends it.")
        raise
    is_done = result["state"] == ReloadState.DONE
    if options.json:
        print(json.dumps({"command": "reload", **result, "ready": is_serving}))
    else:
        print(_describe(result, is_serving), file=sys.stdout if is_done else sys.stderr)
    return ExitCode.OK if is_done else ExitCode.GAVE_UP


def _parse(words: list[str]) -> argparse.Namespace:
    parser = parser_for("reload", _DESCRIPTION)
    parser.usage = "%(prog)s [options] [-- ARGUMENTS...]"
    parser.add_argument("--pid", type=int, help="Choose the supervisor that has this process id.")
    parser.add_argument(
        "--replace-all",
        action="store_true",
        help="Also replace the supervisor's flags and variables with those of this command, "
        "as a new start would. This is for a service manager.",
    )
    parser.add_argument(
        "--force", action="store_true", help="Do not check the arguments and the checkpoint first."
    )
    parser.add_argument("--cancel", action="store_true", help="End the reload that is in progress.")
    options, unknown = parser.parse_known_args(words)
    if unknown:
        raise UsageError("reload: the engine's arguments go after --, as in `reload -- MODEL ...`")
    return options


def _find(search: Search, pid: int | None) -> Path:
    if pid is None:
        return search.running()
    if socket := next((each for each in search.sockets() if Running(each).pid == pid), None):
        return socket
    raise NotDoneError(f"no supervisor has the process id {pid}")


def _request(
    options: argparse.Namespace, flags: dict[str, str], arguments: list[str]
) -> ReloadRequest:
    environ = vllm = None
    if options.replace_all:
        environ = dict(os.environ)
        with suppress(UsageError):  # Under `run`, the command names its own program.
            vllm = find_vllm()
    return ReloadRequest(tuple(arguments) or None, flags, environ, vllm, options.force)


def _await_result(supervisor: Running, number: int) -> tuple[dict[str, Any], bool]:
    """Return how the reload has ended, and whether an engine serves."""
    result, has_switched = None, False
    for status in follow_start(supervisor):
        if (latest := status["reload"])["number"] != number:
            break
        has_switched |= latest["state"] == ReloadState.SWITCHING
        if ReloadState(latest["state"]).is_final:
            result = latest
            if latest["state"] == ReloadState.REFUSED or _has_settled(status, has_switched):
                return result, status["ready"]
    if result is None:
        raise NotDoneError("the reload has no result; run `vllm-supervisor events` to see why")
    return result, False


def _has_settled(status: Status, has_switched: bool) -> bool:
    """After a rollback, we wait for one launch with the old arguments, and for no recovery."""
    has_failed = status["state"] in {State.BACKOFF, State.FAILED} and status["failures_in_a_row"]
    is_rollback = status["reload"]["state"] == ReloadState.ROLLED_BACK
    return bool(status["ready"] or has_failed) or not (has_switched or is_rollback)


def _describe(result: dict[str, Any], is_serving: bool) -> str:
    """The text has at most five lines."""
    detail, fault = result["detail"], result["diagnosis"]
    ending = "" if is_serving else " The engine is NOT serving; run `vllm-supervisor status`."
    lines = [printable(f"{detail[:1].upper()}{detail[1:]}.{ending}")]
    if fault:
        lines += describe(fault | {"attachment": None})[:_LINES_OF_A_DIAGNOSIS]
    return "\n".join(lines)
