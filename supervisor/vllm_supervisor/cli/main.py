"""The entry point. A slow module is imported only when the command needs it."""

import difflib
import io
import os
import signal
import sys
from contextlib import suppress
from pkgutil import resolve_name

from vllm_supervisor import __version__
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.model.text import printable, redact

_USAGE = """\
usage: vllm-supervisor COMMAND ...

  serve [MODEL] [vLLM's arguments]   Run `vllm serve`, and restart it when it fails.
  run -- COMMAND...                  Supervise any other command that starts a server.
  diagnose [FILE|-] [--json]         Find the cause of the failure in a saved log.
  check MODEL [--json]               Check a checkpoint without loading it.

  list                               Show every supervisor, with its model, port and state.
  status [--watch]                   Show the engine's state, its flags and what happens next.
  logs [--previous] [--follow]       Show the engine's output.
  events [--follow]                  Show what the supervisor has seen and done.
  incidents [ID]                     List past incidents, or print one as a bug report.
  restart [--wait]                   Stop the engine and launch it again.
  reload [-- ARGUMENTS]              Apply new arguments or settings, and go back if they fail.
  stop                               Stop the engine and the supervisor, and wait for them.
  cordon                             Tell load balancers to send no requests here.
  uncordon                           Ask for requests again.
  pause [--for DURATION]             Turn off automatic restarts and hang detection.
  resume                             Turn them on again.
  reset                              Use your original flags from the next launch on, and
                                     accept the requests that the proxy refuses.
  reset --refusals                   Accept those requests, but keep the changed flags.
  pin STEP                           Force a step from the next launch on, and keep it.
  unpin STEP                         Give up a step from the next launch on.
  drill crash|hang                   Break the engine on purpose, and time its recovery.
  config                             Show the settings, and where each value comes from.

`vllm-supervisor COMMAND --help` explains a command. `--version` prints the version."""
# Each of these is a function in the named module. It takes our flags and the other words.
_CLIENT_COMMANDS = {
    "list": "listing:list_supervisors",
    "status": "status:status",
    "logs": "logs:logs",
    "events": "events:events",
    "incidents": "incidents:incidents",
    "restart": "restart:restart",
    "stop": "operate:stop",
    "cordon": "operate:cordon",
    "uncordon": "operate:uncordon",
    "pause": "operate:pause",
    "resume": "operate:resume",
    "reset": "reset:reset",
    "pin": "pin:pin",
    "unpin": "pin:unpin",
    "drill": "drill:drill",
    "config": "config:config",
}
_COMMANDS = ("serve", "run", "diagnose", "check", "reload", *_CLIENT_COMMANDS)
# These are installed with vLLM. httpx and structlog would import them for features we do not use.
_UNWANTED_MODULES = ("rich", "click", "pygments", "zstandard", "brotli")


def main() -> int:
    _open_standard_streams()
    if isinstance(sys.stdout, io.TextIOWrapper):  # The locale may lack a character of a log.
        sys.stdout.reconfigure(errors="backslashreplace")
    for name in _UNWANTED_MODULES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    try:
        return _dispatch(sys.argv[1:])
    except UsageError as error:
        print(f"vllm-supervisor: {printable(redact(str(error)))}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:  # The reader has gone, as in `--help | head`.
        # Python flushes stdout again at exit, which would print a second error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return ExitCode.OK


def _dispatch(words: list[str]) -> int:
    if not words:
        print(_USAGE, file=sys.stderr)
        return ExitCode.USAGE
    if words[0] in {"-h", "--help", "help", "--version"}:
        print(f"vllm-supervisor {__version__}" if words[0] == "--version" else _USAGE)
        return ExitCode.OK

    if words[0] in {"diagnose", "check"}:
        from vllm_supervisor.cli.diagnose import check, diagnose

        return (diagnose if words[0] == "diagnose" else check)(words[1:])

    if words[0] == "reload":
        from vllm_supervisor.cli.reload import reload

        return reload(words[1:])

    if words[0] not in _CLIENT_COMMANDS:
        # PID 1 ignores a signal that has no handler. Until the daemon installs its own handlers,
        # no engine is running, so the process can exit at once.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: os._exit(ExitCode.OK))

    from vllm_supervisor.cli.flags import split_ours

    flags, rest = split_ours(words)
    command = rest.pop(0) if rest else ""
    if command in _CLIENT_COMMANDS:
        code: int = resolve_name(f"{__package__}.{_CLIENT_COMMANDS[command]}")(flags, rest)
        return code
    if command in {"serve", "run"}:
        from vllm_supervisor.cli.serve import run, serve

        return (serve if command == "serve" else run)(flags, rest)
    if command == "reload":
        raise UsageError("put the --supervisor- flags after the word reload")
    if command in _COMMANDS:
        raise UsageError(f"{command} takes no --supervisor- flags")
    if not command:
        raise UsageError(f"name a command: {', '.join(_COMMANDS)}")
    raise UsageError(f"unknown command {command[:80]!r}; {_hint(command[:80])}")


def _hint(wrong: str) -> str:
    """`reset` forgets a cure without asking, so nobody should run it on our suggestion."""
    close = difflib.get_close_matches(wrong.lower(), _COMMANDS, n=1, cutoff=0.7)
    if close and close != ["reset"]:
        return f"did you mean {close[0]}?"
    return "`vllm-supervisor --help` lists the commands"


def _open_standard_streams() -> None:
    """Open /dev/null in place of each standard stream that is closed.

    Otherwise the next file that we open would take the stream's number and receive the log.
    """
    with suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
