"""Keeps the engine's output and the supervisor's events on disk, for `logs` and `events`.

Callers only add to bounded queues. One thread redacts and writes. A full queue drops its oldest
entries, because the last lines of a launch explain its end.
"""

import math
import os
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from vllm_supervisor.storage.folder import Folder
from vllm_supervisor.storage.launches import LaunchRecord, StoredLaunch, make_room, stored_launches
from vllm_supervisor.storage.log_events import dropped_event, encode_event, events_folder
from vllm_supervisor.storage.log_parts import PartWriter
from vllm_supervisor.storage.log_text import AccessLimit, Block, LineGatherer, Redactor, note

QUEUE_LIMIT = 2 * 2**20
"""Each launch may have this many bytes waiting, and so may the events."""
_ENTRY_OVERHEAD = 200
_MOST_WAITING_LAUNCHES = 6
_BATCH = 2**15
_LINES_A_WRITE = 50
"""This many lines fit in one file, even if each of their characters is escaped."""
_IDLE_WAIT = 0.1
# A busy thread makes the event loop wait for the interpreter's lock after every system call.
# So the thread works for a millisecond at a time, and for a tenth of the time in all.
_WORK_SLICE, _REST_FACTOR = 0.001, 9


class LaunchLogFile:
    """Takes the output of one launch. Call its methods from one thread."""

    def __init__(self, changed: threading.Condition) -> None:
        self._changed = changed
        self._gatherers = defaultdict[str, LineGatherer](LineGatherer)
        self._access = AccessLimit()
        self._blocks: deque[tuple[str, Block]] = deque()
        self._size = 0
        self._dropped = 0
        self._dropped_quotes = defaultdict[str, dict[str, bool]](dict)
        self.ended_at: float | None = None

    def add(self, stream: str, chunk: bytes) -> None:
        if self.ended_at is None:
            self._note_access_lines(time.monotonic())
            self._queue(stream, self._gatherers[stream].feed(chunk))

    def close(self) -> None:
        if self.ended_at is None:
            for stream, gatherer in self._gatherers.items():
                self._queue(stream, gatherer.finish())
            self._note_access_lines(math.inf)
            with self._changed:
                self.ended_at = time.time()
                self._changed.notify_all()

    @property
    def has_blocks(self) -> bool:
        return bool(self._blocks)

    def take(self) -> list[tuple[str, Block]]:
        """Remove the next blocks from the queue, after a note on those that were dropped."""
        with self._changed:
            taken = [(stream, Block(b"", q)) for stream, q in self._dropped_quotes.items()]
            if self._dropped:
                why = "because they came faster than they could be stored"
                taken.append(_noted(f"{self._dropped} bytes of output were dropped here, {why}."))
            self._dropped = 0
            self._dropped_quotes.clear()
            size_left = self._size - _BATCH
            while self._blocks and self._size > size_left:
                taken.append(self._pop())
            return taken

    def _note_access_lines(self, now: float) -> None:
        if left_out := self._access.advance(now):
            stream, block = _noted(f"{left_out} access lines were left out above.")
            self._queue(stream, [block])

    def _queue(self, stream: str, blocks: Iterable[Block]) -> None:
        for lines, quotes in blocks:
            if (kept := self._access.thin(lines)) or quotes:
                with self._changed:
                    self._blocks.append((stream, Block(kept, quotes)))
                    self._size += len(kept) + _ENTRY_OVERHEAD
                    while self._size > QUEUE_LIMIT and len(self._blocks) > 1:
                        self._drop_oldest()
                    self._changed.notify_all()

    def _drop_oldest(self) -> None:
        stream, block = self._pop()
        self._dropped += len(block.lines)
        self._dropped_quotes[stream] |= block.quotes_if_dropped()

    def _pop(self) -> tuple[str, Block]:
        stream, block = self._blocks.popleft()
        self._size -= len(block.lines) + _ENTRY_OVERHEAD
        return stream, block


def _noted(sentence: str) -> tuple[str, Block]:
    """A note has a stream of its own, so that an open prompt does not hide it."""
    return "notes", Block(f"{note(sentence)}\n".encode(), {})


class _Launch:
    """What the writing thread knows of one launch."""

    def __init__(
        self, record: LaunchRecord, queue: LaunchLogFile, secrets: Collection[str]
    ) -> None:
        self.record = record
        self.queue = queue
        self.redactors = defaultdict[str, Redactor](partial(Redactor, secrets))
        self.path: Path | None = None
        self.parts: PartWriter | None = None
        self.is_new = True
        self.lost_lines = 0

    @property
    def has_work(self) -> bool:
        return self.is_new or self.queue.has_blocks or self.queue.ended_at is not None


