"""Tells a slow start from a stuck one."""

from vllm_supervisor.model.names import Reason
from vllm_supervisor.model.records import Symptom, Usage
from vllm_supervisor.model.text import duration

# These are above what an idle process does, and far below what the loading of a model does.
_IO_STEP = 4 * 2**20
_MEMORY_STEP = 16 * 2**20


class StartupClock:
    def __init__(self, timeout: float, stall_timeout: float) -> None:
        self.timeout = timeout
        self.stall_timeout = stall_timeout
        self.signs = 0
        """The number of signs of progress so far."""
        self._age = 0.0
        self._progress_at = 0.0
        self._new_lines = 0
        self._io_mark = 0
        self._memory_mark = 0

    def advance(self, seconds: float) -> None:
        self._age += seconds

    def see_output(self, new_lines: int) -> None:
        if new_lines != self._new_lines:
            self._new_lines = new_lines
            self._note_progress()

    def see_usage(self, usage: Usage) -> None:
        did_io = usage.io_bytes >= self._io_mark + _IO_STEP
        grew = usage.memory_bytes >= self._memory_mark + _MEMORY_STEP
        # The total drops when a process leaves, and later I/O must count from there.
        self._io_mark = usage.io_bytes if did_io else min(self._io_mark, usage.io_bytes)
        if grew:
            self._memory_mark = usage.memory_bytes
        if did_io or grew or usage.compiler_running:
            self._note_progress()

    @property
    def without_progress(self) -> float:
        return self._age - self._progress_at

    def verdict(self) -> Symptom | None:
        if self._age >= self.timeout:
            detail = f"not ready after {duration(self.timeout)}, the startup-timeout"
            return Symptom(Reason.STARTUP_TIMEOUT, detail)
        if self.without_progress >= self.stall_timeout:
            detail = f"no new output, I/O or memory growth for {duration(self.stall_timeout)}"
            return Symptom(Reason.STARTUP_STALLED, detail)
        return None

    def _note_progress(self) -> None:
        self.signs, self._progress_at = self.signs + 1, self._age
