"""Where one served address keeps its state, and the lock that gives it to one supervisor."""

import fcntl
import hashlib
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vllm_supervisor.command.recognise import Command
from vllm_supervisor.command.target import Protocol, Target
from vllm_supervisor.text import redact
from vllm_supervisor.vocabulary import UsageError

SYSTEM_ROOT = Path("/var/lib/vllm-supervisor")
"""Where the systemd unit keeps its state."""


def state_root(setting: str | None, environ: Mapping[str, str]) -> Path:
    # systemd separates several folders by colons.
    given = setting or environ.get("STATE_DIRECTORY", "").partition(":")[0]
    return absolute(given or f"{environ.get('XDG_STATE_HOME') or '~/.local/state'}/vllm-supervisor")


def absolute(path: str) -> Path:
    """A container's user may have no home folder, and that is no reason to fail."""
    with suppress(RuntimeError):
        return Path(path).expanduser().absolute()
    return Path(path).absolute()


def folder_name(target: Target, command: Command) -> str:
    """The port. An engine without one is known by its socket, or else by its command."""
    if target.protocol is Protocol.HEADLESS:
        return f"headless-{digest(redact(' '.join(command.argv)))[:8]}"
    if target.uds:
        return f"uds-{digest(str(Path(target.uds).absolute()))[:8]}"
    return str(target.address.port)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def annex_root(root: Path) -> Path:
    """For the lock and the socket, where the state folder cannot hold them."""
    return Path("/tmp", f"vllm-supervisor-{os.getuid()}-{digest(str(root))[:8]}")


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def memory(self) -> Path:
        return self.path / "memory.json"

    @property
    def roster(self) -> Path:
        return self.path / "processes.json"

    @property
    def annex(self) -> Path:
        return annex_root(self.path.parent) / self.path.name

    def incident(self, name: str) -> Path:
        return self.path / "incidents" / f"{name}.json"

    def incidents(self) -> list[Path]:
        """Oldest first."""
        return sorted(self.incident("").parent.glob("*.json"))

    def make(self, place: Path) -> None:
        """Create `path` or `annex`, for its owner alone."""
        place.parent.mkdir(0o700, parents=True, exist_ok=True)
        status = place.parent.lstat()
        is_ours = stat.S_ISDIR(status.st_mode) and status.st_uid == os.getuid()
        if place == self.annex and not is_ours:
            raise PermissionError(f"{place.parent} is someone else's")
        place.mkdir(0o700, exist_ok=True)

    def lock(self) -> None:
        """Hold it until this process ends. With nowhere to put a lock, go without."""
        for place in (self.path, self.annex):
            with suppress(OSError):
                self.make(place)
                return self._lock(os.open(place / "lock", os.O_RDWR | os.O_CREAT, 0o600))
        return None

    def _lock(self, descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            holder = os.pread(descriptor, 16, 0).decode(errors="replace").strip() or "unknown"
            raise UsageError(
                f"another supervisor (pid {holder}) already has {self.path}; stop it, "
                "or give this one another --port or state-dir"
            ) from None
        with suppress(OSError):  # A full disk.
            os.pwrite(descriptor, f"{os.getpid():<15}\n".encode(), 0)
