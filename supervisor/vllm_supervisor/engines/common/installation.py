"""Finds an engine's interpreter, version and cache on the disk, without importing the engine."""

import os
import secrets
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.core.command import Command
from vllm_supervisor.engines.adapter import ARGUMENTS_REFUSED
from vllm_supervisor.engines.common.program import (
    PythonCommand,
    Script,
    as_python,
    basename,
    is_python,
)
from vllm_supervisor.util.files import absolute

_LONGEST_HEAD = 4096
# Run by its path, the file would see its neighbours as modules.
_RUN_FILE = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"


def python_of(command: Command, environ: Mapping[str, str]) -> PythonCommand | None:
    def find(name: str) -> Script | None:
        if path := shutil.which(name, path=command.environ_over(environ).get("PATH")):
            with suppress(OSError), Path(path).open("rb") as file:
                return Script(path, os.fsdecode(file.read(_LONGEST_HEAD)))
        return None

    return as_python(command.program, find)


def parser_command(python: PythonCommand, parser_file: Path, words: Sequence[str]) -> list[str]:
    """The function `parse` in `parser_file` gives the words to the engine's parser."""
    check = [str(Path(__file__).with_name("parser_check.py")), str(os.getpid()), ARGUMENTS_REFUSED]
    return [
        *python.wrappers,
        *python.interpreter,
        "-c",
        _RUN_FILE,
        *check,
        str(parser_file),
        *words,
    ]


def installed_version(program: Sequence[str], package: str) -> str | None:
    """Read the version from the Python environment that holds the program."""
    for word in reversed(program):
        found = (basename(word) == package or is_python(word)) and shutil.which(word)
        if not found:
            continue
        with suppress(OSError):
            for path in (Path(found).absolute(), Path(found).resolve()):
                records = f"lib*/python*/*-packages/{package}-*.dist-info"
                for record in path.parent.parent.glob(records):
                    return record.stem.removeprefix(f"{package}-")
    return None


def fresh_cache_in(root: str) -> str:
    """Return a new folder in the engine's own cache, which has room and is likely a volume."""
    return str(absolute(root) / f"fresh-{time.strftime('%Y%m%d')}-{secrets.token_hex(3)}")
