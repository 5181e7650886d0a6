"""The commands that give a running supervisor one plain order."""

import argparse
import time

from vllm_supervisor.cli.finding import EarlierReleaseError, NotDoneError, Search, ask, parser_for
from vllm_supervisor.cli.output import print_done, remark
from vllm_supervisor.cli.running import Running
from vllm_supervisor.model import values
from vllm_supervisor.model.errors import ExitCode
from vllm_supervisor.model.text import duration
from vllm_supervisor.settings.loader import load

_POLL_INTERVAL = 0.1


def pause(flags: dict[str, str], words: list[str]) -> int:
    parser = parser_for(
        "pause", "Turn off automatic restarts, hang detection and the timeouts of a start."
    )
    parser.add_argument(
        "--for",
        dest="seconds",
        metavar="DURATION",
        type=_seconds,
        help="End the pause after this time, such as 30m. It outlasts a restart of the supervisor.",
    )
    options = parser.parse_args(words)
    path, until = "/pause", "until"
    if options.seconds:
        path, until = f"/pause/{options.seconds}", f"for {duration(options.seconds)}, or until"
    ask(Search(load(flags).settings, options.port).running(), path, body={})
    done = (
        f"Automatic restarts and hang detection are off {until} you run `vllm-supervisor resume`."
    )
    print_done("pause", done, options.json)
    return ExitCode.OK


def resume(flags: dict[str, str], words: list[str]) -> int:
    description = "Turn automatic restarts and hang detection on again after `pause`."
    done = "Automatic restarts and hang detection are on."
    return _order("resume", description, done, flags, words)


def cordon(flags: dict[str, str], words: list[str]) -> int:
    description = (
        "Tell load balancers and other replicas to send no requests here. The engine keeps "
        "running. The cordon outlasts a restart of the supervisor."
    )
    done = (
        "This replica reports that it is not ready until you run `vllm-supervisor uncordon`. "
        "Requests that still arrive are served."
    )
    return _order("cordon", description, done, flags, words)


def uncordon(flags: dict[str, str], words: list[str]) -> int:
    description = "Ask load balancers and other replicas for requests again after `cordon`."
    done = "This replica reports that it is ready whenever its engine serves."
    return _order("uncordon", description, done, flags, words)


def stop(flags: dict[str, str], words: list[str]) -> int:
    description = "Let the requests finish, stop the engine, and wait until the supervisor exits."
    options = parser_for("stop", description).parse_args(words)
    supervisor = Running(Search(load(flags).settings, options.port).running())
    try:
        ask(supervisor.socket, "/stop", body={})
    except EarlierReleaseError as error:
        how = f"run `kill {supervisor.pid}`" if supervisor.pid else "send it SIGTERM"
        raise NotDoneError(f"{error}; {how} instead") from None
    except NotDoneError:
        # With no engine to stop, the supervisor may exit before its reply is sent.
        if not (supervisor.has_exited() or supervisor.is_closed()):
            raise
    remark("The supervisor is stopping. Ctrl-C stops this command, but not the supervisor's stop.")
    while not supervisor.has_exited():
        time.sleep(_POLL_INTERVAL)
    print_done("stop", "The supervisor has exited.", options.json)
    return ExitCode.OK


def _order(name: str, description: str, done: str, flags: dict[str, str], words: list[str]) -> int:
    options = parser_for(name, description).parse_args(words)
    ask(Search(load(flags).settings, options.port).running(), f"/{name}", body={})
    print_done(name, done, options.json)
    return ExitCode.OK


def _seconds(text: str) -> float:
    try:
        return values.seconds(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text[:80]!r} will not do: {error}") from None
