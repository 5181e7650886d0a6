"""Finds vLLM and its version on disk, without importing it."""

import os
import re
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.engines.adapter import ARGUMENTS_REFUSED, PythonCommand
from vllm_supervisor.engines.vllm.command import VllmCommand, basename, is_python
from vllm_supervisor.engines.vllm.python_command import Script, as_python
from vllm_supervisor.engines.vllm.steps import CACHES
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.process.activity import Footprint

FOOTPRINT = Footprint(
    title_prefix="VLLM::", cache_variables=tuple(CACHES), home_caches=(".cache/vllm",)
)
_LONGEST_HEAD = 4096
# Run by its path, the file would see its neighbours as modules, and `requests` is one of them.
_RUN_FILE = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def find_vllm() -> str:
    found = shutil.which("vllm") or shutil.which("vllm", path=Path(sys.executable).parent)
    if found is None:
        raise UsageError(
            "found no `vllm` on PATH or beside this program; install vLLM, "
            "or name it with `vllm-supervisor run -- /path/to/vllm serve ...`"
        )
    return found


def python_of(command: VllmCommand, environ: Mapping[str, str]) -> PythonCommand | None:
    def find(name: str) -> Script | None:
        if path := shutil.which(name, path=command.environ_over(environ).get("PATH")):
            with suppress(OSError), Path(path).open("rb") as file:
                return Script(path, os.fsdecode(file.read(_LONGEST_HEAD)))
        return None

    return as_python(command, find)


def parser_command(command: VllmCommand, environ: Mapping[str, str]) -> list[str] | None:
    """The other entry points, and vLLM-Omni, have parsers of their own."""
    python, words = python_of(command, environ), command.arguments.words
    if python is None or not python.subcommand or "--omni" in words:
        return None
    check = [str(Path(__file__).with_name("parser_check.py")), str(os.getpid()), ARGUMENTS_REFUSED]
    return [*python.wrappers, *python.interpreter, "-c", _RUN_FILE, *check, *words]


def installed_version(command: VllmCommand) -> str | None:
    """Read the version from the Python environment that holds the program."""
    for word in reversed(command.program):
        found = (basename(word) == "vllm" or is_python(word)) and shutil.which(word)
        if not found:
            continue
        with suppress(OSError):
            for prefix in (
                Path(found).absolute().parent.parent,
                Path(found).resolve().parent.parent,
            ):
                for record in prefix.glob("lib*/python*/*-packages/vllm-*.dist-info"):
                    return re.sub(r"^vllm-|\.dist-info$", "", record.name)
    return None
