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
        self._age = 0.0
        self._progress_at = 0.0
        self._new_lines = 0
        self._io_mark = 0
        self._memory_mark = 0

    def advance(self, seconds: float) -> None:
        self._age += seconds

    def see_output(self, new_lines: int) -> None:
        if new_lines != self._new_lines:
            self._new_lines, self._progress_at = new_lines, self._age

    def see_usage(self, usage: Usage) -> None:
        did_io = usage.io_bytes >= self._io_mark + _IO_STEP
        grew = usage.memory_bytes >= self._memory_mark + _MEMORY_STEP
        # The total drops when a process leaves, and later I/O must count from there.
        self._io_mark = usage.io_bytes if did_io else min(self._io_mark, usage.io_bytes)
        if grew:
            self._memory_mark = usage.memory_bytes
        if did_io or grew or usage.compiler_running:
            self._progress_at = self._age

    def verdict(self) -> Symptom | None:
        if self._age >= self.timeout:
            detail = f"not ready after {duration(self.timeout)}, the startup-timeout"
            return Symptom(Reason.STARTUP_TIMEOUT, detail)
        if self._age - self._progress_at >= self.stall_timeout:
            detail = f"no new output, I/O or memory growth for {duration(self.stall_timeout)}"
            return Symptom(Reason.STARTUP_STALLED, detail)
        return None
