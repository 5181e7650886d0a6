"""Removes the socket files and shared memory that killed processes leave behind.

A file is removed only if it appeared after the launch, a process of the launch was seen to hold
it, and no other process holds it now.
"""

import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import psutil

_SHM = Path("/dev/shm")
# Only the names that Python, the engines, PyTorch and NCCL use are matched, because people also
# keep models and caches in /dev/shm.
_SEGMENT = re.compile(
    r"psm_|sem\.(?:mp|loky)-|torch_\d|[nr]ccl-|cuda\.shm\.|vllm_\w+.*\.mmap$|VLLM_\w*SHM"
    r"|\w+\.shm$"
)


class Leftovers:
    """Tracks the files that one launch has created."""

    def __init__(self, uds: str | None) -> None:
        self.begin(uds)

    def begin(self, uds: str | None) -> None:
        """Start tracking. Files that exist now do not belong to the launch."""
        self._seen = self._preexisting = _segments().keys() | bound_sockets().keys()
        self._claimed: set[Path] = set()
        # vLLM binds --uds early, and a failed start can end before we see who holds the socket.
        if uds and not os.path.lexists(uds):
            self._claimed.add(Path(uds))

    @classmethod
    def inherited(cls, uds: str | None) -> "Leftovers":
        """Track the files of a launch that began before this process did."""
        leftovers = cls(None)
        leftovers._preexisting = set()
        leftovers._claimed = {Path(uds)} if uds else set()
        return leftovers

    def any_new(self) -> bool:
        """Return whether any file has appeared since the last `claim`. This check is cheap."""
        return bool((_segments().keys() | bound_sockets().keys()) - self._seen)

    def claim(self, processes: Iterable[psutil.Process]) -> None:
        """Record the new files that these processes hold."""
        segments, sockets = _segments(), bound_sockets()
        held = _held_by(process.pid for process in processes)
        self._seen = segments.keys() | sockets.keys()
        ours = {path for path, handles in (segments | sockets).items() if handles & held}
        self._claimed = {path for path in self._claimed if path.parent != _SHM or path.exists()}
        self._claimed |= ours - self._preexisting

    def remove(self) -> None:
        """Remove the claimed files that nobody holds. Call this after the processes have exited."""
        segments = {path: held for path, held in _segments().items() if path in self._claimed}
        in_use = _held_by(psutil.pids()) if segments else set()
        unused = [path for path, handles in segments.items() if not handles & in_use]
        bound = {path.absolute() for path in bound_sockets()}
        unused += [p for p in self._claimed if _is_socket(p) and p.absolute() not in bound]
        for path in unused:
            with suppress(OSError):
                path.unlink()


def _segments() -> dict[Path, set[str]]:
    """Map each shared memory file to its inode.

    The name cannot identify the file, because a semaphore is mapped under a temporary name.
    """
    found = {}
    with suppress(OSError), os.scandir(_SHM) as entries:
        for entry in entries:
            if _SEGMENT.match(entry.name):
                found[Path(entry.path)] = {f"shm:{entry.inode()}"}
    return found


def bound_sockets() -> dict[Path, set[str]]:
    """Map the path of each bound Unix socket to the names that it has in /proc/PID/fd."""
    found: dict[str, set[str]] = {}
    for row in _lines("/proc/net/unix")[1:]:
        fields = row.split(maxsplit=7)
        if len(fields) == 8 and not fields[7].startswith("@"):
            found.setdefault(fields[7], set()).add(f"socket:[{fields[6]}]")
    return {Path(path): handles for path, handles in found.items()}


def _held_by(pids: Iterable[int]) -> set[str]:
    """Return the shared memory and the open files that these processes hold.

    psutil is not used, because it reads the much slower smaps file and gives no inodes.
    """
    held = set()
    for pid in pids:
        for row in _lines(f"/proc/{pid}/maps"):
            if f" {_SHM}/" in row:
                held.add(f"shm:{row.split()[4]}")
        with suppress(OSError):
            for link in Path(f"/proc/{pid}/fd").iterdir():
                with suppress(OSError):
                    target = link.readlink()
                    held.add(f"shm:{link.stat().st_ino}" if target.parent == _SHM else str(target))
    return held


def _is_socket(path: Path) -> bool:
    try:
        return stat.S_ISSOCK(path.lstat().st_mode)
    except OSError:
        return False


def _lines(path: str) -> list[str]:
    try:
        return os.fsdecode(Path(path).read_bytes()).splitlines()
    except OSError:
        return []
