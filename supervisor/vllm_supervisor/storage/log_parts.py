"""Stores lines in a folder of numbered files, of which only a few are kept."""

import os
from contextlib import suppress
from pathlib import Path

from vllm_supervisor.util.files import BadFileError, open_regular

PART_SIZE = 2**20
_NEWEST_KEPT = 2


def numbered(folder: Path, suffix: str = "") -> list[int]:
    """Return the numbers of the entries that are named NUMBER + suffix, in order."""
    try:
        names = [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []
    stems = (name.removesuffix(suffix) for name in names if name.endswith(suffix))
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def make_private(folder: Path) -> None:
    """`Path.mkdir` would give the missing parents the default mode."""
    if not folder.is_dir():
        make_private(folder.parent)
        folder.mkdir(0o700, exist_ok=True)


class PartWriter:
    def __init__(self, folder: Path, keeps_first: bool) -> None:
        self._folder = folder
        self._keeps_first = keeps_first
        self._number: int | None = None

    def append(self, lines: bytes) -> None:
        """Write all of these lines or none. They must fit in one part."""
        make_private(self._folder)
        if self._number is None:
            self._number = max(numbered(self._folder, ".log"), default=0)
        while not _append_if_room(_part(self._folder, self._number), lines):
            self._number += 1
            for old in numbered(self._folder, ".log"):
                if old <= self._number - _NEWEST_KEPT and (old or not self._keeps_first):
                    _part(self._folder, old).unlink(missing_ok=True)


class PartReader:
    """Each call returns the lines that have been added since the call before it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._number = 0
        self._offset = 0

    def read(self) -> list[str | None]:
        """None stands for lines that were deleted before they were read."""
        lines: list[str | None] = []
        # The writer has finished a part before it makes the next, so list them before reading.
        for number in numbered(self._folder, ".log"):
            if number < self._number:
                continue
            with suppress(BadFileError), open_regular(_part(self._folder, number)) as file:
                if number > self._number + bool(self._offset):
                    lines.append(None)
                if number > self._number:
                    self._number, self._offset = number, 0
                file.seek(self._offset)
                *whole, _ = file.read(PART_SIZE).split(b"\n")
                self._offset += sum(len(line) + 1 for line in whole)
                lines += (line.decode(errors="replace") for line in whole)
        return lines


def _part(folder: Path, number: int) -> Path:
    return folder / f"{number}.log"


def _append_if_room(path: Path, lines: bytes) -> bool:
    # With O_NONBLOCK, a FIFO in the file's place is an error and not an endless wait.
    flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    descriptor = os.open(path, flags, 0o600)
    try:
        size = os.fstat(descriptor).st_size
        if size and size + len(lines) > PART_SIZE:
            return False
        try:
            while lines:
                lines = lines[os.write(descriptor, lines) :]
        except OSError:
            os.ftruncate(descriptor, size)  # Half a line would spoil the next one too.
            raise
        return True
    finally:
        os.close(descriptor)
