"""The `drill` command."""

import json
import sys
import time
from pathlib import Path
from typing import Any

from vllm_supervisor.cli.finding import NotDoneError, Search, ask, parser_for
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.model.names import Drill
from vllm_supervisor.model.text import duration, printable
from vllm_supervisor.settings.loader import load

_POLL_INTERVAL = 0.25
_VERBS = {Drill.CRASH: "kills", Drill.HANG: "freezes"}


def drill(flags: dict[str, str], words: list[str]) -> int:
    parser = parser_for(
        "drill", "Break the running engine on purpose, and measure the time to detect and recover."
    )
    parser.add_argument(
        "kind",
        choices=[str(kind) for kind in Drill],
        help="A crash kills a process of the engine. A hang freezes one.",
    )
    parser.add_argument("--yes", "-y", action="store_true", help="Do not ask for confirmation.")
    options = parser.parse_args(words)
    socket = Search(load(flags).settings, options.port).running()
    if not options.yes:
        _confirm(Drill(options.kind), socket)

    ask(socket, f"/drill/{options.kind}", body={})
    print(
        f"Injected a {options.kind}. Ctrl-C stops this command, but not the drill.", file=sys.stderr
    )
    result = _await_result(socket)
    print(json.dumps(result) if options.json else _describe_result(result))
    return ExitCode.OK if result["outcome"] == "recovered" else ExitCode.GAVE_UP


def _confirm(kind: Drill, socket: Path) -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(
            "drill: a drill causes a real outage, and there is no terminal to confirm it; add --yes"
        )
    question = (
        f"This {_VERBS[kind]} a process of the engine on {printable(socket.parent.name)}. "
        "The engine will be down until it has restarted. Continue? [y/N] "
    )
    print(question, end="", file=sys.stderr, flush=True)
    if sys.stdin.readline().strip().lower() not in {"y", "yes"}:
        raise NotDoneError("no drill was run")


def _await_result(socket: Path) -> dict[str, Any]:
    while True:
        time.sleep(_POLL_INTERVAL)
        try:
            status = ask(socket, "/status").json()
        except NotDoneError:
            raise NotDoneError(
                "the supervisor exited during the drill; run `vllm-supervisor incidents last`"
            ) from None
        if (result := status["drill"]) and result["outcome"] != "running":
            return {
                **result,
                "incident": status["incident"] if result["detected_after"] is not None else None,
            }


def _describe_result(result: dict[str, Any]) -> str:
    detected, recovered = result["detected_after"], result["recovered_after"]
    if detected is None:
        lines = ["The fault was not detected."]
    else:
        lines = [f"The fault was detected after {duration(detected)}."]
    if recovered is None:
        lines.append(f"The outcome is: {result['outcome']}. Run `vllm-supervisor status` for more.")
    else:
        lines.append(f"The engine was serving again after {duration(recovered)}.")
    return "\n".join(lines)
