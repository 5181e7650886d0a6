"""The stored launches. Each has a numbered folder with its record and the engine's output.

The folders are numbered on from one supervisor to the next, unlike the launches themselves.
"""

import shutil
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from vllm_supervisor.storage import files
from vllm_supervisor.storage.folder import Folder
from vllm_supervisor.storage.log_parts import make_private, numbered

MOST_LAUNCHES = 10
_RECORD = "launch.json"


@dataclass(frozen=True)
class LaunchRecord:
    number: int
    slot: int
    supervisor_pid: int
    began_at: float
    ended_at: float | None = None

    def __post_init__(self) -> None:
        if not all(0 <= moment < 10**11 for moment in (self.began_at, self.ended_at or 0)):
            raise ValueError("a time is out of range")


@dataclass(frozen=True)
class StoredLaunch:
    path: Path
    record: LaunchRecord

    def save(self) -> None:
        make_private(self.path)
        files.write(self.path / _RECORD, self.record)

    def ended(self) -> "StoredLaunch":
        """A supervisor that was killed has not recorded the end, so take the last write."""
        if self.record.ended_at is not None:
            return self
        last_write = self.record.began_at
        with suppress(OSError, ValueError):
            last_write = max(path.stat().st_mtime for path in self.path.iterdir())
        return replace(self, record=replace(self.record, ended_at=last_write))


def stored_launches(folder: Folder) -> list[StoredLaunch]:
    """Return the launches in the order in which they began, without damaged or newer records."""
    found = []
    for path in _paths(folder):
        with suppress(files.DamagedError):
            if record := files.read(path / _RECORD, LaunchRecord):
                found.append(StoredLaunch(path, record))
    return found


def make_room(folder: Folder, running: Collection[Path]) -> Path:
    """Delete the launches that ended first, and return the folder for a new one."""
    paths = _paths(folder)
    ends = {each.path: each.record.ended_at or 0.0 for each in stored_launches(folder)}
    ended = sorted((p for p in paths if p not in running), key=lambda path: ends.get(path, 0.0))
    for path in ended[: max(0, len(paths) + 1 - MOST_LAUNCHES)]:
        shutil.rmtree(path, ignore_errors=True)
    last = max((int(path.name) for path in (*paths, *running)), default=0)
    return folder.logs / str(last + 1)


def _paths(folder: Folder) -> list[Path]:
    return [folder.logs / str(number) for number in numbered(folder.logs)]
