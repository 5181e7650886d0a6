"""What the watchers of one launch share: its log, and whether it has served."""

import asyncio
import time
from collections import deque
from collections.abc import Callable

from vllm_supervisor.health.log_backlog import Backlog
from vllm_supervisor.logs.reader import LogReader
from vllm_supervisor.model.names import Phase, StartupPhase
from vllm_supervisor.process.memory import oom_kills
from vllm_supervisor.util.log import log

_QUIET_TIME = 0.15
_LONGEST_SETTLING = 0.5
_MOST_XIDS = 64
# An engine can finish the step that it is on, and more on its other devices, after an Xid.
_XID_COUNTS_FOR = 10.0


class Observations:
    def __init__(self, reader: LogReader, on_work: Callable[[], None]) -> None:
        self.launched_at = time.time() - 1  # File times are coarser than the clock.
        self.reader = reader
        self.log = self.reader.launch
        self.alarm = asyncio.Event()
        """Setting this has the engine probed at once. A line that looks fatal sets it."""
        self.engine_errors = 0
        """How often the output has ended with an error of an engine core or a worker."""
        self.last_error_at = 0
        """The place in the log at which that last happened."""
        self.has_served = False
        self.told_to_stop_at: int | None = None
        """Where the log says that the engine is stopping. Only an answered probe clears this."""
        self.version: str | None = None
        """The first version that the log names. A later one could come from a client."""
        self.oom_kills = oom_kills()
        """The number of OOM kills when the engine last worked."""
        self._on_work = on_work
        self._clock = asyncio.get_running_loop().time
        self._output_at = self._worked_at = 0.0
        self._phases = {StartupPhase.LAUNCHING: self._clock()}
        self._start_ended_at: float | None = None
        self._xids: deque[tuple[float, int]] = deque(maxlen=_MOST_XIDS)
        self._backlog = Backlog(self._read, self.reader.skip)

    @property
    def phase(self) -> Phase:
        return Phase.SERVING if self.has_served else Phase.STARTUP

    @property
    def xids(self) -> list[int]:
        """The Xids that the engine has not clearly outlived."""
        return [xid for at, xid in self._xids if at > self._worked_at - _XID_COUNTS_FOR]

    @property
    def phase_seconds(self) -> dict[StartupPhase, float]:
        ends = [*list(self._phases.values())[1:], self._start_ended_at or self._clock()]
        return {
            phase: max(0, end - at)
            for (phase, at), end in zip(self._phases.items(), ends, strict=True)
        }

    def excerpt(self, line: int | None) -> tuple[str, ...]:
        assert self.reader.transcript is not None
        return tuple(self.reader.transcript.around(line))

    def add_xid(self, xid: int) -> None:
        if xid not in self.xids:
            log.warning("xid", detail=f"the driver reports Xid {xid}", xid=xid)
            self._xids.append((self._clock(), xid))
        self.alarm.set()

    def add_output(self, stream: str, chunk: bytes) -> None:
        self._output_at = self._clock()
        self._backlog.add(stream, chunk)

    def _read(self, stream: str, chunk: bytes) -> None:
        phase, was_serving = self.log.startup_phase, self.log.serving
        if self.reader.feed(stream, chunk):
            self.alarm.set()
            if self.log.has_engine_error:
                self.engine_errors += 1
                self.last_error_at = self.reader.position
        if self.log.serving and not was_serving:  # Each moment until the next probe is downtime.
            self.alarm.set()
        self.told_to_stop_at = self.log.stopped_at or self.told_to_stop_at
        if not (self.version or self.has_served) and "version" in self.log.facts:
            self.version = str(self.log.facts["version"])
        if (reached := self.log.startup_phase) is not phase:
            self._phases[reached] = self._clock()
            log.info("startup_phase", detail=reached.replace("_", " "), phase=reached)

    def answered_probe(self, position: int) -> None:
        """The engine has answered a probe that was sent at this place in its log."""
        if position >= (self.told_to_stop_at or 0):
            self.told_to_stop_at = None
        self.worked_since(position)

    def worked_since(self, position: int) -> None:
        """The engine has worked after this place in its log."""
        self._worked_at = self._clock()
        self.log.forget_before(position)
        if not self.log.alarmed:
            self.oom_kills = oom_kills()
        if not self.has_served:
            self.has_served, self._start_ended_at = True, self._clock()
            self.log.mark_serving()
            self.reader.novelty = None
        self._on_work()

    async def settle(self) -> None:
        """Wait briefly for a pause in the output, so that the whole traceback has arrived."""
        deadline = self._clock() + _LONGEST_SETTLING
        self._start_ended_at = self._start_ended_at or self._clock()
        await asyncio.sleep(0.01)  # Output may be in the pipe and not yet read.
        while True:
            wait = min(self._output_at + _QUIET_TIME, deadline) - self._clock()
            if wait <= 0:
                return self._backlog.catch_up()
            await asyncio.sleep(wait)
