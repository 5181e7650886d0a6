"""What the imports depended on. Once any of it changes, they are not what a cold start gets."""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

# Read by the loader, the interpreter or a driver, where the recorder does not see it.
_READ_UNSEEN = re.compile(r"LD_LIBRARY_PATH|MALLOC_|PYTHON|ZE_AFFINITY_MASK|\w+_VISIBLE_DEVICES")


class Inputs:
    def __init__(self, script: str | None) -> None:
        # By the path as given, which leads elsewhere once a link to the environment has moved.
        self._script = {script: _stamp(script)} if script else {}
        self._variables: set[str] = set()
        self._packages = _packages()
        self._files: dict[str, tuple[int, ...]] = {}

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Variables add up. Files do not: those from before are for another process to check."""
        read, plain, before = self._variables, type(os.environ), _imported_files()

        class Recorder(plain):  # type: ignore[valid-type,misc]
            def __getitem__(self, name: str) -> str:
                read.add(name)
                return str(super().__getitem__(name))

        os.environ.__class__ = Recorder
        try:
            yield
        finally:
            os.environ.__class__ = plain
        self._files = {path: _stamp(path) for path in _imported_files() - before}

    def changed_on_disk(self) -> str | None:
        if names := self._packages ^ _packages():
            return min(names)
        stamps = self._script | self._files
        return next((path for path, stamp in stamps.items() if _stamp(path) != stamp), None)

    def missed(self, changes: Mapping[str, str | None]) -> set[str]:
        """The variables among these that come too late for a process that has done its imports."""
        missed = self._variables.intersection(changes)
        if preload := changes.get("LD_PRELOAD"):
            loaded = Path("/proc/self/maps").read_text(errors="replace")
            libraries = preload.replace(":", " ").split()
            if not all(f" {os.path.realpath(library)}\n" in loaded for library in libraries):
                missed.add("LD_PRELOAD")
        return missed | {name for name in changes if _READ_UNSEEN.match(name)}


def _imported_files() -> set[str]:
    # Not `module.__file__`: a lazy module would import something to answer.
    paths = (getattr(m, "__dict__", {}).get("__file__") for m in list(sys.modules.values()))
    return {path for path in paths if isinstance(path, str)}


def _packages() -> set[str]:
    found: set[str] = set()
    for folder in sys.path:
        if folder.endswith("-packages"):
            with suppress(OSError):
                found.update(path.name for path in Path(folder).glob("*.dist-info"))
    return found


def _stamp(path: str) -> tuple[int, ...]:
    try:
        status = Path(path).stat()
    except OSError:
        return ()
    return (status.st_ino, status.st_size, status.st_mtime_ns)
