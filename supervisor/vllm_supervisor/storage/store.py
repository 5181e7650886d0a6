"""Keeps the daemon's state on disk. If the disk fails or stalls, only that state is lost."""

import asyncio
import time
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from vllm_supervisor.core.command import Change
from vllm_supervisor.core.remedy.history import History
from vllm_supervisor.core.setup import FIRST_REVISION, Setup
from vllm_supervisor.model.errors import UsageError
from vllm_supervisor.model.names import SITE_RULE
from vllm_supervisor.model.settings import Settings
from vllm_supervisor.process.record import ProcessRecord
from vllm_supervisor.report.incident import Incident, IncidentOutcome, abandoned
from vllm_supervisor.storage import files
from vllm_supervisor.storage.folder import Folder
from vllm_supervisor.storage.key import Key
from vllm_supervisor.storage.logs import LogFiles
from vllm_supervisor.util.log import log
from vllm_supervisor.util.waiting import in_thread, within

T = TypeVar("T")

_OPEN_TIMEOUT = 5.0
_FLUSH_TIMEOUT = 2.0
_LOG_FLUSH_TIMEOUT = 0.5
_OPERATOR_FILE = "operator.json"
_SAVE_SPEEDS_EVERY = 600.0
_READ_RETRY_WAITS = (0.1, 0.3, 0.6)
_LONGEST_TERMINATION_MESSAGE = 4000


@dataclass(frozen=True)
class StoredHistory:
    key: Key
    memory: History
    """The stored key is called `memory`, so this field keeps that name."""


@dataclass(frozen=True)
class OperatorState:
    """What the operator has ordered for this address, whatever the engine's arguments are."""

    cordoned: bool = False
    paused_until: float | None = None
    """The end of a pause, in seconds since 1970."""

    def __post_init__(self) -> None:
        if not 0 <= (self.paused_until or 0) < 10**11:
            raise ValueError("a time is out of range")


@dataclass(frozen=True)
class EarlierState:
    """What the supervisor before this one left."""

    stored: StoredHistory
    unfinished: Incident | None
    processes: list[ProcessRecord | None]
    operator: OperatorState