class LogFiles:
    """Make this only while the folder's lock is held. `on_error` is called from another thread."""

    def __init__(
        self, folder: Folder, secrets: Collection[str], on_error: Callable[[Exception], None]
    ) -> None:
        self._folder = folder
        self._secrets = secrets
        self._on_error = on_error
        self._changed = threading.Condition()
        self._hurry = threading.Event()
        self._is_busy = True
        self._failing: set[str] = set()
        self._working_since = 0.0
        self._launches: list[_Launch] = []
        self._events: deque[bytes] = deque()
        self._events_size = 0
        self._lost_events = 0
        self._event_parts = PartWriter(events_folder(folder), keeps_first=False)
        threading.Thread(target=self._work_for_ever, daemon=True).start()

    def add_event(self, event: Mapping[str, object]) -> None:
        line = encode_event(event)
        with self._changed:
            self._events.append(line)
            self._events_size += len(line)
            while self._events_size > QUEUE_LIMIT:
                self._events_size -= len(self._events.popleft())
                self._lost_events += 1
            self._changed.notify_all()

    def open_launch(self, number: int, slot: int) -> LaunchLogFile:
        record = LaunchRecord(number, slot, os.getpid(), time.time())
        launch = _Launch(record, LaunchLogFile(self._changed), self._secrets)
        with self._changed:
            self._launches.append(launch)
            ended = [each for each in self._launches if each.queue.ended_at is not None]
            # Launches pile up if the engine crashes again and again while the disk stalls.
            if ended and len(self._launches) > _MOST_WAITING_LAUNCHES:
                self._launches.remove(lost := ended[len(ended) // 2])
                self.add_event(dropped_event(f"the output of launch {lost.record.number}"))
            self._changed.notify_all()
        return launch.queue

    def flush(self, timeout: float) -> None:
        """Write at full speed, and wait until the queues are empty or the time is over."""
        self._hurry.set()
        with self._changed:
            self._changed.wait_for(lambda: not (self._is_busy or self._has_work()), timeout)
        self._hurry.clear()

    def _has_work(self) -> bool:
        return bool(self._events) or any(launch.has_work for launch in self._launches)

    def _work_for_ever(self) -> None:
        self._attempt("records", self._end_earlier_launches)
        while True:
            with self._changed:
                self._is_busy = self._has_work()
                self._changed.notify_all()
            if not self._is_busy:
                self._hurry.wait(_IDLE_WAIT)  # Lines gather meanwhile, and share one write.
            with self._changed:
                self._changed.wait_for(self._has_work)
                self._is_busy = True
                launches = [launch for launch in self._launches if launch.has_work]
            if self._events:
                self._attempt("events", self._write_events)
            for launch in launches:
                self._serve(launch)

    def _attempt(self, what: str, job: Callable[[], None]) -> bool:
        """Report only the first of a series of errors, because a report is itself an event."""
        try:
            job()
        except Exception as error:
            if what not in self._failing:
                self._failing.add(what)
                with suppress(Exception):  # If this thread ended, nothing would be stored again.
                    self._on_error(error)
            return False
        self._failing.discard(what)
        return True

    def _end_earlier_launches(self) -> None:
        for launch in stored_launches(self._folder):
            if launch.record.ended_at is None:
                launch.ended().save()

    def _write_events(self) -> None:
        lines, size = [], 0
        with self._changed:
            while self._events and size < _BATCH:
                lines.append(self._events.popleft())
                size += len(lines[-1])
            self._events_size -= size
            lost = self._lost_events
            self._lost_events += len(lines)  # They count as lost until they are written.
        gap = encode_event(dropped_event(f"{lost} of the earlier events")) if lost else b""
        self._event_parts.append(b"".join([gap, *lines]))
        with self._changed:
            self._lost_events -= lost + len(lines)

    def _serve(self, launch: _Launch) -> None:
        launch.is_new = False
        ended_at = launch.queue.ended_at
        self._attempt("output", partial(self._write_output, launch))
        if ended_at is None or launch.queue.has_blocks:
            return
        if launch.path:
            ended = StoredLaunch(launch.path, replace(launch.record, ended_at=ended_at))
            self._attempt("records", ended.save)
        with self._changed, suppress(ValueError):
            self._launches.remove(launch)

    def _write_output(self, launch: _Launch) -> None:
        lines = []
        for stream, block in launch.queue.take():
            for line in launch.redactors[stream].clean(block):
                lines.append(line)
                self._rest_if_due()
        lost = launch.lost_lines
        launch.lost_lines += len(lines)  # They count as lost until they are written.
        if lost:
            lines.insert(0, note(f"{lost} lines were dropped here, because a write failed."))
        parts = launch.parts or self._begin(launch)
        while lines:
            parts.append("".join(f"{line}\n" for line in lines[:_LINES_A_WRITE]).encode())
            del lines[:_LINES_A_WRITE]
            launch.lost_lines = len(lines)

    def _begin(self, launch: _Launch) -> PartWriter:
        with self._changed:
            running = [each.path for each in self._launches if each.path]
        launch.path = launch.path or make_room(self._folder, running)
        StoredLaunch(launch.path, launch.record).save()
        launch.parts = PartWriter(launch.path, keeps_first=True)
        return launch.parts

    def _rest_if_due(self) -> None:
        if (worked := time.thread_time() - self._working_since) > _WORK_SLICE:
            self._hurry.wait(worked * _REST_FACTOR)
            self._working_since = time.thread_time()
