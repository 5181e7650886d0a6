"""The entry point. A slow module is imported only when the command needs it."""

import io
import os
import signal
import sys
from contextlib import suppress

from vllm_supervisor import __version__
from vllm_supervisor.model.errors import ExitCode, UsageError
from vllm_supervisor.model.text import did_you_mean, printable, redact

_USAGE = """\
usage: vllm-supervisor COMMAND ...

  serve [MODEL] [vLLM's arguments]   Run `vllm serve`, and restart it when it fails.
  run -- COMMAND...                  Supervise any other command that starts a server.
  diagnose [FILE|-] [--json]         Find the cause of the failure in a saved log.
  check MODEL [--json]               Check a checkpoint without loading it.

  status                             Show the engine's state, its flags and what happens next.
  incidents [ID]                     List past incidents, or print one as a bug report.
  restart                            Stop the engine and launch it again.
  reload [-- ARGUMENTS]              Apply new arguments or settings, and go back if they fail.
  pause                              Turn off automatic restarts and hang detection.
  resume                             Turn them on again.
  reset                              Use your original flags from the next launch on, and
                                     accept the requests that the proxy refuses.
  reset --refusals                   Accept those requests, but keep the changed flags.
  pin STEP                           Force a step from the next launch on, and keep it.
  unpin STEP                         Give up a step from the next launch on.
  drill crash|hang                   Break the engine on purpose, and time its recovery.
  config                             Show the settings, and where each value comes from.

`vllm-supervisor COMMAND --help` explains a command. `--version` prints the version."""
_ADMIN_COMMANDS = ("restart", "pause", "resume", "reset")
_CLIENT_COMMANDS = ("status", "incidents", "config", "drill", "pin", "unpin", *_ADMIN_COMMANDS)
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
    if command == "incidents":
        from vllm_supervisor.cli.incidents import incidents

        return incidents(flags, rest)
    if command == "drill":
        from vllm_supervisor.cli.drill import drill

        return drill(flags, rest)
    if command in {"pin", "unpin"}:
        from vllm_supervisor.cli.pin import pin

        return pin(command, flags, rest)
    if command in _CLIENT_COMMANDS:
        from vllm_supervisor.cli.operate import admin_command, config, status

        if command in _ADMIN_COMMANDS:
            return admin_command(command, flags, rest)
        return (status if command == "status" else config)(flags, rest)
    if command in {"serve", "run"}:
        from vllm_supervisor.cli.serve import run, serve

        return (serve if command == "serve" else run)(flags, rest)
    if command in _COMMANDS:
        raise UsageError(f"{command} takes no --supervisor- flags")
    if not command:
        raise UsageError(f"name a command: {', '.join(_COMMANDS)}")
    raise UsageError(f"unknown command {command[:80]!r}{did_you_mean(command, _COMMANDS)}")


def _open_standard_streams() -> None:
    """Open /dev/null in place of each standard stream that is closed.

    Otherwise the next file that we open would take the stream's number and receive the log.
    """
    with suppress(OSError):
        while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
            os.set_inheritable(descriptor, True)
        os.close(descriptor)
