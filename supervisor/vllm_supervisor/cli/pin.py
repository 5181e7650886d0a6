"""The `pin` and `unpin` commands."""

from urllib.parse import quote

from vllm_supervisor.cli.finding import Search, ask, parser_for
from vllm_supervisor.cli.output import print_done
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.settings.loader import load

_DESCRIPTIONS = {
    "pin": "Force a step from the next launch on, and keep it. No trial leaves it out.",
    "unpin": "Give up a step from the next launch on, whether it is pinned or not. "
    "The supervisor may take it again after a fault.",
}
_LONGEST_NAME = 200


def pin(flags: dict[str, str], words: list[str]) -> int:
    return _change_step("pin", flags, words)


def unpin(flags: dict[str, str], words: list[str]) -> int:
    return _change_step("unpin", flags, words)


def _change_step(command: str, flags: dict[str, str], words: list[str]) -> int:
    parser = parser_for(command, _DESCRIPTIONS[command])
    parser.add_argument("step", help="The name of a step, such as eager, or site_rule:NAME.")
    options = parser.parse_args(words)
    step = _spelled_as_in_status(options.step)
    if not step.strip(".") or len(step) > _LONGEST_NAME or not step.isprintable():
        raise UsageError(f"{command}: {step[:80]!r} is not the name of a step")
    socket = Search(load(flags).settings, options.port).running()

    cure = ask(socket, "/status").json().get("cure") or {}
    ask(socket, f"/{command}/{quote(step, safe='')}", body={})
    rungs = ask(socket, "/status").json().get("rungs", ())
    is_in_force = any(step in rung["steps"] for rung in rungs)
    done = f"{step} is pinned." if command == "pin" else f"{step} is given up."
    if is_in_force != (command == "pin"):
        done += (
            " That takes effect at the next launch. To launch now, run `vllm-supervisor restart`."
        )
    if command == "unpin" and step in cure.get("steps", ()):
        done += f" It was part of the cure, so the fault may come back. `pin {step}` keeps it."
    print_done(command, done, options.json)
    return ExitCode.OK


def _spelled_as_in_status(name: str) -> str:
    """A step may be written with hyphens, as in the settings. A site rule's name is kept."""
    step, colon, rule = name.partition(":")
    return step.lower().replace("-", "_") + colon + rule
