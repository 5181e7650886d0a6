"""Finds the words of a command that start a Python server, and the interpreter behind them."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

_PYTHON = re.compile(r"python[\d.]*")
_ENVIRONMENT_RUNNERS = frozenset({"conda", "micromamba", "pixi", "poetry", "uv"})
# These run the rest of their command line here, unchanged. `docker`, `ssh` and `sh -c` do not.
_WRAPPERS = _ENVIRONMENT_RUNNERS | {"chrt", "env", "ionice", "nice", "numactl", "stdbuf", "taskset"}
# What follows one of these belongs to a script, or runs in another folder or on another machine.
_ELSEWHERE = re.compile(
    r".*\.(?:py|sh)|docker|podman|nerdctl|kubectl|apptainer|singularity|enroot|ssh|srun|sudo"
    r"|chroot|-C|--chdir.*|--directory.*|--cwd.*"
)
# pip and uv write this if the interpreter's path is too long for a #! line.
_SHELL_PRELUDE = re.compile(r"""#!/bin/sh\n'{3}exec' ["']?(.+?)["']? .\$0""")


class Launcher(NamedTuple):
    """The ways to start one engine family."""

    name: str
    """The name of its package, and of the script that has the subcommand `serve`."""
    cli_module: str
    server_module: re.Pattern[str]

    def program_in(self, argv: Sequence[str]) -> tuple[str, ...] | None:
        """Return None unless the engine starts on this machine, with arguments that we can see."""
        first = basename(argv[0])
        if first == self.name or first in _WRAPPERS or is_python(first):
            for end in range(2, len(argv) + 1):
                if self._starts_server(argv[end - 2], argv[end - 1]):
                    return tuple(argv[:end])
                if _ELSEWHERE.fullmatch(basename(argv[end - 1])):
                    break
        return None

    def _starts_server(self, before: str, word: str) -> bool:
        if word == "serve":
            return basename(before) in {self.name, self.cli_module}
        return before == "-m" and bool(self.server_module.fullmatch(word))


class PythonCommand(NamedTuple):
    """A command, split into what runs Python and what Python runs."""

    wrappers: tuple[str, ...]
    interpreter: tuple[str, ...]
    program: tuple[str, ...]
    """A script's path, or -m and a module."""
    subcommand: tuple[str, ...]


class Script(NamedTuple):
    path: str
    head: str


def basename(word: str) -> str:
    return word.rpartition("/")[2]


def is_python(word: str) -> bool:
    return bool(_PYTHON.fullmatch(basename(word)))


def as_python(words: tuple[str, ...], find: Callable[[str], Script | None]) -> PythonCommand | None:
    """Split a program. Return None if neither it nor its script names the interpreter."""
    if _ENVIRONMENT_RUNNERS.intersection(map(basename, words)):
        return None
    words, subcommand = (words[:-1], words[-1:]) if words[-1] == "serve" else (words, ())
    python = next((i for i, word in enumerate(words) if is_python(word) and "=" not in word), None)
    if python is not None:
        start = -2 if words[-2] == "-m" else -1
        found = PythonCommand(words[:python], words[python:start], words[start:], subcommand)
        return None if "-m" in found.interpreter else found  # Another module runs the engine.
    script = find(words[-1])
    if script and (interpreter := _interpreter_of(script.head)):
        return PythonCommand(words[:-1], interpreter, (script.path,), subcommand)
    return None


def _interpreter_of(head: str) -> tuple[str, ...] | None:
    if prelude := _SHELL_PRELUDE.match(head):
        words = [prelude[1]]
    else:  # Split the #! line as the kernel does.
        words = head[2:].partition("\n")[0].strip().split(maxsplit=1) if head[:2] == "#!" else []
    return tuple(words) if any(map(is_python, words)) else None
