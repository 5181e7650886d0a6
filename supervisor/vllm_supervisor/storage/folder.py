"""Finds the state folder of one served address, and locks it for one supervisor."""

import fcntl
import hashlib
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.target import Target, WireProtocol
from vllm_supervisor.model.text import redact
from vllm_supervisor.util.files import absolute

SYSTEM_ROOT = Path("/var/lib/vllm-supervisor")
"""Where the systemd unit keeps its state."""
_CLOCK_SKEW = 60


def state_root(setting: str | None, environ: Mapping[str, str]) -> Path:
    # systemd separates several folders by colons.
    given = setting or environ.get("STATE_DIRECTORY", "").partition(":")[0]
    return absolute(given or f"{environ.get('XDG_STATE_HOME') or '~/.local/state'}/vllm-supervisor")


def folder_name(target: Target, argv: Sequence[str]) -> str:
    """Return the port. An engine without one is known by its socket, or else by its command."""
    if target.protocol is WireProtocol.HEADLESS:
        return f"headless-{digest(redact(' '.join(argv)))[:8]}"
    if target.uds:
        return f"uds-{digest(str(Path(target.uds).absolute()))[:8]}"
    return str(target.address.port)


def digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()


def runtime_root(root: Path) -> Path:
    """The engine's socket is here. So are the lock and our socket, if the state folder fails."""
    return Path("/tmp", f"vllm-supervisor-{os.getuid()}-{digest(str(root))[:8]}")


def private_runtime_roots(root: Path) -> list[Path]:
    """Anyone can take the usual name first, so there may be others that have a random suffix."""
    usual = runtime_root(root)
    return sorted(filter(is_private, usual.parent.glob(f"{usual.name}*")))


def is_private(path: Path) -> bool:
    """True if it is a folder of ours, not a link, and closed to everyone else."""
    with suppress(OSError):
        status = path.lstat()
        return _is_our_folder(status) and not status.st_mode & 0o077
    return False


def _is_our_folder(status: os.stat_result) -> bool:
    return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()


def oldest_first(incidents: Iterable[Path]) -> list[Path]:
    """An incident that is dated in the future was stored before the clock was set back."""
    now = time.strftime("%Y%m%d-%H%M%S", time.gmtime(time.time() + _CLOCK_SKEW))
    return sorted(incidents, key=lambda path: (path.name < now, path.name))


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def history(self) -> Path:
        return self.path / "memory.json"

    @property
    def processes(self) -> tuple[Path, Path]:
        """There is one record for each slot."""
        return self.path / "processes.json", self.path / "processes-2.json"

    @property
    def logs(self) -> Path:
        return self.path / "logs"

    @cached_property
    def runtime_dir(self) -> Path:
        """A private folder in /tmp. It is made at once, so that nobody else can take its name."""
        root, name = self.path.parent, self.path.name
        usual = runtime_root(root)
        for parent in (*private_runtime_roots(root), usual):
            if _make_private(parent) and _make_private(parent / name):
                return parent / name
        with suppress(OSError):
            return Path(tempfile.mkdtemp(prefix=f"{usual.name}-", dir=usual.parent), name)
        return usual / name  # /tmp cannot be written, and `make` will say why.

    def places(self) -> Iterator[Path]:
        """Yield where the lock and the control socket may go. The second is made on demand."""
        yield self.path
        yield self.runtime_dir

    def incident(self, name: str) -> Path:
        return self.path / "incidents" / f"{name}.json"

    def incidents(self) -> list[Path]:
        """Return the stored incidents, the oldest first."""
        return oldest_first(self.incident("").parent.glob("*.json"))

    def make(self, place: Path) -> None:
        """Create `path` or `runtime_dir`, for its owner alone."""
        for folder in (place.parent, place):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            # The runtime folder was private when it was chosen, but it may have been changed since.
            if place != self.path and not is_private(folder):
                if not _is_our_folder(folder.lstat()):
                    raise PermissionError(f"{folder} is a link, or belongs to another user")
                folder.chmod(0o700)

    def empty_scratch(self, slot: int) -> Path | None:
        """Return an empty folder for one engine's temporary files, or None if none can be made."""
        path = self.runtime_dir / f"scratch-{slot}"
        with suppress(OSError):
            self.make(self.runtime_dir)
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(exist_ok=True)
            return path
        return None

    def lock(self) -> None:
        """Hold the lock until this process ends. If there is no place for one, go without."""
        for place in self.places():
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
        with suppress(OSError):  # The disk may be full.
            os.pwrite(descriptor, f"{os.getpid():<15}\n".encode(), 0)


def _make_private(folder: Path) -> bool:
    """Create the folder if it is missing, and say whether it is private."""
    with suppress(OSError):
        folder.mkdir(0o700)
    return is_private(folder)
