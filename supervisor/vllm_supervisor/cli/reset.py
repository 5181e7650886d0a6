"""The `reset` command."""

import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vllm_supervisor.cli.finding import NotDoneError, Search, ask, parser_for
from vllm_supervisor.cli.output import print_done
from vllm_supervisor.core.remedy.history import changes_of
from vllm_supervisor.engines.vllm.steps import STEPS
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.settings.loader import load
from vllm_supervisor.storage import files
from vllm_supervisor.storage.folder import Folder
from vllm_supervisor.storage.store import StoredHistory


class Forgotten(NamedTuple):
    steps: Sequence[str]
    pins: Sequence[str]


def reset(flags: dict[str, str], words: list[str]) -> int:
    parser = parser_for(
        "reset",
        "Use your original flags from the next launch on, "
        "and accept the requests that the proxy refuses.",
    )
    parser.add_argument(
        "--refusals",
        action="store_true",
        help="Accept the refused requests, but keep the changed flags.",
    )
    options = parser.parse_args(words)
    search = Search(load(flags).settings, options.port)
    if options.refusals:
        ask(search.running(), "/reset/refusals", body={})
        done = "No request is refused. The engine's flags do not change."
        print_done("reset", done, options.json)
        return ExitCode.OK

    socket = search.socket()
    forgotten = _reset_running(socket) if socket else _reset_on_disk(search)
    chosen = ["--port", options.port] if options.port else []
    chosen += ["--supervisor-state-dir", flags["state-dir"]] if "state-dir" in flags else []
    steps, pins = forgotten or Forgotten((), ())
    commands = [shlex.join(["vllm-supervisor", "pin", step, *chosen]) for step in steps]
    lines = ["The next launch will use your original flags."]
    if forgotten is None:
        lines.append("The history could not be read, so its steps cannot be named.")
    else:
        lines += _describe(forgotten, commands, is_running=socket is not None)
    more = {"forgotten_steps": steps, "forgotten_pins": pins, "pin_commands": commands}
    print_done("reset", "\n".join(lines), options.json, **more)
    return ExitCode.OK


def _describe(forgotten: Forgotten, commands: Sequence[str], is_running: bool) -> list[str]:
    if not forgotten.steps:
        return ["It had no steps and no pins to forget."]
    names = (step + " (pinned)" * (step in forgotten.pins) for step in forgotten.steps)
    first = "" if is_running else "start the supervisor and "
    lines = [f"These steps are forgotten: {', '.join(names)}.", f"To get them back, {first}run:"]
    lines += (f"  {command}" for command in commands)
    for step in forgotten.steps:
        if step in STEPS and STEPS[step].value_type in {int, float}:
            lines.append(f"If a fault gave {step} its value, `pin` chooses another or rejects it.")
    return lines


def _reset_running(socket: Path) -> Forgotten:
    status = ask(socket, "/status").json()
    ask(socket, "/reset", body={})
    pins = status.get("pinned", [])
    # An earlier release names only the steps of the launch that runs.
    in_force = [step for rung in status["rungs"] for step in rung["steps"]]
    return Forgotten(list(dict.fromkeys([*status.get("next_steps", in_force), *pins])), pins)


def _reset_on_disk(search: Search) -> Forgotten | None:
    """Delete the history of a supervisor that has exited. Return None if it cannot be read."""
    stored = [path.parent for path in sorted(search.root.glob(f"*/{Folder(Path()).history.name}"))]
    chosen = [Folder(path) for path in stored if search.port in {None, path.name}]
    if not chosen:
        raise search.not_found_error()
    if len(chosen) > 1:
        ports = ", ".join(path.name for path in stored)
        raise UsageError(f"several ports have a stored history; add --port with one of: {ports}")
    (folder,), forgotten = chosen, None
    folder.lock()
    with suppress(files.DamagedError, OSError):
        if found := files.read(folder.history, StoredHistory):
            names = (change.name for change in changes_of(found.memory.rungs))
            forgotten = Forgotten(list(dict.fromkeys(names)), found.memory.pinned)
    try:
        folder.history.unlink()
    except OSError as error:
        raise NotDoneError(f"cannot remove {folder.history}: {error.strerror}") from None
    return forgotten
