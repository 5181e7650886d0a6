"""What the daemon keeps on disk. A failed or stalled disk costs the memory, never the service."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TypeVar

from vllm_supervisor.core.memory import Memory
from vllm_supervisor.daemon.job import Job
from vllm_supervisor.host import files
from vllm_supervisor.host.fingerprint import Key, key_of
from vllm_supervisor.host.roster import Roster
from vllm_supervisor.report.incident import Ending, Incident, abandoned
from vllm_supervisor.report.log import log
from vllm_supervisor.waiting import in_thread, within

T = TypeVar("T")

_OPEN_TIMEOUT = 5.0
_FLUSH_TIMEOUT = 2.0
_LONGEST_LAST_WORDS = 4000


@dataclass(frozen=True)
class StoredMemory:
    key: Key
    memory: Memory


@dataclass(frozen=True)
class Inheritance:
    """What the supervisor before this one left."""

    stored: StoredMemory
    unfinished: Incident | None
    roster: Roster | None


class Archive:
    def __init__(self, job: Job) -> None:
        self.memory = Memory()
        self.unfinished: Incident | None = None
        self.roster: Roster | None = None
        self.errors = 0
        self._job = job
        self._folder = job.folder
        self._key: Key | None = None
        """None until the folder is known to be ours."""
        self._told = ""
        self._writer = files.Writer(self._complain)

    async def open(self) -> None:
        """Raises UsageError if another supervisor has the folder."""
        if (found := await within(_OPEN_TIMEOUT, in_thread(self._inherit))) is None:
            return self._complain(OSError("the disk does not answer"))
        self._key, self.memory = found.stored.key, found.stored.memory
        self.unfinished, self.roster = found.unfinished, found.roster
        return None

    def keep_memory(self, memory: Memory) -> None:
        if self._key and memory != self.memory and not self._job.policy.observe_only:
            self.memory = memory
            self._write(self._folder.memory, StoredMemory(self._key, memory))

    def keep_incident(self, incident: Incident) -> None:
        self._write(self._folder.incident(incident.id), incident)
        self._submit("old incidents", self._prune)

    def keep_roster(self, roster: Roster | None) -> None:
        path = self._folder.roster
        if roster is None:
            self._submit(path.name, partial(_remove, path))
        elif roster != self.roster:
            self._write(path, roster)
        self.roster = roster

    def keep_last_words(self, message: str) -> None:
        path = Path(self._job.settings.termination_log)
        self._writer.submit(path.name, partial(_overwrite, path, message))

    async def flush(self) -> None:
        with suppress(RuntimeError):  # Out of threads.
            await in_thread(partial(self._writer.flush, _FLUSH_TIMEOUT))

    def _inherit(self) -> Inheritance:
        job, folder = self._job, self._folder
        folder.lock()
        stored = StoredMemory(key_of(job.command, job.vllm_version, job.environ), Memory())
        changed: list[str] = []
        if not job.policy.observe_only and (old := self._read(folder.memory, StoredMemory)):
            if changed := stored.key.changes_since(old.key):
                detail = f"starting afresh, since these have changed: {', '.join(changed)}"
                log.info("memory_dropped", detail=detail)
                _remove(folder.memory)
            else:
                stored = StoredMemory(stored.key.completed_by(old.key), old.memory)
        latest = next((self._read(path, Incident) for path in folder.incidents()[-1:]), None)
        unfinished = latest if latest and latest.outcome in {None, Ending.GAVE_UP} else None
        if unfinished and changed:  # Another server's recovery is not this one's.
            with suppress(OSError):
                files.write(folder.incident(unfinished.id), abandoned(unfinished))
            unfinished = None
        return Inheritance(stored, unfinished, self._read(folder.roster, Roster))

    def _read(self, path: Path, shape: type[T]) -> T | None:
        try:
            return files.read(path, shape)
        except files.DamagedError as error:
            aside = path.with_suffix(".damaged")
            log.warning("state_damaged", detail=f"setting {path} aside as {aside.name}: {error}")
            with suppress(OSError):
                path.replace(aside)
        except OSError as error:
            self._complain(error)
        return None

    def _write(self, path: Path, record: object) -> None:
        self._submit(path.name, partial(files.write, path, record))

    def _submit(self, file: str, job: Callable[[], None]) -> None:
        if self._key:
            self._writer.submit(file, job)

    def _prune(self) -> None:
        for path in self._folder.incidents()[: -self._job.settings.max_incidents]:
            _remove(path)

    def _complain(self, error: OSError) -> None:
        self.errors += 1
        if (why := error.strerror or str(error)) != self._told:
            self._told = why
            detail = f"cannot keep state in {self._folder.path}: {why}; going on without"
            log.warning("state_unavailable", detail=detail)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _overwrite(path: Path, message: str) -> None:
    """In place, since Kubernetes mounts this one file. It would cut a longer message."""
    if path.is_file():
        fitting = message.encode(errors="replace")[:_LONGEST_LAST_WORDS].decode(errors="ignore")
        path.write_text(fitting + "\n", encoding="utf-8")
