"""Finds the stored logs that `logs` and `events` are meant for, with or without a supervisor."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from vllm_supervisor.cli.finding import NotDoneError, Search, state_dir_behind, survey
from vllm_supervisor.cli.output import remark
from vllm_supervisor.cli.running import Running
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.storage.folder import SYSTEM_ROOT, Folder

_POLL_INTERVAL = 0.4


@dataclass(frozen=True)
class StoredLogs:
    folder: Folder
    supervisor: Running | None

    def rounds(self, follow: bool) -> Iterator[bool]:
        """Yield whenever it is time to read, and say whether it is the last time."""
        while follow and self.supervisor and not self.supervisor.has_exited():
            yield False
            time.sleep(_POLL_INTERVAL)
        yield True
        if follow:
            remark("The supervisor has exited.")

    def nothing_stored_error(self, what: str) -> NotDoneError:
        return NotDoneError(f"found no {what} in {self.folder.logs}")


@contextmanager
def stored_logs(search: Search) -> Iterator[StoredLogs]:
    """An error in reading the logs becomes a one-line message."""
    try:
        yield _find(search)
    except OSError as error:
        if error.filename is None:  # It is about our own output.
            raise
        hint = "; run this as its owner, or as root" * isinstance(error, PermissionError)
        raise NotDoneError(f"cannot read {error.filename}: {error.strerror}{hint}") from None


def _find(search: Search) -> StoredLogs:
    if socket := search.socket():
        return StoredLogs(_folder_behind(socket), Running(socket))
    roots = [search.root] if search.settings.state_dir else [search.root, SYSTEM_ROOT]
    for root in roots:
        places = [place for place in sorted(root.glob(search.port or "*")) if _may_have_logs(place)]
        if len(places) > 1:
            ports = ", ".join(place.name for place in places)
            raise UsageError(f"several ports have stored logs; add --port with one of: {ports}")
        if places:
            return StoredLogs(Folder(places[0]), None)
    raise NotDoneError(f"{search.not_found_error()}, and none has left logs")


def _folder_behind(socket: Path) -> Folder:
    """The logs of a supervisor that does not answer can be read too."""
    (reply,) = survey([socket])
    if reply.ok and "launch" not in reply.json():
        raise NotDoneError("the running supervisor is of an earlier release, which stores no logs")
    root = state_dir_behind(socket) if reply.ok else socket.parent.parent
    return Folder(root / socket.parent.name)


def _may_have_logs(place: Path) -> bool:
    """A folder that we may not open counts, so that the user learns why it shows nothing."""
    return place.is_dir() and (not os.access(place, os.X_OK) or Folder(place).logs.is_dir())
