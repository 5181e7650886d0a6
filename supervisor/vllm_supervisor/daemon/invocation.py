"""The command line and the variables that the supervisor was given, at its start or in a reload."""

import shlex
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from vllm_supervisor.admin.reload_request import ReloadRequest
from vllm_supervisor.model.settings import DEFINITIONS, FLAG_PREFIX, NAMES
from vllm_supervisor.model.text import REDACTED, redact

# These describe one process, and differ between a service and the command that reloads it.
_OF_THE_PROCESS = {"_", "SHLVL", "PWD", "OLDPWD", "INVOCATION_ID", "JOURNAL_STREAM"}
_OF_THE_PROCESS |= {"MAINPID", "MAINPIDFDID", "SYSTEMD_EXEC_PID", "NOTIFY_SOCKET"}
_PREFIXES_OF_THE_PROCESS = ("WATCHDOG_", "MEMORY_PRESSURE_")


@dataclass(frozen=True, repr=False)
class Invocation:
    flags: Mapping[str, str]
    """The supervisor's own flags, without their prefix."""
    argv: tuple[str, ...]
    environ: Mapping[str, str]
    is_serve: bool = False
    """True if the supervisor has found the engine's program itself."""

    def changed_by(self, request: ReloadRequest, program: Sequence[str]) -> "Invocation":
        """`program` is the part of `argv` that new arguments do not replace."""
        argv = self.argv if request.arguments is None else (*program, *request.arguments)
        if request.environ is None:
            return replace(self, flags={**self.flags, **request.flags}, argv=argv)
        if self.is_serve and request.vllm:
            argv = (request.vllm, *argv[1:])
        environ = {name: text for name, text in request.environ.items() if not _is_own(name)}
        environ |= {name: text for name, text in self.environ.items() if _is_own(name)}
        return replace(self, flags=request.flags, argv=argv, environ=environ)

    def text(self, secrets: Collection[str]) -> str:
        """Return the command line without its secrets, as it would be typed."""
        command = ["serve", *self.argv[2:]] if self.is_serve else ["run", "--", *self.argv]
        flags = (f"{FLAG_PREFIX}{name}={_shown(name, text)}" for name, text in self.flags.items())
        words = (redact(word, secrets) for word in ("vllm-supervisor", *command, *flags))
        return redact(shlex.join(words))


def _shown(name: str, text: str) -> str:
    return REDACTED if DEFINITIONS[NAMES[name.lower()]].is_secret else text


def _is_own(name: str) -> bool:
    return name in _OF_THE_PROCESS or name.startswith(_PREFIXES_OF_THE_PROCESS)