class StateStore:
    def __init__(
        self,
        folder: Folder,
        settings: Settings,
        is_valid: Callable[[Change], bool],
        secrets: Collection[str] = (),
    ) -> None:
        self.history = History()
        self.unfinished: Incident | None = None
        self.processes: list[ProcessRecord | None] = [None, None]
        """The record of each slot."""
        self.operator = OperatorState()
        self.logs: LogFiles | None = None
        self.errors = 0
        self._secrets = secrets
        self._revision = FIRST_REVISION
        self._folder = folder
        self._settings = settings
        self._is_valid = is_valid
        self.key: Key | None = None
        """It is None until the folder is known to be ours."""
        self._logged_errors: set[str] = set()
        self._saved_at = time.monotonic()
        self._is_history_unread = False
        self._writer = files.Writer(self._report_error)
        self._termination_message: str | None = None

    async def open(self, find_key: Callable[[], Key]) -> None:
        """Raise UsageError if another supervisor has the folder. `find_key` runs in a thread."""
        try:
            found = await within(_OPEN_TIMEOUT, in_thread(partial(self._load, find_key)))
        except UsageError:
            raise
        except Exception as error:
            return self._report_error(error)
        if found is None:
            return self._report_error(OSError("the disk does not answer"))
        self.key, self.history = found.stored.key, found.stored.memory
        self.unfinished, self.processes = found.unfinished, found.processes
        self.operator = found.operator
        self.logs = LogFiles(self._folder, self._secrets, self._report_error)
        return None

    def configure(self, settings: Settings, key: Key | None, setup: Setup) -> None:
        """From now on, the stored history is that of this reload."""
        self._settings, self._revision = settings, setup.revision
        if self.key and key:
            is_same = not key.changes_since(self.key)
            self.key = key.completed_by(self.key) if is_same else key
            self._write_history(setup.history)

    def save_history(self, setup: Setup) -> None:
        """The speeds change with all traffic, so a change to them alone is seldom written."""
        history = setup.history
        is_due = time.monotonic() - self._saved_at >= _SAVE_SPEEDS_EVERY
        compared = history if is_due else replace(history, speeds=self.history.speeds)
        if setup.revision == self._revision and compared != self.history:
            self._write_history(history)

    def save_operator(self, state: OperatorState) -> None:
        if state != self.operator:
            self.operator = state
            self._write(self._folder.path / _OPERATOR_FILE, state)

    def save_incident(self, incident: Incident) -> None:
        self._write(self._folder.incident(incident.id), incident)
        self._submit("old incidents", partial(self._prune, incident.id))

    def revise_incident(self, incident: Incident) -> None:
        """Store an older incident again. It displaces no newer one."""
        self._write(self._folder.incident(incident.id), incident)

    def save_processes(self, slot: int, processes: ProcessRecord | None) -> None:
        path = self._folder.processes[slot]
        if processes is None:
            self._submit(path.name, partial(_remove, path))
        elif processes != self.processes[slot]:
            self._write(path, processes)
        self.processes[slot] = processes

    def save_termination_message(self, message: str) -> None:
        """The next flush writes it."""
        self._termination_message = message

    async def flush(self) -> None:
        with suppress(RuntimeError):  # No thread could be started.
            flushed = in_thread(partial(self._writer.flush, _FLUSH_TIMEOUT))
            is_done, _ = await asyncio.gather(flushed, self._write_termination_message())
            if not is_done:
                self._report_error(OSError("the disk does not answer"))

    async def flush_logs(self) -> None:
        with suppress(RuntimeError):  # No thread could be started.
            if self.logs:
                await in_thread(partial(self.logs.flush, _LOG_FLUSH_TIMEOUT))

    def _write_history(self, history: History) -> None:
        if self.key and not self._settings.observe_only:
            self.history, self._saved_at = history, time.monotonic()
            store = partial(self._store_history, StoredHistory(self.key, history))
            self._submit(self._folder.history.name, store)

    async def _write_termination_message(self) -> None:
        """It goes to another file system, so it must not wait behind a stalled state folder."""
        message, self._termination_message = self._termination_message, None
        if message is not None:
            write = partial(_overwrite, Path(self._settings.termination_log), message)
            try:
                await within(_FLUSH_TIMEOUT, in_thread(write))
            except OSError as error:
                self._report_error(error)

    def _load(self, find_key: Callable[[], Key]) -> EarlierState:
        folder = self._folder
        folder.lock()
        stored = StoredHistory(find_key(), History())
        changed: list[str] = []
        if not self._settings.observe_only and (
            old := self._read_with_retries(folder.history, StoredHistory)
        ):
            if changed := stored.key.changes_since(old.key):
                detail = f"the history is dropped, because these have changed: {', '.join(changed)}"
                log.info("memory_dropped", detail=detail)
                _remove(folder.history)
            elif not all(map(self._is_known, old.memory.every_change)):
                _set_aside(folder.history, "a step or its value is wrong")
            else:
                stored = StoredHistory(stored.key.completed_by(old.key), old.memory)
        unfinished = self._find_unfinished()
        if unfinished and changed:  # Another server's recovery is not this one's.
            with suppress(OSError):
                files.write(folder.incident(unfinished.id), abandoned(unfinished))
            unfinished = None
        processes = [self._read_with_retries(path, ProcessRecord) for path in folder.processes]
        operator = self._read_with_retries(folder.path / _OPERATOR_FILE, OperatorState)
        return EarlierState(stored, unfinished, processes, operator or OperatorState())

    def _is_known(self, change: Change) -> bool:
        return change.step == SITE_RULE or self._is_valid(change)

    def _find_unfinished(self) -> Incident | None:
        paths = self._folder.incidents()
        # These two differ only after the clock was set back. Then either may be the latest.
        for path in dict.fromkeys([paths[-1], max(paths)] if paths else []):
            found = self._read_with_retries(path, Incident)
            if found and found.id == path.stem and found.outcome in {None, IncidentOutcome.GAVE_UP}:
                return found
        return None

    def _read_with_retries(self, path: Path, shape: type[T]) -> T | None:
        """A read error may pass, as on a network mount. If it stays, the file is left alone."""
        for wait in _READ_RETRY_WAITS:
            with suppress(OSError):
                return self._read(path, shape)
            time.sleep(wait)
        try:
            return self._read(path, shape)
        except OSError as error:
            self._is_history_unread |= path == self._folder.history
            self._report_error(error)
            return None

    def _read(self, path: Path, shape: type[T]) -> T | None:
        try:
            return files.read(path, shape)
        except files.DamagedError as error:
            _set_aside(path, str(error))
        return None

    def _store_history(self, new: StoredHistory) -> None:
        """Steps that could not be read at the start stay in the file, for the next start."""
        if self._is_history_unread:
            old = self._read(self._folder.history, StoredHistory)
            has_steps = old and (old.memory.rungs or old.memory.on_trial or old.memory.withdrawn)
            if old and has_steps and not new.key.changes_since(old.key):
                raise OSError("memory.json holds steps that could not be read at the start")
            self._is_history_unread = False
        files.write(self._folder.history, new)

    def _write(self, path: Path, record: object) -> None:
        self._submit(path.name, partial(files.write, path, record))

    def _submit(self, file: str, job: Callable[[], None]) -> None:
        if self.key:
            self._writer.submit(file, job)

    def _prune(self, current: str) -> None:
        # The current incident counts as the newest, whatever the clock has done.
        paths = sorted(self._folder.incidents(), key=lambda path: path.stem == current)
        for path in paths[: -self._settings.max_incidents]:
            _remove(path)

    def _report_error(self, error: Exception) -> None:
        self.errors += 1
        why = error.strerror or str(error) if isinstance(error, OSError) else type(error).__name__
        if why not in self._logged_errors:
            self._logged_errors.add(why)
            detail = f"cannot keep state in {self._folder.path}: {why}; going on without"
            if isinstance(error, OSError):
                log.warning("state_unavailable", detail=detail)
            else:
                log.error("internal_error", detail=detail, exc_info=error)


def _set_aside(path: Path, why: str) -> None:
    aside = path.with_suffix(".damaged")
    log.warning("state_damaged", detail=f"setting {path} aside as {aside.name}: {why}")
    with suppress(OSError):
        path.replace(aside)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()


def _overwrite(path: Path, message: str) -> None:
    """Write in place, since Kubernetes mounts this one file. It would cut a longer message."""
    if path.is_file():
        fitting = message.encode(errors="replace")[:_LONGEST_TERMINATION_MESSAGE].decode(
            errors="ignore"
        )
        path.write_text(fitting + "\n", encoding="utf-8")
